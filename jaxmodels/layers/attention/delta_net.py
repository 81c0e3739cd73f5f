"""Gated DeltaNet: linear attention whose state is one matrix a head, which each token decays and then corrects.

Axes: B batch, T tokens, D width, F channels, N value heads, K key size, V value size, C chunks, I and J tokens in one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.attention.cache import DeltaCache, LayerInputs, LayerState
from jaxmodels.layers.backend import contract, solve_unit_lower
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.projection.einsum import linear
from jaxmodels.layers.specs import DeltaSpec
from jaxmodels.layers.variables import random_weight
from jaxmodels.parallel.sharding import constrain

_CHUNK = 64


class Tokens(NamedTuple):
    """The inputs of the delta rule, all in float32."""

    queries: Array  # [B, T, N, K]
    keys: Array  # [B, T, N, K]
    values: Array  # [B, T, N, V]
    betas: Array  # [B, T, N], how far a token corrects the state
    log_decays: Array  # [B, T, N]


class DeltaNet(nnx.Module):
    def __init__(self, spec: DeltaSpec, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        hidden_size = spec.hidden_size
        heads = spec.value_heads
        self.qkv = linear(hidden_size, spec.channels, ("embed", "heads"), bias=False, rngs=rngs)
        self.taps = random_weight((spec.kernel, spec.channels), (), spec.kernel, rngs)
        self.rate, self.decay = (linear(hidden_size, heads, bias=False, rngs=rngs) for _ in range(2))
        self.decay_bias = nnx.Param(jnp.full(heads, -3.0, jnp.float32), float32=True)
        self.log_decay_scale = nnx.Param(jnp.linspace(-2.0, 2.0, heads), float32=True)
        self.gate = linear(hidden_size, heads * spec.value_size, ("embed", "heads"), bias=False, rngs=rngs)
        self.output_norm = RMSNorm(spec.value_size, spec.norm_eps)
        self.output = linear(heads * spec.value_size, hidden_size, ("heads", "embed"), bias=False, rngs=rngs)

    def __call__(self, x: Array, inputs: LayerInputs, state: LayerState) -> tuple[Array, LayerState]:
        """Mixes the tokens. Position 0 resets the state. With a cache, padding must follow the real tokens."""
        positions = inputs.positions
        cache = state.cache or self.empty_cache(len(x), 0, x.dtype)
        assert isinstance(cache, DeltaCache)
        mixed, conv_state = self._convolve(constrain(self.qkv(x)), positions, cache.conv_state)
        tokens = self._tokens(x, mixed, positions >= 0)
        read, recurrent_state = (recurrent_gated_delta_rule if x.shape[1] == 1 else chunk_gated_delta_rule)(
            tokens, positions == 0, cache.recurrent_state
        )
        gates = jax.nn.silu(self.gate(x).astype(jnp.float32))
        y = self.output_norm(constrain(read)).reshape(gates.shape) * gates
        return self.output(y.astype(x.dtype)), LayerState(state.cache and DeltaCache(recurrent_state, conv_state), None)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> DeltaCache:
        spec = self.spec
        recurrent_state = jnp.zeros((batch, spec.value_heads, spec.key_size, spec.value_size), jnp.float32)
        return DeltaCache(recurrent_state, jnp.zeros((batch, spec.kernel - 1, spec.channels), dtype))

    def _convolve(self, inputs: Array, positions: Array, conv_state: Array) -> tuple[Array, Array]:
        """Applies the short causal convolution, whose taps never reach back past the start of an example."""
        past = conv_state.shape[1]
        length = inputs.shape[1]
        taps = self.taps[...].astype(jnp.float32)
        whole = jnp.concatenate([conv_state, inputs], axis=1)
        terms = [
            jnp.where(positions[..., None] >= past - tap, whole[:, tap : tap + length], 0) * taps[tap]
            for tap in range(past + 1)
        ]
        latest = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(past)
        return jax.nn.silu(sum(terms[1:], terms[0])), jnp.take_along_axis(whole, latest[..., None], axis=1)

    def _tokens(self, x: Array, mixed: Array, real: Array) -> Tokens:
        spec = self.spec
        split = 2 * self.spec.key_heads * self.spec.key_size
        pair = mixed[..., :split].reshape(*x.shape[:2], 2, spec.key_heads, spec.key_size)
        pair *= lax.rsqrt(jnp.square(pair).sum(axis=-1, keepdims=True) + 1e-6)
        queries, keys = jnp.unstack(jnp.repeat(pair, spec.value_heads // spec.key_heads, axis=3), axis=2)
        values = mixed[..., split:].reshape(*x.shape[:2], spec.value_heads, spec.value_size)
        betas = jax.nn.sigmoid(self.rate(x).astype(jnp.float32))
        decays = -jnp.exp(self.log_decay_scale[...]) * jax.nn.softplus(self.decay(x) + self.decay_bias[...])
        scalars = (jnp.where(real[..., None], each, 0) for each in (betas, decays))
        return Tokens(*map(constrain, (queries * spec.key_size**-0.5, keys, values, *scalars)))


def recurrent_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to one token, and returns its output [B, 1, N, V] and the state [B, N, K, V]."""
    queries, keys, values, betas, log_decays = (each[:, 0] for each in tokens)
    recurrent_state *= jnp.where(starts, 0, jnp.exp(log_decays))[..., None, None]
    correction = betas[..., None] * (values - (keys[..., None] * recurrent_state).sum(axis=2))
    recurrent_state += keys[..., None] * correction[:, :, None]
    return (queries[..., None] * recurrent_state).sum(axis=2)[:, None], recurrent_state


def chunk_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to many tokens. Within a chunk, the corrections solve one triangular system."""
    batch, length = starts.shape
    size = min(_CHUNK, length)

    def chunked(x: Array) -> Array:
        """Reshapes [B, T, N, ...] to [C, B, N, I, ...]."""
        padded = jnp.pad(x, ((0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)))
        return constrain(jnp.moveaxis(padded.reshape(batch, -1, size, *x.shape[2:]), (1, 3), (0, 2)), 1)

    queries, keys, values, betas, log_decays = map(chunked, tokens)
    totals = jnp.cumsum(log_decays, axis=-1)
    segment_ids = jnp.cumsum(chunked(starts[..., None]), axis=-1)
    # How much is left at token I of what token J wrote, and of the state that the chunk began with.
    visible = (segment_ids[..., None] == segment_ids[..., None, :]) & jnp.tri(size, dtype=bool)
    left = jnp.exp(jnp.where(visible, totals[..., None] - totals[..., None, :], -jnp.inf))
    carried = jnp.where(segment_ids == 0, jnp.exp(totals), 0)[..., None]

    overlaps = contract("CBNIK,CBNJK->CBNIJ", keys * betas[..., None], keys) * left
    sides = jnp.concatenate([values, keys * carried], axis=-1) * betas[..., None]
    solved = solve_unit_lower(overlaps, sides)
    written, erased = jnp.split(constrain(solved, 1), [values.shape[-1]], axis=-1)
    scores = contract("CBNIK,CBNJK->CBNIJ", queries, keys) * left

    def advance(recurrent_state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        written, erased, scores, queries, keys, kept = chunk
        corrections = written - contract("BNIK,BNKV->BNIV", erased, recurrent_state)
        read = contract("BNIK,BNKV->BNIV", queries, recurrent_state) + contract("BNIJ,BNJV->BNIV", scores, corrections)
        return constrain(recurrent_state * kept + contract("BNJK,BNJV->BNKV", keys, corrections)), constrain(read)

    chunks = written, erased, scores, queries * carried, keys * left[..., -1, :, None], carried[..., -1:, :]
    recurrent_state, read = lax.scan(advance, constrain(recurrent_state), chunks)
    return jnp.moveaxis(read, (0, 2), (1, 3)).reshape(batch, -1, *tokens.values.shape[2:])[:, :length], recurrent_state
