"""Stochastic rounding, for weights that fine-tuning has moved a little way off the bfloat16 values of their base.

Rounding such a weight to the nearest value takes it back to the base. Rounding it up or down by chance, with odds that
follow its distance from each, keeps the change on average. The chances come from a hash of each value's place, so
the result is the same however the variable is read.
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from jaxmodels.formats.tensor import BFLOAT16, Shape

_DROPPED_BITS = {BFLOAT16: 16, np.dtype(np.float16): 13}


def is_narrow(dtype: np.dtype) -> bool:
    return np.dtype(dtype) in _DROPPED_BITS


def fits_bfloat16(values: np.ndarray) -> bool:
    return np.array_equal(values.astype(BFLOAT16).astype(values.dtype), values)


def rounded(values: np.ndarray, dtype: np.dtype, name: str, shape: Shape, spans: Sequence[range]) -> np.ndarray:
    """Rounds float32 values, which are these `spans` of the variable of this name and shape."""
    if not is_narrow(dtype):
        return values.astype(dtype)
    dropped = _DROPPED_BITS[np.dtype(dtype)]
    noise = _noise(name, shape, spans) >> np.uint32(32 - dropped)
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32) + noise
    truncated = (bits >> np.uint32(dropped)) << np.uint32(dropped)
    return truncated.view(np.float32).astype(dtype).reshape(values.shape)


def _noise(name: str, shape: Shape, spans: Sequence[range]) -> np.ndarray:
    """Returns MurmurHash3's finaliser of each value's flat index."""
    state = np.full((1,) * max(len(shape), 1), zlib.crc32(name.encode()), np.uint32)
    for axis, span in enumerate(spans):
        steps = np.arange(span.start, span.stop, dtype=np.uint64) * math.prod(shape[axis + 1 :])
        trailing_axes = (1,) * (len(shape) - axis - 1)
        state = state + steps.astype(np.uint32).reshape(-1, *trailing_axes)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state ^= state >> np.uint32(shift)
        state *= np.uint32(factor)
    return state
