"""Attention. Axes: B batch, T queries, S slots, N query heads, K key heads, G queries to a key head, H head size."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend import kernels
from jaxmodels.layers.backend.compiler import by_platform, materialized
from jaxmodels.layers.backend.products import contract

# Finite, so that a wholly masked row gives finite values and gradients.
MASKED = -1e30
# Past this many scores per head, a CPU is quicker with one head at a time, which stays in its cache.
_LARGE_SCORES = 1 << 19
# Past this many, the scores of a block of queries are made at a time.
_MAX_SCORES, _QUERY_BLOCK = 1 << 24, 512
_KEY_BLOCK = 1024


class _PartialSoftmax(NamedTuple):
    """Attention over some of the keys, before its division by `total`. Each array is [B, K, G * T, ...]."""

    max_logit: Array
    total: Array
    weighted_values: Array


def _unnormalised(queries: Array, keys: Array, values: Array, mask: Array | None, scale: float) -> _PartialSoftmax:
    """With the mask added to the logits, and no transposition in between, a CPU fuses all this into one kernel."""
    batch, tokens, _, size = queries.shape
    rows, keys, values = materialized((queries.swapaxes(1, 2).reshape(batch, keys.shape[1], -1, size), keys, values))
    if tokens == 1:
        # A CPU transposes a product's second operand, which must not be the whole cache.
        logits = materialized(contract("BKSH,BKRH->BKSR", keys, rows)).swapaxes(2, 3) * scale
    else:
        logits = contract("BKRH,BKSH->BKRS", rows, keys) * scale
    if mask is not None:
        penalties = jnp.where(mask, 0, jnp.float32(MASKED))[:, None, None]
        logits = (logits.reshape(*keys.shape[:2], -1, tokens, keys.shape[2]) + penalties).reshape(logits.shape)
    max_logit = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    unnormalised_weights = jnp.exp(logits - max_logit)
    total = unnormalised_weights.sum(axis=-1, keepdims=True)
    weighted_values = contract("BKRS,BKSH->BKRH", unnormalised_weights.astype(values.dtype), values)
    return _PartialSoftmax(max_logit, total, weighted_values)


def _like_queries(mixed: Array, queries: Array) -> Array:
    batch, tokens, heads, _ = queries.shape
    return mixed.astype(queries.dtype).reshape(batch, heads, tokens, -1).swapaxes(1, 2)


def attend(queries: Array, keys: Array, values: Array, mask: Array | None, scale: float) -> Array:
    """Attends with queries [B, T, N, H] to keys and values [B, K, S, H], under a mask [B, T or 1, S].

    Consecutive query heads share each of the K key heads.
    """
    batch, tokens, heads, _ = queries.shape
    kv_heads, slots = keys.shape[1:3]
    if tokens * slots > _MAX_SCORES and tokens > _QUERY_BLOCK:
        return _by_query_blocks(queries, mask, lambda some, mask: attend(some, keys, values, mask, scale))

    def all_heads(queries: Array, keys: Array, values: Array) -> Array:
        _, total, mixed = _unnormalised(queries, keys, values, mask, scale)
        return _like_queries(mixed / total, queries)

    def head_by_head(queries: Array, keys: Array, values: Array) -> Array:
        def one(head: Array) -> Array:
            shared = (lax.dynamic_index_in_dim(x, head // (heads // kv_heads), 1) for x in (keys, values))
            return all_heads(lax.dynamic_index_in_dim(queries, head, 2), *shared)[:, :, 0]

        return jnp.moveaxis(lax.map(jax.checkpoint(one), jnp.arange(heads)), 0, 2)

    if math.prod((batch, tokens, slots)) < _LARGE_SCORES:
        return all_heads(queries, keys, values)
    return lax.platform_dependent(queries, keys, values, cpu=head_by_head, default=all_heads)


def _by_query_blocks(queries: Array, mask: Array | None, function: Callable[[Array, Array | None], Array]) -> Array:
    """Applies `function` to a block of queries at a time, which keeps memory linear in the length."""
    batch, tokens = queries.shape[:2]

    def blocks(x: Array) -> Array:
        padded = jnp.pad(x, ((0, 0), (0, -tokens % _QUERY_BLOCK), *[(0, 0)] * (x.ndim - 2)))
        return padded.reshape(batch, -1, _QUERY_BLOCK, *x.shape[2:]).swapaxes(0, 1)

    masks = blocks(mask) if mask is not None and mask.shape[1] > 1 else None
    one = jax.checkpoint(lambda each: function(each[0], mask if masks is None else each[1]))
    mixed = lax.map(one, (blocks(queries), masks)).swapaxes(0, 1)
    return mixed.reshape(batch, -1, *mixed.shape[3:])[:, :tokens]


def in_reach(distance: Array, window: int | None, lookahead: Array | None) -> Array:
    """Tells whether a query sees a key that is `distance` [..., T, S] before it, with a `lookahead` [B, T] or none."""
    seen = distance >= (0 if lookahead is None else -lookahead[..., None])
    return seen if window is None else seen & (distance < window)


def attend_causally(
    queries: Array,
    keys: Array,
    values: Array,
    segment_ids: Array,
    window: int | None,
    scale: float,
    lookahead: Array | None = None,
) -> Array:
    """Computes causal attention for packed rows: a token sees the earlier ones of its window and its segment.

    With a `lookahead` [B, T], it also sees that many of the next tokens.
    """
    tokens, is_causal = queries.shape[1], lookahead is None

    def mask(segment_ids: Array) -> Array:
        distance = jnp.arange(tokens)[:, None] - jnp.arange(tokens)
        return (segment_ids[:, :, None] == segment_ids[:, None]) & in_reach(distance, window, lookahead)

    def under_mask(attention: Callable[..., Array], **options: bool) -> Callable[..., Array]:
        return lambda q, k, v, segment_ids: attention(q, k, v, mask(segment_ids), scale=scale, **options)

    plain, choices = under_mask(attend), dict[str, Callable[..., Array]]()
    if kernels.fits_splash(queries):
        causal = functools.partial(kernels.splash_attention, window=window, scale=scale)
        choices["tpu"] = causal if is_causal else under_mask(kernels.masked_splash_attention)
    if kernels.fits_cudnn(queries):
        choices["cuda"] = under_mask(kernels.cudnn_attention, is_causal=is_causal)

    def in_quarters(queries: Array, keys: Array, values: Array, segment_ids: Array) -> Array:
        # Leaves out the keys that a quarter of the queries cannot see, which is 3/8 of the work or more.
        size, whole = -(-tokens // 4), mask(segment_ids)
        spans = [(slice(at, at + size), slice(max(at - (window or at), 0), at + size)) for at in range(0, tokens, size)]
        parts = [attend(queries[:, t], keys[:, :, s], values[:, :, s], whole[:, t, s], scale) for t, s in spans]
        return jnp.concatenate(parts, axis=1)

    if tokens >= _QUERY_BLOCK and is_causal:
        choices["cpu"] = in_quarters
    arrays = queries, keys, values, segment_ids
    return lax.platform_dependent(*arrays, default=plain, **choices) if choices else plain(*arrays)


def attend_to_cache(queries: Array, keys: Array, values: Array, mask: Array, scale: float) -> Array:
    """Attends as `attend` does, with no gradient. A CPU reads a long KV cache only as far as it is filled."""

    def by_key_blocks(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        def part(number: Array | int) -> _PartialSoftmax:
            block = functools.partial(lax.dynamic_slice_in_dim, start_index=number * _KEY_BLOCK, slice_size=_KEY_BLOCK)
            return _unnormalised(queries, block(keys, axis=2), block(values, axis=2), block(mask, axis=2), scale)

        def merged(number: Array, old: _PartialSoftmax) -> _PartialSoftmax:
            """Merges blocks of attention by online softmax."""
            new = part(number)
            top = jnp.maximum(old.max_logit, new.max_logit)

            def rescaled_sum(of_old: Array, of_new: Array) -> Array:
                return of_old * jnp.exp(old.max_logit - top) + of_new * jnp.exp(new.max_logit - top)

            total = rescaled_sum(old.total, new.total)
            return _PartialSoftmax(top, total, rescaled_sum(old.weighted_values, new.weighted_values))

        last = jnp.where(mask.any(axis=(0, 1)), jnp.arange(mask.shape[2]), 0).max()
        empty = _PartialSoftmax(*map(jnp.full_like, jax.eval_shape(part, 0), (MASKED, 0, 0)))
        _, total, mixed = lax.fori_loop(0, last // _KEY_BLOCK + 1, merged, empty)
        return _like_queries(mixed / total, queries)

    whole = functools.partial(attend, scale=scale)
    if keys.shape[2] <= _KEY_BLOCK or keys.shape[2] % _KEY_BLOCK:
        return whole(queries, keys, values, mask)
    return by_platform(queries, keys, values, mask, cpu=by_key_blocks, default=whole)
