"""Runs a module on a block of a long row's tokens at a time. Axes: B batch, T tokens, S those of a block."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmodels.layers.execution import executing, execution
from jaxmodels.layers.places import take_places
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from jaxmodels.parallel.sharding import constrain, rows_per_device

Module = TypeVar("Module")


def count_blocks(batch: int, length: int) -> int:
    """Returns how many blocks the current options cut these rows into."""
    block_tokens = execution().block_tokens
    if block_tokens is None:
        return 1
    return min(-(-rows_per_device(batch) * length // block_tokens), length)


def in_token_blocks(function: Callable[[Module, Array], Array], module: Module, x: Array) -> Array:
    """Returns `function(module, x)`, where no token of x [B, T, D] affects another."""
    if x.ndim != 3 or count_blocks(*x.shape[:2]) == 1:
        return function(module, x)
    result, _ = map_blocks(lambda module, block, *_: (function(module, block), None), module, x, None)
    return result


def map_blocks(
    function: Callable[[Module, Array, Any, Array], tuple[Array, Any]], module: Module, x: Array, per_token: Any
) -> tuple[Array, Any]:
    """Calls `function(module, x, per_token, places)` on each block, and again in the backward pass.

    x is [..., B, T, D], and the arrays of `per_token` are [B, T, ...]. A block's `places` [B, S] are -1 on the padding
    that fills the last one. The function's first results are joined as x was cut, and its second results are summed.
    """
    batch_axis = x.ndim - 3
    batch, length, _ = x.shape[batch_axis:]
    block_count = count_blocks(batch, length)

    def run_block(block: tuple[Array, Any, Array]) -> tuple[Array, Any]:
        x, per_token, places = block
        block_module = with_dropout_at(module, places, length)
        with executing(block_tokens=None, row_blocks=block_count):
            result, sums = function(block_module, constrain(x, batch_axis), per_token, places)
        return constrain(result, batch_axis), sums

    places = jnp.broadcast_to(jnp.arange(length), (batch, length))
    blocks = (
        _cut(x, block_count, batch_axis + 1),
        jax.tree.map(lambda array: _cut(array, block_count, 1), per_token),
        _cut(places, block_count, 1, mode="constant", constant_values=-1),
    )
    results, sums = lax.map(jax.checkpoint(run_block, prevent_cse=False), blocks)
    return _join(results, length, batch_axis + 1), jax.tree.map(lambda stack: stack.sum(axis=0), sums)


def _cut(x: Array, block_count: int, axis: int, mode: str = "edge", **fill: int) -> Array:
    """Stacks runs of consecutive tokens along a new first axis. Under a window, a run sees few keys."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, -x.shape[axis] % block_count)
    runs = jnp.pad(x, padding, mode, **fill).reshape(*x.shape[:axis], block_count, -1, *x.shape[axis + 1 :])
    return jnp.moveaxis(runs, axis, 0)


def _join(blocks: Array, length: int, axis: int) -> Array:
    """Undoes `_cut`."""
    padded = lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
    return lax.slice_in_dim(padded, 0, length, axis=axis)


def with_dropout_at(module: Any, places: Array, row_length: int) -> Any:
    """Returns a module for the tokens at `places` [B, S], which gives them the dropout that they get in their rows."""
    if not any(einsum.lora_dropout for einsum in named(module, Einsum).values()):
        return module
    module = nnx.clone(module)
    for einsum in named(module, Einsum).values():
        if einsum.stack_shape:  # Experts take their tokens in blocks of their own.
            continue
        if einsum.lora_row_length:  # The rows are themselves some places of longer ones.
            einsum.set_lora_places(take_places(einsum.lora_places[...], places), einsum.lora_row_length)
        else:
            einsum.set_lora_places(places, row_length)
    return module
