"""The levels, scales and offsets inside GGUF's quantised blocks, which the gguf library keeps to itself."""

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
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    shifted = packed.reshape(len(packed), -1, 1, run) >> shifts
    return (shifted & (2**bits - 1)).reshape(len(packed), -1).view(np.int8)


def _times(factor: np.ndarray, integers: np.ndarray) -> np.ndarray:
    """The result is exact in float32, and would not be in float16."""
    return factor.astype(np.float32) * integers


def _no_offset(groups: int) -> Decoder:
    return lambda blocks: np.zeros((len(blocks), groups), np.int8)


def _five_bits(blocks: np.ndarray) -> np.ndarray:
    return _unpacked(blocks["low"], 4, 16) | (_unpacked(blocks["high"], 1, 1) << 4)


def _k_scales(blocks: np.ndarray) -> np.ndarray:
    """Returns the scales of Q4_K and Q5_K, which are stored in six bits."""
    import gguf  # Slow to import.

    scales, _ = gguf.quants.Q4_K.get_scale_min(blocks["scales"])
    return _times(blocks["d"], scales)


def _k_offsets(blocks: np.ndarray) -> np.ndarray:
    import gguf

    _, negated_offsets = gguf.quants.Q4_K.get_scale_min(blocks["scales"])
    return _times(-blocks["m"], negated_offsets)


def _looked_up(blocks: np.ndarray) -> np.ndarray:
    import gguf

    return np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[_unpacked(blocks["low"], 4, 16)]


def _six_bit_scales(blocks: np.ndarray, low_run: int, high_run: int) -> np.ndarray:
    low = _unpacked(blocks["low_scales"], 4, low_run)
    high = _unpacked(blocks["high_scales"], 2, high_run)
    return _times(blocks["d"], (low | (high << 4)) - 32)


FOUR_BIT = ("Q2_K", "Q4_0", "Q4_1", "Q4_K")
"""The types whose levels lie from 0 to 15."""

DECODERS = {
    "Q4_0": BlockType(
        _fields(d=1, low=16),
        lambda blocks: _unpacked(blocks["low"], 4, 16),
        lambda blocks: blocks["d"],
        lambda blocks: -8 * blocks["d"],
    ),
    "Q4_1": BlockType(
        _fields(d=1, m=1, low=16),
        lambda blocks: _unpacked(blocks["low"], 4, 16),
        lambda blocks: blocks["d"],
        lambda blocks: blocks["m"],
    ),
    "Q5_0": BlockType(
        _fields(d=1, high=4, low=16), lambda blocks: _five_bits(blocks) - 16, lambda blocks: blocks["d"], _no_offset(1)
    ),
    "Q5_1": BlockType(
        _fields(d=1, m=1, high=4, low=16), _five_bits, lambda blocks: blocks["d"], lambda blocks: blocks["m"]
    ),
    "Q8_0": BlockType(
        _fields(d=1, low=32), lambda blocks: blocks["low"].view(np.int8), lambda blocks: blocks["d"], _no_offset(1)
    ),
    "Q2_K": BlockType(
        _fields(scales=16, low=64, d=1, m=1),
        lambda blocks: _unpacked(blocks["low"], 2, 32),
        lambda blocks: _times(blocks["d"], blocks["scales"] & 15),
        lambda blocks: _times(-blocks["m"], blocks["scales"] >> 4),
    ),
    "Q3_K": BlockType(
        _fields(high=32, low=64, low_scales=8, high_scales=4, d=1),
        lambda blocks: (_unpacked(blocks["low"], 2, 32) | (_unpacked(blocks["high"], 1, 32) << 2)) - 4,
        lambda blocks: _six_bit_scales(blocks, 8, 4),
        _no_offset(16),
    ),
    "Q4_K": BlockType(
        _fields(d=1, m=1, scales=12, low=128), lambda blocks: _unpacked(blocks["low"], 4, 32), _k_scales, _k_offsets
    ),
    "Q5_K": BlockType(
        _fields(d=1, m=1, scales=12, high=32, low=128),
        lambda blocks: _unpacked(blocks["low"], 4, 32) | (_unpacked(blocks["high"], 1, 32) << 4),
        _k_scales,
        _k_offsets,
    ),
    "Q6_K": BlockType(
        _fields(low=128, high=64, scales=16, d=1),
        lambda blocks: (_unpacked(blocks["low"], 4, 64) | (_unpacked(blocks["high"], 2, 32) << 4)) - 32,
        lambda blocks: _times(blocks["d"], blocks["scales"].view(np.int8)),
        _no_offset(16),
    ),
    "IQ4_NL": BlockType(_fields(d=1, low=16), _looked_up, lambda blocks: blocks["d"], _no_offset(1)),
    "IQ4_XS": BlockType(
        _fields(d=1, high_scales=2, low_scales=4, low=128),
        _looked_up,
        lambda blocks: _six_bit_scales(blocks, 1, 1),
        _no_offset(8),
    ),
}

# The bits of a level in each type that is written. Those without an offset hold levels on both sides of zero.
_BITS = {"Q4_0": 4, "Q4_1": 4, "Q5_0": 5, "Q5_1": 5, "Q8_0": 8}


def quantize(floats: np.ndarray, block_type: str) -> np.ndarray:
    """Returns the bytes of llama.cpp's plain rounding, whose levels span each block."""
    import gguf

    return gguf.quantize(floats, gguf.GGMLQuantizationType[block_type])


def dequantize(encoded: np.ndarray, block_type: str) -> np.ndarray:
    import gguf

    return gguf.dequantize(encoded, gguf.GGMLQuantizationType[block_type])


def encode(floats: np.ndarray, block_type: str, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Returns the bytes of blocks [N, 32], rounded with this scale [N, 1], and this offset if the type has one."""
    bits = _BITS[block_type]
    blocks = np.zeros(len(floats), DECODERS[block_type].fields)
    blocks["d"] = scale
    zero_level = 2 ** (bits - 1)
    if "m" in (blocks.dtype.names or ()):
        blocks["m"] = offset
        floats = floats - blocks["m"]
        zero_level = 0
    steps = np.divide(floats, blocks["d"], out=np.zeros_like(floats), where=blocks["d"] != 0)
    levels = (np.rint(np.nan_to_num(steps)) + zero_level).clip(0, 2**bits - 1).astype(np.uint8)
    if bits == 8:
        blocks["low"] = levels ^ 128  # Two's complement.
    else:
        blocks["low"] = (levels[:, :16] & 15) | (levels[:, 16:] << 4)
    if bits == 5:
        blocks["high"] = np.packbits(levels >> 4, axis=1, bitorder="little")
    return blocks.view(np.uint8).reshape(len(floats), -1)
