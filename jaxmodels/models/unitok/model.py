"""UniTok, whole. Pixels are [B, side, side, 3] in -1..1, and codes [B, codebooks, tokens]."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import MASKED, contract
from jaxmodels.models.picture_batch import PictureBatch
from jaxmodels.models.unitok.config import UniTokConfig
from jaxmodels.models.unitok.quantizer import Quantizer, unit_length
from jaxmodels.models.unitok.towers import Decoder, Encoder, TextEncoder
from jaxmodels.sharding import constrain, on_own_mesh

_L1_WEIGHT = 0.2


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

    @on_own_mesh
    def __call__(self, pixels: Array) -> Array:
        """The picture, rebuilt from its codes."""
        return self.decode(self.encode(pixels))

    def encode(self, pixels: Array) -> Array:
        return self.quantizer.nearest(self.quantizer.pieces(self.vision_encoder(pixels)))

    def decode(self, codes: Array) -> Array:
        return jnp.clip(self.decoder(self._features(codes)), -1, 1)

    def embed_codes(self, codes: Array) -> Array:
        return self.quantizer.embedding(self._features(codes))

    def encode_image(self, pixels: Array) -> Array:
        return self.embed_codes(self.encode(pixels))

    def encode_text(self, ids: Array) -> Array:
        return unit_length(self.text_encoder(ids))

    def summed_loss(self, batch: PictureBatch, axis: str | None = None) -> Array:
        """The reconstruction, quantiser and contrastive terms. `axis` is pmap's, over which captions are compared."""
        pieces, losses = self.quantizer.straight_through(self.quantizer.pieces(self.vision_encoder(batch.pixels)))
        features = self.quantizer.features(pieces)
        errors = self.decoder(features) - batch.pixels
        losses += (_L1_WEIGHT * jnp.abs(errors) + jnp.square(errors)).mean(axis=(1, 2, 3))
        if batch.captions is not None:
            losses += self._contrastive(self.quantizer.embedding(features), batch.captions, axis)
        return jnp.where(batch.real, losses, 0).sum()

    def _features(self, codes: Array) -> Array:
        return self.quantizer.features(self.quantizer.look_up(codes))

    def _contrastive(self, images: Array, captions: Array, axis: str | None) -> Array:
        """Each picture must pick its caption from the whole batch's, and each caption its picture."""

        def everyones(x: Array) -> Array:
            return jax.lax.all_gather(x, axis, tiled=True) if axis else constrain(x, None)

        images, texts, captioned = constrain(images), constrain(self.encode_text(captions)), captions.any(axis=1)
        scale = jnp.exp(jnp.clip(self.logit_scale[...], 0, math.log(100)))

        def rivals(own: Array, others: Array) -> Array:
            logits = scale * contract("BE,CE->BC", own, everyones(others))
            return jax.nn.logsumexp(jnp.where(everyones(captioned), logits, MASKED), axis=1)

        losses = (rivals(images, texts) + rivals(texts, images)) / 2 - scale * (images * texts).sum(axis=1)
        return jnp.where(captioned, losses, 0)
