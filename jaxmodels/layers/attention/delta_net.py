"""Gated DeltaNet: linear attention whose state is one matrix a head, which each token decays and then corrects.

Axes: B batch, T tokens, N heads, H a head's size.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.attention.cache import DeltaCache, LayerInputs, LayerState, is_decoding_step
from jaxmodels.layers.attention.delta_rule import Tokens, chunk_gated_delta_rule, recurrent_gated_delta_rule
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.specs import DeltaSpec
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import constrain_by_heads, constrain_cache, constrain_tokens

_LENGTH_EPS = 1e-6


class DeltaNet(nnx.Module):
    """transformers' `Qwen3_5GatedDeltaNet`. The comment beside each attribute gives its name there."""

    def __init__(self, spec: DeltaSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        hidden_size = spec.hidden_size
        heads = spec.value_heads
        values_size = heads * spec.value_size
        self.qkv = linear(hidden_size, spec.channels, ("embed", "heads"), bias=False, rngs=rngs)  # in_proj_qkv
        self.taps = random_weight((spec.kernel, spec.channels), (), spec.kernel, rngs)  # conv1d.weight
        self.rate = linear(hidden_size, heads, bias=False, rngs=rngs)  # in_proj_b, which gives beta
        self.decay = linear(hidden_size, heads, bias=False, rngs=rngs)  # in_proj_a
        self.decay_bias = nnx.Param(jnp.full(heads, -3.0, jnp.float32), float32=True)  # dt_bias
        self.log_decay_scale = nnx.Param(jnp.linspace(-2.0, 2.0, heads), float32=True)  # A_log
        self.gate = linear(hidden_size, values_size, ("embed", "heads"), bias=False, rngs=rngs)  # in_proj_z
        self.output_norm = RMSNorm(spec.value_size, spec.norm_eps)  # norm
        self.output = linear(values_size, hidden_size, ("heads", "embed"), bias=False, rngs=rngs)  # out_proj

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        """Mixes the tokens. Position 0 resets the state. With a cache, padding must follow the real tokens."""
        positions = inputs.positions
        cache = state.cache if isinstance(state.cache, DeltaCache) else self.empty_cache(len(x), 0, x.dtype)
        qkv = constrain_tokens(self.qkv(x))
        tokens = self._tokens(x, qkv, positions, cache.conv_state)
        delta_rule = recurrent_gated_delta_rule if is_decoding_step(positions) else chunk_gated_delta_rule
        attended, recurrent_state = delta_rule(tokens, positions == 0, cache.recurrent_state)
        # Without the barrier, XLA can join this matmul to `qkv`'s, and then has to copy their results apart.
        gates = jax.nn.silu(self.gate(lax.optimization_barrier(x)).astype(jnp.float32))
        y = self.output_norm(constrain_tokens(attended)).reshape(gates.shape) * gates
        new_cache = None
        if state.cache is not None:
            new_cache = DeltaCache(constrain_cache(recurrent_state), _latest_inputs(cache.conv_state, qkv, positions))
        return self.output(y.astype(x.dtype)), LayerState(new_cache, None)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> DeltaCache:
        spec = self.spec
        recurrent_state = jnp.zeros((batch, spec.value_heads, spec.key_size, spec.value_size), jnp.float32)
        return DeltaCache(recurrent_state, jnp.zeros((batch, spec.kernel - 1, spec.channels), dtype))

    def _tokens(self, x: Array, qkv: Array, positions: Array, conv_state: Array) -> Tokens:
        spec = self.spec
        parts = zip(self._heads(qkv), self._heads(conv_state), self._heads(self.taps[...]), strict=True)
        queries, keys, values = (_convolve(inputs, past, taps, positions) for inputs, past, taps in parts)
        group_size = spec.value_heads // spec.key_heads
        queries = jnp.repeat(_normalized_silu(queries, spec.key_size**-0.5), group_size, axis=2)
        keys = jnp.repeat(_normalized_silu(keys, 1.0), group_size, axis=2)
        values = jax.nn.silu(values.astype(jnp.float32)).astype(values.dtype)
        betas = jax.nn.sigmoid(self.rate(x).astype(jnp.float32))
        log_decays = -jnp.exp(self.log_decay_scale[...]) * jax.nn.softplus(self.decay(x) + self.decay_bias[...])
        # Padding neither corrects the state nor decays it.
        is_real = positions[..., None] >= 0
        betas = constrain_tokens(jnp.where(is_real, betas, 0))
        log_decays = constrain_tokens(jnp.where(is_real, log_decays, 0))
        return Tokens(queries, keys, values, betas, log_decays)

    def _heads(self, channels: Array) -> list[Array]:
        """Splits the last axis into the queries', the keys' and the values' heads [..., N, H]."""
        spec = self.spec
        keys_size = spec.key_heads * spec.key_size
        parts = jnp.split(channels, [keys_size, 2 * keys_size], axis=-1)
        shapes = [(spec.key_heads, spec.key_size)] * 2 + [(spec.value_heads, spec.value_size)]
        return [part.reshape(*part.shape[:-1], *shape) for part, shape in zip(parts, shapes, strict=True)]


def _convolve(inputs: Array, past_inputs: Array, taps: Array, positions: Array) -> Array:
    """Applies the short causal convolution to [B, T, N, H]. Its taps never reach back past an example's start."""
    past = past_inputs.shape[1]
    length = inputs.shape[1]
    taps = taps.astype(jnp.float32)
    with_past = jnp.concatenate([past_inputs, constrain_by_heads(inputs, 2)], axis=1)
    terms = [
        jnp.where(positions[..., None, None] >= past - tap, with_past[:, tap : tap + length], 0) * taps[tap]
        for tap in range(past + 1)
    ]
    # Without the barrier, XLA skips the rounding, and keeps a float32 array for the backward pass.
    return lax.optimization_barrier(sum(terms[1:], terms[0]).astype(inputs.dtype))


def _latest_inputs(conv_state: Array, qkv: Array, positions: Array) -> Array:
    """Returns the convolution's next state, which holds its last real inputs."""
    places = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(conv_state.shape[1])
    return jnp.take_along_axis(jnp.concatenate([conv_state, qkv], axis=1), places[..., None], axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _normalized_silu(x: Array, length: float) -> Array:
    """Applies SiLU, and scales each head to this length."""
    return (_unit_length(jax.nn.silu(x.astype(jnp.float32))) * length).astype(x.dtype)


def _normalized_silu_backward(length: float, x: Array, gradient: Array) -> tuple[Array]:
    """Needs only the input. A GPU then has one kernel for each pass, where automatic differentiation gives it five."""
    # Without the barrier, XLA keeps the forward pass's float32 arrays in place of computing them again.
    activated, silu_backward = jax.vjp(jax.nn.silu, lax.optimization_barrier(x).astype(jnp.float32))
    unit = _unit_length(activated)
    d_unit = gradient.astype(jnp.float32) * length
    # This equals the rsqrt in `_unit_length`. Were both written alike, XLA would share it and so split the kernel.
    inverse_length = lax.rsqrt(_LENGTH_EPS - jnp.sum(-activated * activated, axis=-1, keepdims=True))
    d_activated = (d_unit - unit * jnp.sum(unit * d_unit, axis=-1, keepdims=True)) * inverse_length
    return (silu_backward(d_activated)[0].astype(x.dtype),)


_normalized_silu.defvjp(lambda x, length: (_normalized_silu(x, length), x), _normalized_silu_backward)


def _unit_length(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).sum(axis=-1, keepdims=True) + _LENGTH_EPS)
