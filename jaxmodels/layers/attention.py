"""Grouped-query attention with rotary positions.

Axes: B batch, T tokens, D width, N query heads, K key heads, H head size, C key or value.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxmodels.layers.backend import attend, attend_causally, attend_to_cache
from jaxmodels.layers.cache import AttentionState, KVCache, Memory, uncached_memory
from jaxmodels.layers.einsum import Einsum
from jaxmodels.layers.norms import RMSNorm, rms_normalize
from jaxmodels.layers.rope import rotate
from jaxmodels.layers.specs import AttentionSpec


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width, size = spec.width, spec.head_size
        einsum = functools.partial(Einsum, clipped=spec.clipped, bias=spec.bias, rngs=rngs)
        self.q_einsum = einsum("D,NDH", (spec.heads, width, size * (1 + spec.gated)), ("heads", "embed", None))
        self.attn_vec_einsum = einsum("NH,NHD", (spec.heads, size, width), ("heads", None, "embed"))
        if spec.norm_eps is not None:
            self.query_norm = RMSNorm(size, spec.norm_eps, spec.norm_offset)
        if spec.kv_source is None:
            self.kv_einsum = einsum("D,CKDH", (2, spec.kv_heads, width, size), ("heads", "embed", None))
            if spec.norm_eps is not None:
                self.key_norm = RMSNorm(size, spec.norm_eps, spec.norm_offset)

    def __call__(
        self, x: Array, positions: Array, state: AttentionState, places: Array | None = None
    ) -> tuple[Array, AttentionState]:
        """Causal attention, over the memory of the layer's source if it has one.

        `places` are what `rotate` takes, where those are not the positions.
        """
        cache, memory = state
        places = positions if places is None else places
        if memory is None:
            keys, values = self.keys_and_values(x, places)
            if cache is None:
                memory = uncached_memory(keys, values, positions)
            else:
                memory, cache = cache.extend(keys, values, positions, self.spec.window)
        return self.read(x, places, memory, attend_to_cache), AttentionState(cache, memory)

    def both_ways(self, x: Array, places: Array, mask: Array | None = None) -> Array:
        """Every token sees all those in `mask` [B, 1, T]."""
        keys, values = (each.swapaxes(1, 2) for each in self.keys_and_values(x, places))
        return self.read(x, places, Memory(keys, values, mask), attend)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> KVCache | None:
        return KVCache.empty(self.spec, batch, length, dtype) if self.spec.kv_source is None else None

    def rotate(self, x: Array, places: Array) -> Array:
        return rotate(x, places, self.spec.rope_theta, self.spec.rope_fraction, self.spec.rope_slowing)

    def keys_and_values(self, x: Array, places: Array) -> tuple[Array, Array]:
        keys, values = jnp.unstack(self.kv_einsum(x), axis=2)
        if self.spec.norm_eps is not None:
            keys = self.key_norm(keys)
            values = rms_normalize(values, self.spec.norm_eps) if self.spec.unit_values else values
        return self.rotate(keys, places), values

    def read(self, x: Array, places: Array, memory: Memory, masked: Callable[..., Array]) -> Array:
        spec = self.spec
        projected = self.q_einsum(x)
        queries, gates = projected[..., : spec.head_size], projected[..., spec.head_size :]
        if spec.norm_eps is not None:
            queries = self.query_norm(queries)
        arrays = self.rotate(queries, places), memory.keys, memory.values
        scale = 1.0 if spec.unit_values else spec.head_size**-0.5
        if memory.examples is not None:
            mixed = attend_causally(*arrays, memory.examples, spec.window, scale)
        else:
            mixed = masked(*arrays, memory.mask, scale)
        return self.attn_vec_einsum(mixed * jax.nn.sigmoid(gates) if spec.gated else mixed)
