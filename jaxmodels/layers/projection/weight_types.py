"""The forms in which a weight can be held: float, int8 with a scale for each output channel, or groups of 4 or 8 bits.

A weight type is a named tuple of NumPy or JAX arrays, with the methods `project`, `rows` and `dequantize`. A quantised
one also has `array_specs`. Its first field, `values`, is stored under the weight's name, and each other field as
`NAME_FIELD`, such as `w_scale`. The arrays are typed `Any`, since the same code runs on either kind.

This file has the layouts, and `layers/backend/` has the matmuls, which know no weight type by name.
"""

from typing import Any, NamedTuple, Self

import ml_dtypes
import numpy as np

GROUP_SIZE = 32
"""How many of a 4-bit weight's inputs share a scale and an offset."""


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class FloatWeight(NamedTuple):
    values: Any

    def project(self, x: Any, input_letters: str, weight_letters: str, dtype: Any = "float32") -> Any:
        """Returns the matmul with `x`, in `dtype`. The letters name the axes, such as "D" and "NDH"."""
        from jaxmodels.layers.backend import project  # JAX is slow to import, and `inspect` needs this file.

        return project(x, self.values.astype(x.dtype), input_letters, weight_letters, dtype)

    def rows(self, index: Any) -> Any:
        """Looks up rows of an embedding matrix."""
        return self.values[index]

    def dequantize(self) -> Any:
        return self.values


class Int8Weight(NamedTuple):
    """Symmetric int8, whose float value is `values * scale`."""

    values: Any
    scale: Any
    """It has the rank of the values, and a length of 1 along the input axes."""

    @classmethod
    def quantize(cls, floats: Any, input_axes: tuple[int, ...]) -> Self:
        return cls.with_scale(floats, cls.channel_scale(floats, input_axes))

    @classmethod
    def with_scale(cls, floats: Any, scale: Any) -> Self:
        return cls((floats / scale).round().astype("int8"), scale)

    @staticmethod
    def channel_scale(floats: Any, input_axes: tuple[int, ...]) -> Any:
        """Returns scales that are exact in bfloat16, so that both compute dtypes use the same ones."""
        largest = abs(floats).max(axis=input_axes, keepdims=True).clip(min=1e-30)
        # The margin stops the cast from rounding a scale down, which would push a weight past 127.
        return _exact_in_bfloat16(largest * ((1 + 2**-8) / 127))

    @staticmethod
    def array_specs(shape: tuple[int, ...], input_axes: tuple[int, ...]) -> list[ArraySpec]:
        """Returns the shape and dtype of each array, for a float weight of this shape."""
        scale_shape = tuple(1 if axis - len(shape) in input_axes else size for axis, size in enumerate(shape))
        return [ArraySpec(shape, "int8"), ArraySpec(scale_shape, "float32")]

    def project(self, x: Any, input_letters: str, weight_letters: str, dtype: Any = "float32") -> Any:
        from jaxmodels.layers.backend import project_scaled  # JAX is slow to import.

        scales = self.output_scale(input_letters, weight_letters)
        return project_scaled(x, self.values, scales, input_letters, weight_letters).astype(dtype)

    def rows(self, index: Any) -> Any:
        return self.values[index] * self.scale[index]

    def dequantize(self) -> Any:
        return self.values * self.scale

    def output_scale(self, input_letters: str, weight_letters: str) -> Any:
        """Returns the scales in the shape of the projection's output."""
        return self.scale.squeeze(tuple(map(weight_letters.index, input_letters)))


class Int4Weight(NamedTuple):
    """Levels from 0 to 15, whose float value is `level * scale + offset`. Groups run along the last input axis."""

    values: Any
    """Bytes, 16 to a group. Their low halves hold its first 16 levels, and their high halves the others."""
    scale: Any
    """This and the offset have the rank of the values, and one entry for each group."""
    offset: Any

    @classmethod
    def quantize(cls, floats: Any, input_axes: tuple[int, ...], importance: Any = 1.0) -> Self:
        return cls.with_ranges(floats, *cls.group_ranges(floats, input_axes, importance))

    @classmethod
    def with_ranges(cls, floats: Any, scale: Any, offset: Any) -> Self:
        axis = grouped_axis(floats.shape, scale.shape)
        levels = (_split(floats, axis, GROUP_SIZE) - _split(offset, axis, 1)) / _split(scale, axis, 1)
        return cls(cls.pack(levels.round().clip(0, 15).reshape(floats.shape), axis), scale, offset)

    @staticmethod
    def pack(levels: Any, axis: int) -> Any:
        halves = _split(levels.astype("uint8"), axis, 2, GROUP_SIZE // 2)
        low, high = (halves.take(half, axis + 1) for half in range(2))
        return (low | high << 4).reshape(*levels.shape[:axis], -1, *levels.shape[axis + 1 :])

    @staticmethod
    def group_ranges(floats: Any, input_axes: tuple[int, ...], importance: Any = 1.0) -> tuple[Any, Any]:
        """Returns each group's scale and offset. They are exact in bfloat16, so both compute dtypes use the same.

        The levels first span the group, and are then fitted to it by least squares. A value's error counts by its size,
        and by the `importance` of its input, which broadcasts against the floats.
        """
        axis = input_axes[-1] % floats.ndim
        groups = _split(floats, axis, GROUP_SIZE)
        per_group = {"axis": axis + 1, "keepdims": True}
        low = groups.min(**per_group)
        high = groups.max(**per_group)
        levels = ((groups - low) / ((high - low) / 15).clip(min=1e-30)).round()

        magnitudes = abs(groups) + (groups**2).mean(**per_group) ** 0.5 + 1e-20
        error_weights = _split(magnitudes.reshape(floats.shape) * importance, axis, GROUP_SIZE)
        error_weights /= error_weights.sum(**per_group)

        mean_level = (error_weights * levels).sum(**per_group)
        mean_value = (error_weights * groups).sum(**per_group)
        levels -= mean_level
        centred_values = groups - mean_value
        covariance = (error_weights * levels * centred_values).sum(**per_group)
        variance = (error_weights * levels * levels).sum(**per_group)
        scale = (covariance / variance.clip(min=1e-30)).clip(min=1e-30)
        offset = mean_value - scale * mean_level
        return _exact_in_bfloat16(scale.squeeze(axis + 1)), _exact_in_bfloat16(offset.squeeze(axis + 1))

    @staticmethod
    def array_specs(shape: tuple[int, ...], input_axes: tuple[int, ...]) -> list[ArraySpec]:
        def shape_with_one_entry_per(input_count: int) -> tuple[int, ...]:
            sizes = list(shape)
            sizes[input_axes[-1]] //= input_count
            return tuple(sizes)

        values = ArraySpec(shape_with_one_entry_per(2), "uint8")
        per_group = ArraySpec(shape_with_one_entry_per(GROUP_SIZE), "bfloat16")
        return [values, per_group, per_group]

    def project(self, x: Any, input_letters: str, weight_letters: str, dtype: Any = "float32") -> Any:
        from jaxmodels.layers.backend import project_grouped  # JAX is slow to import.

        return project_grouped(x, self, input_letters, weight_letters).astype(dtype)

    def rows(self, index: Any) -> Any:
        return Int4Weight(self.values[index], self.scale[index], self.offset[index]).dequantize()

    def dequantize(self) -> Any:
        shape = self.values.shape
        axis = grouped_axis(shape, self.scale.shape)
        shifts = np.array([0, 4], np.uint8).reshape(2, *[1] * (len(shape) - axis))
        levels = (_split(self.values, axis, 1, GROUP_SIZE // 2) >> shifts) & 15
        scale = _split(self.scale, axis, 1, 1).astype("float32")
        offset = _split(self.offset, axis, 1, 1).astype("float32")
        return (levels * scale + offset).reshape(*shape[:axis], -1, *shape[axis + 1 :])

    @staticmethod
    def levels_in(values: Any) -> list[Any]:
        """Returns the levels that these bytes hold, as one array for each half of a group."""
        wide = values.astype("int32")
        return [wide & 15, wide >> 4]


class GroupedInt8Weight(NamedTuple):
    """As `Int4Weight`, with a byte for each level, in groups of 16 or 32. Only GGUF and MLX files give it."""

    values: Any
    scale: Any
    offset: Any

    def project(self, x: Any, input_letters: str, weight_letters: str, dtype: Any = "float32") -> Any:
        from jaxmodels.layers.backend import project_grouped  # JAX is slow to import.

        return project_grouped(x, self, input_letters, weight_letters).astype(dtype)

    def rows(self, index: Any) -> Any:
        return GroupedInt8Weight(self.values[index], self.scale[index], self.offset[index]).dequantize()

    def dequantize(self) -> Any:
        axis = grouped_axis(self.values.shape, self.scale.shape)
        levels = _split(self.values, axis, self.values.shape[axis] // self.scale.shape[axis])
        scale = _split(self.scale, axis, 1).astype("float32")
        offset = _split(self.offset, axis, 1).astype("float32")
        return (levels * scale + offset).reshape(self.values.shape)

    @staticmethod
    def levels_in(values: Any) -> list[Any]:
        return [values]


def grouped_axis(values_shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> int:
    return next(axis for axis, size in enumerate(values_shape) if size != scale_shape[axis])


def _split(array: Any, axis: int, *sizes: int) -> Any:
    """Splits an axis into a count of groups, and axes of these sizes."""
    return array.reshape(*array.shape[:axis], -1, *sizes, *array.shape[axis + 1 :])


def _exact_in_bfloat16(array: Any) -> Any:
    return array.astype(ml_dtypes.bfloat16).astype("float32")


QuantizedWeight = Int8Weight | Int4Weight
GroupedWeight = Int4Weight | GroupedInt8Weight
Weight = FloatWeight | QuantizedWeight | GroupedInt8Weight

QUANTIZED_TYPES: dict[str, type[QuantizedWeight]] = {"int4": Int4Weight, "int8": Int8Weight}
"""Each quantised type by its `--quant` name, the narrowest first."""


def type_of(dtype: np.dtype) -> type[QuantizedWeight] | None:
    """Returns the quantised type whose values have this dtype. No two may share one."""
    if dtype.kind not in "iu":
        return None
    for weight_type in QUANTIZED_TYPES.values():
        _, values_dtype = weight_type.array_specs((GROUP_SIZE,), (-1,))[0]
        if values_dtype == dtype.name:
            return weight_type
    return None


def array_names(weight_type: type[Weight], name: str) -> list[str]:
    """Returns the names under which the arrays of the weight `name` are stored."""
    return [name, *(f"{name}_{field}" for field in weight_type._fields[1:])]
