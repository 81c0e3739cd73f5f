"""Keeps a layer's input in the host's memory until the backward pass needs it."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def with_input_on_host(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Rematerialises `layer(module, x, ...)` from a copy of x on the host.

    The forward pass reads that copy too, at the price of a third transfer. Under JAX's offloading policy nothing waits
    for the copy, so a GPU's scheduler puts it off until the backward pass, and no memory is saved.
    """

    @jax.checkpoint
    def from_host(module: Any, x: Array, on_host: Array, *rest: Any) -> Any:
        return layer(module, _fetched_if_differentiated(x, on_host), *rest)

    def call(module: Any, x: Array, *rest: Any) -> Any:
        # Without the barrier, XLA cancels the forward pass's transfers against each other.
        on_host = lax.optimization_barrier(jax.device_put(lax.stop_gradient(x), jax.memory.Space.Host))
        return from_host(module, x, on_host, *rest)

    return call


@jax.custom_jvp
def _fetched_if_differentiated(x: Array, on_host: Array) -> Array:
    """A pass with no gradient, such as a reference model's, leaves the copy unused, and so never makes it."""
    return x


@_fetched_if_differentiated.defjvp
def _fetch(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return jax.device_put(primals[1], jax.memory.Space.Device), tangents[0]
