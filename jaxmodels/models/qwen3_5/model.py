"""Qwen3.5's top-level module. Its M-RoPE positions [B, T, 3] are each token's time, row and column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs, LayerState
from jaxmodels.layers.attention.delta_net import DeltaNet
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.attention.rope import inverse_frequencies, rotate
from jaxmodels.layers.experts import ExpertLoad, make_experts, make_router, route, run_experts
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.norms import StreamNorm
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.specs import AttentionSpec, DeltaSpec, ExpertsSpec
from jaxmodels.models.common.language_model import PlainDecoder, SoftTokens
from jaxmodels.models.qwen3_5.config import QwenConfig, TextConfig
from jaxmodels.models.qwen3_5.vision import VisionEncoder

_norm = functools.partial(StreamNorm, offset=1.0)


class GridAttention(Attention):
    def __init__(self, spec: AttentionSpec, rotary_axes: tuple[int, ...], *, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs=rngs)
        self.rotary_axes = rotary_axes

    def apply_rope(self, x: Array, rope_positions: Array) -> Array:
        """Applies M-RoPE, which rotates only the start of a head."""
        pairs = len(self.rotary_axes)
        angles = rope_positions[..., np.array(self.rotary_axes)] * inverse_frequencies(self.spec.rope_theta, pairs)
        return jnp.concatenate([rotate(x[..., : 2 * pairs], angles), x[..., 2 * pairs :]], axis=-1)


class MixtureOfExperts(nnx.Module):
    """The routed experts, and a shared one that has a gate of its own."""

    def __init__(self, hidden_size: int, spec: ExpertsSpec, shared_intermediate_size: int, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.router = make_router(hidden_size, spec, rngs)
        self.experts = make_experts(hidden_size, spec, jax.nn.silu, rngs)
        self.shared = FeedForward(hidden_size, shared_intermediate_size, jax.nn.silu, rngs=rngs)
        self.shared_gate = linear(hidden_size, 1, (), bias=False, rngs=rngs)
        self.shared_gate.default_lora_target = False

    def __call__(self, x: Array, real: Array) -> tuple[Array, ExpertLoad]:
        routing_weights, load = route(self.router(x.astype(jnp.float32)), self.spec.top_k, real)
        routed = run_experts(self.experts, self.spec, x, routing_weights)
        return routed + self.shared(x) * jax.nn.sigmoid(self.shared_gate(x)), load


class DecoderLayer(nnx.Module):
    def __init__(self, config: TextConfig, index: int, *, rngs: nnx.Rngs) -> None:
        spec = config.attention[index]
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size[index]
        self.pre_attention_norm = _norm(hidden_size, config.norm_eps)
        self.pre_ffw_norm = _norm(hidden_size, config.norm_eps)
        if isinstance(spec, DeltaSpec):
            self.attn: DeltaNet | GridAttention = DeltaNet(spec, rngs=rngs)
        else:
            self.attn = GridAttention(spec, config.rotary_axes, rngs=rngs)
        if config.experts is None:
            self.mlp: FeedForward | MixtureOfExperts = FeedForward(
                hidden_size, intermediate_size, jax.nn.silu, rngs=rngs
            )
        else:
            self.mlp = MixtureOfExperts(hidden_size, config.experts, intermediate_size, rngs=rngs)

    def attention_input(self, x: Array) -> Array:
        return self.pre_attention_norm(x)

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        attended, state = self.attn(self.attention_input(x), inputs, state)
        x += attended
        if isinstance(self.mlp, FeedForward):
            return x + self.mlp(self.pre_ffw_norm(x)), state
        mlp_output, load = self.mlp(self.pre_ffw_norm(x), inputs.positions >= 0)
        return x + mlp_output, state._replace(expert_load=load)


class Qwen(PlainDecoder):
    uses_rope_offsets = True

    def __init__(self, config: QwenConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        if text := config.decoder:
            self.add_token_embeddings(text, rngs=rngs)
            self.set_layers([DecoderLayer(text, index, rngs=rngs) for index in range(len(text.attention))])
            self.final_norm = _norm(text.hidden_size, text.norm_eps)
        if config.vision:
            self.vision_encoder = VisionEncoder(config.vision, config.hidden_size, rngs=rngs)

    def encode_image(self, patches: Array, grids: Array) -> Array:
        return self.vision_encoder(patches, grids)

    encode_video = encode_image

    def embed(self, tokens: Array, positions: Array, soft: SoftTokens | None) -> tuple[Array, LayerInputs]:
        x, inputs = super().embed(tokens, positions, soft)
        offsets = np.zeros(3, np.int32) if soft is None or soft.rope_offsets is None else soft.rope_offsets
        return x, inputs._replace(rope_positions=positions[..., None] + offsets)
