"""Decodes a stream of a container such as MP4 whole, or refuses it: FFmpeg alone would read a cut file short."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np

from jaxmodels.errors import InputError

_SLACK_SECONDS = 0.5
"""Whole files state a little more than their packets last, through rounding and the delay of sound codecs."""


@contextlib.contextmanager
def opened(path: Path, **options: str) -> Iterator[av.container.InputContainer]:
    # An open file, and no protocols: a playlist must not make FFmpeg fetch anything else.
    with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none", **options}) as container:
        yield container


def whole_frames(
    container: av.container.InputContainer, stream: av.AudioStream | av.VideoStream, label: str
) -> Iterator[Any]:
    """Yields the stream's frames, and then tells a truncated file by its last packet and its duration."""
    end = 0.0
    torn = False
    times = []
    # All streams count, since sound may outlast the picture.
    for packet in container.demux():
        if packet.size:
            torn = packet.is_corrupt
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream_index == stream.index:
            for frame in stream.decode(packet):
                times.append(frame.time or 0)
                yield frame
    # Other containers' durations are FFmpeg's estimates, or placeholders.
    stated = 0.0
    if "matroska" in container.format.name:
        stated = (container.duration or 0) / 1e6
    elif "mp4" in container.format.name and stream.duration and stream.time_base:
        stated = float(stream.duration * stream.time_base)
    # The last frame may not say how long it is shown.
    longest_frame = np.diff(times).max(initial=0)
    if torn or end + longest_frame + _SLACK_SECONDS < stated:
        raise InputError(f"{label} is cut short after {end:.2f} s. Copy or export it again.")
