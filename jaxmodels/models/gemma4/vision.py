"""Gemma 4's vision tower, and the patch embedder that 12B has in its place.

Axes: B batch, T patches, D hidden size, I a patch's values. Patches come with their positions [B, T, 2] as (x, y),
which are -1 on padding. Those of one pooled square are consecutive, which attention cannot notice and which makes
pooling a reshape.
"""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.attention.rope import apply_rope
from jaxmodels.layers.backend import AttentionMask
from jaxmodels.layers.gemma_block import GemmaBlock
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.projection.einsum import Einsum, linear
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.layers.variables import Constant, random_weight
from jaxmodels.models.gemma4.config import VisionConfig, VisionTower

# PyTorch's default, which transformers leaves on 12B's LayerNorms whatever the config says.
_LAYER_NORM_EPS = 1e-5


def _with_positions(x: Array, position_embeddings: Array, positions: Array) -> Array:
    return x + position_embeddings[positions[..., 0], 0] + position_embeddings[positions[..., 1], 1]


class Entry(nnx.Module):
    def __init__(self, config: VisionConfig, *, rngs: nnx.Rngs) -> None:
        hidden_size = config.hidden_size
        self.input_projection = Einsum("I,ID", (3 * config.patch**2, hidden_size), (None, "embed"), rngs=rngs)
        self.pos_emb = random_weight((config.position_count, 2, hidden_size), ("embed",), hidden_size, rngs)

    def __call__(self, patches: Array, positions: Array) -> Array:
        position_embeddings = self.pos_emb[...]
        x = self.input_projection((2 * patches - 1).astype(position_embeddings.dtype))
        return _with_positions(x, position_embeddings, positions)


class PatchAttention(Attention):
    def apply_rope(self, x: Array, rope_positions: Array) -> Array:
        """Applies 2D RoPE, which rotates the first half of a head by x and the second by y."""
        x_half, y_half = jnp.split(x, 2, axis=-1)
        x_half = apply_rope(x_half, rope_positions[..., 0], self.spec.rope_theta)
        y_half = apply_rope(y_half, rope_positions[..., 1], self.spec.rope_theta)
        return jnp.concatenate([x_half, y_half], axis=-1)


class VisionBlock(GemmaBlock):
    def __init__(self, config: VisionTower, *, rngs: nnx.Rngs) -> None:
        super().__init__(PatchAttention(config.attention, rngs=rngs), config.intermediate_size, rngs=rngs)

    def __call__(self, x: Array, positions: Array) -> Array:
        mask = AttentionMask.without_padding(positions[..., 0] >= 0)
        attended = self.attn.bidirectional(self.attention_input(x), positions, mask)
        x += self.post_attention_norm(attended)
        return x + self.post_ffw_norm(self.mlp(self.pre_ffw_norm(x)))


class Transformer(nnx.Module):
    def __init__(self, config: VisionTower, *, rngs: nnx.Rngs) -> None:
        self.stacked_layers = StackedLayers(functools.partial(VisionBlock, config), config.depth, rngs=rngs)

    def __call__(self, x: Array, positions: Array) -> Array:
        return self.stacked_layers(x, positions)


class Standardize(nnx.Module):
    def __init__(self, hidden_size: int) -> None:
        self.bias = Constant(jnp.zeros(hidden_size))
        self.scale = Constant(jnp.ones(hidden_size))

    def __call__(self, x: Array) -> Array:
        return (x - self.bias[...]) * self.scale[...]


class VisionEncoder(nnx.Module):
    def __init__(self, config: VisionConfig, tower: VisionTower, *, rngs: nnx.Rngs) -> None:
        self.pool = config.pool
        self.entry = Entry(config, rngs=rngs)
        self.transformer = Transformer(tower, rngs=rngs)
        self.standardize = Standardize(config.hidden_size) if tower.standardize else None

    def __call__(self, patches: Array, positions: Array) -> Array:
        """Encodes patches [B, T, I] in 0..1 into tokens [B, T / pool squared, D]."""
        x = self.transformer(self.entry(patches, positions), positions)
        batch, _, hidden_size = x.shape
        pooled = x.reshape(batch, -1, self.pool**2, hidden_size).mean(axis=2, dtype=jnp.float32) * hidden_size**0.5
        if self.standardize:
            pooled = self.standardize(pooled)
        return pooled.astype(x.dtype)


class PatchEmbedder(nnx.Module):
    """Makes a token of each patch, which is as large as the tower's pooled squares."""

    def __init__(self, config: VisionConfig, *, rngs: nnx.Rngs) -> None:
        patch_values = 3 * config.token_side**2
        hidden_size = config.hidden_size
        norm = functools.partial(LayerNorm, eps=_LAYER_NORM_EPS, bias=True)
        self.patch_ln1 = norm(patch_values)
        self.patch_ln2 = norm(hidden_size)
        self.pos_norm = norm(hidden_size)
        self.patch_dense = linear(patch_values, hidden_size, (None, "embed"), rngs=rngs)
        self.pos_emb = random_weight((config.position_count, 2, hidden_size), ("embed",), hidden_size, rngs)

    def __call__(self, patches: Array, positions: Array) -> Array:
        position_embeddings = self.pos_emb[...]
        x = self.patch_ln2(self.patch_dense(self.patch_ln1(patches).astype(position_embeddings.dtype)))
        return self.pos_norm(_with_positions(x, position_embeddings, positions))
