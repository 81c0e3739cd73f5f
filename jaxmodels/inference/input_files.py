"""Runs a model on one file, on each file of a folder, or on each frame of a video. This file imports no JAX."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self, TypeVar

from PIL import Image

from jaxmodels.errors import InputError
from jaxmodels.inputs.pictures.image import load_image
from jaxmodels.inputs.pictures.video import load_video
from jaxmodels.progress import log, progress

Content = TypeVar("Content")
Output = TypeVar("Output")


class InputFiles:
    """The outputs of one file are files, and those of a folder are folders of the same layout."""

    def __init__(self, files: list[Path], folder: Path | None = None) -> None:
        self.files = files
        self.failed: dict[str, str] = {}
        """The error message of each file that could not be read."""
        self._folder = folder
        self._stem_counts = collections.Counter(file.with_suffix("") for file in files)

    @classmethod
    def in_folder(cls, folder: Path, outputs: Sequence[Path], list_files: Callable[[Path], list[Path]]) -> Self:
        """Lists a folder's files, without the results of an earlier command whose `outputs` are inside it."""
        for out in outputs:
            if out.is_file() or _is_within(folder, out):
                raise InputError(f"{out} is a file, or holds the inputs. For a folder, give a folder of its own.")
        all_files = list_files(folder)
        inputs = cls([file for file in all_files if not any(_is_within(file, out) for out in outputs)], folder)
        # A file in an output folder that is no input's result is the user's own.
        result_stems = {inputs.output_path(file, out, "").resolve() for file in inputs.files for out in outputs}
        for file in sorted(set(all_files) - set(inputs.files)):
            if file.suffix not in (".png", ".npy") or file.with_suffix("").resolve() not in result_stems:
                raise InputError(
                    f"{file.parent} holds pictures of its own, such as {file.name}. Give --out a new folder."
                )
        return inputs

    @property
    def are_many(self) -> bool:
        return self._folder is not None

    def name(self, file: Path) -> str:
        return file.relative_to(self._folder).as_posix() if self._folder else file.name

    def picture(self, file: Path) -> Image.Image:
        return load_image(file)

    def output_path(self, file: Path, out: Path, suffix: str) -> Path:
        """Returns where a file's result goes."""
        if self._folder is None:
            return out
        # Where a.jpg and a.png stand side by side, each result keeps its whole name.
        name = file.stem if self._stem_counts[file.with_suffix("")] == 1 else file.name
        return out / file.relative_to(self._folder).with_name(name + suffix)

    def results(
        self, read: Callable[[Path], Content], compute: Callable[[list[Content]], Sequence[Output]], batch_size: int
    ) -> Iterator[tuple[Path, Content, Output]]:
        """Yields each file with its content and result. In a folder, an unreadable file is reported and passed over."""
        with progress("Working", len(self.files), "file", hidden=not self.are_many) as bar:
            readable = self._readable(read)
            while batch := dict(itertools.islice(readable, batch_size)):
                contents = list(batch.values())
                yield from zip(batch.keys(), contents, compute(contents), strict=True)
                bar.update(len(batch))

    def _readable(self, read: Callable[[Path], Content]) -> Iterator[tuple[Path, Content]]:
        for file in self.files:
            try:
                yield file, read(file)
            except InputError as error:
                if self._folder is None:
                    raise
                log.warning("%s", error)
                self.failed[str(file)] = str(error)


class VideoFrames(InputFiles):
    """A video, as a folder whose files are its frames, numbered from 000000."""

    def __init__(self, video: Path) -> None:
        frame_count = 0

        def choose_all(times: list[float]) -> range:
            nonlocal frame_count
            frame_count = len(times)
            return range(frame_count)

        # Reading the first frame counts them all, and finds a damaged file before the model loads.
        frames = load_video(video, choose_all)
        self._frames = itertools.chain([next(frames)], frames)
        super().__init__([video / f"{number:06}" for number in range(frame_count)], video)

    def picture(self, file: Path) -> Image.Image:
        """Returns the next frame, so it must be asked once for each, in order."""
        _, picture = next(self._frames)
        if file == self.files[-1]:
            next(self._frames, None)  # This closes the video and its progress bar.
        return picture


def _is_within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
