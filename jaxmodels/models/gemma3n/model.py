"""Gemma 3n's top-level module. Axes: A AltUp streams, B batch, T tokens, D hidden size, E a tower's hidden size."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs
from jaxmodels.layers.norms import RMSNorm, StreamNorm, rms_normalize
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.embedder import GemmaEmbedder
from jaxmodels.layers.variables import random_weight
from jaxmodels.models.common.language_model import LanguageModel, SoftTokens, with_soft_tokens
from jaxmodels.models.gemma3n.audio import AudioEncoder
from jaxmodels.models.gemma3n.config import Gemma3nConfig, MediaTokens, TextConfig
from jaxmodels.models.gemma3n.decoder import DecoderLayer
from jaxmodels.models.gemma3n.vision import MobileNetV5


class MediaEmbedder(nnx.Module):
    """Brings a tower's output (soft tokens), and the few ids that belong to it (hard tokens), to the decoder's size."""

    def __init__(self, tokens: MediaTokens, tower_hidden_size: int, hidden_size: int, *, rngs: nnx.Rngs) -> None:
        self.tokens = tokens
        self.embedding = random_weight((tokens.id_count, tower_hidden_size), (), 1, rngs)
        self.hard_embedding_norm = RMSNorm(tower_hidden_size, tokens.norm_eps)
        self.soft_embedding_norm = RMSNorm(tower_hidden_size, tokens.norm_eps)
        self.embedding_projection = Einsum("E,ED", (tower_hidden_size, hidden_size), (None, "embed"), rngs=rngs)

    def soft(self, features: Array) -> Array:
        return self._project(self.soft_embedding_norm(features))

    def hard(self, rows: Array) -> Array:
        return self._project(self.hard_embedding_norm(self.embedding[...][rows]))

    def with_hard_tokens(self, ids: Array, x: Array) -> Array:
        rows = ids - self.tokens.first_id
        is_hard_token = (rows >= 0) & (rows < self.tokens.id_count)
        return jnp.where(is_hard_token[..., None], self.hard(jnp.where(is_hard_token, rows, 0)), x)

    def _project(self, x: Array) -> Array:
        return rms_normalize(self.embedding_projection(x), self.tokens.norm_eps)


class Gemma3n(LanguageModel):
    config: Gemma3nConfig
    embedder: GemmaEmbedder
    after_layers = ("altup_unembed_projections", "head")

    def __init__(self, config: Gemma3nConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        hidden_size = config.hidden_size
        if text := config.decoder:
            self.embedder = GemmaEmbedder()
            self.embedder.add_token_embeddings(text.vocab_size, hidden_size, rngs=rngs)
            self.embedder.add_per_layer_embeddings(text.per_layer_shape, hidden_size, text.norm_eps, rngs=rngs)
            self.altup_projections = _stream_projections(text, rngs)
            self.altup_unembed_projections = _stream_projections(text, rngs)
            self.set_layers([DecoderLayer(text, index, rngs=rngs) for index in range(len(text.attention))])
            self.final_norm = StreamNorm(hidden_size, text.norm_eps)
            self.add_head(text, rngs=rngs)
            self.logit_cap = text.logit_cap
        if vision := config.vision:
            self.vision_encoder = MobileNetV5(vision.tower, rngs=rngs)
            self.embed_vision = MediaEmbedder(vision.tokens, vision.tower.hidden_size, hidden_size, rngs=rngs)
        if audio := config.audio:
            self.audio_encoder = AudioEncoder(audio, rngs=rngs)
            self.embed_audio = MediaEmbedder(audio.tokens, audio.tower.hidden_size, hidden_size, rngs=rngs)

    def encode_image(self, pixels: Array) -> Array:
        features = self.vision_encoder(pixels)
        return self.embed_vision.soft(features * features.shape[-1] ** 0.5)

    def encode_audio(self, mel: Array, valid: Array) -> Array:
        """Encodes clips into a fixed number of soft tokens. Those past a clip's end hold the last id's embedding."""
        features, in_clip = self.audio_encoder(mel, valid)
        tokens = self.embed_audio.tokens
        missing = max(tokens.placeholder_count - in_clip.shape[1], 0)
        soft = jnp.pad(self.embed_audio.soft(features), ((0, 0), (0, missing), (0, 0)))
        filler = self.embed_audio.hard(jnp.array([tokens.id_count - 1]))
        in_clip = jnp.pad(in_clip, ((0, 0), (0, missing)))
        return jnp.where(in_clip[..., None], soft, filler)[:, : tokens.placeholder_count]

    def embed(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        x = self.embedder.embed(tokens, self.dtype)
        if self.config.vision:
            x = self.embed_vision.with_hard_tokens(tokens, x)
        if self.config.audio:
            x = self.embed_audio.with_hard_tokens(tokens, x)
        x = with_soft_tokens(x, soft)
        further_streams = [_match_rms(x, project(x)) for project in self.altup_projections]
        streams = jnp.stack([x, *further_streams])
        per_layer_input = self.embedder.per_layer_inputs(tokens, x)
        return streams, LayerInputs(positions, rope_positions=positions, per_layer_input=per_layer_input)

    def finish(self, x: Array) -> Array:
        first_stream, *further_streams = x
        unembedded = [
            _match_rms(first_stream, project(stream.astype(self.dtype)))
            for project, stream in zip(self.altup_unembed_projections, further_streams, strict=True)
        ]
        return self.final_norm(jnp.stack([first_stream, *unembedded]).mean(axis=0))


def _stream_projections(text: TextConfig, rngs: nnx.Rngs) -> nnx.List:
    """Returns a projection for each AltUp stream but the first."""
    shape = (text.hidden_size, text.hidden_size)
    return nnx.List([Einsum("D,DE", shape, ("embed", None), rngs=rngs) for _ in range(text.streams - 1)])


def _match_rms(target: Array, x: Array) -> Array:
    def mean_square(values: Array) -> Array:
        return jnp.square(values.astype(jnp.float32)).mean(axis=-1, keepdims=True)

    return (x * jnp.sqrt(mean_square(target) / jnp.maximum(mean_square(x), 1e-5))).astype(x.dtype)
