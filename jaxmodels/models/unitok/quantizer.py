"""UniTok's vector quantiser. All of it stays float32, because a small error changes a code.

Axes: B batch, T tokens, K codebooks, N rows of a codebook, P a codebook's piece of the latent.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmodels.layers.backend import contract
from jaxmodels.layers.norms import LayerNorm
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.transformer import FusedQKVAttention
from jaxmodels.layers.variables import keep_float32, random_weight
from jaxmodels.models.unitok.config import QuantizerConfig
from jaxmodels.models.unitok.towers import GeGLU
from jaxmodels.parallel.sharding import constrain

_COMMITMENT = 0.25


def unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.maximum(jnp.square(x).sum(axis=-1, keepdims=True), 1e-24))


class AttentionProjection(nnx.Module):
    """A block that changes the hidden size. On the way down to the latent, its heads are averaged and not joined."""

    def __init__(self, config: QuantizerConfig, inputs: int, outputs: int, *, rngs: nnx.Rngs) -> None:
        self.norm1 = LayerNorm(inputs, 1e-5, bias=True)
        self.shortcut_norm = LayerNorm(inputs, 1e-5, bias=True)
        self.norm2 = LayerNorm(outputs, 1e-5, bias=True)
        self.shortcut = linear(inputs, outputs, (), rngs=rngs)
        self.attn = FusedQKVAttention(inputs, config.hidden_size // config.latent, config.latent, rngs=rngs)
        self.attn_out = linear(outputs, outputs, (), rngs=rngs)
        self.mlp = GeGLU(outputs, 2 * outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        shortcut = self.shortcut(self.shortcut_norm(x))
        heads = self.attn(self.norm1(x)).reshape(*x.shape[:2], -1, shortcut.shape[-1])
        x = constrain(shortcut + self.attn_out(heads.mean(axis=2)))
        return constrain(x + self.mlp(self.norm2(x)))


class Quantizer(nnx.Module):
    def __init__(self, config: QuantizerConfig, *, rngs: nnx.Rngs) -> None:
        piece_size = config.latent // config.codebooks
        self.to_latents = AttentionProjection(config, config.hidden_size, config.latent, rngs=rngs)
        self.codebooks = random_weight((config.codebooks, config.codebook_size, piece_size), (), piece_size, rngs)
        self.from_latents = AttentionProjection(config, config.latent, config.hidden_size, rngs=rngs)
        self.embedding_norm = LayerNorm(config.hidden_size, bias=True)
        self.embedding_projection = linear(config.hidden_size, config.embedding, rngs=rngs)
        keep_float32(self)

    def pieces(self, features: Array) -> Array:
        """Splits the latents into one vector of unit length for each codebook, as [B, T, K, P]."""
        latents = self.to_latents(features.astype(jnp.float32))
        return unit_length(latents.reshape(*latents.shape[:2], self.codebooks.shape[0], -1))

    def nearest(self, pieces: Array) -> Array:
        """Returns the codes [B, K, T] of the nearest codebook rows."""
        return contract("BTKP,KNP->BKTN", pieces, unit_length(self.codebooks[...])).argmax(axis=-1)

    def look_up(self, codes: Array) -> Array:
        return unit_length(self.codebooks[...])[jnp.arange(codes.shape[1]), codes.swapaxes(1, 2)]

    def features(self, pieces: Array) -> Array:
        return self.from_latents(pieces.reshape(*pieces.shape[:2], -1))

    def embedding(self, features: Array) -> Array:
        return unit_length(self.embedding_projection(self.embedding_norm(features.mean(axis=1))))

    def straight_through(self, pieces: Array) -> tuple[Array, Array]:
        """Returns the nearest rows with a straight-through gradient, and each picture's VQ-VAE loss."""
        rows = constrain(self.look_up(self.nearest(pieces)))
        commitment_loss = _COMMITMENT * jnp.square(pieces - lax.stop_gradient(rows))
        codebook_loss = jnp.square(rows - lax.stop_gradient(pieces))
        losses = commitment_loss + codebook_loss
        return pieces + lax.stop_gradient(rows - pieces), losses.mean(axis=(1, 2, 3))
