"""Gemma 4's top-level module. Axes: D hidden size, E a tower's output size."""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs
from jaxmodels.layers.backend import Lookahead
from jaxmodels.layers.conformer import Conformer, Subsampler
from jaxmodels.layers.norms import LayerNorm, StreamNorm, rms_normalize
from jaxmodels.layers.projection.einsum import Dense, Einsum
from jaxmodels.layers.projection.embedder import GemmaEmbedder
from jaxmodels.layers.specs import ConformerSpec
from jaxmodels.models.common.language_model import LanguageModel, SoftTokens, with_soft_tokens
from jaxmodels.models.gemma4.config import AudioConfig, Gemma4Config
from jaxmodels.models.gemma4.decoder import DecoderLayer
from jaxmodels.models.gemma4.vision import PatchEmbedder, VisionEncoder


class AudioEncoder(nnx.Module):
    def __init__(self, config: AudioConfig, tower: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        norm = functools.partial(LayerNorm, eps=config.norm_eps)
        shape = (tower.hidden_size, config.output_size)
        self.feature = Subsampler(tower, norm, padding=((1, 1), (1, 1)), rngs=rngs)
        self.conformer = Conformer(tower, rngs=rngs)
        self.output_projection = Dense("D,DE", shape, ("embed", None), bias=True, rngs=rngs)

    def __call__(self, mel: Array, valid: Array) -> Array:
        return self.output_projection(self.conformer(self.feature(mel, valid)))


class Gemma4Embedder(GemmaEmbedder):
    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        to_text = functools.partial(Einsum, "E,ED", axes=(None, "embed"), rngs=rngs)
        if text := config.decoder:
            self.add_token_embeddings(text.vocab_size, text.hidden_size, rngs=rngs)
        if text and text.per_layer_shape[-1]:
            self.add_per_layer_embeddings(
                text.per_layer_shape, text.hidden_size, text.norm_eps, placeholder_ids=config.placeholder_ids, rngs=rngs
            )
        if config.vision:
            self.mm_input_projection = to_text((config.vision.hidden_size, config.hidden_size))
        if config.audio:
            self.audio_input_projection = to_text((config.audio.output_size, config.hidden_size))


class Gemma4(LanguageModel):
    config: Gemma4Config
    embedder: Gemma4Embedder

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedder = Gemma4Embedder(config, rngs=rngs)
        if text := config.decoder:
            self.set_layers([DecoderLayer(text, index, rngs=rngs) for index in range(len(text.attention))])
            self.final_norm = StreamNorm(text.hidden_size, text.norm_eps)
            self.add_head(text, rngs=rngs)
            self.logit_cap = text.logit_cap
            self.bidirectional_ids = config.picture_placeholder_ids if text.bidirectional_pictures else ()
        vision = config.vision
        if vision and vision.tower:
            self.vision_encoder: VisionEncoder | PatchEmbedder = VisionEncoder(vision, vision.tower, rngs=rngs)
        elif vision:
            self.vision_encoder = PatchEmbedder(vision, rngs=rngs)
        if config.audio and config.audio.tower:
            self.audio_encoder = AudioEncoder(config.audio, config.audio.tower, rngs=rngs)

    def encode_image(self, patches: Array, positions: Array) -> Array:
        assert self.config.vision
        features = self.vision_encoder(patches, positions)
        return self.embedder.mm_input_projection(rms_normalize(features, self.config.vision.norm_eps))

    encode_video = encode_image

    def encode_audio(self, frames: Array, valid: Array) -> Array:
        """Takes a spectrogram, or without a tower the samples themselves, in rows of a token's length."""
        audio = self.config.audio
        assert audio
        features = self.audio_encoder(frames, valid) if audio.tower else frames
        return self.embedder.audio_input_projection(rms_normalize(features, audio.norm_eps))

    def embed(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        is_placeholder = jnp.isin(tokens, jnp.array(self.config.placeholder_ids, int))
        text_ids = jnp.where(is_placeholder, 0, tokens)
        x = with_soft_tokens(self.embedder.embed(text_ids, self.dtype), soft)
        inputs = LayerInputs(positions, rope_positions=positions)
        if self.bidirectional_ids and soft is not None:
            in_picture = jnp.isin(tokens, jnp.array(self.bidirectional_ids))
            inputs = inputs._replace(lookahead=Lookahead.within(in_picture, soft.max_frame_tokens))
        if self.embedder.table_length:
            inputs = inputs._replace(per_layer_input=self.embedder.per_layer_inputs(tokens, x))
        return x, inputs
