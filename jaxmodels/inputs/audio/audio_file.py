"""Decodes a sound file whole, or refuses it.

libsndfile decodes the formats that it knows, and FFmpeg the rest. FFmpeg could decode them all, but its MP3, Vorbis and
Opus samples differ from libsndfile's, on which runs resume. Both would read a cut file short without an error.
"""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError

_UNSTATED_LENGTH = 2**63 - 1
"""libsndfile's count of frames for a FLAC file that was written to a pipe."""
_UNRECOGNISED_FORMAT = 1
"""libsndfile's error code."""
_BLOCK_FRAMES = 1 << 16
_FFMPEG_FORMATS = "mov,matroska,aac,amr,asf"
"""What phones and browsers record."""

_LOGGED_SIZE = re.compile(r"^ *(?:RIFF|riff|Riff size|data|SSND|Data Size) *: (\d+)(?: \(should be (\d+)\))?$", re.M)
_PLACEHOLDER_BYTES = 10**9
"""A program that writes to a pipe cannot go back to fill in the size, so it states 2 or 4 GB."""
_HEADER_BYTES = 64
"""Some programs count the header in the size of the samples."""
_OGG_HEADER_BYTES = 27


def too_long(label: str, seconds: str, limit: float) -> InputError:
    cure = "Split it into shorter clips"
    if limit < 60:
        cure += ", or use `transcribe`, which does that"
    return InputError(f"{label} lasts {seconds} s and the limit is {limit:g} s. {cure}.")


class _Block(NamedTuple):
    samples: np.ndarray
    """[frames, channels]"""
    rate: int
    stated_frames: int = 0
    """The length of the whole clip, if its header gives that."""


def read_samples(path: Path, name: str, limit_seconds: float) -> tuple[np.ndarray, int]:
    """Returns the samples [frames, 1], mixed to mono as they are read, and their rate."""
    label = f"The clip {name}"
    if not path.is_file():
        raise InputError(f"{label} does not exist. Check the path.")
    limit_samples = max(limits.CLIP_SAMPLES, int(limit_seconds) * limits.SAMPLES_PER_SECOND)
    mono = []
    frames_read = 0
    for samples, rate, stated_frames in _blocks(path, name):
        frames_read += len(samples)
        # Hours of sound are refused from the header, or else as they are read.
        frames = max(stated_frames, frames_read)
        seconds = frames / rate
        if seconds > 2 * limit_seconds:
            raise too_long(label, f"{seconds:.2f}" if stated_frames else f"over {seconds:.2f}", limit_seconds)
        limits.require_within(limit_samples, frames * samples.shape[1], "samples", label)
        mono.append(samples.mean(axis=1, keepdims=True))
    if not mono:
        raise InputError(f"{label} holds no sound. Record or export it again.")
    return np.concatenate(mono), rate


def _blocks(path: Path, name: str) -> Iterator[_Block]:
    import soundfile  # Slow to import.

    try:
        yield from _libsndfile_blocks(path, name)
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        if getattr(error, "code", None) != _UNRECOGNISED_FORMAT:
            raise _undecodable(name, getattr(error, "error_string", error)) from error
        yield from _ffmpeg_blocks(path, name)


def _undecodable(name: str, cause: object) -> InputError:
    cause = str(cause).rstrip(".")
    return InputError(f"Cannot decode the clip {name}: {cause}. Give a whole WAV, FLAC, Ogg, MP3, M4A or WebM file.")


def _libsndfile_blocks(path: Path, name: str) -> Iterator[_Block]:
    import soundfile  # Slow to import.

    class SequentialFile(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Stops soundfile from seeking after each read.

            A seek fails in a file of unstated length, and makes the MP3 decoder lose the bits that frames share.
            """
            return False

    is_mp3 = soundfile.info(path).format == "MP3"
    with _UnsizedMp3(path) as mp3, SequentialFile(mp3 if is_mp3 else path) as file:
        stated_frames = 0 if file.frames == _UNSTATED_LENGTH else file.frames
        # An empty block lets the caller refuse a long clip before any of it is decoded.
        yield _Block(np.zeros((0, file.channels), np.float32), file.samplerate, stated_frames)
        if file.format == "OGG" and _is_chained_ogg(path):
            raise InputError(
                f"The clip {name} is several Ogg streams, one after another, of which only the first can be read. "
                "Convert it to one, as with `ffmpeg -i CLIP out.flac`."
            )
        frames_read = 0
        while True:
            samples = file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)
            if not len(samples):
                break
            frames_read += len(samples)
            yield _Block(samples, file.samplerate, stated_frames)
        if frames_read < stated_frames or _ends_early(path, file.format, file.extra_info):
            seconds = frames_read / file.samplerate
            raise InputError(f"The clip {name} is cut short after {seconds:.2f} s. Copy or export it again.")


def _ffmpeg_blocks(path: Path, name: str) -> Iterator[_Block]:
    import av  # Slow to import.

    from jaxmodels.inputs.container import opened, whole_frames

    try:
        with opened(path, format_whitelist=_FFMPEG_FORMATS) as container:
            if not container.streams.audio:
                return
            to_floats = av.AudioResampler("fltp")
            for stored in whole_frames(container, container.streams.audio[0], f"The clip {name}"):
                for frame in to_floats.resample(stored):
                    yield _Block(frame.to_ndarray().T, frame.sample_rate)
    except InputError:
        raise
    except (av.FFmpegError, ValueError) as error:
        raise _undecodable(name, getattr(error, "strerror", error)) from error


class _UnsizedMp3(io.FileIO):
    """Makes mpg123, which is libsndfile's decoder, count the frames of an MP3 that states no length.

    Given the file's size, mpg123 guesses the length from the first frame's bit rate, and libsndfile reads no further
    than the guess. So only libsndfile, which asks first, is told the size.
    """

    _size_was_asked = False

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (offset, whence) == (0, os.SEEK_END):
            if self._size_was_asked:
                return super().seek(0)
            self._size_was_asked = True
        return super().seek(offset, whence)


def _ends_early(path: Path, file_format: str, log: str) -> bool:
    """Detects a cut WAV, AIFF, AU, W64 or Ogg file, whose length libsndfile gives as that of what is left.

    FFmpeg is no help: it does the same for WAV, W64 and Ogg.
    """
    if file_format == "OGG":
        return _ends_inside_an_ogg_page(path)
    # libsndfile compares the header's sizes with the file's, and tells the result only in its log.
    sizes = _LOGGED_SIZE.findall(log)
    if not sizes:
        return False
    # The samples' size comes after the whole file's, unless long tags have filled the log. W64 checks only the first.
    stated, actual = sizes[0] if file_format == "W64" else sizes[-1]
    return bool(actual) and int(actual) + _HEADER_BYTES < int(stated) < _PLACEHOLDER_BYTES


def _is_chained_ogg(path: Path) -> bool:
    """Tells whether a stream's first page, which has the flag 2, follows an ordinary page."""
    content = path.read_bytes()
    return content.rfind(b"OggS\0\2") > content.find(b"OggS\0\0") >= 0


def _ends_inside_an_ogg_page(path: Path) -> bool:
    """An Ogg file states no length. A page's header ends with its count of segments, whose sizes follow."""
    content = path.read_bytes()
    page = content[content.rfind(b"OggS") :]
    if len(page) < _OGG_HEADER_BYTES:
        return True
    segment_count = page[_OGG_HEADER_BYTES - 1]
    body = page[_OGG_HEADER_BYTES:]
    return len(body) < segment_count + sum(body[:segment_count])
