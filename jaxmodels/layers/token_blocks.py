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
from jaxmodels.parallel.sharding import constrain_tokens, pieces_per_row, rows_per_device

Module = TypeVar("Module")


def count_blocks(batch: int, length: int) -> int:
    """Returns how many blocks the current options cut these rows into."""
    block_tokens = execution().block_tokens
    if block_tokens is None:
        return 1
    piece_length = length // pieces_per_row(batch, length)
    return min(-(-rows_per_device(batch) * piece_length // block_tokens), piece_length)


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
            result, sums = function(block_module, constrain_tokens(x, batch_axis), per_token, places)
        return constrain_tokens(result, batch_axis), sums

    places = jnp.broadcast_to(jnp.arange(length), (batch, length))
    blocks = (
        _cut(x, block_count, batch_axis + 1),
        jax.tree.map(lambda array: _cut(array, block_count, 1), per_token),
        _cut(places, block_count, 1, mode="constant", constant_values=-1),
    )
    results, sums = lax.map(jax.checkpoint(run_block, prevent_cse=False), blocks)
    return _join(results, length, batch_axis + 1), jax.tree.map(lambda stack: stack.sum(axis=0), sums)


def _cut(x: Array, block_count: int, axis: int, mode: str = "edge", **fill: int) -> Array:
    """Stacks runs of consecutive tokens along a new first axis. Under a window, a run sees few keys.

    Under `context`, a block takes one run from each device's piece of the row, so that no token moves.
    """
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    pieces = x.reshape(*before, pieces_per_row(*x.shape[axis - 1 : axis + 1]), -1, *after)
    padding = [(0, 0)] * pieces.ndim
    padding[axis + 1] = (0, -pieces.shape[axis + 1] % block_count)
    runs = jnp.pad(pieces, padding, mode, **fill).reshape(*pieces.shape[: axis + 1], block_count, -1, *after)
    return jnp.moveaxis(runs, axis + 1, 0).reshape(block_count, *before, -1, *after)


def _join(blocks: Array, length: int, axis: int) -> Array:
    """Undoes `_cut`."""
    piece_count = pieces_per_row(blocks.shape[axis], length)
    runs = blocks.reshape(*blocks.shape[: axis + 1], piece_count, -1, *blocks.shape[axis + 2 :])
    padded_pieces = lax.collapse(jnp.moveaxis(runs, 0, axis + 1), axis + 1, axis + 3)
    pieces = lax.slice_in_dim(padded_pieces, 0, length // piece_count, axis=axis + 1)
    return lax.collapse(pieces, axis, axis + 2)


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
