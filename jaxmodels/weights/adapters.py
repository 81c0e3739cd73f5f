"""Folding LoRA adapters and int8 scales into plain float weights, as they are read."""

import math
from collections.abc import Mapping

import numpy as np

from jaxmodels.layers.specs import ADAPTER
from jaxmodels.weights.variables import FLOAT32, Region, Source, spans_of


class _Dequantized:
    def __init__(self, values: Source, scales: Source, dtype: np.dtype) -> None:
        self._values, self._scales, self.shape, self.dtype = values, scales, values.shape, dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        scales = np.broadcast_to(self._scales.read(FLOAT32), self.shape)[region]
        return (self._values.read(self._values.dtype, region) * scales).astype(dtype)


class _Merged:
    def __init__(self, weight: Source, adapter: list[Source], input_axes: tuple[int, ...]) -> None:
        self._weight, self._adapter, self._input_axes = weight, adapter, input_axes
        self.shape, self.dtype = weight.shape, weight.dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        stacks = len(self._adapter[-1].shape)
        down, up, gain = (source.read(FLOAT32, region[:stacks]) for source in self._adapter)
        inputs, outputs, rank = down.shape[stacks:-1], up.shape[stacks + 1 :], down.shape[-1]
        change = down.reshape(*gain.shape, -1, rank) @ up.reshape(*gain.shape, rank, math.prod(outputs))
        change = (change * gain[..., None, None]).reshape(*gain.shape, *inputs, *outputs)
        change = np.moveaxis(change, tuple(range(stacks, stacks + len(inputs))), self._input_axes)
        spans = spans_of(self.shape, region)[stacks:]
        change = change[(..., *(slice(span.start, span.stop) for span in spans))]  # type: ignore[arg-type]
        return (self._weight.read(FLOAT32, region) + change).astype(dtype)


def plain_weights(
    sources: Mapping[str, Source], input_axes: Mapping[str, tuple[int, ...]], dtype: np.dtype
) -> dict[str, Source]:
    """`input_axes` covers every weight that may be int8 or adapted. `dtype` is for those that were int8."""
    plain = dict(sources)
    for name, axes in input_axes.items():
        if scales := plain.pop(f"{name}_scale", None):
            plain[name] = _Dequantized(plain[name], scales, dtype)
        adapter = [f"{name.rpartition('.')[0]}.{piece}" for piece in ADAPTER]
        if adapter[0] in plain:
            plain[name] = _Merged(plain[name], [plain.pop(piece) for piece in adapter], axes)
    return plain
