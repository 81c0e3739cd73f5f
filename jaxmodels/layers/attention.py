"""Grouped-query attention with rotary positions.

Axes: B batch, T tokens, D width, N query heads, K key heads, H head size, C key or value.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import attend, attend_causally
from jaxmodels.layers.cache import AttentionState, Memory, uncached_memory
from jaxmodels.layers.einsum import Einsum
from jaxmodels.layers.norms import RMSNorm, rms_normalize
from jaxmodels.layers.rope import rotate
from jaxmodels.layers.specs import AttentionSpec


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width, size = spec.width, spec.head_size
        einsum = functools.partial(Einsum, clipped=spec.clipped, rngs=rngs)
        self.q_einsum = einsum("D,NDH", (spec.heads, width, size), ("heads", "embed", None))
        self.attn_vec_einsum = einsum("NH,NHD", (spec.heads, size, width), ("heads", None, "embed"))
        if spec.norm_eps is not None:
            self.query_norm = RMSNorm(size, spec.norm_eps)
        if spec.kv_source is None:
            self.kv_einsum = einsum("D,CKDH", (2, spec.kv_heads, width, size), ("heads", "embed", None))
            if spec.norm_eps is not None:
                self.key_norm = RMSNorm(size, spec.norm_eps)

    def __call__(self, x: Array, positions: Array, state: AttentionState) -> tuple[Array, AttentionState]:
        """Causal attention, over the memory of the layer's source if it has one."""
        cache, memory = state
        if memory is None:
            keys, values = self.keys_and_values(x, positions)
            if cache is None:
                memory = uncached_memory(keys, values, positions)
            else:
                memory, cache = cache.extend(keys, values, positions, self.spec.window)
        return self.read(x, positions, memory), AttentionState(cache, memory)

    def rotate(self, x: Array, positions: Array) -> Array:
        return rotate(x, positions, self.spec.rope_theta, self.spec.rope_fraction)

    def keys_and_values(self, x: Array, positions: Array) -> tuple[Array, Array]:
        keys, values = jnp.unstack(self.kv_einsum(x), axis=2)
        if self.spec.norm_eps is not None:
            keys, values = self.key_norm(keys), rms_normalize(values, self.spec.norm_eps)
        return self.rotate(keys, positions), values

    def read(self, x: Array, positions: Array, memory: Memory) -> Array:
        queries, scale = self.q_einsum(x), self.spec.head_size**-0.5
        if self.spec.norm_eps is not None:
            queries, scale = self.query_norm(queries), 1.0
        arrays = self.rotate(queries, positions), memory.keys, memory.values
        if memory.examples is None:
            return self.attn_vec_einsum(attend(*arrays, memory.mask, scale))
        return self.attn_vec_einsum(attend_causally(*arrays, memory.examples, self.spec.window, scale))
