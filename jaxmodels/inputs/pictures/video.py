"""Loads frames from an animated picture or a video file."""

import functools
import os
import struct
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageSequence

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.inputs.embedded import as_path, unwrapped
from jaxmodels.inputs.pictures.image import load_image, open_image
from jaxmodels.progress import progress

if TYPE_CHECKING:
    import av

VideoSource = str | os.PathLike[str] | bytes
# Each frame's start in seconds, and a function that converts it, since most frames are skipped.
_Frames = Iterator[tuple[float, Callable[[], Image.Image]]]

_USUAL_GIF_MILLISECONDS = 100


def load_video(
    source: VideoSource, choose: Callable[[list[float]], Collection[int]]
) -> Iterator[tuple[float, Image.Image]]:
    """Yields the time and picture of each frame that `choose` picks from all frames' times, one at a time."""
    with as_path(unwrapped(source)) as path, progress(f"Reading {path.name}", None, "frame") as bar:
        if not path.is_file():
            raise InputError(f"The video {path} does not exist. Check the path.")
        times = []
        for time, _ in _frames(path):
            times.append(time)
            bar.update()
        if not times:
            raise InputError(f"The video {path} has no frames. Give another file.")
        chosen = set(choose(times))
        bar.total = 2 * len(times)  # Each frame is read once for its time, and once for its picture.
        for index, (time, convert) in enumerate(_frames(path)):
            if index in chosen:
                yield time, load_image(convert())
            bar.update()


def _frames(path: Path) -> _Frames:
    with path.open("rb") as file:
        head = file.read(12)
    is_picture = b"GIF8" in head or b"WEBP" in head or path.suffix.lower() == ".png"
    return _picture_frames(path) if is_picture else _container_frames(path)


def _picture_frames(path: Path) -> _Frames:
    try:
        with open_image(path) as image:
            milliseconds = 0
            for frame in ImageSequence.Iterator(image):
                frame.load()
                yield milliseconds / 1000, frame.copy
                milliseconds += frame.info.get("duration") or _USUAL_GIF_MILLISECONDS
    except (OSError, SyntaxError, ValueError, IndexError, struct.error, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot decode the video {path}: {error}. Give a whole file.") from error


def _container_frames(path: Path) -> _Frames:
    import av  # Slow to import.

    from jaxmodels.inputs.container import opened, whole_frames

    try:
        with opened(path) as container:
            stream = container.streams.video[0]
            first_time = None
            pixels = stream.codec_context.width * stream.codec_context.height
            limits.require_within(limits.PIXELS, pixels, "pixels in a frame", path)
            for index, frame in enumerate(whole_frames(container, stream, f"The video {path}")):
                time = index / float(stream.average_rate or 24) if frame.time is None else frame.time
                if first_time is None:
                    first_time = time
                yield time - first_time, functools.partial(_upright_picture, frame)
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"Cannot decode the video {path}: {error}. Give an MP4, WebM or GIF file.") from error


def _upright_picture(frame: "av.VideoFrame") -> Image.Image:
    return frame.to_image().rotate(frame.rotation, expand=True)
