"""What a decoder layer reads besides its activations: its inputs, keys and values, KV cache or recurrent state.

Axes: B batch, T new tokens, S cache entries, P pages, K key heads, H head_dim.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxmodels.layers.backend import AttentionMask, Lookahead, PageTable
from jaxmodels.layers.execution import execution
from jaxmodels.layers.experts import ExpertLoad
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.parallel.sharding import constrain, constrain_cache

PAGE_SIZE = 256


class LayerInputs(NamedTuple):
    """What a layer knows of each token. Every array is [B, T, ...]."""

    positions: Array
    """They count each example's tokens from 0, and are -1 on padding."""
    rope_positions: Array
    """What the family's `apply_rope` takes."""
    lookahead: Lookahead | None = None
    """It applies only in the layers that have a window."""
    per_layer_input: Array | None = None
    """Gemma's per-layer embedding. Before the decoder hands a layer its own, it has an axis of layers."""
    places: Array | None = None
    """Where these tokens stand in their rows, if only some of a row's tokens pass through the layer."""


def is_decoding_step(x: Array) -> bool:
    """Tells whether only the first token of each row of x [B, T, ...] can be real."""
    return x.shape[1] - execution().spare_tokens == 1


class RowKeysValues(NamedTuple):
    """The keys and values of whole rows, which may pack several examples."""

    keys: Array  # [B, K, T, H]
    values: Array  # [B, K, T, H]
    segment_ids: Array  # [B, T]

    @classmethod
    def of(cls, keys: Array, values: Array, positions: Array) -> Self:
        """Takes keys and values [B, T, K, H]. An example starts where the position is 0."""
        # Over a sharded axis, a GPU's compiler makes a loop of a running sum, or fails.
        starts_so_far = constrain(jnp.cumsum(constrain(positions == 0), axis=1))
        segment_ids = jnp.where(positions < 0, 0, 1 + starts_so_far)
        return cls(keys.swapaxes(1, 2), values.swapaxes(1, 2), segment_ids)

    def mask(self, inputs: LayerInputs, window: int | None) -> AttentionMask:
        query_segments = self.segment_ids
        if inputs.places is not None:
            query_segments = jnp.take_along_axis(query_segments, inputs.places, axis=1, mode="clip")
        return _causal_mask(
            inputs, window, query_segments=query_segments, key_segments=self.segment_ids, query_places=inputs.places
        )


def _causal_mask(inputs: LayerInputs, window: int | None, **arrays: Any) -> AttentionMask:
    # Layers without a window stay causal, even within a picture.
    return AttentionMask(causal=True, window=window, lookahead=inputs.lookahead if window else None, **arrays)


class KVCache(NamedTuple):
    """A ring buffer that holds position p in entry p modulo S. A sliding layer's is no longer than its window."""

    keys: Array  # [B, K, S, H]
    values: Array  # [B, K, S, H]
    positions: Array  # [B, S], -1 where empty

    @classmethod
    def empty(cls, spec: AttentionSpec, batch: int, length: int, dtype: DTypeLike) -> Self:
        entries = min(length, spec.window or length)
        shape = (batch, spec.kv_heads, entries, spec.head_dim)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.full((batch, entries), -1, jnp.int32))

    def mask(self, inputs: LayerInputs, window: int | None) -> AttentionMask:
        return _causal_mask(inputs, window, query_places=inputs.positions, key_places=self.positions)

    def extend(self, keys: Array, values: Array, positions: Array, window: int | None) -> tuple["KVCache", "KVCache"]:
        """Adds keys and values [B, T, K, H], and returns what their queries attend to and the new cache."""
        new_cache = constrain_cache(self._write(keys, values, positions))
        if is_decoding_step(positions) or self.positions.shape[1] != window:
            return new_cache, new_cache
        # The later of the new tokens overwrite entries that the earlier ones still have to see.
        visible = KVCache(
            jnp.concatenate([self.keys, keys.swapaxes(1, 2)], axis=2),
            jnp.concatenate([self.values, values.swapaxes(1, 2)], axis=2),
            jnp.concatenate([self.positions, positions], axis=1),
        )
        return visible, new_cache

    def _write(self, keys: Array, values: Array, positions: Array) -> "KVCache":
        batch, heads, capacity, _ = self.keys.shape
        is_written = (positions >= 0) & (positions > positions.max(axis=1, keepdims=True) - capacity)
        entries = jnp.where(is_written, positions % capacity, capacity)  # Out of bounds, and so dropped.
        rows = jnp.arange(batch)[:, None]
        index = (rows[..., None], jnp.arange(heads), entries[..., None])
        if is_decoding_step(positions):
            # A scatter is a kernel of its own in each layer, and this is not.
            new_positions = jnp.where(jnp.arange(capacity) == entries[:, :1], positions[:, :1], self.positions)
        else:
            new_positions = self.positions.at[rows, entries].set(positions, mode="drop")
        return KVCache(
            self.keys.at[index].set(keys, mode="drop"), self.values.at[index].set(values, mode="drop"), new_positions
        )


class PagedKVCache(NamedTuple):
    """A pool of pages, of which each row of a decoding batch takes as many as it needs. It has no window.

    A row fills its pages in order, so what their last owner left is never visible.
    """

    keys: Array  # [P, K, PAGE_SIZE, H]
    values: Array  # [P, K, PAGE_SIZE, H]
    table: PageTable | None = None
    """All layers have the same one, so it is set only within a decoding step."""

    @classmethod
    def empty(cls, spec: AttentionSpec, pages: int, dtype: DTypeLike) -> Self:
        keys, values, _ = KVCache.empty(spec, pages, PAGE_SIZE, dtype)
        return cls(keys, values)

    @classmethod
    def of(cls, rows: KVCache) -> Self:
        """Cuts whole rows into pages, of which the first row's come first."""

        def in_pages(x: Array) -> Array:
            batch, heads, _, head_dim = x.shape
            pages = x.reshape(batch, heads, -1, PAGE_SIZE, head_dim).swapaxes(1, 2)
            return pages.reshape(-1, heads, PAGE_SIZE, head_dim)

        return cls(in_pages(rows.keys), in_pages(rows.values))

    def whole_rows(self, pages: Array) -> KVCache:
        """Joins each row's pages [B, pages of a row], as if all were full."""

        def joined(x: Array) -> Array:
            _, heads, _, head_dim = x.shape
            return x[pages].swapaxes(1, 2).reshape(len(pages), heads, -1, head_dim)

        length = pages.shape[1] * PAGE_SIZE
        positions = jnp.broadcast_to(jnp.arange(length), (len(pages), length))
        return KVCache(joined(self.keys), joined(self.values), positions)

    def mask(self, inputs: LayerInputs, window: int | None) -> AttentionMask:
        return AttentionMask(causal=True, query_places=inputs.positions, page_table=self.table)

    def extend(self, keys: Array, values: Array, positions: Array, window: int | None) -> tuple[Self, Self]:
        """Adds keys and values [B, T, K, H], as `KVCache.extend` does. The table must have their pages already."""
        assert self.table is not None and window is None
        page_count, heads = self.keys.shape[:2]
        pages = jnp.take_along_axis(self.table.pages, positions // PAGE_SIZE, axis=1, mode="clip")
        pages = jnp.where(positions >= 0, pages, page_count)  # Out of bounds, and so dropped.
        index = (pages[..., None], jnp.arange(heads), positions[..., None] % PAGE_SIZE)
        new_cache = self._replace(
            keys=constrain_cache(self.keys.at[index].set(keys, mode="drop")),
            values=constrain_cache(self.values.at[index].set(values, mode="drop")),
        )
        return new_cache, new_cache


KeysValues = RowKeysValues | KVCache | PagedKVCache
"""What one call's queries attend to. A layer that shares another's keys and values is handed these."""


class DeltaCache(NamedTuple):
    """The state of a Gated DeltaNet layer, which does not grow with the length."""

    recurrent_state: Array  # [B, heads, key size, value size], in float32
    conv_state: Array  # [B, kernel - 1, channels], the convolution's last inputs


LayerCache = KVCache | PagedKVCache | DeltaCache | None
"""None is for a layer that shares another's keys and values."""


class LayerState(NamedTuple):
    """What passes in and out of a decoder layer besides its activations."""

    cache: LayerCache
    keys_values: KeysValues | None
    expert_load: ExpertLoad | None = None
