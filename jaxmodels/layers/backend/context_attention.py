"""Causal attention over rows whose tokens are sharded along the mesh's `context` axis.

Queries are [B, T, N, H], and keys and values [B, K, T, H]. Each device holds one run of consecutive tokens.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxmodels.layers.backend.mask import AttentionMask
from jaxmodels.layers.execution import executing
from jaxmodels.layers.places import pad_tokens
from jaxmodels.parallel.sharding import CONTEXT, head_axes, token_axes

Attend = Callable[[Array, Array, Array, AttentionMask], Array]

# A halo of whole blocks keeps a length that the kernels take.
_HALO_MULTIPLE = 16


def across_context(attend: Attend, queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
    """Runs `attend`, which is written for one device, on each device's queries and the keys that they can see."""
    rows, tokens = token_axes(*queries.shape[:2])
    query_heads, key_heads = head_axes(queries.shape[2], keys.shape[1])
    query_spec = PartitionSpec(rows, tokens, query_heads)
    key_spec = PartitionSpec(rows, key_heads, tokens)
    specs = (query_spec, key_spec, key_spec, PartitionSpec(rows, tokens))
    on_device = functools.partial(_on_one_device, attend)
    return jax.shard_map(on_device, in_specs=specs, out_specs=query_spec, check_vma=False)(queries, keys, values, mask)


def _on_one_device(attend: Attend, queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
    ahead = 0 if mask.lookahead is None else mask.lookahead.most
    if mask.window is not None and ahead is not None:
        before, after = (-(-reach // _HALO_MULTIPLE) * _HALO_MULTIPLE for reach in (mask.window - 1, ahead))
        if max(before, after) <= queries.shape[1]:
            return _with_halo(attend, queries, keys, values, mask, before, after)
    return _with_all_keys(attend, queries, keys, values, mask)


def _with_all_keys(attend: Attend, queries: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
    """Deals the queries out in turn. Otherwise the last device would score twice the average number of keys."""
    batch, tokens = queries.shape[:2]
    gather = functools.partial(lax.all_gather, axis_name=CONTEXT, tiled=True)
    places = jnp.broadcast_to(lax.axis_index(CONTEXT) * tokens + jnp.arange(tokens), (batch, tokens))
    mask = replace(mask, query_places=places).map_keys(functools.partial(gather, axis=1)).map_queries(_deal)
    with executing(row_blocks=lax.axis_size(CONTEXT)):
        attended = attend(_deal(queries), gather(keys, axis=2), gather(values, axis=2), mask)
    return _take_back(attended)[:, :tokens]


def _deal(x: Array) -> Array:
    """Gives each of n devices every nth token of the whole row [B, T, ...], in order."""
    devices = lax.axis_size(CONTEXT)
    padded = pad_tokens(x, 0, -x.shape[1] % devices, mode="edge")
    rounds = padded.reshape(len(x), -1, devices, *x.shape[2:])
    return lax.all_to_all(rounds, CONTEXT, split_axis=2, concat_axis=1, tiled=True).squeeze(2)


def _take_back(x: Array) -> Array:
    rounds = lax.all_to_all(x[:, :, None], CONTEXT, split_axis=1, concat_axis=2, tiled=True)
    return lax.collapse(rounds, 1, 3)


def _with_halo(
    attend: Attend, queries: Array, keys: Array, values: Array, mask: AttentionMask, before: int, after: int
) -> Array:
    """A window needs only the neighbours' nearest keys. Queries of padding stand at those, to keep the row in order."""
    tokens = queries.shape[1]
    pad_queries = functools.partial(pad_tokens, before=before, after=after)
    own_segments = jnp.zeros(queries.shape[:2], jnp.int32) if mask.key_segments is None else mask.key_segments
    # The halo is zeros at both ends of a row, so no real token may be in segment 0.
    segments = _add_halo(own_segments + 1, 1, before, after)
    mask = replace(mask.map_queries(pad_queries), query_segments=segments, key_segments=segments)
    attended = attend(
        pad_queries(queries), _add_halo(keys, 2, before, after), _add_halo(values, 2, before, after), mask
    )
    return attended[:, before : before + tokens]


def _add_halo(x: Array, axis: int, before: int, after: int) -> Array:
    forwards = [(device, device + 1) for device in range(lax.axis_size(CONTEXT) - 1)]
    backwards = [(target, source) for source, target in forwards]
    length = x.shape[axis]
    pieces = [x]
    if before:
        pieces.insert(0, lax.ppermute(lax.slice_in_dim(x, length - before, length, axis=axis), CONTEXT, forwards))
    if after:
        pieces.append(lax.ppermute(lax.slice_in_dim(x, 0, after, axis=axis), CONTEXT, backwards))
    return jnp.concatenate(pieces, axis=axis)
