"""Chooses the levels of a GGUF tensor's blocks: those that it has already, or those that spare its important inputs.

What is known of a weight is spread over the weight's shape, and then laid out for the file as the weight itself is. So
it follows every transposition, split and permutation of its family, and no code here knows of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.grouped import grouped_weight
from jaxmodels.checkpoint.read.quantized import stored_type
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, Region, VariableSource, spans_of
from jaxmodels.formats import gguf_blocks
from jaxmodels.formats.gguf import BLOCK_SIZE
from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.projection.weight_types import Int4Weight, array_names
from jaxmodels.layers.specs import LORA_A

FITTED_TYPES = ("Q4_0", "Q4_1")
"""The types whose levels the inputs' importance chooses."""
# Where a Q4_0 fit may first put a block's largest value. Past -8 it is clipped, for a finer step between the others.
_EXTREME_LEVELS = (-7.1, -7.4, -7.7, -8.0, -8.3, -8.6, -8.9)


class Spread:
    """Repeats each value of a source, such as a group's scale, over the entries of a weight that share it."""

    dtype = FLOAT32

    def __init__(self, source: VariableSource, shape: Shape) -> None:
        self._source = source
        self.shape = shape

    @classmethod
    def constant(cls, value: float, shape: Shape) -> "Spread":
        return cls(ArraySource(np.full((1,) * len(shape), value, FLOAT32)), shape)

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        sizes = zip(spans, self.shape, self._source.shape, strict=True)
        places = [np.arange(span.start, span.stop) * few // many for span, many, few in sizes]
        source_region = tuple(slice(place[0], place[-1] + 1) for place in places)
        values = self._source.read(self._source.dtype, source_region).astype(dtype)
        for axis, place in enumerate(places):
            if values.shape[axis] not in (1, len(place)):
                values = values.take(place - place[0], axis)
        return np.broadcast_to(values, tuple(map(len, spans)))


class PackedRanges(NamedTuple):
    """The scales and offsets of the weights that are stored in few bits, by variable."""

    scales: dict[str, VariableSource]
    offsets: dict[str, VariableSource]


def packed_ranges(checkpoint: Checkpoint) -> PackedRanges:
    """Leaves out a weight with an adapter, since its old levels would round the adapter's change away."""
    stored = checkpoint.variables(["decoder"])
    ranges = PackedRanges({}, {})
    for name, variable in stored.items():
        link = variable.links[0]
        if len(link.piece_shape) < 2 or f"{name.rpartition('.')[0]}.{LORA_A}" in stored:
            continue
        if weight_type := stored_type(name, stored):
            scale, *offset = (stored[array] for array in array_names(weight_type, name)[1:])
            ranges.scales[name] = scale
            ranges.offsets[name] = offset[0] if offset else Spread.constant(0, scale.shape)
        elif grouped := grouped_weight(variable, len(link.index) + link.layout.order[-1]):
            ranges.scales[name] = grouped.scale
            ranges.offsets[name] = grouped.offset
    return ranges


def spread_over(known: Mapping[str, VariableSource], sources: Mapping[str, VariableSource]) -> dict[str, Spread]:
    """Returns a source in the shape of each variable, which is NaN where nothing is known."""
    return {
        name: Spread(known[name], source.shape) if name in known else Spread.constant(np.nan, source.shape)
        for name, source in sources.items()
    }


@dataclass
class LevelChooser:
    """Quantises one tensor. The other tensors here have its shape, with NaN where nothing is known."""

    block_type: str
    importance: LazyTensor | None
    scale: LazyTensor | None
    offset: LazyTensor | None
    has_new_levels: bool = False
    """Whether some block so far has not kept levels that it had."""

    def __call__(self, floats: np.ndarray, rows: slice) -> np.ndarray:
        blocks = floats.reshape(-1, BLOCK_SIZE)
        importance, scale, offset = (_known(tensor, rows) for tensor in (self.importance, self.scale, self.offset))
        if scale is None or offset is None:
            self.has_new_levels = True
            return self._rounded(blocks, importance)
        kept = gguf_blocks.encode(blocks, self.block_type, scale[:, :1], offset[:, :1])
        kept_error = self._error(kept, blocks)
        if not kept_error.any():
            return kept
        # The type may have no place for an offset or for so many levels, or only too few digits for the scale.
        rounded = self._rounded(blocks, importance)
        is_kept = kept_error <= self._error(rounded, blocks)
        self.has_new_levels |= not is_kept.all()
        return np.where(is_kept, kept, rounded)

    def _rounded(self, blocks: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        if importance is None or self.block_type not in FITTED_TYPES:
            return gguf_blocks.quantize(blocks, self.block_type)
        importance = np.nan_to_num(importance, nan=1)
        if self.block_type == "Q4_1":
            return gguf_blocks.encode(blocks, "Q4_1", *Int4Weight.group_ranges(blocks, (-1,), importance))
        scale = _symmetric_scale(blocks, importance)
        return gguf_blocks.encode(blocks, "Q4_0", scale, np.zeros_like(scale))

    def _error(self, encoded: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        return np.square(gguf_blocks.dequantize(encoded, self.block_type) - blocks).sum(axis=1, keepdims=True)


def _known(tensor: LazyTensor | None, rows: slice) -> np.ndarray | None:
    if tensor is None:
        return None
    values = tensor.read_rows(rows.start, rows.stop)
    return None if np.isnan(values).all() else values.reshape(-1, BLOCK_SIZE)


def _symmetric_scale(blocks: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Fits Q4_0's scales by least squares, with errors weighed as in `Int4Weight.group_ranges`.

    With no offset to absorb a poor first choice of levels, it tries several, and takes the best for each block.
    """
    magnitudes = abs(blocks)
    error_weights = (magnitudes + np.sqrt(np.square(blocks).mean(axis=1, keepdims=True))) * importance
    weighted_blocks = error_weights * blocks
    extremes = np.take_along_axis(blocks, magnitudes.argmax(axis=1, keepdims=True), axis=1)
    normalized = blocks / np.where(extremes == 0, 1, extremes)
    best_scale = np.zeros(len(blocks), FLOAT32)
    best_gain = np.zeros(len(blocks), FLOAT32)
    for extreme_level in _EXTREME_LEVELS:
        levels = np.rint(normalized * extreme_level).clip(-8, 7)
        covariance = np.einsum("bi,bi->b", weighted_blocks, levels)
        variance = np.einsum("bi,bi,bi->b", error_weights, levels, levels)
        scale = covariance / variance.clip(min=1e-30)
        gain = scale * covariance  # The squared error falls by this much.
        best_scale = np.where(gain > best_gain, scale, best_scale)
        best_gain = np.maximum(gain, best_gain)
    return best_scale[:, None]
