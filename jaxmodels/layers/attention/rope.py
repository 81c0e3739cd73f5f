"""Rotary position embedding (RoPE)."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def inverse_frequencies(theta: float, pairs: int) -> np.ndarray:
    return 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / np.float32(pairs))


def rotate(x: Array, angles: Array) -> Array:
    """Rotates each pair (i, i + H/2) of x [..., N, H] by its angle [..., H/2]."""
    sin = jnp.sin(angles[..., None, :])
    cos = jnp.cos(angles[..., None, :])
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


def apply_rope(
    x: Array, positions: Array, theta: float, fraction: float = 1.0, rope_factors: tuple[float, ...] = ()
) -> Array:
    """Rotates x [B, T, N, H] by its positions [B, T]. Only `fraction` of the pairs are rotated."""
    frequencies = inverse_frequencies(theta, x.shape[-1] // 2) / np.array(rope_factors or 1, np.float32)
    frequencies[int(fraction * len(frequencies)) :] = 0
    return rotate(x, positions[..., None].astype(jnp.float32) * frequencies)
