"""Grouped-query attention with RoPE.

Axes: B batch, T tokens, D hidden size, N query heads, K key heads, H head_dim, C key or value.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxmodels.layers.attention.cache import KeysValues, KVCache, LayerInputs, LayerState, PagedKVCache, RowKeysValues
from jaxmodels.layers.attention.rope import apply_rope
from jaxmodels.layers.backend import AttentionMask, attend
from jaxmodels.layers.norms import RMSNorm, rms_normalize
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import AttentionSpec


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        hidden_size = spec.hidden_size
        head_dim = spec.head_dim
        einsum = functools.partial(Einsum, clipped=spec.clipped, bias=spec.bias, rngs=rngs)
        query_size = 2 * head_dim if spec.gated else head_dim
        self.q_einsum = einsum("D,NDH", (spec.heads, hidden_size, query_size), ("heads", "embed", None))
        self.attn_vec_einsum = einsum("NH,NHD", (spec.heads, head_dim, hidden_size), ("heads", None, "embed"))
        if spec.norm_eps is not None:
            self.query_norm = RMSNorm(head_dim, spec.norm_eps, spec.norm_offset)
        if spec.kv_source is None:
            if spec.values_from_keys:
                self.k_einsum = einsum("D,KDH", (spec.kv_heads, hidden_size, head_dim), ("heads", "embed", None))
            else:
                self.kv_einsum = einsum("D,CKDH", (2, spec.kv_heads, hidden_size, head_dim), ("heads", "embed", None))
            if spec.norm_eps is not None:
                self.key_norm = RMSNorm(head_dim, spec.norm_eps, spec.norm_offset)

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        """Attends causally, to the keys and values that `state` holds, or else to its own."""
        if state.keys_values is None:
            state = self.with_keys_values(x, inputs, state)
        visible: KeysValues = state.keys_values  # type: ignore[assignment]
        mask = visible.mask(inputs, self.spec.window)
        return self._attend(x, inputs.rope_positions, visible.keys, visible.values, mask), state

    def with_keys_values(self, x: Array, inputs: LayerInputs, state: LayerState) -> LayerState:
        """Makes these tokens' keys and values, and adds them to any cache."""
        keys, values = self.keys_and_values(x, inputs.rope_positions)
        if state.cache is None:
            return LayerState(None, RowKeysValues.of(keys, values, inputs.positions))
        assert isinstance(state.cache, KVCache | PagedKVCache)
        visible, cache = state.cache.extend(keys, values, inputs.positions, self.spec.window)
        return LayerState(cache, visible)

    def bidirectional(self, x: Array, rope_positions: Array, mask: AttentionMask) -> Array:
        keys, values = self.keys_and_values(x, rope_positions)
        return self._attend(x, rope_positions, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> KVCache | None:
        return KVCache.empty(self.spec, batch, length, dtype) if self.spec.kv_source is None else None

    def apply_rope(self, x: Array, rope_positions: Array) -> Array:
        return apply_rope(x, rope_positions, self.spec.rope_theta, self.spec.rope_fraction, self.spec.rope_factors)

    def keys_and_values(self, x: Array, rope_positions: Array) -> tuple[Array, Array]:
        if self.spec.values_from_keys:
            keys = values = self.k_einsum(x)
        else:
            keys, values = jnp.unstack(self.kv_einsum(x), axis=2)
        if self.spec.norm_eps is not None:
            keys = self.key_norm(keys)
            if self.spec.value_norm:
                values = rms_normalize(values, self.spec.norm_eps)
        return self.apply_rope(keys, rope_positions), values

    def _attend(self, x: Array, rope_positions: Array, keys: Array, values: Array, mask: AttentionMask) -> Array:
        spec = self.spec
        projected = self.q_einsum(x)
        queries = projected[..., : spec.head_dim]
        gates = projected[..., spec.head_dim :]
        if spec.norm_eps is not None:
            queries = self.query_norm(queries)
        scale = 1.0 if spec.value_norm else spec.head_dim**-0.5
        attended = attend(self.apply_rope(queries, rope_positions), keys, values, mask, scale)
        if spec.gated:
            attended = attended * jax.nn.sigmoid(gates)
        return self.attn_vec_einsum(attended)
