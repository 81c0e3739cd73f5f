"""Keeps the compiler from putting off part of a layer's backward pass."""

from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def gradients_together(values: Any) -> Any:
    """Changes nothing, but no gradient of `values` is used until all have been computed.

    Nothing waits for a weight's gradient before the optimiser does. Left alone, the TPU compiler computes those of the
    small weights last, and until then holds every layer's recomputed activations.
    """
    return values


def _tied(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(tangents[0])
    moving = {index: each for index, each in enumerate(leaves) if not isinstance(each, SymbolicZero)}
    tied = jax.lax.optimization_barrier(moving)
    return primals[0], jax.tree.unflatten(structure, [tied.get(index, each) for index, each in enumerate(leaves)])


gradients_together.defjvp(_tied, symbolic_zeros=True)
