"""A weight as a GGUF file will hold it, for `finetune --ship`: merged with its adapter, and rounded in blocks.

The device rounds for the step and the host for the file, and a last bit that differed could flip a level. So nothing
here depends on the order of a sum, on fused multiply-adds, or on the accuracy of a chip's division.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.lora import weight_change
from jaxmodels.layers.projection.weight_types import GROUP_SIZE
from jaxmodels.layers.variables import dtype_of, named, named_variables

_FRACTION_BITS = 23
_EXPONENT_BIAS = 127
_BFLOAT16_BITS = 8
_FLOAT16_LEAST_NORMAL = 2.0**-14
_FLOAT16_LEAST = 2.0**-24
# Far below any weight or scale that counts, and far above the subnormal numbers, which chips treat differently.
_NEGLIGIBLE = 2.0**-40


@dataclass(frozen=True)
class Rounding:
    """How a file rounds one variable."""

    block_type: str
    axes: tuple[int, ...]
    """The neighbouring axes that make up a row of the file, counted from the end. They are a projection's inputs."""
    order: tuple[int, ...] | None = None
    """The order in which the file has a row's values, if that puts them into other blocks."""
    is_fitted: bool = False
    """Whether the weight starts on its levels. A small step then flips none, and so can tune a block's scale."""

    def in_blocks(self, weight: Any) -> Any:
        """Views a NumPy or JAX array as [leading values, blocks, 32, trailing values]."""
        start = weight.ndim + self.axes[0]
        stop = start + len(self.axes)
        rows = weight.reshape(math.prod(weight.shape[:start]), math.prod(weight.shape[start:stop]), -1)
        if self.order:
            rows = rows[:, np.array(self.order)]
        return rows.reshape(len(rows), -1, GROUP_SIZE, rows.shape[-1])

    def from_blocks(self, blocks: Any, shape: tuple[int, ...]) -> Any:
        rows = blocks.reshape(len(blocks), -1, blocks.shape[-1])
        if self.order:
            rows = rows[:, np.argsort(self.order)]
        return rows.reshape(shape)


def round_weights(
    module: nnx.Module, roundings: Mapping[str, Rounding], exact: Mapping[str, Array], compute_dtype: np.dtype
) -> None:
    """Sets these variables to what the file will hold, given their `exact` values, and takes their adapters away."""
    variables = named_variables(module)
    adapted = {f"{path}.{einsum.weight_name}": einsum for path, einsum in named(module, Einsum).items()}
    for name, rounding in roundings.items():
        einsum = adapted.get(name)
        factors = einsum.take_lora() if einsum and einsum.lora_rank else None
        variable = variables[name]
        variable.set_value(shipped_weight(exact[name], factors, rounding, dtype_of(variable, compute_dtype)))


@functools.partial(jax.jit, static_argnames=("rounding", "dtype"))
def shipped_weight(
    weight: Array, factors: tuple[Array, Array, Array] | None, rounding: Rounding, dtype: DTypeLike
) -> Array:
    """Merges and rounds a weight. The gradient passes straight through the rounding."""
    with jax.named_scope("ship"):
        weight = weight.astype(jnp.float32)
        if factors:
            weight += _straight_through_change(*factors, rounding.axes)
        return _rounded(weight, rounding).astype(dtype)


def exact_change(a: Any, b: Any, scaling: Any, input_axes: tuple[int, ...]) -> Any:
    """Returns an adapter's change to its weight, with the same bits from NumPy and from JAX on any chip.

    Each row of A and each column of B becomes small integers times a power of two, so no product or sum is rounded.
    """
    stacks = scaling.ndim
    rank = a.shape[-1]
    bits = min(_BFLOAT16_BITS, (_FRACTION_BITS + 1 - math.ceil(math.log2(rank))) // 2)
    scaled_b = _scaled(b, scaling)
    return weight_change(_in_fixed_point(a, -1, bits), _in_fixed_point(scaled_b, stacks, bits), stacks, input_axes)


def _scaled(b: Any, scaling: Any) -> Any:
    return b * scaling.reshape(scaling.shape + (1,) * (b.ndim - scaling.ndim))


def _in_fixed_point(values: Any, axis: int, bits: int) -> Any:
    largest = abs(values).max(axis=axis, keepdims=True).clip(min=np.float32(_NEGLIGIBLE))
    exponent = (largest.view("int32") >> _FRACTION_BITS) - _EXPONENT_BIAS + 1 - bits
    return (values * _power_of_two(-exponent)).round() * _power_of_two(exponent)


def _power_of_two(exponent: Any) -> Any:
    return ((exponent + _EXPONENT_BIAS) << _FRACTION_BITS).view("float32")


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _straight_through_change(a: Array, b: Array, scaling: Array, input_axes: tuple[int, ...]) -> Array:
    return exact_change(a, b, scaling, input_axes)


@_straight_through_change.defjvp
def _change_jvp(input_axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    def plain_change(a: Array, b: Array, scaling: Array) -> Array:
        return weight_change(a, _scaled(b, scaling), scaling.ndim, input_axes)

    return _straight_through_change(*primals, input_axes), jax.jvp(plain_change, primals, tangents)[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(weight: Array, rounding: Rounding) -> Array:
    blocks = _ROUND_BLOCKS[rounding.block_type](rounding.in_blocks(weight))
    return rounding.from_blocks(blocks, weight.shape)


@_rounded.defjvp
def _rounded_jvp(rounding: Rounding, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    rounded = _rounded(primals[0], rounding)
    if not rounding.is_fitted:
        return rounded, tangents[0]
    blocks, values, tangent = map(rounding.in_blocks, (primals[0], rounded, tangents[0]))
    return rounded, rounding.from_blocks(_with_scales(blocks, values, tangent, rounding.block_type), rounded.shape)


def _with_scales(blocks: Array, rounded: Array, tangent: Array, block_type: str) -> Array:
    """A value that sets its block's scale moves all the block's levels. The others' tangents pass straight through."""

    def extreme(of: Array) -> tuple[Array, Array]:
        largest = of.max(axis=2, keepdims=True)
        return largest, jnp.where(of == largest, tangent, 0)

    if block_type == "Q4_0":
        largest, own = extreme(abs(blocks))
        growth = (own * jnp.sign(blocks)).sum(axis=2, keepdims=True) / jnp.maximum(largest, _NEGLIGIBLE)
        return tangent - own + rounded * growth
    high, of_high = extreme(blocks)
    negated_low, of_low = extreme(-blocks)
    height = (rounded + negated_low) / jnp.maximum(high + negated_low, _NEGLIGIBLE)
    moved = height * of_high.sum(axis=2, keepdims=True) + (1 - height) * of_low.sum(axis=2, keepdims=True)
    return tangent - of_high - of_low + moved


# These follow ggml's reference rounding. A clip between a product and a sum also keeps the two from being fused.


def _q4_0(blocks: Array) -> Array:
    """The first of the values that are largest in magnitude gets the level -8."""
    largest = abs(blocks).max(axis=2, keepdims=True)
    place_and_sign = 2 * jnp.arange(GROUP_SIZE)[:, None] + (blocks < 0)
    first = jnp.where(abs(blocks) == largest, place_and_sign, 2 * GROUP_SIZE).min(axis=2, keepdims=True)
    sign = jnp.where(first & 1, 1.0, -1.0)
    step = largest / 8
    levels = jnp.floor((blocks * (sign * _divide(1, step))).clip(-8, 7) + 8.5)
    return (levels - 8) * (sign * _in_float16(step))


def _q4_1(blocks: Array) -> Array:
    low = blocks.min(axis=2, keepdims=True)
    step = _divide(blocks.max(axis=2, keepdims=True) - low, 15)
    levels = jnp.floor(((blocks - low) * _divide(1, step)).clip(0, 15) + 0.5)
    return levels * _in_float16(step) + _in_float16(low)


def _q8_0(blocks: Array) -> Array:
    step = _divide(abs(blocks).max(axis=2, keepdims=True), 127)
    return lax.round(blocks * _divide(1, step), lax.RoundingMethod.AWAY_FROM_ZERO) * _in_float16(step)


_ROUND_BLOCKS = {"Q4_0": _q4_0, "Q4_1": _q4_1, "Q8_0": _q8_0}


def _divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Divides positive numbers as IEEE 754 does. Accelerators only come near, and XLA inverts a constant divisor."""
    top, top_exponent = _significand_and_exponent(numerator)
    bottom, bottom_exponent = _significand_and_exponent(denominator)
    is_below_one = (top < bottom).astype(jnp.int32)
    shift = _FRACTION_BITS + is_below_one
    guess = (top / bottom * _power_of_two(shift)).astype(jnp.int32)
    remainder = (top << shift) - guess * bottom  # Both terms overflow, but their difference is small.
    significand = guess + (2 * remainder + bottom) // (2 * bottom)
    exponent = top_exponent - bottom_exponent - is_below_one + _EXPONENT_BIAS
    # The significand's leading bit adds 1 to the exponent.
    return (((exponent - 1) << _FRACTION_BITS) + significand).view(jnp.float32)


def _significand_and_exponent(value: ArrayLike) -> tuple[Array, Array]:
    bits = jnp.maximum(jnp.asarray(value, jnp.float32), _NEGLIGIBLE).view(jnp.int32)
    leading_bit = 1 << _FRACTION_BITS
    return bits & (leading_bit - 1) | leading_bit, bits >> _FRACTION_BITS


def _in_float16(values: Array) -> Array:
    """XLA may drop a cast there and back, and `reduce_precision` alone has no subnormal numbers."""
    subnormal = jnp.round(values * (1 / _FLOAT16_LEAST)) * _FLOAT16_LEAST
    normal = lax.reduce_precision(values, exponent_bits=5, mantissa_bits=10)
    return jnp.where(abs(values) < _FLOAT16_LEAST_NORMAL, subnormal, normal)
