"""Gemma 3n's decoder layer. Axes: A AltUp streams, B batch, T tokens, D hidden size, R rank."""

from dataclasses import dataclass
from statistics import NormalDist

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.attention.cache import LayerInputs, LayerState
from jaxmodels.layers.attention.grouped_query import Attention
from jaxmodels.layers.backend import weighted_sum
from jaxmodels.layers.gemma_block import GemmaBlock
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.models.gemma3n.config import TextConfig


@dataclass(frozen=True)
class SparseGelu:
    """A GELU with activation sparsity: it zeroes that share of units, taking them to be normally distributed."""

    sparsity: float

    def __call__(self, gate: Array) -> Array:
        if self.sparsity > 0:
            gate_float32 = gate.astype(jnp.float32)
            deviations = NormalDist().inv_cdf(self.sparsity)
            cutoff = gate_float32.mean(axis=-1, keepdims=True) + deviations * gate_float32.std(axis=-1, keepdims=True)
            gate = jax.nn.relu(gate_float32 - cutoff).astype(gate.dtype)
        return jax.nn.gelu(gate)


class AltUp(nnx.Module):
    """Alternating updates: a layer computes only stream 0, and the others are predicted, then corrected by it.

    These few coefficients steer every stream, so they stay in float32 and out of the shared projection.
    """

    def __init__(self, config: TextConfig, *, rngs: nnx.Rngs) -> None:
        streams = config.streams
        self.router_norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.modality_router = nnx.Param(rngs.params.normal((config.hidden_size, streams)))
        self.prediction_coefs = nnx.Param(jnp.zeros((streams, streams, streams)))
        self.correction_coefs = nnx.Param(jnp.zeros((streams, streams)))
        self.correct_output_scale = nnx.Param(jnp.ones(config.hidden_size))

    def predict(self, streams: Array) -> Array:
        mixing = weighted_sum(self._route(streams[0]), self.prediction_coefs[...])  # [B, T, A to, A from]
        mixed = sum(
            jnp.moveaxis(mixing[..., source], -1, 0)[..., None] * stream for source, stream in enumerate(streams)
        )
        return (streams + mixed).astype(streams.dtype)

    def correct(self, predictions: Array, computed: Array) -> Array:
        gains = jnp.moveaxis(weighted_sum(self._route(computed), self.correction_coefs[...]), -1, 0) + 1
        return (predictions + gains[..., None] * (computed - predictions[0])).astype(predictions.dtype)

    def _route(self, x: Array) -> Array:
        return jnp.tanh(weighted_sum(self.router_norm(x) / x.shape[-1], self.modality_router[...]))


class Laurel(nnx.Module):
    """A learned, low-rank addition to the residual."""

    def __init__(self, config: TextConfig, *, rngs: nnx.Rngs) -> None:
        self.linear_left = Einsum("D,DR", (config.hidden_size, config.laurel_rank), ("embed", None), rngs=rngs)
        self.linear_right = Einsum("R,RD", (config.laurel_rank, config.hidden_size), (None, "embed"), rngs=rngs)
        self.post_laurel_norm = RMSNorm(config.hidden_size, config.norm_eps)

    def __call__(self, x: Array) -> Array:
        return x + self.post_laurel_norm(self.linear_right(self.linear_left(x)))


class DecoderLayer(GemmaBlock):
    def __init__(self, config: TextConfig, index: int, *, rngs: nnx.Rngs) -> None:
        attn = Attention(config.attention[index], rngs=rngs)
        activation = SparseGelu(config.sparsity[index])
        super().__init__(attn, config.intermediate_size[index], activation, rngs=rngs)
        self.add_per_layer_input(config.per_layer_shape[-1], rngs=rngs)
        self.scale_corrected = config.scale_corrected
        self.altup = AltUp(config, rngs=rngs)
        self.laurel = Laurel(config, rngs=rngs)

    def attention_input(self, streams: Array) -> Array:
        return self.pre_attention_norm(self.altup.predict(streams)[0])

    def __call__(self, streams: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        assert inputs.per_layer_input is not None
        predictions = self.altup.predict(streams)
        normed = self.pre_attention_norm(predictions[0])
        attended, state = self.attn(normed, inputs, state)
        x = (predictions[0] + self.post_attention_norm(attended) + self.laurel(normed)) * 2**-0.5
        x = x + self.post_ffw_norm(self.mlp(self.pre_ffw_norm(x)))
        streams = self.altup.correct(predictions, x)

        active = streams[0]
        if self.scale_corrected:
            active = active * self.altup.correct_output_scale[...]
        addition = self.gated_per_layer_input(active, inputs.per_layer_input)
        return jnp.concatenate([streams[:1], streams[1:] + addition]), state
