"""Rotary position encoding."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def rotate(x: Array, positions: Array, theta: float, fraction: float = 1.0) -> Array:
    """Turns each pair (i, i + H/2) of x [B, T, N, H] by its position [B, T]. Only `fraction` of the pairs turn."""
    pairs = x.shape[-1] // 2
    frequencies = 1 / np.float32(theta) ** (np.arange(pairs, dtype=np.float32) / np.float32(pairs))
    frequencies[int(fraction * pairs) :] = 0
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies
    sin, cos = jnp.sin(angles), jnp.cos(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
