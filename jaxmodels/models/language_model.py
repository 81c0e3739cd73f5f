"""What generation, scoring and training need from a family's module."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.cache import AttentionState, KVCache, Memory
from jaxmodels.layers.norms import RMSNorm

Cache = tuple[KVCache | None, ...]


class SoftTokens(NamedTuple):
    """Tower outputs that stand in for some tokens' embeddings."""

    values: Array | np.ndarray  # [B, T, D]
    mask: Array | np.ndarray  # [B, T], true where they do


class LanguageModel(nnx.Module):
    """A decoder of `layer_0`, `layer_1`... and `final_norm`, with whatever towers the family has."""

    final_norm: RMSNorm
    config: Any

    def __call__(self, tokens: Array, positions: Array | None = None, soft: SoftTokens | None = None) -> Array:
        """Float32 logits [B, T, V] for tokens [B, T].

        Positions count from 0 by default. Give -1 for padding, and start again at 0 to pack another example.
        """
        tokens = jnp.asarray(tokens)
        chex.assert_rank(tokens, 2)
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        chex.assert_equal_shape([tokens, positions])
        return self.logits(self.decode(tokens, jnp.asarray(positions), soft, None)[0])

    @abc.abstractmethod
    def decode(
        self, tokens: Array, positions: Array, soft: SoftTokens | None, cache: Cache | None
    ) -> tuple[Array, Cache]:
        """The final hidden states [B, T, D], and the cache with these tokens added."""

    @abc.abstractmethod
    def logits(self, hidden: Array) -> Array: ...

    def encode(self, kind: str, *arrays: Array) -> Array:
        """Soft tokens [B, slots, D] from what the family's processor prepared, by `encode_image` and its like."""
        return getattr(self, f"encode_{kind}")(*arrays)

    @property
    def dtype(self) -> jnp.dtype:
        return self.final_norm.scale.dtype

    @property
    def layers(self) -> list[Any]:
        return [getattr(self, f"layer_{index}") for index in range(len(self.config.decoder.attention))]

    def set_layers(self, layers: Sequence[nnx.Module]) -> None:
        for index, layer in enumerate(layers):
            setattr(self, f"layer_{index}", layer)

    def empty_cache(self, batch: int, length: int) -> Cache:
        specs = self.config.decoder.attention
        return tuple(KVCache.empty(s, batch, length, self.dtype) if s.kv_source is None else None for s in specs)

    def run_layers(self, x: Array, positions: Array, cache: Cache | None, *per_layer: Array) -> tuple[Array, Cache]:
        """A loop and not a scan, which on a CPU would copy each layer's weights for every token.

        Layer i is also handed row i of each `per_layer` array [B, T, L, ...].
        """
        # A pass without a cache may be differentiated, and then recomputing each layer saves its activations.
        call = jax.checkpoint(_call) if cache is None else _call
        memories: dict[int, Memory] = {}
        updated = []
        for index, layer in enumerate(self.layers):
            state = AttentionState(cache[index] if cache else None, memories.get(layer.attn.spec.kv_source))
            x, state = call(layer, x, positions, state, *(each[:, :, index] for each in per_layer))
            memories[index] = state.memory
            updated.append(state.cache)
        return x, tuple(updated)


def _call(layer: Any, *arguments: Any) -> Any:
    return layer(*arguments)


def with_soft_tokens(x: Array, soft: SoftTokens | None) -> Array:
    return x if soft is None else jnp.where(soft.mask[..., None], soft.values.astype(x.dtype), x)
