"""A layer of Gemma 4's decoder."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs, LayerState
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.experts import ExpertLoad, make_experts, make_router, route, run_experts
from jaxmodels.layers.gemma_block import GemmaBlock
from jaxmodels.layers.norms import RMSNorm, StreamNorm
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.models.gemma4.config import Gemma4DecoderConfig


class MixtureOfExperts(nnx.Module):
    """The experts that 26B-A4B has beside each MLP, between norms of their own."""

    def __init__(self, hidden_size: int, spec: ExpertsSpec, eps: float, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.pre_norm = StreamNorm(hidden_size, eps)
        self.post_norm = RMSNorm(hidden_size, eps)
        self.router_norm = RMSNorm(hidden_size, eps)
        self.router = make_router(hidden_size, spec, rngs)
        self.per_expert_scale = nnx.Param(jnp.ones(spec.count))
        self.experts = make_experts(hidden_size, spec, jax.nn.gelu, rngs)

    def __call__(self, x: Array, real: Array) -> tuple[Array, ExpertLoad]:
        logits = self.router(self.router_norm(x.astype(jnp.float32)) * x.shape[-1] ** -0.5)
        routing_weights, load = route(logits, self.spec.top_k, real)
        routed = run_experts(self.experts, self.spec, self.pre_norm(x), routing_weights * self.per_expert_scale[...])
        return self.post_norm(routed), load


class DecoderLayer(GemmaBlock):
    def __init__(self, config: Gemma4DecoderConfig, index: int, *, rngs: nnx.Rngs) -> None:
        super().__init__(Attention(config.attention[index], rngs=rngs), config.intermediate_size[index], rngs=rngs)
        if per_layer_size := config.per_layer_shape[-1]:
            self.add_per_layer_input(per_layer_size, rngs=rngs)
        self.has_experts = config.experts is not None
        if config.experts:
            self.moe = MixtureOfExperts(config.hidden_size, config.experts, config.norm_eps, rngs=rngs)
            self.post_mlp_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.skip_scale = nnx.Param(jnp.ones(1))

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        attended, state = self.attn(self.attention_input(x), inputs, state)
        x += self.post_attention_norm(attended)

        mlp_output = self.mlp(self.pre_ffw_norm(x))
        if self.has_experts:
            dense = self.post_mlp_norm(mlp_output)
            routed, load = self.moe(x, inputs.positions >= 0)
            mlp_output = dense + routed
            state = state._replace(expert_load=load)
        x += self.post_ffw_norm(mlp_output)

        if inputs.per_layer_input is not None:
            x += self.gated_per_layer_input(x, inputs.per_layer_input)
        return x * self.skip_scale[...], state
