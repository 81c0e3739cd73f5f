"""Identical blocks, stored along a leading axis and run by one scan."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import materialized
from jaxmodels.layers.execution import execution, rematerialized
from jaxmodels.parallel.sharding import constrain


def stack_of(make: Callable[..., nnx.Module], count: int, rngs: nnx.Rngs) -> Any:
    """Returns one module whose variables all have a leading axis of `count`."""
    return jax.vmap(lambda key: make(rngs=nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


class StackedLayers(nnx.Module):
    """Scans over blocks, each under the current remat. The traced program holds one block, whatever the depth."""

    is_trained = False

    def __init__(self, make_block: Callable[..., nnx.Module], depth: int, *, rngs: nnx.Rngs) -> None:
        self.block = stack_of(make_block, depth, rngs)

    def __call__(self, x: Array, *shared: Any) -> Array:
        options = execution()
        x = constrain(x)
        with jax.named_scope("stacked_layers"):
            # A scan copies all that the backward pass needs into a stack and out again: a sixth of a GPU's step.
            if self.is_trained and options.remat == "none" and options.platform == "cuda":
                return self._unrolled(x, *shared)
            call = rematerialized(call_block, in_scan=True)
            return jax.lax.scan(lambda x, block: (call(block, x, *shared), None), x, self.block)[0]

    def _unrolled(self, x: Array, *shared: Any) -> Array:
        stacks, structure = jax.tree.flatten(self.block)
        for arrays in zip(*map(jnp.unstack, stacks), strict=True):
            x = rematerialized(call_block)(jax.tree.unflatten(structure, arrays), x, *shared)
        return x


def call_block(block: Any, x: Array, *shared: Any) -> Array:
    return constrain(materialized(block)(x, *shared))
