"""MLX's affine quantisation. Its files are safetensors in which a weight is packed, beside its scales and biases.

A row is one little-endian stream of `bits`-wide levels, and each run of `group` levels has a scale and a bias.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import Groups, LazyTensor, QuantizedTensor

BITS = (2, 3, 4, 5, 6, 8)
GROUPS = (32, 64, 128)
NOT_AFFINE = "Only MLX's affine mode is supported: use a -bf16, -8bit or -4bit export."


def companions(name: str) -> tuple[str, str]:
    """Returns the names of a packed weight's scales and biases."""
    module = name.removesuffix(".weight")
    return f"{module}.scales", f"{module}.biases"


def unpack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks words into a flat array of levels. Eight levels fill `bits` bytes, which fit one 64-bit integer."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    if bits == 8:
        return octets.ravel()
    wide = np.pad(octets, ((0, 0), (0, 8 - bits))).view("<u8")
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    return ((wide >> shifts) & (2**bits - 1)).astype(np.uint8).ravel()


def pack_bits(levels: np.ndarray, bits: int) -> np.ndarray:
    shifts = np.arange(0, 8 * bits, bits, dtype=np.uint64)
    wide = (levels.reshape(-1, 8).astype(np.uint64) << shifts).sum(axis=1)
    octets = wide.astype("<u8").view(np.uint8).reshape(-1, 8)
    return octets[:, :bits].flatten().view("<u4")


def unpacked(name: str, words: LazyTensor, scales: LazyTensor, biases: LazyTensor, inputs: int) -> LazyTensor:
    """Presents a packed weight as float32. Its count of `inputs` gives the bits and the group size."""
    shapes_agree = len(scales.shape) > 1 and scales.shape == biases.shape and scales.shape[:-1] == words.shape[:-1]
    if not shapes_agree or 32 * words.shape[-1] / inputs not in BITS or inputs / scales.shape[-1] not in GROUPS:
        raise InputError(
            f"{words.file}: {name} is packed as {list(words.shape)} with scales {list(scales.shape)}, which cannot be "
            f"{inputs} inputs at 2 to 8 bits. Check that the files are whole and the config is this model's."
        )

    shape = (*words.shape[:-1], inputs)
    bits = 32 * words.shape[-1] // inputs

    def read_levels(start: int, stop: int) -> np.ndarray:
        return unpack_bits(words.read_rows(start, stop), bits).reshape(stop - start, -1)

    def read_rows(start: int, stop: int) -> np.ndarray:
        scale = scales.read_rows(start, stop).reshape(-1, 1).astype(np.float32)
        bias = biases.read_rows(start, stop).reshape(-1, 1).astype(np.float32)
        return (read_levels(start, stop).reshape(len(scale), -1) * scale + bias).reshape(stop - start, -1)

    groups = Groups(LazyTensor(shape, np.dtype(np.uint8), words.file, read_levels), scales, biases)
    return QuantizedTensor(shape, np.dtype(np.float32), words.file, read_rows, groups, bits <= 4)


def packed(name: str, weight: LazyTensor, bits: int, group: int) -> dict[str, LazyTensor]:
    """Quantises a weight into MLX's three tensors: the packed levels, the scales and the biases."""
    *rows, inputs = weight.shape
    if inputs % group:
        cure = "Leave out --bits" if inputs % min(GROUPS) else "Give a smaller one"
        raise InputError(f"{name} has {inputs} inputs, which do not divide into groups of {group}. {cure}.")
    scales_name, biases_name = companions(name)
    unread: dict[str, np.ndarray] = {}

    def read_rows(piece: str, start: int, stop: int) -> np.ndarray:
        # The three pieces are made together, and a piece is let go once it has been read.
        if piece not in unread:
            arrays = _quantize(weight.read().reshape(-1, group), bits)
            unread.update(zip((name, scales_name, biases_name), arrays, strict=True))
        return unread.pop(piece).reshape(rows[0], -1)[start:stop]

    def lazy(piece: str, columns: int, dtype: np.dtype) -> LazyTensor:
        return LazyTensor((*rows, columns), dtype, weight.file, functools.partial(read_rows, piece))

    return {
        name: lazy(name, inputs * bits // 32, np.dtype(np.uint32)),
        scales_name: lazy(scales_name, inputs // group, weight.dtype),
        biases_name: lazy(biases_name, inputs // group, weight.dtype),
    }


def _quantize(groups: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Quantises as MLX does. Level 0 is the extreme of larger magnitude, and the step makes zero a level."""
    values = groups.astype(np.float32)
    top = 2**bits - 1
    low = values.min(axis=1, keepdims=True)
    high = values.max(axis=1, keepdims=True)
    edge = np.where(abs(low) > abs(high), low, high)
    sign = np.where(abs(low) > abs(high), 1, -1)
    step = (sign * np.maximum((high - low) / top, 1e-7)).astype(np.float32)
    zero = np.rint(edge / step)
    step = np.divide(edge, zero, out=step, where=zero != 0)
    edge = np.where(zero != 0, edge, 0)
    levels = np.rint((values - edge) / step).clip(0, top)
    return pack_bits(levels, bits), step.astype(groups.dtype), edge.astype(groups.dtype)


class Quantization(NamedTuple):
    """The settings with which the projections of stacked blocks are quantised."""

    bits: int
    group_size: int
