"""Int8 views of float variables, and the check of stored clip ranges."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.layers.int8 import channel_scales, to_int8
from jaxmodels.weights.variables import FLOAT32, VALUES_PER_READ, Region, Source, aligned_zeros, spans_of


class Int8Source:
    """Rounds a float variable as it is read, a block of rows at a time."""

    dtype = np.dtype(np.int8)

    def __init__(self, name: str, floats: Source, input_axes: tuple[int, ...]) -> None:
        self.shape, self._name, self._floats, self._input_axes = floats.shape, name, floats, input_axes

    @cached_property
    def scales(self) -> np.ndarray:
        blocks = [
            channel_scales(self._floats.read(FLOAT32, (rows,)), self._input_axes)
            for rows in self._blocks(range(self.shape[0]))
        ]
        scales = np.max(blocks, axis=0) if -len(self.shape) in self._input_axes else np.concatenate(blocks)
        if not np.isfinite(scales).all():
            raise InputError(f"{self._name} holds NaN or infinite weights, which int8 cannot. Fetch the model again.")
        return scales

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        result, scales = aligned_zeros(tuple(map(len, spans)), dtype), np.broadcast_to(self.scales, self.shape)
        for rows in self._blocks(spans[0]):
            block, first = (rows, *region[1:]), spans[0].start
            result[rows.start - first : rows.stop - first] = to_int8(self._floats.read(FLOAT32, block), scales[block])
        return result

    def _blocks(self, rows: range) -> Iterator[slice]:
        step = max(VALUES_PER_READ // math.prod(self.shape[1:]), 1)
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])


class ScaleSource:
    dtype = FLOAT32

    def __init__(self, weights: Int8Source, shape: tuple[int, ...]) -> None:
        self._weights, self.shape = weights, shape

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        return self._weights.scales[region].astype(dtype)


def check_ranges(sources: Mapping[str, Source], checkpoint: str) -> None:
    for name, source in sources.items():
        if ".clip_" in name and name.endswith("_min"):
            low, high = source.read(FLOAT32), sources[f"{name[:-3]}max"].read(FLOAT32)
            for layer in np.argwhere(~((low <= high) & (low < np.inf) & (high > -np.inf))):
                place = f"{name[:-4]}{f' of layer {layer[0]}' if layer.size else ''}"
                raise InputError(
                    f"{checkpoint}: the range {place} runs from {low[*layer]} to {high[*layer]}, but a minimum cannot "
                    "be above its maximum. The checkpoint is damaged: fetch it again."
                )
