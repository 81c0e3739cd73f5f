"""Sources that quantise or dequantise a weight as it is read, and the check of stored clip ranges."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from jaxmodels.checkpoint.read.variables import (
    FLOAT32,
    Region,
    VariableSource,
    aligned_zeros,
    spans_of,
)
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import BFLOAT16, Shape, row_blocks
from jaxmodels.layers.projection.weight_types import (
    GROUP_SIZE,
    Int4Weight,
    Int8Weight,
    QuantizedWeight,
    array_names,
    grouped_axis,
    type_of,
)


def stored_type(name: str, sources: Mapping[str, VariableSource]) -> type[QuantizedWeight] | None:
    """Returns the weight's type, if it is stored quantised."""
    weight_type = type_of(sources[name].dtype) if name in sources else None
    return weight_type if weight_type and sources.keys() >= set(array_names(weight_type, name)) else None


def quantizing_sources(
    weight_type: type[QuantizedWeight],
    name: str,
    floats: VariableSource,
    input_axes: tuple[int, ...],
    importance: np.ndarray | None = None,
) -> dict[str, VariableSource]:
    """Returns a source for each array of the weight `name`, which rounds the floats as they are read."""
    values: _Int4Source | _Int8Source
    if weight_type is Int4Weight:
        values = _Int4Source(name, floats, input_axes, importance)
    else:
        values = _Int8Source(name, floats, input_axes)
    companion_specs = weight_type.array_specs(floats.shape, input_axes)[1:]
    companions = [_CompanionSource(values, number, *spec) for number, spec in enumerate(companion_specs)]
    return dict(zip(array_names(weight_type, name), [values, *companions], strict=True))


def _require_finite(scales: np.ndarray, name: str) -> None:
    if not np.isfinite(scales).all():
        raise InputError(f"{name} holds NaN or infinite weights, which cannot be quantised. Fetch the model again.")


def _whole_groups(spans: list[range], axis: int, size: int, other_size: int) -> tuple[list[range], Region]:
    """Finds the groups that a region touches, in an array that has `size` entries for each along the axis.

    Returns their spans in an array that has `other_size` for each, and where the region lies among their entries.
    """
    first = spans[axis].start // size
    stop = -(-spans[axis].stop // size)
    within = slice(spans[axis].start - first * size, spans[axis].stop - first * size)
    widened = list(spans)
    widened[axis] = range(first * other_size, stop * other_size)
    leading_axes = (slice(None),) * axis
    return widened, (*leading_axes, within)


def _region(spans: list[range]) -> Region:
    return tuple(slice(span.start, span.stop) for span in spans)


class _Int4Source:
    """Rounds a float variable to four bits as it is read, a block of rows at a time."""

    dtype = np.dtype(np.uint8)

    def __init__(
        self, name: str, floats: VariableSource, input_axes: tuple[int, ...], importance: np.ndarray | None
    ) -> None:
        self._name = name
        self._floats = floats
        self._input_axes = input_axes
        self._importance = np.broadcast_to(np.float32(1) if importance is None else importance, floats.shape)
        self._axis = input_axes[-1] % len(floats.shape)
        self.shape = Int4Weight.array_specs(floats.shape, input_axes)[0][0]

    @cached_property
    def companions(self) -> list[np.ndarray]:
        """The scales and the offsets."""
        scales = []
        offsets = []
        for rows in self._blocks(range(self._floats.shape[0])):
            floats = self._floats.read(FLOAT32, (rows,))
            _require_finite(floats, self._name)
            scale, offset = Int4Weight.group_ranges(floats, self._input_axes, self._importance[rows])
            scales.append(scale.astype(BFLOAT16))
            offsets.append(offset.astype(BFLOAT16))
        return [np.concatenate(scales), np.concatenate(offsets)]

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans, within = _whole_groups(spans_of(self.shape, region), self._axis, GROUP_SIZE // 2, GROUP_SIZE)
        shape = tuple(len(span) // (2 if axis == self._axis else 1) for axis, span in enumerate(spans))
        result = aligned_zeros(shape, dtype)
        start = 0
        for rows in self._blocks(spans[0]):
            block = [range(rows.start, rows.stop), *spans[1:]]
            group_spans, _ = _whole_groups(block, self._axis, GROUP_SIZE, 1)
            scale, offset = (companion[_region(group_spans)].astype(FLOAT32) for companion in self.companions)
            nibbles = Int4Weight.with_ranges(self._floats.read(FLOAT32, _region(block)), scale, offset).values
            result[start : start + len(nibbles)] = nibbles
            start += len(nibbles)
        return result[within]

    def _blocks(self, rows: range) -> list[slice]:
        return row_blocks(rows, self._floats.shape, GROUP_SIZE if self._axis == 0 else 1)


class _Int8Source:
    """Rounds a float variable as it is read, a block of rows at a time."""

    dtype = np.dtype(np.int8)

    def __init__(self, name: str, floats: VariableSource, input_axes: tuple[int, ...]) -> None:
        self.shape = floats.shape
        self._name = name
        self._floats = floats
        self._input_axes = input_axes

    @cached_property
    def companions(self) -> list[np.ndarray]:
        """The scales."""
        blocks = [
            Int8Weight.channel_scale(self._floats.read(FLOAT32, (rows,)), self._input_axes)
            for rows in row_blocks(range(self.shape[0]), self.shape)
        ]
        rows_are_inputs = -len(self.shape) in self._input_axes
        scales = np.max(blocks, axis=0) if rows_are_inputs else np.concatenate(blocks)
        _require_finite(scales, self._name)
        return [scales]

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        result = aligned_zeros(tuple(map(len, spans)), dtype)
        scales = np.broadcast_to(self.companions[0], self.shape)
        for rows in row_blocks(spans[0], self.shape):
            block = (rows, *region[1:])
            first = spans[0].start
            rounded = Int8Weight.with_scale(self._floats.read(FLOAT32, block), scales[block])
            result[rows.start - first : rows.stop - first] = rounded.values
        return result


class _CompanionSource:
    def __init__(self, values: _Int4Source | _Int8Source, number: int, shape: Shape, dtype: str) -> None:
        self._values = values
        self._number = number
        self.shape = shape
        self.dtype = np.dtype(dtype)

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        return self._values.companions[self._number][region].astype(dtype)


def dequantized_source(
    weight_type: type[QuantizedWeight], arrays: list[VariableSource], dtype: np.dtype
) -> VariableSource:
    return _FromInt4(arrays, dtype) if weight_type is Int4Weight else _FromInt8(weight_type, arrays, dtype)


def as_floats(name: str, sources: Mapping[str, VariableSource]) -> tuple[VariableSource | None, list[str]]:
    """Returns the variable, if there is one, and the names of all the arrays that it is stored as."""
    if weight_type := stored_type(name, sources):
        arrays = array_names(weight_type, name)
        return dequantized_source(weight_type, [sources[array] for array in arrays], FLOAT32), arrays
    return sources.get(name), [name]


class _FromInt8:
    """Expands a type whose other arrays broadcast against its values, as int8's scales do."""

    def __init__(self, weight_type: type[QuantizedWeight], arrays: list[VariableSource], dtype: np.dtype) -> None:
        self._weight_type = weight_type
        self._arrays = arrays
        self.shape = arrays[0].shape
        self.dtype = dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        values, *companions = self._arrays
        broadcast = (np.broadcast_to(companion.read(FLOAT32), self.shape)[region] for companion in companions)
        return self._weight_type(values.read(values.dtype, region), *broadcast).dequantize().astype(dtype)


class _FromInt4:
    def __init__(self, arrays: list[VariableSource], dtype: np.dtype) -> None:
        self._arrays = arrays
        self.dtype = dtype
        self._axis = grouped_axis(arrays[0].shape, arrays[1].shape)
        self.shape = tuple(2 * size if axis == self._axis else size for axis, size in enumerate(arrays[0].shape))

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        arrays = []
        for source, size in zip(self._arrays, (GROUP_SIZE // 2, 1, 1), strict=True):
            group_spans, within = _whole_groups(spans, self._axis, GROUP_SIZE, size)
            arrays.append(source.read(source.dtype, _region(group_spans)))
        return Int4Weight(*arrays).dequantize()[within].astype(dtype)


def check_ranges(sources: Mapping[str, VariableSource], checkpoint: str) -> None:
    for name, source in sources.items():
        if not (".clip_" in name and name.endswith("_min")):
            continue
        range_name = name.removesuffix("_min")
        low = source.read(FLOAT32)
        high = sources[f"{range_name}_max"].read(FLOAT32)
        is_valid = (low <= high) & (low < np.inf) & (high > -np.inf)
        if not is_valid.all():
            layer = tuple(np.argwhere(~is_valid)[0])
            place = f"{range_name} of layer {layer[0]}" if layer else range_name
            raise InputError(
                f"{checkpoint}: the range {place} runs from {low[layer]} to {high[layer]}, but a minimum cannot "
                "be above its maximum. The checkpoint is damaged: fetch it again."
            )
