"""Any clip as mono samples at a model's rate."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError

AudioSource = str | os.PathLike[str] | tuple[np.ndarray, int]


def load_audio(source: AudioSource, rate: int, shortest: int, longest: int) -> np.ndarray:
    """Takes a path or (samples, rate), and gives between `shortest` and `longest` float32 samples in -1..1."""
    import soxr

    if isinstance(source, str | os.PathLike):
        label = f"The clip {source}"
        samples, source_rate = _decode(Path(source), longest / rate)
    else:
        label = "An audio array"
        samples, source_rate = _from_array(source)
    if not np.isfinite(samples).all():
        raise InputError(f"{label} holds NaN or infinite samples. Export it again.")
    mono = samples.mean(axis=1, dtype=np.float32)
    if source_rate != rate and len(mono):
        mono = soxr.resample(mono, source_rate, rate)
    if len(mono) < shortest:
        raise InputError(f"{label} lasts {len(mono) / rate:.3f} s. Give at least {shortest / rate:.3f} s of sound.")
    if len(mono) > longest:
        raise _too_long(label, len(mono) / rate, longest / rate)
    return mono


def _too_long(label: str, seconds: float, limit: float) -> InputError:
    return InputError(
        f"{label} lasts {seconds:.2f} s and the model's limit is {limit:g} s. Split it into shorter clips."
    )


def _decode(path: Path, limit_seconds: float) -> tuple[np.ndarray, int]:
    import soundfile

    if not path.is_file():
        raise InputError(f"The clip {path} does not exist. Check the path.")
    try:
        with soundfile.SoundFile(path) as file:
            # Hours of sound are refused from the header. Compressed formats only estimate it, hence the margin.
            if file.frames / file.samplerate > 2 * limit_seconds:
                raise _too_long(f"The clip {path}", file.frames / file.samplerate, limit_seconds)
            limits.require_within(limits.CLIP_SAMPLES, file.frames * file.channels, "samples", path)
            return file.read(dtype="float32", always_2d=True), file.samplerate
    except (soundfile.SoundFileError, TypeError) as error:
        raise InputError(f"Cannot decode the clip {path}: {error} Give a WAV, FLAC, Ogg or MP3 file.") from error


def _from_array(source: Any) -> tuple[np.ndarray, int]:
    if not (
        isinstance(source, tuple)
        and len(source) == 2
        and isinstance(source[1], int | float | np.number)
        and source[1] > 0
    ):
        raise InputError("Audio must be a path, or a pair (samples, sampling rate).")
    samples = np.asarray(source[0])
    samples = samples[:, None] if samples.ndim == 1 else samples
    if samples.ndim != 2 or not 1 <= samples.shape[1] <= 8:
        raise InputError(f"An audio array has shape {samples.shape}. Give [samples] or [samples, channels].")
    if samples.dtype in (np.int16, np.int32):
        samples = samples / -float(np.iinfo(samples.dtype).min)
    elif samples.dtype.kind != "f":
        raise InputError(f"An audio array is {samples.dtype}. Give int16, int32, or floats in -1..1.")
    return samples.astype(np.float32), int(source[1])
