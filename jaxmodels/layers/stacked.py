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
    keys = jax.random.split(rngs.params(), count)
    return jax.vmap(lambda key: make(rngs=nnx.Rngs(key)))(keys)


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
            x, _ = jax.lax.scan(lambda x, block: (call(block, x, *shared), None), x, self.block)
            return x

    def _unrolled(self, x: Array, *shared: Any) -> Array:
        stacks, structure = jax.tree.flatten(self.block)
        unstacked = [jnp.unstack(stack) for stack in stacks]
        for block_arrays in zip(*unstacked, strict=True):
            block = jax.tree.unflatten(structure, block_arrays)
            x = rematerialized(call_block)(block, x, *shared)
        return x


def call_block(block: nnx.Module, x: Array, *shared: Any) -> Array:
    return constrain(materialized(block)(x, *shared))
