"""Attention under a dense mask, as a CPU runs it fastest.

Axes: B batch, T queries, S keys, N query heads, K key heads, G queries to a key head, R = G * T, H head_dim.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend.compiler import materialized
from jaxmodels.layers.backend.matmul import contract

# Finite, so that a wholly masked row gives finite values and gradients.
MASKED = -1e30
# Past this many scores per head, a CPU is quicker with one head at a time, which stays in its cache.
_LARGE_SCORES = 1 << 19
_KEY_BLOCK = 1024


class PartialSoftmax(NamedTuple):
    """Attention over some of the keys, before its division by `total`. Each array is [B, K, R, ...]."""

    max_logit: Array
    total: Array
    weighted_values: Array

    def merged(self, other: "PartialSoftmax") -> "PartialSoftmax":
        """Returns the attention over both sets of keys, by online softmax."""
        max_logit = jnp.maximum(self.max_logit, other.max_logit)

        def rescaled_sum(own_term: Array, other_term: Array) -> Array:
            return own_term * jnp.exp(self.max_logit - max_logit) + other_term * jnp.exp(other.max_logit - max_logit)

        total = rescaled_sum(self.total, other.total)
        return PartialSoftmax(max_logit, total, rescaled_sum(self.weighted_values, other.weighted_values))


def attend_densely(queries: Array, keys: Array, values: Array, visible: Array | None, scale: float) -> Array:
    batch, tokens, heads, _ = queries.shape
    kv_heads, key_count = keys.shape[1:3]

    def all_heads(queries: Array, keys: Array, values: Array) -> Array:
        _, total, weighted_values = partial_softmax(queries, keys, values, visible, scale)
        return like_queries(weighted_values / total, queries)

    def one_head(head: Array) -> Array:
        query_head = lax.dynamic_index_in_dim(queries, head, 2)
        key_head = lax.dynamic_index_in_dim(keys, head // (heads // kv_heads), 1)
        value_head = lax.dynamic_index_in_dim(values, head // (heads // kv_heads), 1)
        return all_heads(query_head, key_head, value_head)[:, :, 0]

    if math.prod((batch, tokens, key_count)) < _LARGE_SCORES:
        return all_heads(queries, keys, values)
    return jnp.moveaxis(lax.map(jax.checkpoint(one_head), jnp.arange(heads)), 0, 2)


def attend_to_cache(queries: Array, keys: Array, values: Array, visible: Array | None, scale: float) -> Array:
    """Reads a long KV cache only as far as it is filled. It has no gradient."""
    if visible is None or keys.shape[2] <= _KEY_BLOCK or keys.shape[2] % _KEY_BLOCK:
        return attend_densely(queries, keys, values, visible, scale)

    def attend_block(number: Array | int) -> PartialSoftmax:
        block = functools.partial(lax.dynamic_slice_in_dim, start_index=number * _KEY_BLOCK, slice_size=_KEY_BLOCK)
        return partial_softmax(queries, block(keys, axis=2), block(values, axis=2), block(visible, axis=2), scale)

    def merge_block(number: Array, old: PartialSoftmax) -> PartialSoftmax:
        return old.merged(attend_block(number))

    last_visible = jnp.where(visible.any(axis=(0, 1)), jnp.arange(visible.shape[2]), 0).max()
    shapes = jax.eval_shape(attend_block, 0)
    empty = PartialSoftmax(
        max_logit=jnp.full_like(shapes.max_logit, MASKED),
        total=jnp.full_like(shapes.total, 0),
        weighted_values=jnp.full_like(shapes.weighted_values, 0),
    )
    _, total, weighted_values = lax.fori_loop(0, last_visible // _KEY_BLOCK + 1, merge_block, empty)
    return like_queries(weighted_values / total, queries)


def partial_softmax(
    queries: Array, keys: Array, values: Array, visible: Array | None, scale: float, *, in_pages: bool = False
) -> PartialSoftmax:
    """With the mask added to the logits, and no transposition in between, a CPU fuses all this into one kernel."""
    batch, tokens, _, head_dim = queries.shape
    rows = queries.swapaxes(1, 2).reshape(batch, keys.shape[1], -1, head_dim)
    rows, keys, values = materialized((rows, keys, values))
    if tokens == 1 and not in_pages:
        # A CPU transposes a matmul's second operand, which may be a page, but not a whole cache.
        logits = materialized(contract("BKSH,BKRH->BKSR", keys, rows)).swapaxes(2, 3) * scale
    else:
        logits = contract("BKRH,BKSH->BKRS", rows, keys) * scale
    if visible is not None:
        penalties = jnp.where(visible, 0, jnp.float32(MASKED))[:, None, None]
        logits = (logits.reshape(*keys.shape[:2], -1, tokens, keys.shape[2]) + penalties).reshape(logits.shape)
    max_logit = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    unnormalised_weights = jnp.exp(logits - max_logit)
    total = unnormalised_weights.sum(axis=-1, keepdims=True)
    weighted_values = contract("BKRS,BKSH->BKRH", unnormalised_weights.astype(values.dtype), values)
    return PartialSoftmax(max_logit, total, weighted_values)


def like_queries(weighted_values: Array, queries: Array) -> Array:
    batch, tokens, heads, _ = queries.shape
    return weighted_values.astype(queries.dtype).reshape(batch, heads, tokens, -1).swapaxes(1, 2)
