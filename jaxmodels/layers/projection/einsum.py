"""The one projection that every family uses, with its clip ranges, weight types and LoRA."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxmodels.layers.backend import project
from jaxmodels.layers.execution import kept
from jaxmodels.layers.projection.clip_ranges import ClipRange, Range, fake_quantize_weight
from jaxmodels.layers.projection.lora import Adaptable
from jaxmodels.layers.projection.quantizable import Quantizable
from jaxmodels.layers.projection.weight_types import FloatWeight, Int8Weight
from jaxmodels.layers.specs import CLIP_BOUNDS, RangeMode
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import Axes


class Einsum(Quantizable, Adaptable):
    """A projection of the input's last axes. "D,NDH" takes [..., D] through a weight [N, D, H] to [..., N, H].

    With clip ranges, `range_mode` says what they do to the input and the output.
    """

    weight_name: ClassVar[str] = "w"
    imitates_int8_weight = False
    """Whether a float weight is rounded to its int8 values each time that it is used."""

    # These exist only if the projection is `clipped`.
    clip_input_min: ClipRange
    clip_input_max: ClipRange
    clip_output_min: ClipRange
    clip_output_max: ClipRange

    def __init__(
        self,
        equation: str,
        shape: tuple[int, ...],
        axes: Axes,
        *,
        clipped: bool = False,
        bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.input_letters, self.weight_letters = equation.split(",")
        self.input_shape = tuple(shape[self.weight_letters.index(axis)] for axis in self.input_letters)
        self.output_shape = tuple(
            size for axis, size in zip(self.weight_letters, shape, strict=True) if axis not in self.input_letters
        )
        self.range_mode: RangeMode = "clamp"
        self.clipped = False
        setattr(self, self.weight_name, random_weight(shape, axes, math.prod(self.input_shape), rngs))
        self.bias = nnx.Param(jnp.zeros(self.output_shape)) if bias else None
        if clipped:
            self.add_ranges()

    @property
    def variable(self) -> nnx.Variable:
        return getattr(self, self.weight_name)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `StackedLayers` has added."""
        return self.variable.shape[: -len(self.weight_letters)]

    @property
    def has_finite_ranges(self) -> bool:
        return self.clipped and all(np.isfinite(getattr(self, f"clip_{bound}")[...]).all() for bound in CLIP_BOUNDS)

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        rank = len(self.weight_letters)
        return {self.weight_name: tuple(self.weight_letters.index(axis) - rank for axis in self.input_letters)}

    def add_ranges(self) -> None:
        self.clipped = True
        for bound in CLIP_BOUNDS:
            unbounded = jnp.full(self.stack_shape, -jnp.inf if bound.endswith("min") else jnp.inf, jnp.float32)
            setattr(self, f"clip_{bound}", ClipRange(unbounded))

    def range(self, side: str) -> Range:
        return Range(getattr(self, f"clip_{side}_min")[...], getattr(self, f"clip_{side}_max")[...])

    def __call__(self, x: Array) -> Array:
        # Rounding to a range's levels needs the unrounded sums.
        dtype = jnp.float32 if self.clipped and self.range_mode != "clamp" else x.dtype
        y = kept(self.before_output_range(x, dtype))
        return self._limit(y, "output").astype(x.dtype)

    def before_output_range(self, raw: Array, dtype: DTypeLike = jnp.float32) -> Array:
        """Returns the output with the input's clip range applied, but not yet the output's."""
        x = self._limit(raw, "input")
        weight = self.weight(self.weight_name)
        if self.imitates_int8_weight and isinstance(weight, FloatWeight):
            weight = fake_quantize_weight(weight, self.input_axes()[self.weight_name])
        # In this order, the backward pass adds the adapter's gradient inside the weight's matmul, where it is free.
        adapted = self.lora_output(x, dtype) if self.lora_rank else None
        # A small change would be lost if it were added to a result that has been rounded to bfloat16.
        y = weight.project(x, self.input_letters, self.weight_letters, jnp.float32 if self.lora_rank else dtype)
        if self.clipped and self.range_mode == "int8" and isinstance(weight, Int8Weight):
            y = _with_value(y, self._integer_matmul(raw, weight))
        if adapted is not None:
            y = (y + adapted).astype(dtype)
        return y if self.bias is None else y + self.bias[...]

    def _limit(self, x: Array, side: str) -> Array:
        if not self.clipped:
            return x
        clip_range = self.range(side)
        return clip_range.fake_quantize(x) if self.range_mode in ("fake", "int8") else clip_range.clamp(x)

    def _integer_matmul(self, x: Array, weight: Int8Weight) -> Array:
        input_range = self.range("input")
        w = weight.values
        levels = (input_range.level(x) - 128).astype(jnp.int8)
        integer_result = project(levels, w, self.input_letters, self.weight_letters)
        # Zero-point correction: in an asymmetric range, the integer 0 does not stand for the value 0.
        weight_sums = w.sum(self.input_axes()[self.weight_name], dtype=jnp.int32)
        unscaled = input_range.step * integer_result + (input_range.low + 128 * input_range.step) * weight_sums
        return unscaled * weight.output_scale(self.input_letters, self.weight_letters)


@jax.custom_jvp
def _with_value(differentiable: Array, value: Array) -> Array:
    """Returns `value` with the gradient of `differentiable`, whose own value XLA drops. Integers have no gradient."""
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class Dense(Einsum):
    """An `Einsum` for towers whose checkpoints call the weight `kernel`."""

    weight_name = "kernel"


def linear(inputs: int, outputs: int, axes: Axes = ("embed", None), *, bias: bool = True, rngs: nnx.Rngs) -> Einsum:
    return Einsum("I,IO", (inputs, outputs), axes, bias=bias, rngs=rngs)
