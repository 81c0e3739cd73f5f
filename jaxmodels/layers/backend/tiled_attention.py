"""Causal attention over a long row, a tile of scores at a time, as FlashAttention (Dao et al., 2022) computes it.

Each block of queries visits only the range of keys that it can see, and the backward pass scores each tile again.
Axes: B batch, T queries, S keys, N query heads, K key heads, G queries to a key head, H head_dim.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend.cpu_attention import MASKED, PartialSoftmax
from jaxmodels.layers.backend.mask import AttentionMask
from jaxmodels.layers.backend.matmul import contract
from jaxmodels.layers.execution import execution, expected_trips, kept
from jaxmodels.layers.places import pad_tokens
from jaxmodels.parallel.sharding import rows_per_device

Carry = TypeVar("Carry")

# A larger tile wastes more scores past the diagonal, and a smaller one reads and writes the running sums more often.
_MOST_QUERIES = 2048
_FEWEST_QUERIES = 32
_FEWEST_BLOCKS = 8
_KEY_MULTIPLE = 128


@dataclass(frozen=True)
class _Tiling:
    query_count: int
    key_count: int
    """These are the sides of a tile."""
    trips: int
    """The tiles that a block of queries visits on average, in a row of one example. Only `plan` reads this."""

    @classmethod
    def of(cls, queries: Array, keys: Array, mask: AttentionMask) -> Self:
        batch, tokens, heads, _ = queries.shape
        length = keys.shape[2]
        scores_per_head = execution().attention_scores // (rows_per_device(batch) * heads)
        limit = min(math.isqrt(scores_per_head // 2), length // _FEWEST_BLOCKS, mask.window or length, _MOST_QUERIES)
        query_count = min(1 << (max(limit, _FEWEST_QUERIES).bit_length() - 1), tokens)
        row_queries = min(tokens * execution().row_blocks, length)
        block_count = -(-row_queries // query_count)
        if mask.window is None:
            key_count = min(2 * max(query_count, _KEY_MULTIPLE), length)
            # Queries at given places cost the most at the row's end.
            spans = [length - block * query_count for block in range(block_count)]
        else:
            reach = mask.window - 1 + (0 if mask.lookahead is None else mask.lookahead.most or 0)
            key_count = min(_KEY_MULTIPLE * -(-(query_count + reach) // _KEY_MULTIPLE), length)
            # Under a window, they cost the most if they are spread evenly.
            spans = [min(query_count * length // row_queries + reach, length)] * block_count
        tile_count = sum(-(-span // key_count) for span in spans)
        return cls(query_count, key_count, trips=max(-(-tile_count // block_count), 1))


class _Block(NamedTuple):
    """Some queries, and the range of keys that they can see. A stack of blocks has one more axis, in front."""

    queries: Array  # [B, T, K, G, H]
    mask: AttentionMask
    """It has only the queries' arrays."""
    first_key: Array
    last_key: Array


class _Row(NamedTuple):
    keys: Array
    values: Array
    mask: AttentionMask
    """It has only the keys' arrays."""


class _Tile(NamedTuple):
    start: Array
    keys: Array
    values: Array
    logits: Array  # [B, K, T, G, S]


def attend_in_tiles(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Takes keys in their order, and queries at any places. Sorted places leave the most tiles out."""
    batch, tokens, heads, head_dim = queries.shape
    tiling = _Tiling.of(queries, keys, mask)
    mask = mask.with_places(queries, keys)

    def to_blocks(x: Array) -> Array:
        padded = pad_tokens(x, 0, -tokens % tiling.query_count, mode="edge")
        return padded.reshape(batch, -1, tiling.query_count, *x.shape[2:]).swapaxes(0, 1)

    row = _Row(keys, values, replace(mask, lookahead=None, query_segments=None, query_places=None))
    block_masks = replace(mask, key_segments=None, key_places=None).map_queries(to_blocks)
    ranges = jax.vmap(lambda block_mask: _joined(block_mask, row.mask).key_range())(block_masks)
    grouped = queries.reshape(batch, tokens, keys.shape[1], -1, head_dim)
    attended = _attend(tiling, scale, _Block(to_blocks(grouped), block_masks, *ranges), row)
    return attended.swapaxes(0, 1).reshape(batch, -1, heads, values.shape[-1])[:, :tokens]


def _joined(query_mask: AttentionMask, key_mask: AttentionMask) -> AttentionMask:
    return replace(query_mask, key_segments=key_mask.key_segments, key_places=key_mask.key_places)


def _fold_tiles(
    tiling: _Tiling, scale: float, block: _Block, row: _Row, add_tile: Callable[[Carry, _Tile], Carry], initial: Carry
) -> Carry:
    """Scores each tile of a block's keys, and hands it to `add_tile`."""

    def visit(number: Array, carry: Carry) -> Carry:
        first_new_key = block.first_key + number * tiling.key_count
        # A tile that would pass the row's end starts earlier, and hides the keys that it repeats.
        start = jnp.minimum(first_new_key, row.keys.shape[2] - tiling.key_count)
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=tiling.key_count)
        keys = cut(row.keys, axis=2)
        mask = _joined(block.mask, row.mask.map_keys(functools.partial(cut, axis=1)))
        is_new = start + jnp.arange(tiling.key_count) >= first_new_key
        visible = mask.dense(block.queries, keys)
        assert visible is not None  # The mask is causal.
        logits = contract("BTKGH,BKSH->BKTGS", block.queries, keys) * scale
        logits = jnp.where(is_new & visible[:, None, :, None], logits, MASKED)
        return add_tile(carry, _Tile(start, keys, cut(row.values, axis=2), logits))

    trips = jnp.maximum(block.last_key - block.first_key, 0) // tiling.key_count + 1
    with expected_trips(tiling.trips):
        return lax.fori_loop(0, trips, visit, initial)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(tiling: _Tiling, scale: float, blocks: _Block, row: _Row) -> Array:
    attended, _ = _forward(tiling, scale, blocks, row)
    return attended


_Saved = tuple[_Block, _Row, Array, Array]
"""The inputs, the result, and each query's log-sum-exp."""


def _forward(tiling: _Tiling, scale: float, blocks: _Block, row: _Row) -> tuple[Array, _Saved]:
    def add_tile(old: PartialSoftmax, tile: _Tile) -> PartialSoftmax:
        max_logit = tile.logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(tile.logits - max_logit)
        weighted_values = contract("BKTGS,BKSH->BKTGH", weights.astype(tile.values.dtype), tile.values)
        return old.merged(PartialSoftmax(max_logit, weights.sum(axis=-1, keepdims=True), weighted_values))

    def attend_block(block: _Block) -> tuple[Array, Array]:
        zeros = jnp.zeros_like(block.queries[..., :1].swapaxes(1, 2), jnp.float32)
        empty = PartialSoftmax(zeros + MASKED, zeros, zeros.repeat(row.values.shape[-1], axis=-1))
        max_logit, total, weighted_values = _fold_tiles(tiling, scale, block, row, add_tile, empty)
        attended = (weighted_values / total).astype(row.values.dtype).swapaxes(1, 2)
        return attended, (max_logit + jnp.log(total))[..., 0]

    attended, log_totals = map(kept, lax.map(attend_block, blocks))
    return attended, (blocks, row, attended, log_totals)


class _Gradients(NamedTuple):
    """Float32 sums: for one block's queries, and for the whole row's keys and values."""

    queries: Array
    keys: Array
    values: Array


def _backward(tiling: _Tiling, scale: float, saved: _Saved, cotangents: Array) -> tuple[_Block, _Row]:
    blocks, row, all_attended, log_totals = saved
    dtype = row.values.dtype

    def add_block(
        of_row: tuple[Array, Array], inputs: tuple[_Block, Array, Array, Array]
    ) -> tuple[tuple[Array, Array], Array]:
        block, attended, log_total, cotangent = inputs
        # This is the mean of the weights' gradients under the softmax, found without a pass over the keys.
        mean_gradient = (cotangent.astype(jnp.float32) * attended).sum(axis=-1, keepdims=True).swapaxes(1, 2)

        def add_tile(sums: _Gradients, tile: _Tile) -> _Gradients:
            weights = jnp.exp(tile.logits - log_total[..., None])
            weights_gradient = contract("BTKGH,BKSH->BKTGS", cotangent, tile.values, dtype)
            logits_gradient = (weights * (weights_gradient - mean_gradient) * scale).astype(dtype)
            of_queries = contract("BKTGS,BKSH->BKTGH", logits_gradient, tile.keys)
            of_keys = contract("BKTGS,BTKGH->BKSH", logits_gradient, block.queries)
            of_values = contract("BKTGS,BTKGH->BKSH", weights.astype(dtype), cotangent)
            return _Gradients(
                sums.queries + of_queries,
                _add_at(sums.keys, of_keys, tile.start),
                _add_at(sums.values, of_values, tile.start),
            )

        initial = _Gradients(jnp.zeros_like(block.queries.swapaxes(1, 2), jnp.float32), *of_row)
        sums = _fold_tiles(tiling, scale, block, row, add_tile, initial)
        return (sums.keys, sums.values), sums.queries.astype(block.queries.dtype).swapaxes(1, 2)

    zeros = jnp.zeros_like(row.keys, jnp.float32), jnp.zeros_like(row.values, jnp.float32)
    (of_keys, of_values), of_queries = lax.scan(add_block, zeros, (blocks, all_attended, log_totals, cotangents))
    of_blocks, of_row = jax.tree.map(lambda _: None, (blocks, row))
    return (
        of_blocks._replace(queries=of_queries),
        of_row._replace(keys=of_keys.astype(row.keys.dtype), values=of_values.astype(dtype)),
    )


def _add_at(whole: Array, part: Array, start: Array) -> Array:
    old = lax.dynamic_slice_in_dim(whole, start, part.shape[2], axis=2)
    return lax.dynamic_update_slice_in_dim(whole, old + part, start, axis=2)


_attend.defvjp(_forward, _backward)
