"""The gated MLP. Axes: D width, F hidden, G gate or value."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.einsum import Einsum


class FeedForward(nnx.Module):
    def __init__(
        self, width: int, hidden: int, activation: Callable[[Array], Array], *, clipped: bool = False, rngs: nnx.Rngs
    ) -> None:
        self.activation = activation
        # Gate and value share one clip range in Gemma 4's checkpoint, so they stay one tensor.
        self.gating_einsum = Einsum("D,GFD", (2, hidden, width), ("mlp", "embed"), clipped=clipped, rngs=rngs)
        self.linear = Einsum("F,FD", (hidden, width), ("mlp", "embed"), clipped=clipped, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        gate, value = jnp.unstack(self.gating_einsum(x), axis=-2)
        return self.linear(self.activation(gate) * value)
