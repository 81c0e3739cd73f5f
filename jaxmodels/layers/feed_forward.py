"""The gated MLP. Axes: D hidden size, F intermediate size, G gate or value."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.token_blocks import in_token_blocks


class FeedForward(nnx.Module):
    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        activation: Callable[[Array], Array],
        *,
        clipped: bool = False,
        bias: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.activation = activation
        einsum = functools.partial(Einsum, axes=("mlp", "embed"), clipped=clipped, bias=bias, rngs=rngs)
        # Gate and value share one clip range in Gemma 4's checkpoint, so they stay one tensor.
        self.gating_einsum = einsum("D,GFD", (2, intermediate_size, hidden_size))
        self.linear = einsum("F,FD", (intermediate_size, hidden_size))

    def __call__(self, x: Array) -> Array:
        return in_token_blocks(FeedForward._of_tokens, self, x)

    def _of_tokens(self, x: Array) -> Array:
        return self.linear(_gated(self.activation, self.gating_einsum(x)))


# The backward pass applies the activation again, which is quicker than writing and reading its result.
@functools.partial(jax.checkpoint, static_argnums=(0,))
def _gated(activation: Callable[[Array], Array], projected: Array) -> Array:
    gate, value = jnp.unstack(projected, axis=-2)
    return activation(gate) * value
