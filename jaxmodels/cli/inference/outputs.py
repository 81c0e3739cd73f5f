"""What the commands that take a file, a folder or a video share: their flags, and the writing of their outputs."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from PIL import Image

from jaxmodels.cli.common import COUNT, PATH, Common, check_paths, refuse_to_replace, with_flags
from jaxmodels.errors import InputError
from jaxmodels.inference.input_files import InputFiles, VideoFrames
from jaxmodels.inputs.pictures.image import picture_files
from jaxmodels.progress import log
from jaxmodels.results import is_result, write_result

batch_size_flag = click.option("--batch-size", type=COUNT, help="For a folder.  [default: 1 a CPU, 8 an accelerator]")
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
VIDEO_SUFFIXES = (".mp4", ".mov", ".webm", ".mkv", ".avi")
_FILE_SUFFIXES = (*VIDEO_SUFFIXES, ".gif", ".npy", ".json", ".ply", *PICTURE_SUFFIXES)


def picture_flags(command: Callable[..., None]) -> Callable[..., None]:
    add_flags = with_flags(
        click.option("--image", type=PATH, help="A picture, or a folder of them."),
        click.option("--video", type=PATH, help="A video. Each output is then a folder of numbered frames."),
    )
    return add_flags(command)


def origin_of(out: Path) -> str:
    """Returns the running command, with its flag that names this output."""
    context = click.get_current_context()
    flag = next(name for name, value in context.params.items() if value is out)
    return f"{context.info_name} --{flag}"


def protect_file(out: Path | None) -> None:
    if out:
        refuse_to_replace(out, functools.partial(is_result, origin=origin_of(out)))


def open_inputs(
    source: Path, *outputs: Path | None, list_files: Callable[[Path], list[Path]] = picture_files
) -> InputFiles:
    """Opens a file or a folder, and refuses outputs that do not suit it."""
    _require_distinct(outputs)
    if source.is_dir():
        return InputFiles.in_folder(source, [out for out in outputs if out], list_files)
    check_paths([source])
    for out in outputs:
        check_paths([source], out)
    return InputFiles([source])


def open_pictures(image: Path | None, video: Path | None, *outputs: Path | None) -> InputFiles:
    """Opens what `picture_flags` name."""
    if image and image.suffix.lower() in VIDEO_SUFFIXES:
        raise InputError(f"{image} is a video. Give it as --video.")
    if image and not video:
        return open_inputs(image, *outputs)
    if video and not image:
        return _open_video(video, outputs)
    raise InputError("Give --image or --video, and only one of the two.")


def _open_video(video: Path, outputs: Sequence[Path | None]) -> VideoFrames:
    check_paths([video])
    for out in outputs:
        if out and (out.is_file() or out.suffix.lower() in _FILE_SUFFIXES):
            raise InputError(f"{out} names a file, and a video's results are one for each frame. Give a folder.")
    _require_distinct(outputs)
    return VideoFrames(video)


def _require_distinct(outputs: Sequence[Path | None]) -> None:
    paths = [out.resolve() for out in outputs if out]
    if len(set(paths)) < len(paths):
        raise InputError("Two outputs have the same path, so one would be lost. Give each its own.")


class ResultWriter:
    """Writes the results of a command's inputs, with the mark by which a later command knows them as its own."""

    def __init__(self, inputs: InputFiles) -> None:
        self._inputs = inputs
        self._is_video = isinstance(inputs, VideoFrames)

    def require_suffix(self, out: Path | None, *suffixes: str) -> None:
        if out and not self._inputs.are_many and out.suffix.lower() not in suffixes:
            raise InputError(f"Cannot tell how to write {out}. Give a name that ends in {' or '.join(suffixes)}.")

    def protect(self, *outputs: tuple[Path | None, str]) -> None:
        """Refuses to replace the user's own files. Each output comes with the suffix that its results get."""
        for out, suffix in outputs:
            if out is None:
                continue
            is_earlier_result = functools.partial(is_result, origin=self._origin(out))
            for file in self._inputs.files:
                refuse_to_replace(self._inputs.output_path(file, out, suffix), is_earlier_result)

    def write(self, file: Path, out: Path, suffix: str, content: np.ndarray | Image.Image | bytes) -> None:
        write_result(self._inputs.output_path(file, out, suffix), content, self._origin(out))
        if self._is_video and file == self._inputs.files[-1]:
            self._remove_later_frames(out, suffix)

    def report(self, common: Common, out: Path, /, *more_outputs: Path | None, **result: Any) -> None:
        written = ", ".join(str(path) for path in (out, *more_outputs) if path)
        if self._inputs.are_many:
            written = f"{len(self._inputs.files) - len(self._inputs.failed)} results to {written}"
        report_files(common, self._inputs, {"out": str(out), **result}, f"Wrote {written}")

    def _remove_later_frames(self, out: Path, suffix: str) -> None:
        """What an earlier command left of a longer video would pass for the end of this one."""
        for frame in out.glob("[0-9]" * 6 + suffix):
            if int(frame.stem) >= len(self._inputs.files) and is_result(frame, self._origin(out)):
                frame.unlink()

    def _origin(self, out: Path) -> str:
        return f"{origin_of(out)}, a frame" if self._is_video else origin_of(out)


def report_files(common: Common, inputs: InputFiles, result: dict[str, Any], text: str) -> None:
    """Prints the result, and exits with 2 if some file could not be used."""
    done = len(inputs.files) - len(inputs.failed)
    common.report(result | {"files": done, "failed": inputs.failed}, text)
    if inputs.failed:
        log.warning("%d of %d files could not be used, and have no result.", len(inputs.failed), len(inputs.files))
        sys.exit(2)
