"""Runs the towers over prepared media."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import on_cpu
from jaxmodels.inputs.media import Media
from jaxmodels.models.language_model import LanguageModel


@functools.partial(jax.jit, static_argnums=1)
def _encode(module: LanguageModel, kind: str, *arrays: Array) -> Array:
    return module.encode(kind, *arrays)


def soft_tokens(module: LanguageModel, media: Sequence[Media], batch: int | None = None) -> list[np.ndarray]:
    """Each input's soft tokens [frames, slots, D].

    Frames of one shape run `batch` at a time and the rest singly, so a shape compiles at most twice.
    One frame is already work enough for a CPU.
    """
    batch = batch or (1 if on_cpu() else 8)
    alike = defaultdict(list)
    for number, item in enumerate(media):
        for frame in zip(*item.arrays, strict=True):
            alike[item.kind, *(array.shape for array in frame)].append((number, frame))
    results: list[list[np.ndarray]] = [[] for _ in media]
    for (kind, *_), waiting in alike.items():
        while waiting:
            size = batch if len(waiting) >= batch else 1
            (numbers, frames), waiting = zip(*waiting[:size], strict=True), waiting[size:]
            encoded = np.asarray(_encode(module, kind, *map(np.stack, zip(*frames, strict=True))))
            for number, tokens in zip(numbers, encoded, strict=True):
                results[number].append(require_finite(tokens[: media[number].slots], f"{kind} features"))
    return [np.stack(frames) for frames in results]


def require_finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(f"The model gave NaN or infinite {what}. Its weights are probably damaged: fetch them again.")
    return values
