"""Loads any clip as mono samples at a model's rate."""

import itertools
import os
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inputs.audio import audio_file
from jaxmodels.inputs.embedded import as_path, name_of, unwrapped

AudioSource = str | os.PathLike[str] | bytes | tuple[np.ndarray, int]

_MAX_AMPLITUDE = 8
"""Lossy codecs, filters and mixing overshoot 1 a little. Integers cast to floats overshoot it by far more."""
_PAUSE_SECONDS = 0.4
"""Longer than the silences inside words."""


def load_audio(source: AudioSource, rate: int, shortest: int, longest: int) -> np.ndarray:
    """Takes a path, bytes or (samples, rate), and gives between `shortest` and `longest` float32 samples in -1..1."""
    import soxr  # Slow to import.

    source = unwrapped(source)
    if isinstance(source, str | os.PathLike | bytes):
        label = f"The clip {name_of(source)}"
        with as_path(source) as path:
            samples, source_rate = audio_file.read_samples(path, name_of(source), longest / rate)
    else:
        label = "An audio array"
        samples, source_rate = _from_array(source)
    if not np.isfinite(samples).all():
        raise InputError(f"{label} holds NaN or infinite samples. Export it again.")
    peak = np.abs(samples).max(initial=0)
    if peak > _MAX_AMPLITUDE:
        raise InputError(
            f"{label} holds floats that reach {peak:g}, where full scale is 1. "
            "Scale them to -1..1: divide by 32768 if they were 16-bit integers."
        )
    mono = samples.mean(axis=1, dtype=np.float32)
    if source_rate != rate and len(mono):
        mono = soxr.resample(mono, source_rate, rate)
    if len(mono) < shortest:
        raise InputError(f"{label} lasts {len(mono) / rate:.3f} s. Give at least {shortest / rate:.3f} s of sound.")
    if len(mono) > longest:
        raise audio_file.too_long(label, f"{len(mono) / rate:.2f}", longest / rate)
    return mono


def split_at_pauses(samples: np.ndarray, rate: int, longest: int) -> list[slice]:
    """Cuts a recording into clips of at most `longest` samples, each in the quietest place of its second half."""
    starts = [0]
    width = int(_PAUSE_SECONDS * rate)
    while len(samples) - starts[-1] > longest:
        # The last clip keeps at least a second, since a model invents words for a scrap of sound.
        first = starts[-1] + longest // 2
        last = min(starts[-1] + longest, len(samples) - rate)
        energy = np.cumsum(np.square(samples[first:last], dtype=np.float64))
        quietest = int(np.argmin(energy[width:] - energy[:-width]))
        starts.append(first + quietest + width // 2)
    return [slice(start, end) for start, end in itertools.pairwise([*starts, len(samples)])]


def _from_array(source: Any) -> tuple[np.ndarray, int]:
    if not (
        isinstance(source, tuple)
        and len(source) == 2
        and isinstance(source[1], int | float | np.number)
        and source[1] > 0
    ):
        raise InputError("Audio must be a path, or a pair (samples, sampling rate).")
    samples = np.asarray(source[0])
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or not 1 <= samples.shape[1] <= 8:
        raise InputError(f"An audio array has shape {samples.shape}. Give [samples] or [samples, channels].")
    if samples.dtype == np.int32 and samples.any() and samples.min() >= -32768 and samples.max() <= 32767:
        raise InputError("An audio array is int32 with only 16-bit values, which is silence. Give it as int16.")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    elif samples.dtype.kind != "f":
        raise InputError(f"An audio array is {samples.dtype}. Give int16, int32, or floats in -1..1.")
    return samples.astype(np.float32), int(source[1])
