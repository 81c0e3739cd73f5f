"""Runs the towers over prepared media."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jax import Array

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import on_cpu
from jaxmodels.inference.programs import RowProgram
from jaxmodels.inputs.media import Media
from jaxmodels.models.language_model import LanguageModel
from jaxmodels.sharding import ONE_DEVICE, Devices


@functools.partial(RowProgram, static=1, donate=False)
def _encode(module: LanguageModel, _state: None, arrays: list[Array], _: None, kind: str) -> tuple[Array, None]:
    return module.encode(kind, *arrays), None


def soft_tokens(
    module: LanguageModel, media: Sequence[Media], devices: Devices = ONE_DEVICE, batch: int | None = None
) -> list[np.ndarray]:
    """Each input's soft tokens [frames, slots, D].

    Each device takes frames of one shape `batch` at a time and the rest singly, so a shape compiles at most twice.
    One frame is already work enough for a CPU.
    """
    fewest = devices.row_shards
    most = fewest * (batch or (1 if on_cpu() else 8))
    alike = defaultdict(list)
    for number, item in enumerate(media):
        for frame in zip(*item.arrays, strict=True):
            alike[item.kind, *(array.shape for array in frame)].append((number, frame))
    results: list[list[np.ndarray]] = [[] for _ in media]
    for (kind, *_), waiting in alike.items():
        while waiting:
            size = most if len(waiting) >= most else fewest
            (numbers, frames), waiting = zip(*waiting[:size], strict=True), waiting[size:]
            filled = frames + frames[-1:] * (size - len(frames))
            encoded, _ = _encode(devices, module, None, [*map(np.stack, zip(*filled, strict=True))], None, kind)
            for number, tokens in zip(numbers, encoded, strict=False):
                results[number].append(require_finite(tokens[: media[number].slots], f"{kind} features"))
    return [np.stack(frames) for frames in results]


def require_finite(values: np.ndarray, what: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise InputError(f"The model gave NaN or infinite {what}. Its weights are probably damaged: fetch them again.")
    return values
