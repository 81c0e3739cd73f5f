"""Sapiens2. Axes: B batch, T tokens, D hidden size, C classes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.attention.rope import rotate
from jaxmodels.layers.backend import AttentionMask
from jaxmodels.layers.convolution import Conv
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.layers.variables import Constant, random_weight
from jaxmodels.models.common.batches import MediaBatch, pixels_of
from jaxmodels.models.sapiens2.config import BackboneConfig, Sapiens2Config
from jaxmodels.models.sapiens2.head import Head
from jaxmodels.parallel.sharding import on_weights_mesh


class AngleAttention(Attention):
    """Attention whose `rope_positions` are the RoPE angles themselves."""

    def apply_rope(self, x: Array, rope_positions: Array) -> Array:
        return rotate(x, rope_positions)


class Block(nnx.Module):
    def __init__(self, config: BackboneConfig, spec: AttentionSpec, *, rngs: nnx.Rngs) -> None:
        self.norm1 = RMSNorm(config.hidden_size, config.norm_eps)
        self.norm2 = RMSNorm(config.hidden_size, config.norm_eps)
        self.attn = AngleAttention(spec, rngs=rngs)
        self.attention_scale = nnx.Param(jnp.ones(config.hidden_size))
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size, jax.nn.silu, bias=True, rngs=rngs)

    def __call__(self, x: Array, angles: Array) -> Array:
        x += self.attention_scale[...] * self.attn.bidirectional(self.norm1(x), angles, AttentionMask())
        return x + self.mlp(self.norm2(x))


class Backbone(nnx.Module):
    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden_size = config.hidden_size
        self.patch_embedding = Conv(3, hidden_size, config.patch, config.patch, bias=True, rngs=rngs)
        self.class_token = random_weight((1, 1, hidden_size), (), hidden_size, rngs)
        self.register_tokens = random_weight((1, config.registers, hidden_size), (), hidden_size, rngs)
        self.periods = Constant(jnp.array(config.periods, jnp.float32))
        for run, (spec, depth) in enumerate(config.runs):
            make_block = functools.partial(Block, config, spec)
            setattr(self, f"stacked_layers_{run}", StackedLayers(make_block, depth, rngs=rngs))
        self.final_norm = RMSNorm(hidden_size, config.norm_eps)

    def __call__(self, pixels: Array) -> Array:
        """Returns tokens [B, T, D]: the class token, the registers, and the patches row by row."""
        patches = self.patch_embedding(pixels.astype(self.class_token.dtype))
        batch, rows, columns, hidden_size = patches.shape
        prefix = jnp.concatenate([self.class_token[...], self.register_tokens[...]], axis=1)
        x = jnp.concatenate([jnp.repeat(prefix, batch, axis=0), patches.reshape(batch, -1, hidden_size)], axis=1)
        angles = self._angles(rows, columns)
        for run in range(len(self.config.runs)):
            x = getattr(self, f"stacked_layers_{run}")(x, angles)
        return self.final_norm(x)

    def _angles(self, rows: int, columns: int) -> Array:
        """Returns the RoPE angles of each patch's centre, on axes from -1 to 1. The prefix tokens are not rotated."""
        centres = (2 * np.indices((rows, columns)).reshape(2, -1).T + 1) / (rows, columns) - 1
        coordinates = np.pad(centres, ((1 + self.config.registers, 0), (0, 0))).astype(np.float32)
        angles = jnp.asarray(2 * np.pi * coordinates[..., None]) / self.periods[...]
        return angles.reshape(len(coordinates), -1)


class Sapiens2(nnx.Module):
    def __init__(self, config: Sapiens2Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.vision:
            self.vision_encoder = Backbone(config.vision, rngs=rngs)
        if config.head:
            self.head = Head(config.head, rngs=rngs)
        if config.task == "pose" and config.head:
            # Heatmaps are nearly all zero. A new head that starts far from that spends its first steps on going flat.
            self.head.classifier.kernel[...] *= 0.01

    @on_weights_mesh
    def __call__(self, pixels: Array | MediaBatch) -> Array:
        """Returns the head's float32 maps [B, height, width, C] for normalised pixels, such as logits.

        Matting's have been through their sigmoid, and a pointmap's fourth channel is the picture's scale. A backbone
        alone returns its tokens.
        """
        pixels = pixels_of(pixels)
        tokens = self.encode_image(pixels)
        backbone = self.vision_encoder.config
        if not self.config.head:
            return tokens
        patches = tokens[:, 1 + backbone.registers :]
        rows = pixels.shape[1] // backbone.patch
        maps = self.head(patches.reshape(len(pixels), rows, -1, backbone.hidden_size))
        return jax.nn.sigmoid(maps) if self.config.task == "matting" else maps

    def encode_image(self, pixels: Array) -> Array:
        return self.vision_encoder(pixels)
