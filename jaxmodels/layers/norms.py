"""Norms, computed in float32 whatever the input's dtype."""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax


def _unit_rms(x: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(jnp.square(x), axis=-1, keepdims=True) + eps)


def rms_normalize(x: Array, eps: float) -> Array:
    """An RMSNorm that has no scale."""
    return _unit_rms(x, eps).astype(x.dtype)


class RMSNorm(nnx.Module):
    """Multiplies by its scale, not by one plus its scale."""

    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: Array) -> Array:
        return (_unit_rms(x, self.eps) * self.scale[...]).astype(x.dtype)


class LayerNorm(RMSNorm):
    """Without a bias."""

    def __call__(self, x: Array) -> Array:
        return super().__call__(x - x.mean(axis=-1, keepdims=True, dtype=jnp.float32)).astype(x.dtype)


def soft_cap(logits: Array, cap: float | None) -> Array:
    return logits if cap is None else cap * jnp.tanh(logits / cap)
