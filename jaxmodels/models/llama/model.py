"""Llama's decoder."""

import jax
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs, LayerState
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.norms import StreamNorm
from jaxmodels.models.common.config import SoftmaxDecoderConfig
from jaxmodels.models.common.language_model import PlainDecoder
from jaxmodels.models.llama.config import LlamaConfig


class LlamaLayer(nnx.Module):
    def __init__(self, config: SoftmaxDecoderConfig, index: int, *, rngs: nnx.Rngs) -> None:
        self.pre_attention_norm = StreamNorm(config.hidden_size, config.norm_eps)
        self.attn = Attention(config.attention[index], rngs=rngs)
        self.pre_ffw_norm = StreamNorm(config.hidden_size, config.norm_eps)
        self.mlp = FeedForward(config.hidden_size, config.intermediate_size[index], jax.nn.silu, rngs=rngs)

    def attention_input(self, x: Array) -> Array:
        return self.pre_attention_norm(x)

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        attended, state = self.attn(self.attention_input(x), inputs, state)
        x += attended
        return x + self.mlp(self.pre_ffw_norm(x)), state


class Llama(PlainDecoder):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        decoder = config.decoder
        self.add_token_embeddings(decoder, rngs=rngs)
        self.set_layers([LlamaLayer(decoder, index, rngs=rngs) for index in range(len(decoder.attention))])
        self.final_norm = StreamNorm(decoder.hidden_size, decoder.norm_eps)
