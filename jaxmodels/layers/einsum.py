"""The one projection that every family uses, with its clip ranges and int8 forms."""

import math
from typing import ClassVar

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import project, project_scaled
from jaxmodels.layers.ranges import ClipRange, Range
from jaxmodels.layers.specs import BOUNDS, Quant
from jaxmodels.layers.weights import Quantizable, random_weight
from jaxmodels.sharding import Axes


class Einsum(Quantizable):
    """A projection of the input's last axes. "D,NDH" takes [..., D] through a weight [N, D, H] to [..., N, H].

    With clip ranges, `quant` says what they do to the input and the output: "clamp" limits them, "fake" also rounds
    them to 256 levels, and "int8" computes what "fake" does, in integers.
    """

    weight_name: ClassVar[str] = "w"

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
        self.inputs, self.weights = equation.split(",")
        self.output_shape = tuple(
            size for axis, size in zip(self.weights, shape, strict=True) if axis not in self.inputs
        )
        self.quant: Quant = "clamp"
        fan_in = math.prod(shape) // math.prod(self.output_shape)
        setattr(self, self.weight_name, random_weight(shape, axes, fan_in, rngs))
        self.bias = nnx.Param(jnp.zeros(self.output_shape)) if bias else None
        if clipped:
            self.add_ranges()

    @property
    def weight(self) -> nnx.Variable:
        return getattr(self, self.weight_name)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `StackedLayers` has added."""
        return self.weight.shape[: -len(self.weights)]

    @property
    def clipped(self) -> bool:
        return hasattr(self, "clip_input_min")

    def input_axes(self) -> dict[str, tuple[int, ...]]:
        return {self.weight_name: tuple(self.weights.index(axis) - len(self.weights) for axis in self.inputs)}

    def add_ranges(self) -> None:
        for bound in BOUNDS:
            unbounded = jnp.full(self.stack_shape, -jnp.inf if bound.endswith("min") else jnp.inf, jnp.float32)
            setattr(self, f"clip_{bound}", ClipRange(unbounded))

    def range(self, side: str) -> Range:
        return Range(*(getattr(self, f"clip_{side}_{end}")[...] for end in ("min", "max")))

    def __call__(self, x: Array) -> Array:
        return self._limit(self.before_output_range(x), "output").astype(x.dtype)

    def before_output_range(self, x: Array) -> Array:
        """The float32 result of the limited input."""
        w, scales = self.weight[...], self.scales(self.weight_name)
        if scales is None:
            y = project(self._limit(x, "input"), w.astype(x.dtype), self.inputs, self.weights)
        elif self.clipped and self.quant == "int8":
            y = self._integer_product(x, w) * scales.reshape(self.output_shape)
        else:
            y = project_scaled(self._limit(x, "input"), w, scales.reshape(self.output_shape), self.inputs, self.weights)
        return y if self.bias is None else y + self.bias[...]

    def _limit(self, x: Array, side: str) -> Array:
        if not self.clipped:
            return x
        return self.range(side).clamp(x) if self.quant == "clamp" else self.range(side).fake_quantize(x)

    def _integer_product(self, x: Array, w: Array) -> Array:
        limits = self.range("input")
        products = project((limits.level(x) - 128).astype(jnp.int8), w, self.inputs, self.weights)
        # In a lopsided range the integer 0 does not stand for 0, and each output gains what it does stand for.
        sums = w.sum(self.input_axes()[self.weight_name], dtype=jnp.int32)
        return limits.step * products + (limits.low + 128 * limits.step) * sums


class Dense(Einsum):
    """The same, for towers whose checkpoints call the weight `kernel`."""

    weight_name = "kernel"
