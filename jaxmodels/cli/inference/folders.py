"""Running a command on one file, on each file of a folder, or on each frame of a video."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np
from PIL import Image

from jaxmodels.cli.common import COUNT, PATH, Common, check_paths, refuse_to_replace
from jaxmodels.errors import InputError
from jaxmodels.inputs.pictures.image import load_image, picture_files
from jaxmodels.inputs.pictures.video import load_video
from jaxmodels.progress import log, progress
from jaxmodels.results import is_result, write_result

Item = TypeVar("Item")
batch_size_flag = click.option("--batch-size", type=COUNT, help="For a folder.  [default: 1 a CPU, 8 an accelerator]")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_VIDEO_SUFFIXES = (".mp4", ".mov", ".webm", ".mkv", ".avi")
_FILE_SUFFIXES = (*_VIDEO_SUFFIXES, ".gif", ".npy", ".json", ".ply", *PICTURE_SUFFIXES)


def picture_flags(command: Callable[..., None]) -> Callable[..., None]:
    video = click.option("--video", type=PATH, help="A video. Each output is then a folder of numbered frames.")
    return click.option("--image", type=PATH, help="A picture, or a folder of them.")(video(command))


def origin_of(out: Path) -> str:
    """Returns the running command, with its flag that names this output."""
    context = click.get_current_context()
    flag = next(name for name, value in context.params.items() if value is out)
    return f"{context.info_name} --{flag}"


def protect_file(out: Path | None) -> None:
    if out:
        refuse_to_replace(out, functools.partial(is_result, origin=origin_of(out)))


class Inputs:
    """A command's input. The outputs of one file are files, and those of a folder are folders of the same layout."""

    def __init__(
        self, source: Path, *outputs: Path | None, files_in: Callable[[Path], list[Path]] = picture_files
    ) -> None:
        self._folder = source if source.is_dir() else None
        given = [out for out in outputs if out]
        self.failed: dict[str, str] = {}
        _require_distinct(outputs)
        if self._folder is None:
            for out in outputs or [None]:
                check_paths([source], out)
            self.files = [source]
            return
        for out in given:
            if out.is_file() or _within(source, out):
                raise InputError(f"{out} is a file, or holds the inputs. For a folder, give a folder of its own.")
        found = files_in(source)
        self.files = [file for file in found if not any(_within(file, out) for out in given)]
        self._stems = collections.Counter(file.with_suffix("") for file in self.files)
        # What an earlier run wrote inside the folder is no input. Anything else there is the user's own.
        results = {self.place(file, out, "").resolve() for file in self.files for out in given}
        for file in sorted({*found} - {*self.files}):
            if file.suffix not in (".png", ".npy") or file.with_suffix("").resolve() not in results:
                raise InputError(
                    f"{file.parent} holds pictures of its own, such as {file.name}. Give --out a new folder."
                )

    @property
    def are_many(self) -> bool:
        return self._folder is not None

    def name(self, file: Path) -> str:
        return file.relative_to(self._folder).as_posix() if self._folder else file.name

    def picture(self, file: Path) -> Image.Image:
        return load_image(file)

    def results(
        self, read: Callable[[Path], Item], compute: Callable[[list[Item]], Sequence[Any]], batch: int
    ) -> Iterator[tuple[Path, Item, Any]]:
        """Yields each file with its content and result. In a folder, an unreadable file is reported and passed over."""
        with progress("Working", len(self.files), "file", hidden=not self.are_many) as bar:
            readable = self._readable(read)
            while some := dict(itertools.islice(readable, batch)):
                yield from zip(some, some.values(), compute(list(some.values())), strict=True)
                bar.update(len(some))

    def write(self, file: Path, out: Path, suffix: str, content: np.ndarray | Image.Image | bytes) -> None:
        write_result(self.place(file, out, suffix), content, self._origin(out))

    def protect(self, *outputs: tuple[Path | None, str]) -> None:
        """Refuses to replace the user's own files. Each output comes with the suffix that its results get."""
        for out, suffix in outputs:
            if out is None:
                continue
            is_own = functools.partial(is_result, origin=self._origin(out))
            for file in self.files:
                refuse_to_replace(self.place(file, out, suffix), is_own)

    def require_suffix(self, out: Path | None, *suffixes: str) -> None:
        if out and not self._folder and out.suffix.lower() not in suffixes:
            raise InputError(f"Cannot tell how to write {out}. Give a name that ends in {' or '.join(suffixes)}.")

    def report(self, common: Common, result: dict[str, Any], text: str) -> None:
        done = len(self.files) - len(self.failed)
        common.report(result | {"files": done, "failed": self.failed}, text)
        if self.failed:
            log.warning("%d of %d files could not be used, and have no result.", len(self.failed), len(self.files))
            sys.exit(2)

    def report_written(self, common: Common, out: Path, /, *others: Path | None, **result: Any) -> None:
        places = ", ".join(str(each) for each in (out, *others) if each)
        what = f"{len(self.files) - len(self.failed)} results to {places}" if self._folder else places
        self.report(common, {"out": str(out), **result}, f"Wrote {what}")

    def place(self, file: Path, out: Path, suffix: str) -> Path:
        """Returns where a file's result goes."""
        if self._folder is None:
            return out
        # Where a.jpg and a.png stand side by side, each result keeps its whole name.
        name = file.stem if self._stems[file.with_suffix("")] == 1 else file.name
        return out / file.relative_to(self._folder).with_name(name + suffix)

    def _origin(self, out: Path) -> str:
        return origin_of(out)

    def _readable(self, read: Callable[[Path], Item]) -> Iterator[tuple[Path, Item]]:
        for file in self.files:
            try:
                yield file, read(file)
            except InputError as error:
                if self._folder is None:
                    raise
                log.warning("%s", error)
                self.failed[str(file)] = str(error)


class Frames(Inputs):
    """A video, as a folder whose files are its frames, numbered from 000000."""

    def __init__(self, video: Path, *outputs: Path | None) -> None:
        check_paths([video])
        for out in filter(None, outputs):
            if out.is_file() or out.suffix.lower() in _FILE_SUFFIXES:
                raise InputError(f"{out} names a file, and a video's results are one for each frame. Give a folder.")

        def number_frames(times: list[float]) -> range:
            self.files = [video / f"{number:06}" for number in range(len(times))]
            return range(len(times))

        _require_distinct(outputs)
        # Reading the first frame counts them all, and finds a damaged file before the model loads.
        frames = load_video(video, number_frames)
        self._frames = itertools.chain([next(frames)], frames)
        self._folder = video
        self.failed = {}
        self._stems = collections.Counter(self.files)

    def write(self, file: Path, out: Path, suffix: str, content: np.ndarray | Image.Image | bytes) -> None:
        super().write(file, out, suffix, content)
        if file == self.files[-1]:  # What is left of a longer video would pass for the end of this one.
            for earlier in out.glob("[0-9]" * 6 + suffix):
                if int(earlier.stem) >= len(self.files) and is_result(earlier, self._origin(out)):
                    earlier.unlink()

    def _origin(self, out: Path) -> str:
        return f"{origin_of(out)}, a frame"

    def picture(self, file: Path) -> Image.Image:
        """Returns the next frame, so it must be asked once for each, in order."""
        _, picture = next(self._frames)
        if file == self.files[-1]:
            next(self._frames, None)  # This closes the video and its progress bar.
        return picture


def picture_inputs(image: Path | None, video: Path | None, *outputs: Path | None) -> Inputs:
    if image and image.suffix.lower() in _VIDEO_SUFFIXES:
        raise InputError(f"{image} is a video. Give it as --video.")
    if image and not video:
        return Inputs(image, *outputs)
    if video and not image:
        return Frames(video, *outputs)
    raise InputError("Give --image or --video, and only one of the two.")


def _require_distinct(outputs: Sequence[Path | None]) -> None:
    given = [out.resolve() for out in outputs if out]
    if len({*given}) < len(given):
        raise InputError("Two outputs have the same path, so one would be lost. Give each its own.")


def _within(path: Path, folder: Path) -> bool:
    return path.resolve().is_relative_to(folder.resolve())
