"""The conformer of the Gemma audio towers.

Everything in it is causal, so padding after a clip cannot reach the clip's own steps.
Axes: B batch, T steps, D hidden size, F intermediate size, N heads, H head_dim, S distance back, M mel bins,
C channels.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.backend import MASKED, Padding, contract
from jaxmodels.layers.convolution import CausalConv1d, Conv
from jaxmodels.layers.norms import RMSNorm, soft_cap
from jaxmodels.layers.projection.einsum import Dense
from jaxmodels.layers.specs import ConformerSpec
from jaxmodels.layers.stacked import StackedLayers


class Subsampler(nnx.Module):
    """Two strided convolutions from a spectrogram [B, T, M] to [B, T / 4, D]."""

    def __init__(
        self, spec: ConformerSpec, make_norm: Callable[[int], nnx.Module], padding: Padding, *, rngs: nnx.Rngs
    ) -> None:
        first, second = spec.subsampling_channels
        self.subsampling_0 = Conv(1, first, 3, 2, padding=padding, rngs=rngs)
        self.subsampling_1 = Conv(first, second, 3, 2, padding=padding, rngs=rngs)
        self.norm_0 = make_norm(first)
        self.norm_1 = make_norm(second)
        self.input_proj = Dense("MC,MCD", (spec.subsampled_bins, second, spec.hidden_size), ("embed",), rngs=rngs)

    def __call__(self, mel: Array, valid: Array) -> Array:
        x = mel[..., None].astype(self.subsampling_0.kernel.dtype)
        for conv, norm in ((self.subsampling_0, self.norm_0), (self.subsampling_1, self.norm_1)):
            # These convolutions look ahead, so padding must read as the zeros that follow an unpadded clip.
            x = jax.nn.relu(norm(conv(jnp.where(valid[..., None, None], x, 0))))
            valid = valid[:, ::2]
        return self.input_proj(x)


def _clip_activations(x: Array, spec: ConformerSpec) -> Array:
    return jnp.clip(x, -spec.activation_limit, spec.activation_limit)


def _dense(spec: ConformerSpec, inputs: int, outputs: int, rngs: nnx.Rngs) -> Dense:
    axes = ("embed", "mlp") if inputs <= outputs else ("mlp", "embed")
    return Dense("D,DF", (inputs, outputs), axes, clipped=spec.clipped, rngs=rngs)


class ConformerFeedForward(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.pre_layer_norm = RMSNorm(spec.hidden_size)
        self.post_layer_norm = RMSNorm(spec.hidden_size)
        self.ffn_layer1 = _dense(spec, spec.hidden_size, 4 * spec.hidden_size, rngs)
        self.ffn_layer2 = _dense(spec, 4 * spec.hidden_size, spec.hidden_size, rngs)

    def __call__(self, x: Array) -> Array:
        y = self.pre_layer_norm(_clip_activations(x, self.spec))
        y = self.ffn_layer2(jax.nn.silu(self.ffn_layer1(y)))
        return x + self.spec.residual_weight * self.post_layer_norm(_clip_activations(y, self.spec))


class RelativePositions(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.pos_proj = Dense(
            "D,DNH", (spec.hidden_size, spec.heads, spec.head_dim), ("embed", "heads", None), rngs=rngs
        )

    def __call__(self, dtype: jnp.dtype) -> Array:
        """Returns what each distance adds to a key, [S, N, H]."""
        angles = np.arange(self.spec.span)[:, None] * np.geomspace(1, 1e-4, self.spec.hidden_size // 2)
        return self.pos_proj(jnp.asarray(np.concatenate([np.sin(angles), np.cos(angles)], axis=-1), dtype))


class BandedAttention(nnx.Module):
    """Each step attends to itself and the `span - 1` steps before it. C counts blocks, and I and J their steps."""

    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.query = _dense(spec, spec.hidden_size, spec.hidden_size, rngs)
        self.key = _dense(spec, spec.hidden_size, spec.hidden_size, rngs)
        self.value = _dense(spec, spec.hidden_size, spec.hidden_size, rngs)
        self.per_dim_scale = nnx.Param(jnp.zeros(spec.head_dim))
        self.relative_position_embedding = RelativePositions(spec, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        spec = self.spec
        batch, steps, _ = x.shape

        def project_to_heads(dense: Dense) -> Array:
            return dense(x).reshape(batch, steps, spec.heads, -1).astype(jnp.float32)

        def with_previous_block(blocks: Array) -> Array:
            return jnp.concatenate([jnp.roll(blocks, 1, axis=1), blocks], axis=3)

        queries = project_to_heads(self.query)
        keys = project_to_heads(self.key)
        values = project_to_heads(self.value)
        queries *= jax.nn.softplus(self.per_dim_scale[...].astype(jnp.float32)) / (math.log(2) * spec.head_dim**0.5)
        keys *= spec.key_scale

        queries = _blocks(queries.astype(x.dtype), spec.span)
        keys = _blocks(keys.astype(x.dtype), spec.span)
        values = _blocks(values.astype(x.dtype), spec.span)
        # A block's queries see its own steps and those of the block before.
        keys = with_previous_block(keys)
        values = with_previous_block(values)

        by_distance = contract("BCNIH,SNH->BCNIS", queries, self.relative_position_embedding(x.dtype))
        logits = contract("BCNIH,BCNJH->BCNIJ", queries, keys) + _relative_shift(by_distance)
        distances = np.arange(spec.span)[:, None] - np.arange(-spec.span, spec.span)
        steps_so_far = np.arange(queries.shape[1] * spec.span).reshape(-1, 1, spec.span, 1)
        visible = (distances >= 0) & (distances < spec.span) & (distances <= steps_so_far)
        weights = jax.nn.softmax(jnp.where(visible, soft_cap(logits, spec.logit_cap), MASKED))
        attended = contract("BCNIJ,BCNJH->BCNIH", weights.astype(x.dtype), values).swapaxes(2, 3)
        return attended.reshape(batch, -1, *attended.shape[3:])[:, :steps].astype(x.dtype)


def _relative_shift(by_distance: Array) -> Array:
    """Shifts [..., I, S] to [..., I, J], as in Transformer-XL: rows of J + 1 slide right when read J at a time."""
    *leading, span, _ = by_distance.shape
    padded = jnp.pad(by_distance[..., ::-1], [(0, 0)] * (len(leading) + 1) + [(1, span)])
    return padded.reshape(*leading, -1)[..., :-span].reshape(*leading, span, 2 * span)


def _blocks(x: Array, size: int) -> Array:
    """Reshapes [B, T, N, H] to [B, C, N, I, H]."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))
    return padded.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(2, 3)


class ConformerAttention(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.pre_norm = RMSNorm(spec.hidden_size)
        self.post_norm = RMSNorm(spec.hidden_size)
        self.self_atten = BandedAttention(spec, rngs=rngs)
        shape = (spec.heads, spec.head_dim, spec.hidden_size)
        self.post = Dense("NH,NHD", shape, ("heads", None, "embed"), clipped=spec.clipped, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        y = self.pre_norm(_clip_activations(x, self.spec))
        y = self.post(self.self_atten(y))
        return x + self.post_norm(_clip_activations(y, self.spec))


class LightConv(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.ln = RMSNorm(spec.hidden_size, spec.conv_norm_eps)
        self.conv_norm = RMSNorm(spec.hidden_size, spec.conv_norm_eps)
        self.linear_start = _dense(spec, spec.hidden_size, 2 * spec.hidden_size, rngs)
        self.depthwise_conv1d = CausalConv1d(spec.hidden_size, spec.kernel, rngs=rngs)
        self.linear_end = _dense(spec, spec.hidden_size, spec.hidden_size, rngs)

    def __call__(self, x: Array) -> Array:
        y = jax.nn.glu(self.linear_start(self.ln(x)))
        y = _clip_activations(self.depthwise_conv1d(y), self.spec)
        return x + self.linear_end(jax.nn.silu(self.conv_norm(y)))


class ConformerBlock(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.fflayer_start = ConformerFeedForward(spec, rngs=rngs)
        self.trans_atten = ConformerAttention(spec, rngs=rngs)
        self.lconv = LightConv(spec, rngs=rngs)
        self.fflayer_end = ConformerFeedForward(spec, rngs=rngs)
        self.final_ln = RMSNorm(spec.hidden_size)

    def __call__(self, x: Array) -> Array:
        x = self.fflayer_start(x)
        x = self.trans_atten(x)
        x = self.lconv(x)
        x = self.fflayer_end(x)
        return self.final_ln(_clip_activations(x, self.spec))


class Conformer(nnx.Module):
    def __init__(self, spec: ConformerSpec, *, rngs: nnx.Rngs) -> None:
        self.stacked_layers = StackedLayers(functools.partial(ConformerBlock, spec), spec.depth, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.stacked_layers(x)
