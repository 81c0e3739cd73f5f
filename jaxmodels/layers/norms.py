"""Norms, computed in float32 whatever the input's dtype."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _normalized(x: Array, scale: Array, eps: float) -> Array:
    return (_unit_rms(x.astype(jnp.float32), eps) * scale).astype(x.dtype)


@_normalized.defjvp
def _normalized_jvp(eps: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """Keeps only the input. A GPU then has one kernel for each pass, where a kept factor would give it three."""

    @jax.checkpoint
    def tangent(x: Array, scale: Array, x_tangent: Array, scale_tangent: Array) -> Array:
        x_float32 = x.astype(jnp.float32)
        unit = _unit_rms(x_float32, eps)
        # This equals the rsqrt in `_unit_rms`. Were both written alike, XLA would share it and so split the kernel.
        scaled_tangent = x_tangent * lax.rsqrt(eps - jnp.mean(-x_float32 * x_float32, axis=-1, keepdims=True))
        unit_tangent = scaled_tangent - unit * jnp.mean(unit * scaled_tangent, axis=-1, keepdims=True)
        return (unit_tangent * scale + unit * scale_tangent).astype(x.dtype)

    return _normalized(*primals, eps), tangent(*primals, *tangents)


def _unit_rms(x: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + eps)


def rms_normalize(x: Array, eps: float) -> Array:
    """Applies an RMSNorm that has no scale."""
    return _normalized(x, jnp.ones((), jnp.float32), eps)


class RMSNorm(nnx.Module):
    """An RMSNorm that multiplies by its scale plus `offset`."""

    def __init__(self, features: int, eps: float = 1e-6, offset: float = 0.0) -> None:
        self.eps = eps
        self.offset = offset
        self.scale = nnx.Param(jnp.full(features, 1.0 - offset, jnp.float32))

    def __call__(self, x: Array) -> Array:
        scale = self.scale[...]
        if self.offset:
            scale = scale.astype(jnp.float32) + self.offset
        return _normalized(x, scale, self.eps)


class StreamNorm(RMSNorm):
    """Reads a decoder's residual stream, which may be float32, and gives the compute dtype."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(x).astype(self.scale.dtype)


class LayerNorm(RMSNorm):
    def __init__(self, features: int, eps: float = 1e-6, *, bias: bool = False) -> None:
        super().__init__(features, eps)
        self.bias = nnx.Param(jnp.zeros(features)) if bias else None

    def __call__(self, x: Array) -> Array:
        y = super().__call__(x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32))
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


def instance_normalize(x: Array, eps: float = 1e-5) -> Array:
    """Normalises each channel of [batch, height, width, channels] over its pixels."""
    centred = x - x.mean(axis=(1, 2), keepdims=True, dtype=jnp.float32)
    return (centred * lax.rsqrt(jnp.mean(jnp.square(centred), axis=(1, 2), keepdims=True) + eps)).astype(x.dtype)


def soft_cap(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
