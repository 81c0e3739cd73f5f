"""Qwen3.5's vision tower. Axes: B pictures, T patches, I a patch's values, D hidden size.

Each picture comes with its grid [B, 2], in rows and columns of patches. Patches past the grid are padding.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.rope import inverse_frequencies
from jaxmodels.layers.backend import AttentionMask, project
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.layers.transformer import MLP, TransformerBlock, exact_gelu
from jaxmodels.layers.variables import random_weight
from jaxmodels.models.qwen3_5.config import VisionConfig


class PatchEmbedding(nnx.Module):
    def __init__(self, config: VisionConfig, *, rngs: nnx.Rngs) -> None:
        shape = (config.frames, config.patch, config.patch, 3, config.hidden_size)
        self.kernel = random_weight(shape, (), 3 * config.frames * config.patch**2, rngs)
        self.bias = nnx.Param(jnp.zeros(config.hidden_size))

    def __call__(self, patches: Array) -> Array:
        kernel = self.kernel[...].reshape(patches.shape[-1], -1)
        return project(patches.astype(kernel.dtype), kernel, "I", "ID") + self.bias[...]


class VisionEncoder(nnx.Module):
    def __init__(self, config: VisionConfig, text_hidden_size: int, *, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden_size = config.hidden_size
        merged_size = config.hidden_size * config.merge**2
        self.patch_embedding = PatchEmbedding(config, rngs=rngs)
        self.positions = random_weight((config.positions_side**2, hidden_size), (), hidden_size, rngs)
        mlp = functools.partial(MLP, hidden_size, config.intermediate_size, hidden_size, jax.nn.gelu)
        block = functools.partial(TransformerBlock, hidden_size, config.heads, mlp, 1e-6)
        self.stacked_layers = StackedLayers(block, config.depth, rngs=rngs)
        self.merger_norm = LayerNorm(hidden_size, bias=True)
        self.merger = MLP(merged_size, merged_size, text_hidden_size, exact_gelu, rngs=rngs)

    def __call__(self, patches: Array, grids: Array) -> Array:
        """Encodes patches [B, T, I] into soft tokens [B, T / merge squared, the decoder's hidden size]."""
        config = self.config
        batch, count, _ = patches.shape
        real = jnp.arange(count) < grids.prod(axis=1, keepdims=True)
        coordinates = jnp.where(real[..., None], self._coordinates(count, grids), 0)
        x = self.patch_embedding(patches) + self._resampled_positions(coordinates, grids)
        x = x.astype(self.positions.dtype)
        head_dim = config.hidden_size // config.heads
        angles = coordinates[..., None] * inverse_frequencies(config.rope_theta, head_dim // 4)
        x = self.stacked_layers(x, AttentionMask.without_padding(real), angles.reshape(batch, count, -1))
        return self.merger(self.merger_norm(x).reshape(batch, count // config.merge**2, -1))

    def _coordinates(self, count: int, grids: Array) -> Array:
        """Returns each patch's row and column, [B, T, 2]."""
        merge = self.config.merge
        token, within = jnp.divmod(jnp.arange(count), merge**2)
        corners = jnp.stack(jnp.divmod(token, jnp.maximum(grids[:, 1:] // merge, 1)), axis=-1) * merge
        return corners + jnp.stack(jnp.divmod(within, merge), axis=-1)

    def _resampled_positions(self, coordinates: Array, grids: Array) -> Array:
        """Returns the position embeddings, stretched bilinearly so that their corners meet the grid's."""
        side = self.config.positions_side
        steps = jnp.maximum(grids[:, None] - 1, 1)
        before, remainder = jnp.divmod(coordinates * (side - 1), steps)
        total = jnp.zeros(())
        for offsets in itertools.product(range(2), repeat=2):
            corner = jnp.array(offsets)
            row, column = jnp.unstack(jnp.minimum(before + corner, side - 1), axis=-1)
            weights = jnp.where(corner, remainder, steps - remainder) / steps
            total += self.positions[...][row * side + column] * weights[..., :1] * weights[..., 1:]
        return total
