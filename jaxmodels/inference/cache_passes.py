"""The jitted passes that make, grow and copy a KV cache. Only they know how its arrays are laid out.

Under pmap each device has its own rows and pages, so a number from the host is taken modulo their count.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.inference.compilation import BatchedJit
from jaxmodels.layers.attention.cache import KVCache, LayerCache, PagedKVCache
from jaxmodels.layers.backend import PageTable
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.common.language_model import Cache, LanguageModel


class Sources(NamedTuple):
    """Where each part of a cache is copied from. -1 leaves it as it is."""

    rows: Any  # [B]
    pages: Any  # [pages], for the layers that are paged on either side
    lengths: Any  # [B], how many of its source's tokens each row keeps


@functools.partial(BatchedJit, static=1, donate=False)
def grow_cache(module: LanguageModel, cache: Cache, rows: Array, _: None, length: int) -> tuple[None, Cache]:
    empty = module.empty_cache(len(rows), length)
    if not cache:
        return None, empty
    # A ring buffer that can still grow has not wrapped around, so its entries keep their indices.
    return None, jax.tree.map(lambda new, old: jax.lax.dynamic_update_slice(new, old, (0,) * new.ndim), empty, cache)


@functools.partial(BatchedJit, static=1, donate=False)
def empty_pools(module: LanguageModel, _cache: Cache, table: PageTable, _: None, length: int) -> tuple[None, Cache]:
    """Makes pools for the layers whose caches would grow without bound. A ring buffer holds up to `length` tokens."""
    layers = list(module.empty_cache(len(table.pages), length))
    for index, spec in enumerate(module.decoder_config.attention):
        if isinstance(spec, AttentionSpec) and spec.window is None and spec.kv_source is None:
            layers[index] = PagedKVCache.empty(spec, len(table.owners), module.dtype)
    return None, tuple(layers)


@functools.partial(BatchedJit, shared_is_state=True)
def copy_rows(_: LanguageModel, cache: Cache, sources: Sources, source_cache: Cache) -> tuple[None, Cache]:
    """Overwrites rows of the cache with those of `source_cache`. Either may be paged, and they may differ in size."""

    def copied(target: LayerCache, source: LayerCache) -> LayerCache:
        if isinstance(target, PagedKVCache):
            pool = PagedKVCache.of(source) if isinstance(source, KVCache) else source
            return _replaced(target, _taken(pool, sources.pages), sources.pages >= 0)
        rows: LayerCache
        if isinstance(source, PagedKVCache):
            pages = sources.pages.reshape(len(sources.rows), -1)
            rows = source.whole_rows(pages % len(source.keys))
        else:
            rows = _taken(source, sources.rows)
        return _replaced(target, _cut_back(rows, sources.lengths), sources.rows >= 0)

    return None, tuple(map(copied, cache, source_cache))


@BatchedJit
def rewind(_module: LanguageModel, cache: Cache, lengths: Array, _: None) -> tuple[None, Cache]:
    return None, tuple(_cut_back(layer, lengths) for layer in cache)


def local_table(table: PageTable | None) -> PageTable | None:
    if table is None:
        return None
    pages = jnp.where(table.pages >= 0, table.pages % len(table.owners), -1)
    return PageTable(pages, table.owners % len(table.pages), table.starts)


def with_table(cache: Cache, table: PageTable | None) -> Cache:
    return tuple(layer._replace(table=table) if isinstance(layer, PagedKVCache) else layer for layer in cache)


def _taken(layer: LayerCache, indices: Array) -> LayerCache:
    return jax.tree.map(lambda x: x[indices % len(x)], layer)


def _cut_back(layer: LayerCache, lengths: Array) -> LayerCache:
    if not isinstance(layer, KVCache):
        return layer
    return layer._replace(positions=jnp.where(layer.positions < lengths[:, None], layer.positions, -1))


def _replaced(layer: LayerCache, new_layer: LayerCache, is_replaced: Array) -> LayerCache:
    def replaced(old: Array, new: Array) -> Array:
        # Entries keep their indices, as in `grow_cache`. -1 marks an empty position.
        padding = [(0, wanted - size, 0) for wanted, size in zip(old.shape, new.shape, strict=True)]
        empty = jnp.array(-1 if old.dtype == jnp.int32 else 0, old.dtype)
        return jnp.where(jnp.expand_dims(is_replaced, range(1, old.ndim)), jax.lax.pad(new, empty, padding), old)

    return jax.tree.map(replaced, layer, new_layer)
