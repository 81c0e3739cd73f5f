"""The KV cache, and the state of a recurrent layer.

Positions [B, T] count each row's tokens from 0, and are -1 on padding. A `lookahead` [B, T] says how many of the next
tokens each one also sees, where attention is not causal.
Axes: B batch, T new tokens, S slots, K key heads, H head size.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.backend.attention import in_reach
from jaxmodels.layers.experts import ExpertLoad
from jaxmodels.layers.specs import AttentionSpec


class KeysValues(NamedTuple):
    """The keys and values that one call's queries attend to. A layer that shares another's is handed these."""

    keys: Array  # [B, K, S, H]
    values: Array  # [B, K, S, H]
    mask: Array | None = None  # [B, T, S]
    segment_ids: Array | None = None  # [B, T], in place of the mask when there is no cache
    lookahead: Array | None = None  # [B, T], which goes with the segment ids


def lookahead_within(in_span: Array) -> Array:
    """Returns the lookahead by which each unbroken run of true values in `in_span` [B, T] attends both ways."""
    columns = jnp.arange(in_span.shape[1])
    first_outside = lax.cummin(jnp.where(in_span, len(columns), columns), axis=1, reverse=True)
    return jnp.where(in_span, first_outside - columns - 1, 0)


def _mask(query_positions: Array, key_positions: Array, window: int | None, lookahead: Array | None) -> Array:
    distance = query_positions[:, :, None] - key_positions[:, None, :]
    return in_reach(distance, window, lookahead) & (key_positions[:, None, :] >= 0)


def packed_keys_values(keys: Array, values: Array, positions: Array, lookahead: Array | None) -> KeysValues:
    """Gives each example that a row packs its own segment id. An example starts where the position is 0."""
    segment_ids = jnp.where(positions < 0, 0, 1 + jnp.cumsum(positions == 0, axis=1))
    return KeysValues(keys.swapaxes(1, 2), values.swapaxes(1, 2), segment_ids=segment_ids, lookahead=lookahead)


class KVCache(NamedTuple):
    """A ring buffer that holds position p in slot p modulo S. A sliding layer's is no longer than its window."""

    keys: Array  # [B, K, S, H]
    values: Array  # [B, K, S, H]
    positions: Array  # [B, S], -1 where empty

    @classmethod
    def empty(cls, spec: AttentionSpec, batch: int, length: int, dtype: DTypeLike) -> Self:
        slots = min(length, spec.window or length)
        shape = (batch, spec.kv_heads, slots, spec.head_size)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.full((batch, slots), -1, jnp.int32))

    def extend(
        self, keys: Array, values: Array, positions: Array, window: int | None, lookahead: Array | None = None
    ) -> tuple[KeysValues, "KVCache"]:
        """Adds keys and values [B, T, K, H], and returns what their queries attend to and the new cache."""
        seen = written = self._write(keys, values, positions)
        if positions.shape[1] > 1 and self.positions.shape[1] == window:
            # The later of the new tokens overwrite slots that the earlier ones still have to see.
            seen = KVCache(
                jnp.concatenate([self.keys, keys.swapaxes(1, 2)], axis=2),
                jnp.concatenate([self.values, values.swapaxes(1, 2)], axis=2),
                jnp.concatenate([self.positions, positions], axis=1),
            )
        return KeysValues(seen.keys, seen.values, _mask(positions, seen.positions, window, lookahead)), written

    def _write(self, keys: Array, values: Array, positions: Array) -> "KVCache":
        batch, heads, size, _ = self.keys.shape
        kept = (positions >= 0) & (positions > positions.max(axis=1, keepdims=True) - size)
        slots = jnp.where(kept, positions % size, size)  # Out of bounds, and so dropped.
        rows = jnp.arange(batch)[:, None]
        index = (rows[..., None], jnp.arange(heads), slots[..., None])
        return KVCache(
            self.keys.at[index].set(keys, mode="drop"),
            self.values.at[index].set(values, mode="drop"),
            self.positions.at[rows, slots].set(positions, mode="drop"),
        )


class DeltaCache(NamedTuple):
    """The state of a Gated DeltaNet layer, which does not grow with the length."""

    recurrent_state: Array  # [B, heads, key size, value size], in float32
    conv_state: Array  # [B, kernel - 1, channels], the convolution's last inputs


class LayerState(NamedTuple):
    """What passes in and out of a decoder layer besides its activations."""

    cache: KVCache | DeltaCache | None
    keys_values: KeysValues | None
    expert_load: ExpertLoad | None = None
