"""Decodes a sound file whole, or refuses it: libsndfile alone would read a cut file short without a word."""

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
_PLACEHOLDER_BYTES = 10**9
"""A program that writes to a pipe cannot go back to fill in the size, so it states 2 or 4 GB."""
_HEADER_BYTES = 64
"""Some programs count the header in the size of the samples."""
_BLOCK_FRAMES = 1 << 16
# What phones and browsers record, by FFmpeg's names.
_CONTAINERS = "mov,matroska,aac,amr,asf"
_UNRECOGNISED_FORMAT = 1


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
    frames = 0
    for samples, rate, stated in _blocks(path, name):
        frames += len(samples)
        # Hours of sound are refused from the header, or else as they are read.
        if (seconds := max(stated, frames) / rate) > 2 * limit_seconds:
            raise too_long(label, f"{'' if stated else 'over '}{seconds:.2f}", limit_seconds)
        limits.require_within(limit_samples, max(stated, frames) * samples.shape[1], "samples", label)
        mono.append(samples.mean(axis=1, keepdims=True))
    if not mono:
        raise InputError(f"{label} holds no sound. Record or export it again.")
    return np.concatenate(mono), rate


def _blocks(path: Path, name: str) -> Iterator[_Block]:
    import soundfile

    try:
        yield from _sound_file_blocks(path, name)
    except (soundfile.SoundFileError, OSError, TypeError) as error:
        if getattr(error, "code", None) != _UNRECOGNISED_FORMAT:
            raise _undecodable(name, getattr(error, "error_string", error)) from error
        yield from _container_blocks(path, name)


def _undecodable(name: str, cause: object) -> InputError:
    cause = str(cause).rstrip(".")
    return InputError(f"Cannot decode the clip {name}: {cause}. Give a whole WAV, FLAC, Ogg, MP3, M4A or WebM file.")


def _sound_file_blocks(path: Path, name: str) -> Iterator[_Block]:
    import soundfile

    class Stream(soundfile.SoundFile):
        def seekable(self) -> bool:
            """Stops soundfile from seeking after each read, which fails in a FLAC file that states no length."""
            return False

    with _UnsizedMp3(path) as mp3, Stream(mp3 if soundfile.info(path).format == "MP3" else path) as file:
        stated = 0 if file.frames == _UNSTATED_LENGTH else file.frames
        yield _Block(np.zeros((0, file.channels), np.float32), file.samplerate, stated)
        frames = 0
        while len(samples := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
            frames += len(samples)
            yield _Block(samples, file.samplerate, stated)
        torn = file.format == "OGG" and _ends_inside_an_ogg_page(path)
        if torn or frames < stated or _is_smaller_than_stated(file.extra_info, file.format):
            seconds = frames / file.samplerate
            raise InputError(f"The clip {name} is cut short after {seconds:.2f} s. Copy or export it again.")


def _container_blocks(path: Path, name: str) -> Iterator[_Block]:
    import av

    from jaxmodels.inputs.container import opened, whole_frames

    try:
        with opened(path, format_whitelist=_CONTAINERS) as container:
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
    """Makes the decoder count the frames of an MP3 that states no length.

    Given the file's size, it guesses the length from the first frame's bit rate, and reads no further than its guess.
    So only libsndfile, which asks first, is told the size.
    """

    _asked = False

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (offset, whence) == (0, os.SEEK_END):
            whence = os.SEEK_SET if self._asked else whence
            self._asked = True
        return super().seek(offset, whence)


def _is_smaller_than_stated(log: str, form: str) -> bool:
    """Detects a truncated WAV or its kin. libsndfile gives the length that is left, and only its log tells more."""
    sizes = re.findall(r"^ *(?:RIFF|riff|Riff size|data|SSND|Data Size) *: (\d+)(?: \(should be (\d+)\))?$", log, re.M)
    # The samples' size comes after the whole file's, unless long tags have filled the log. W64 checks only the first.
    stated, found = sizes[0 if form == "W64" else -1] if sizes else ("", "")
    return bool(found) and int(found) + _HEADER_BYTES < int(stated) < _PLACEHOLDER_BYTES


def _ends_inside_an_ogg_page(path: Path) -> bool:
    """Detects a truncated Ogg file, which states no length. A page is a 27-byte header, a table and its segments."""
    data = path.read_bytes()
    page = data[data.rfind(b"OggS") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
