"""Picks some of each row's tokens by their places, and pads rows. Axes: B batch, T tokens, S the picked ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.parallel.sharding import constrain


def take_places(x: Array, places: Array, batch_axis: int = 0) -> Array:
    """Takes [..., B, T, ...] to [..., B, S, ...]."""

    def take_from_row(row: Array, places: Array) -> Array:
        return jnp.take(row, places, axis=batch_axis, mode="clip")

    return constrain(jax.vmap(take_from_row, (batch_axis, 0), batch_axis)(x, places), batch_axis)


def put_places(x: Array, places: Array, length: int) -> Array:
    """Takes [B, S, ...] back to [B, T, ...], with zeros at the other places. A place may come twice."""
    zeros = jnp.zeros_like(x, shape=(length, *x.shape[2:]))

    def put_in_row(values: Array, places: Array) -> Array:
        return zeros.at[places].set(values, mode="drop")

    return constrain(jax.vmap(put_in_row)(x, places))


def pad_tokens(x: Array, before: int, after: int, **options: Any) -> Array:
    """Pads the second axis of [B, T, ...]. The `options` are those of `jnp.pad`."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (before, after)
    return jnp.pad(x, padding, **options)
