"""The levels, scales and offsets inside GGUF's quantised blocks, which the gguf library gives only multiplied out."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Decoder = Callable[[np.ndarray], np.ndarray]
"""Takes an array of blocks, and returns a row for each."""


class BlockType(NamedTuple):
    fields: np.dtype
    levels: Decoder
    scale: Decoder
    offset: Decoder


def _fields(**sizes: int) -> np.dtype:
    """Describes a block. `d` and `m` are float16 factors for the scales and the offsets, and the rest are bytes."""
    return np.dtype([(name, "<f2" if name in "dm" else "u1", (size,)) for name, size in sizes.items()])


def _unpacked(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes holds that many numbers in its lowest bits, as many more in the next bits, and so on."""
    shifted = packed.reshape(len(packed), -1, 1, run) >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (shifted & 2**bits - 1).reshape(len(packed), -1).view(np.int8)


def _times(factor: np.ndarray, integers: np.ndarray) -> np.ndarray:
    """The product is exact in float32, and would not be in float16."""
    return factor.astype(np.float32) * integers


def _no_offset(groups: int) -> Decoder:
    return lambda blocks: np.zeros((len(blocks), groups), np.int8)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    return _unpacked(blocks["low"], 4, 16) | _unpacked(blocks["high"], 1, 1) << 4


def _k_factors(blocks: np.ndarray, which: int) -> np.ndarray:
    """Returns the 6-bit scales (0) or negated offsets (1) of Q4_K and Q5_K."""
    import gguf

    return gguf.quants.Q4_K.get_scale_min(blocks["scales"])[which]


def _looked_up(blocks: np.ndarray) -> np.ndarray:
    import gguf

    return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[_unpacked(blocks["low"], 4, 16)]


def _six_bit_scales(blocks: np.ndarray, low_run: int, high_run: int) -> np.ndarray:
    low = _unpacked(blocks["low_scales"], 4, low_run)
    high = _unpacked(blocks["high_scales"], 2, high_run)
    return _times(blocks["d"], (low | high << 4) - 32)


_K_RANGES = (lambda b: _times(b["d"], _k_factors(b, 0)), lambda b: _times(-b["m"], _k_factors(b, 1)))

FOUR_BIT = ("Q2_K", "Q4_0", "Q4_1", "Q4_K")
"""The types whose levels lie from 0 to 15."""

DECODERS = {
    "Q4_0": BlockType(
        _fields(d=1, low=16), lambda b: _unpacked(b["low"], 4, 16), lambda b: b["d"], lambda b: -8 * b["d"]
    ),
    "Q4_1": BlockType(
        _fields(d=1, m=1, low=16), lambda b: _unpacked(b["low"], 4, 16), lambda b: b["d"], lambda b: b["m"]
    ),
    "Q5_0": BlockType(_fields(d=1, high=4, low=16), lambda b: _five_bits(b) - 16, lambda b: b["d"], _no_offset(1)),
    "Q5_1": BlockType(_fields(d=1, m=1, high=4, low=16), _five_bits, lambda b: b["d"], lambda b: b["m"]),
    "Q8_0": BlockType(_fields(d=1, low=32), lambda b: b["low"].view(np.int8), lambda b: b["d"], _no_offset(1)),
    "Q2_K": BlockType(
        _fields(scales=16, low=64, d=1, m=1),
        lambda b: _unpacked(b["low"], 2, 32),
        lambda b: _times(b["d"], b["scales"] & 15),
        lambda b: _times(-b["m"], b["scales"] >> 4),
    ),
    "Q3_K": BlockType(
        _fields(high=32, low=64, low_scales=8, high_scales=4, d=1),
        lambda b: (_unpacked(b["low"], 2, 32) | _unpacked(b["high"], 1, 32) << 2) - 4,
        lambda b: _six_bit_scales(b, 8, 4),
        _no_offset(16),
    ),
    "Q4_K": BlockType(_fields(d=1, m=1, scales=12, low=128), lambda b: _unpacked(b["low"], 4, 32), *_K_RANGES),
    "Q5_K": BlockType(
        _fields(d=1, m=1, scales=12, high=32, low=128),
        lambda b: _unpacked(b["low"], 4, 32) | _unpacked(b["high"], 1, 32) << 4,
        *_K_RANGES,
    ),
    "Q6_K": BlockType(
        _fields(low=128, high=64, scales=16, d=1),
        lambda b: (_unpacked(b["low"], 4, 64) | _unpacked(b["high"], 2, 32) << 4) - 32,
        lambda b: _times(b["d"], b["scales"].view(np.int8)),
        _no_offset(16),
    ),
    "IQ4_NL": BlockType(_fields(d=1, low=16), _looked_up, lambda b: b["d"], _no_offset(1)),
    "IQ4_XS": BlockType(
        _fields(d=1, high_scales=2, low_scales=4, low=128),
        _looked_up,
        lambda b: _six_bit_scales(b, 1, 1),
        _no_offset(8),
    ),
}
