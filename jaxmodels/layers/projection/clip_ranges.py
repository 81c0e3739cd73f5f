"""Clip ranges, the 256 levels that divide one, and the rounding by which `--quant fake` imitates int8."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.projection.weight_types import FloatWeight, Int8Weight
from jaxmodels.layers.variables import Constant


class ClipRange(Constant):
    """A bound of a clip range. As an `nnx.Param`, weight decay would shrink it, or turn an infinite one to NaN."""


class Range(NamedTuple):
    low: Array
    high: Array

    @property
    def step(self) -> Array:
        return jnp.maximum(self.high - self.low, 1e-30) / 255

    def clamp(self, x: Array) -> Array:
        return jnp.clip(x, self.low.astype(x.dtype), self.high.astype(x.dtype))

    def level(self, x: Array) -> Array:
        """Returns the nearest level, from 0 at `low` to 255 at `high`."""
        return jnp.clip(jnp.round((x.astype(jnp.float32) - self.low) / self.step), 0, 255)

    def fake_quantize(self, x: Array) -> Array:
        """Rounds to the nearest level, with the gradient of `clamp`."""
        return _straight_through(self.clamp(x), self.low + self.step * self.level(x))

    def fraction_outside(self, x: Array) -> Array:
        """Returns the fraction that is clipped. The margin spares a calibrated extreme whose last bits have changed."""
        return jnp.mean((x < self.low - 1e-5 * abs(self.low)) | (x > self.high + 1e-5 * abs(self.high)))


def fake_quantize_weight(weight: FloatWeight, input_axes: tuple[int, ...]) -> FloatWeight:
    """Rounds a weight to the values that it will have in int8, and leaves its gradient as it is."""
    floats = weight.values.astype(jnp.float32)
    # XLA may drop the cast to bfloat16 and back that rounds the scales, and so find other levels than loading.
    scale = lax.reduce_precision(Int8Weight.channel_scale(floats, input_axes), exponent_bits=8, mantissa_bits=7)
    return FloatWeight(_straight_through(weight.values, Int8Weight.with_scale(floats, scale).dequantize()))


def _straight_through(x: Array, rounded: Array) -> Array:
    """Returns `rounded`, with the dtype and the gradient of `x` (a straight-through estimator)."""
    return lax.stop_gradient(rounded.astype(x.dtype)) + (x - lax.stop_gradient(x))
