"""Attention, which computes as few scores as its mask allows.

Axes: B batch, T queries, S keys, N query heads, K key heads, G queries to a key head, H head_dim.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jaxmodels.layers.backend import cpu_attention, kernels
from jaxmodels.layers.backend.compiler import by_platform
from jaxmodels.layers.backend.context_attention import across_context
from jaxmodels.layers.backend.cpu_attention import MASKED
from jaxmodels.layers.backend.mask import AttentionMask
from jaxmodels.layers.backend.matmul import contract
from jaxmodels.layers.backend.paged_attention import attend_to_pages
from jaxmodels.layers.backend.tiled_attention import attend_in_tiles
from jaxmodels.layers.execution import KEPT_WITHOUT_REMAT, executing, execution, kept
from jaxmodels.layers.places import pad_tokens, put_places, take_places
from jaxmodels.parallel.sharding import pieces_per_row, rows_per_device

# A smaller block wastes fewer scores outside the window, and copies each key into more bands.
_SMALLEST_BLOCK = 32
_BAND_BLOCK = 128
# From this length, leaving out the later keys of a causal row saves a CPU more than the further matmuls cost.
_LONG_ROW = 512


class _Band(NamedTuple):
    """The keys that a block of queries can see: those at its own places, and whole blocks before and after them."""

    block: int
    before: int
    after: int

    @property
    def width(self) -> int:
        return (self.before + 1 + self.after) * self.block


def attend(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Attends with queries [B, T, N, H] to keys and values [B, K, S, H]. Consecutive query heads share a key head."""
    with jax.named_scope("attention"):
        if mask.page_table is not None:
            return attend_to_pages(queries, keys, values, mask, scale)
        if mask.key_places is not None:
            return _to_cache(queries, keys, values, mask, scale)
        if mask.query_places is not None:
            return kept(_from_places(queries, keys, values, mask, scale))
        if mask.causal and pieces_per_row(*queries.shape[:2]) > 1:
            return across_context(functools.partial(attend, scale=scale), queries, keys, values, mask)
        return kept(_in_order(queries, keys, values, mask, scale))


def _to_cache(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    if spare := execution().spare_tokens:  # Scoring them would cost a GPU two more kernels.
        with executing(spare_tokens=0):
            attended = _to_cache(queries[:, :-spare], keys, values, mask.map_queries(lambda x: x[:, :-spare]), scale)
        return pad_tokens(attended, 0, spare)

    def on_cpu(queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        return cpu_attention.attend_to_cache(queries, keys, values, mask.dense(queries, keys), scale)

    return by_platform(
        queries, keys, values, mask, cpu=on_cpu, default=functools.partial(_by_query_blocks, scale=scale)
    )


def _from_places(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Attends from some of a row's places. If they are many, the whole row's band has fewer scores than they have."""
    length = keys.shape[2]
    band = _band_of(mask, length)
    if band is not None and _suits_tiles(keys, mask) and 2 * queries.shape[1] <= length:
        return attend_in_tiles(queries, keys, values, mask, scale)
    if band is None or queries.shape[1] <= band.width:
        return _unfused(queries, keys, values, mask, scale)
    assert mask.query_places is not None
    spread = functools.partial(put_places, places=mask.query_places, length=length)
    whole_row = replace(mask.map_queries(spread), query_places=None, query_segments=mask.key_segments)
    return take_places(_in_order(spread(queries), keys, values, whole_row, scale), mask.query_places)


def _in_order(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    arguments = queries, keys, values, mask
    plain = functools.partial(_unfused, scale=scale)
    choices: dict[str, Callable[..., Array]] = {}
    if band := _band_of(mask, keys.shape[2]):
        plain = functools.partial(_banded, scale=scale, band=band)
    elif mask.causal and mask.lookahead is None and queries.shape[1] >= _LONG_ROW:
        choices["cpu"] = functools.partial(_in_quarters, scale=scale)
    if kernels.can_use_splash(*arguments):
        choices["tpu"] = functools.partial(kernels.splash_attention, scale=scale)
    return by_platform(*arguments, default=plain, **choices)


def _band_of(mask: AttentionMask, length: int) -> _Band | None:
    """Returns a sliding window's band, unless it would cover most of the row."""
    ahead = 0 if mask.lookahead is None else mask.lookahead.most
    if mask.window is None or ahead is None:
        return None
    block = min(max(mask.window, _SMALLEST_BLOCK), _BAND_BLOCK)
    band = _Band(block, before=-(-(mask.window - 1) // block), after=-(-ahead // block))
    return band if 4 * band.width <= 3 * length else None


def _banded(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float, band: _Band) -> Array:
    """Makes a row of each block of queries and its band of keys, so that the cost is linear in the length."""
    batch, tokens = queries.shape[:2]
    block_count = -(-tokens // band.block)

    def to_blocks(x: Array) -> Array:
        """Reshapes [B, T, ...] to [B * block_count, block, ...]."""
        return pad_tokens(x, 0, -tokens % band.block).reshape(batch * block_count, band.block, *x.shape[2:])

    def to_bands(x: Array, fill: int = 0) -> Array:
        """Copies [B, S, ...] to [B * block_count, width, ...]."""
        after = band.after * band.block + -tokens % band.block
        padded = pad_tokens(x, band.before * band.block, after, constant_values=fill)
        padded = padded.reshape(batch, -1, band.block, *x.shape[2:])
        shifted = [padded[:, shift : shift + block_count] for shift in range(band.width // band.block)]
        return jnp.concatenate(shifted, axis=2).reshape(batch * block_count, band.width, *x.shape[2:])

    mask = mask.with_places(queries, keys).map_queries(to_blocks).map_keys(functools.partial(to_bands, fill=-1))
    keys = to_bands(keys.swapaxes(1, 2)).swapaxes(1, 2)
    values = to_bands(values.swapaxes(1, 2)).swapaxes(1, 2)
    attended = _unfused(to_blocks(queries), keys, values, mask, scale)
    return attended.reshape(batch, -1, *attended.shape[2:])[:, :tokens]


def _in_quarters(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Leaves out the keys that come after each quarter of a causal row, which are 3/8 of the work."""
    tokens = queries.shape[1]
    size = -(-tokens // 4)
    mask = mask.with_places(queries, keys)

    def quarter(start: int) -> Array:
        query_range = slice(start, start + size)
        key_range = slice(start + size)
        quarter_mask = mask.map_queries(lambda x: x[:, query_range]).map_keys(lambda x: x[:, key_range])
        return _unfused(queries[:, query_range], keys[:, :, key_range], values[:, :, key_range], quarter_mask, scale)

    return jnp.concatenate([quarter(start) for start in range(0, tokens, size)], axis=1)


def _unfused(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Scores every pair of a short row and the visible tiles of a long one, unless cuDNN takes these shapes."""
    is_tiled = _suits_tiles(keys, mask)
    plain = functools.partial(attend_in_tiles if is_tiled else _by_query_blocks, scale=scale)
    # cuDNN reads a dense mask, which tiles do without.
    may_fuse = not is_tiled or kernels.has_room_for_mask(queries, keys)
    if may_fuse and kernels.can_use_cudnn(queries, keys, values, mask):
        cudnn = functools.partial(kernels.cudnn_attention, scale=scale)
        return by_platform(queries, keys, values, mask, cuda=cudnn, default=plain)
    return plain(queries, keys, values, mask)


def _suits_tiles(keys: Array, mask: AttentionMask) -> bool:
    return mask.causal and mask.key_places is None and execution().is_long(keys.shape[2])


def _by_query_blocks(queries: Array, keys: Array, values: Array, mask: AttentionMask, scale: float) -> Array:
    """Takes as many queries at a time as the device has room for. The backward pass then scores them again."""
    batch, tokens, heads, _ = queries.shape
    key_count = keys.shape[2]

    def attend_block(queries: Array, mask: AttentionMask) -> Array:
        visible = mask.dense(queries, keys)
        cpu = functools.partial(cpu_attention.attend_densely, scale=scale)
        default = functools.partial(_attend_densely, scale=scale)
        return by_platform(queries, keys, values, visible, cpu=cpu, default=default)

    score_count = rows_per_device(batch) * heads * tokens * key_count
    block_count = -(-score_count // execution().attention_scores)
    block_size = _SMALLEST_BLOCK * -(-tokens // (block_count * _SMALLEST_BLOCK))
    if block_size >= tokens:
        return attend_block(queries, mask)
    mask = mask.with_places(queries, keys)

    def to_blocks(x: Array) -> Array:
        return pad_tokens(x, 0, -tokens % block_size).reshape(batch, -1, block_size, *x.shape[2:]).swapaxes(0, 1)

    stacked_queries = to_blocks(queries)
    stacked_mask = mask.map_queries(to_blocks)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def attend_numbered(block: tuple[Array, Array]) -> Array:
        queries, number = block
        return attend_block(queries, stacked_mask.map_queries(lambda x: x[number]))

    attended = lax.map(attend_numbered, (stacked_queries, jnp.arange(len(stacked_queries)))).swapaxes(0, 1)
    return attended.reshape(batch, -1, *attended.shape[3:])[:, :tokens]


def _attend_densely(queries: Array, keys: Array, values: Array, visible: Array | None, scale: float) -> Array:
    batch, tokens, heads, head_dim = queries.shape
    grouped = queries.reshape(batch, tokens, keys.shape[1], -1, head_dim)
    logits = contract("BTKGH,BKSH->BKTGS", grouped, keys) * scale
    if visible is not None:
        logits += jnp.where(visible, 0, jnp.float32(MASKED))[:, None, :, None]
    return _softmax_average(logits, values).swapaxes(1, 2).reshape(batch, tokens, heads, -1)


@jax.custom_jvp
def _softmax_average(logits: Array, values: Array) -> Array:
    """Weighs the values by a float32 softmax. The backward pass needs only its rounded result, and no sum over it."""
    return _weighted_values(jax.nn.softmax(logits).astype(values.dtype), values)


@_softmax_average.defjvp
def _softmax_average_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    logits, values = primals
    # Without the barrier, XLA skips the rounding for the backward pass, and keeps float32 weights for it.
    weights = lax.optimization_barrier(jax.nn.softmax(logits).astype(values.dtype))
    weights = checkpoint_name(weights, KEPT_WITHOUT_REMAT)
    attended = kept(_weighted_values(weights, values))

    # The checkpoint keeps these float32 copies out of the saved arrays.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(weights: Array, values: Array, attended: Array, logits_tangent: Array, values_tangent: Array) -> Array:
        weighted_tangent = weights * logits_tangent
        renormalised = (weighted_tangent.sum(axis=-1, keepdims=True) * attended).astype(values.dtype)
        return (
            _weighted_values(weighted_tangent.astype(values.dtype), values)
            - renormalised
            + _weighted_values(weights, values_tangent)
        )

    return attended, tangent(weights, values, attended, *tangents)


def _weighted_values(weights: Array, values: Array) -> Array:
    return contract("BKTGS,BKSH->BKTGH", weights, values, values.dtype)
