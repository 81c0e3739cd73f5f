"""UniTok's top-level module. Pixels are [B, side, side, 3] in -1..1, and codes [B, codebooks, tokens]."""

import math

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxmodels.models.common.batches import MediaBatch, pixels_of
from jaxmodels.models.unitok.config import UniTokConfig
from jaxmodels.models.unitok.quantizer import Quantizer, unit_length
from jaxmodels.models.unitok.towers import Decoder, Encoder, TextEncoder
from jaxmodels.parallel.sharding import on_weights_mesh


class UniTok(nnx.Module):
    def __init__(self, config: UniTokConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.vision:
            self.vision_encoder = Encoder(config.vision, rngs=rngs)
        if config.quantizer:
            self.quantizer = Quantizer(config.quantizer, rngs=rngs)
        if config.decoder:
            self.decoder = Decoder(config.decoder, rngs=rngs)
        if config.text:
            self.text_encoder = TextEncoder(config.text, rngs=rngs)
            self.logit_scale = nnx.Param(jnp.array(-math.log(0.07), jnp.float32), float32=True)

    @on_weights_mesh
    def __call__(self, pixels: Array | MediaBatch) -> Array:
        """Returns the picture, rebuilt from its codes."""
        return self.reconstruct(self.encode(pixels_of(pixels)))

    def encode(self, pixels: Array) -> Array:
        return self.quantizer.nearest(self.quantizer.pieces(self.vision_encoder(pixels)))

    def reconstruct(self, codes: Array) -> Array:
        return jnp.clip(self.decoder(self._features(codes)), -1, 1)

    def embed_codes(self, codes: Array) -> Array:
        return self.quantizer.embedding(self._features(codes))

    def encode_image(self, pixels: Array) -> Array:
        """Returns the embedding of the picture's codes. Its gradient passes straight through their choice."""
        pieces = self.quantizer.pieces(self.vision_encoder(pixels))
        # Adding an exact zero keeps the value that `embed_codes` gives.
        rows = self.quantizer.look_up(self.quantizer.nearest(pieces)) + (pieces - lax.stop_gradient(pieces))
        return self.quantizer.embedding(self.quantizer.features(rows))

    def encode_text(self, ids: Array) -> Array:
        return unit_length(self.text_encoder(ids))

    def _features(self, codes: Array) -> Array:
        return self.quantizer.features(self.quantizer.look_up(codes))
