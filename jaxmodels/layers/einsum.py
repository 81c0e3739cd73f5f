"""The one projection that every family uses, with its clip ranges, int8 forms and LoRA."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import project, project_scaled
from jaxmodels.layers.ranges import ClipRange, Range
from jaxmodels.layers.specs import BOUNDS, Quant
from jaxmodels.layers.weights import Constant, Quantizable, random_weight
from jaxmodels.sharding import Axes


class Einsum(Quantizable):
    """A projection of the input's last axes. "D,NDH" takes [..., D] through a weight [N, D, H] to [..., N, H].

    With clip ranges, `quant` says what they do to the input and the output: "clamp" limits them, "fake" also rounds
    them to 256 levels, and "int8" computes what "fake" does, in integers.
    """

    weight_name: ClassVar[str] = "w"
    usual_target = True
    """Whether LoRA adapts it without being asked to by name."""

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

    def expect_adapter(self, rank: int) -> None:
        """Readies an abstract module for a LoRA adapter, which acts inside the ranges. Adapters are replicated."""
        stack, inputs = self.stack_shape, [self.weight.shape[axis] for axis in self.input_axes()[self.weight_name]]
        self.lora_a = nnx.Param(jax.ShapeDtypeStruct((*stack, *inputs, rank), jnp.float32))
        self.lora_b = nnx.Param(jax.ShapeDtypeStruct((*stack, rank, *self.output_shape), jnp.float32))
        self.lora_gain = Constant(jax.ShapeDtypeStruct(stack, jnp.float32))

    def range(self, side: str) -> Range:
        return Range(*(getattr(self, f"clip_{side}_{end}")[...] for end in ("min", "max")))

    def __call__(self, x: Array) -> Array:
        return self._limit(self.before_output_range(x), "output").astype(x.dtype)

    def before_output_range(self, raw: Array) -> Array:
        """The float32 result of the limited input."""
        x, w, scales = self._limit(raw, "input"), self.weight[...], self.scales(self.weight_name)
        if scales is None:
            y = project(x, w.astype(x.dtype), self.inputs, self.weights)
        else:
            scales = scales.reshape(self.output_shape)
            y = project_scaled(x, w, scales, self.inputs, self.weights)
            if self.clipped and self.quant == "int8":
                y = _with_value(y, self._integer_product(raw, w) * scales)
        if hasattr(self, "lora_a"):
            low = project(x, self.lora_a[...].astype(x.dtype), self.inputs, f"{self.inputs}k") * self.lora_gain[...]
            outputs = self.weights.replace(self.inputs, "")
            y += project(low.astype(x.dtype), self.lora_b[...].astype(x.dtype), "k", f"k{outputs}")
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


@jax.custom_jvp
def _with_value(differentiable: Array, value: Array) -> Array:
    """Integers have no gradient, so it comes from the float product, whose own value XLA then drops."""
    return value


_with_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class Dense(Einsum):
    """The same, for towers whose checkpoints call the weight `kernel`."""

    weight_name = "kernel"


def linear(inputs: int, outputs: int, axes: Axes = ("embed", None), *, bias: bool = True, rngs: nnx.Rngs) -> Einsum:
    return Einsum("I,IO", (inputs, outputs), axes, bias=bias, rngs=rngs)
