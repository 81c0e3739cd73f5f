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
from jaxmodels.layers.places import take_places
from jaxmodels.layers.projection.clip_ranges import ClipRange, Range
from jaxmodels.layers.projection.quantizable import Quantizable
from jaxmodels.layers.projection.weight_types import Int8Weight
from jaxmodels.layers.specs import CLIP_BOUNDS, Quant
from jaxmodels.layers.variables import Constant, random_weight
from jaxmodels.parallel.sharding import Axes


class Einsum(Quantizable):
    """A projection of the input's last axes. "D,NDH" takes [..., D] through a weight [N, D, H] to [..., N, H].

    With clip ranges, `quant` says what they do to the input and the output: "clamp" limits them, "fake" also rounds
    them to 256 levels, and "int8" computes what "fake" does, in integers.
    """

    weight_name: ClassVar[str] = "w"
    default_lora_target = True
    """Whether LoRA adapts it without being asked to by name."""

    # The first four variables exist only if the projection is `clipped`, and the others if it has a `lora_rank`.
    clip_input_min: ClipRange
    clip_input_max: ClipRange
    clip_output_min: ClipRange
    clip_output_max: ClipRange
    lora_a: nnx.Param
    lora_b: nnx.Param
    lora_gain: Constant
    lora_mask: Constant
    """If `lora_is_masked`, this is 0 where `lora_b` must stay zero, and 1 elsewhere."""
    lora_is_masked = False
    lora_dropout = 0.0
    lora_key: Constant
    lora_places: Constant
    lora_row_length = 0
    """If this is set, the input holds only the tokens at `lora_places` [B, S] of rows of this length."""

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
        self.quant: Quant = "clamp"
        self.clipped = False
        self.lora_rank = 0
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
        return {
            self.weight_name: tuple(
                self.weight_letters.index(axis) - len(self.weight_letters) for axis in self.input_letters
            )
        }

    def add_ranges(self) -> None:
        self.clipped = True
        for bound in CLIP_BOUNDS:
            unbounded = jnp.full(self.stack_shape, -jnp.inf if bound.endswith("min") else jnp.inf, jnp.float32)
            setattr(self, f"clip_{bound}", ClipRange(unbounded))

    def add_lora(self, rank: int, mask_shape: tuple[int, ...] = ()) -> None:
        """Prepares an abstract module for a LoRA adapter, which acts inside the clip ranges and is never sharded."""
        stack = self.stack_shape
        inputs = self.input_shape
        self.lora_rank = rank
        # In float32, so that an optimiser's small updates are not rounded away.
        self.lora_a = nnx.LoRAParam(jax.ShapeDtypeStruct((*stack, *inputs, rank), jnp.float32), float32=True)
        self.lora_b = nnx.LoRAParam(jax.ShapeDtypeStruct((*stack, rank, *self.output_shape), jnp.float32), float32=True)
        self.lora_gain = Constant(jax.ShapeDtypeStruct(stack, jnp.float32))
        if mask_shape:
            self.lora_is_masked = True
            self.lora_mask = Constant(jax.ShapeDtypeStruct(mask_shape, jnp.float32))

    def set_lora_dropout(self, rate: float, key: Array) -> None:
        """Drops this share of the adapter's inputs. Each layer of a stack gets a key of its own."""
        self.lora_dropout = rate
        self.lora_key = Constant(jax.random.key_data(jax.random.split(key, self.stack_shape)))

    def set_lora_places(self, places: Array, row_length: int) -> None:
        """Makes dropout give each token the mask that it would get in its whole row."""
        self.lora_places = Constant(places)
        self.lora_row_length = row_length

    def range(self, side: str) -> Range:
        return Range(*(getattr(self, f"clip_{side}_{end}")[...] for end in ("min", "max")))

    def __call__(self, x: Array) -> Array:
        # Rounding to a range's levels needs the unrounded sums.
        dtype = jnp.float32 if self.clipped and self.quant != "clamp" else x.dtype
        return self._limit(kept(self.before_output_range(x, dtype)), "output").astype(x.dtype)

    def before_output_range(self, raw: Array, dtype: DTypeLike = jnp.float32) -> Array:
        """Returns the output with the input's clip range applied, but not yet the output's."""
        x = self._limit(raw, "input")
        weight = self.weight(self.weight_name)
        # In this order, the backward pass adds the adapter's gradient inside the weight's matmul, where it is free.
        adapted = self._adapted(x, dtype) if self.lora_rank else None
        # A small change would be lost if it were added to a product that has been rounded to bfloat16.
        y = weight.project(x, self.input_letters, self.weight_letters, jnp.float32 if self.lora_rank else dtype)
        if self.clipped and self.quant == "int8" and isinstance(weight, Int8Weight):
            y = _with_value(y, self._integer_product(raw, weight))
        if adapted is not None:
            y = (y + adapted).astype(dtype)
        return y if self.bias is None else y + self.bias[...]

    def _adapted(self, x: Array, dtype: DTypeLike) -> Array:
        if self.lora_dropout:
            x = jnp.where(self._survives_dropout(x.shape), x / (1 - self.lora_dropout), 0)
        down = self.lora_a[...]
        up = self.lora_b[...] * self.lora_mask[...] if self.lora_is_masked else self.lora_b[...]
        low_rank = kept(project(x, down.astype(x.dtype), self.input_letters, f"{self.input_letters}k", x.dtype))
        outputs = self.weight_letters.replace(self.input_letters, "")
        return project(low_rank, (up * self.lora_gain[...]).astype(x.dtype), "k", f"k{outputs}", dtype)

    def _survives_dropout(self, shape: tuple[int, ...]) -> Array:
        key = jax.random.wrap_key_data(self.lora_key[...])
        if not self.lora_row_length:
            return jax.random.bernoulli(key, 1 - self.lora_dropout, shape)
        whole_rows = jax.random.bernoulli(key, 1 - self.lora_dropout, (shape[0], self.lora_row_length, *shape[2:]))
        return take_places(whole_rows, self.lora_places[...])

    def _limit(self, x: Array, side: str) -> Array:
        if not self.clipped:
            return x
        return self.range(side).fake_quantize(x) if self.quant in ("fake", "int8") else self.range(side).clamp(x)

    def _integer_product(self, x: Array, weight: Int8Weight) -> Array:
        limits = self.range("input")
        w = weight.values
        products = project((limits.level(x) - 128).astype(jnp.int8), w, self.input_letters, self.weight_letters)
        # Zero-point correction: in an asymmetric range, the integer 0 does not stand for the value 0.
        sums = w.sum(self.input_axes()[self.weight_name], dtype=jnp.int32)
        unscaled = limits.step * products + (limits.low + 128 * limits.step) * sums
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
