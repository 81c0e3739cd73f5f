"""Gated DeltaNet: linear attention whose state is one matrix a head, which each token decays and then corrects.

Axes: B batch, T tokens, N value heads, K key size, V value size, C chunks, I and J the tokens of a chunk.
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

_CHUNK_SIZE = 64


class Tokens(NamedTuple):
    """The inputs of the delta rule, all in float32."""

    queries: Array  # [B, T, N, K]
    keys: Array  # [B, T, N, K]
    values: Array  # [B, T, N, V]
    betas: Array  # [B, T, N], how far a token corrects the state
    log_decays: Array  # [B, T, N]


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
        qkv, conv_state = self._convolve(constrain(self.qkv(x)), positions, cache.conv_state)
        tokens = self._tokens(x, qkv, positions >= 0)
        delta_rule = recurrent_gated_delta_rule if x.shape[1] == 1 else chunk_gated_delta_rule
        attended, recurrent_state = delta_rule(tokens, positions == 0, cache.recurrent_state)
        gates = jax.nn.silu(self.gate(x).astype(jnp.float32))
        y = self.output_norm(constrain(attended)).reshape(gates.shape) * gates
        new_cache = None if state.cache is None else DeltaCache(recurrent_state, conv_state)
        return self.output(y.astype(x.dtype)), LayerState(new_cache, None)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> DeltaCache:
        spec = self.spec
        recurrent_state = jnp.zeros((batch, spec.value_heads, spec.key_size, spec.value_size), jnp.float32)
        return DeltaCache(recurrent_state, jnp.zeros((batch, spec.kernel - 1, spec.channels), dtype))

    def _convolve(self, inputs: Array, positions: Array, conv_state: Array) -> tuple[Array, Array]:
        """Applies the short causal convolution, whose taps never reach back past the start of an example."""
        past = conv_state.shape[1]
        length = inputs.shape[1]
        taps = self.taps[...].astype(jnp.float32)
        with_past = jnp.concatenate([conv_state, inputs], axis=1)
        terms = [
            jnp.where(positions[..., None] >= past - tap, with_past[:, tap : tap + length], 0) * taps[tap]
            for tap in range(past + 1)
        ]
        latest_places = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(past)
        convolved = jax.nn.silu(sum(terms[1:], terms[0]))
        new_conv_state = jnp.take_along_axis(with_past, latest_places[..., None], axis=1)
        return convolved, new_conv_state

    def _tokens(self, x: Array, qkv: Array, is_real: Array) -> Tokens:
        spec = self.spec
        values_start = 2 * spec.key_heads * spec.key_size
        queries_keys = qkv[..., :values_start].reshape(*x.shape[:2], 2, spec.key_heads, spec.key_size)
        queries_keys *= lax.rsqrt(jnp.square(queries_keys).sum(axis=-1, keepdims=True) + 1e-6)
        queries, keys = jnp.unstack(jnp.repeat(queries_keys, spec.value_heads // spec.key_heads, axis=3), axis=2)
        values = qkv[..., values_start:].reshape(*x.shape[:2], spec.value_heads, spec.value_size)
        betas = jax.nn.sigmoid(self.rate(x).astype(jnp.float32))
        log_decays = -jnp.exp(self.log_decay_scale[...]) * jax.nn.softplus(self.decay(x) + self.decay_bias[...])
        queries = queries * spec.key_size**-0.5
        # Padding neither corrects the state nor decays it.
        betas = jnp.where(is_real[..., None], betas, 0)
        log_decays = jnp.where(is_real[..., None], log_decays, 0)
        return Tokens(constrain(queries), constrain(keys), constrain(values), constrain(betas), constrain(log_decays))


class _Chunk(NamedTuple):
    """What a chunk needs besides the state that it begins with. Each array is [B, N, ...]."""

    written: Array
    """The tokens' corrections, had the state been zero."""
    erased: Array
    """The keys by which the state changes those corrections."""
    scores: Array
    queries: Array
    """Decayed from the chunk's start."""
    keys: Array
    """Decayed to the chunk's end."""
    state_decay: Array


def recurrent_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to one token, and returns its output [B, 1, N, V] and the state [B, N, K, V]."""
    queries, keys, values, betas, log_decays = (array[:, 0] for array in tokens)
    recurrent_state *= jnp.where(starts, 0, jnp.exp(log_decays))[..., None, None]
    correction = betas[..., None] * (values - (keys[..., None] * recurrent_state).sum(axis=2))
    recurrent_state += keys[..., None] * correction[:, :, None]
    return (queries[..., None] * recurrent_state).sum(axis=2)[:, None], recurrent_state


def chunk_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to many tokens. Within a chunk, the corrections solve one triangular system."""
    batch, length = starts.shape
    size = min(_CHUNK_SIZE, length)

    def chunked(x: Array) -> Array:
        """Reshapes [B, T, N, ...] to [C, B, N, I, ...]."""
        padding = [(0, 0)] * x.ndim
        padding[1] = (0, -length % size)
        chunks = jnp.pad(x, padding).reshape(batch, -1, size, *x.shape[2:])
        return constrain(jnp.moveaxis(chunks, (1, 3), (0, 2)), batch_axis=1)

    queries, keys, values, betas, log_decays = map(chunked, tokens)
    summed_log_decays = jnp.cumsum(log_decays, axis=-1)
    segment_ids = jnp.cumsum(chunked(starts[..., None]), axis=-1)
    visible = (segment_ids[..., None] == segment_ids[..., None, :]) & jnp.tri(size, dtype=bool)
    # How much is left at token I of what token J wrote, and of the state that the chunk began with.
    pair_decay = jnp.exp(jnp.where(visible, summed_log_decays[..., None] - summed_log_decays[..., None, :], -jnp.inf))
    state_decay = jnp.where(segment_ids == 0, jnp.exp(summed_log_decays), 0)[..., None]

    key_overlaps = contract("CBNIK,CBNJK->CBNIJ", keys * betas[..., None], keys) * pair_decay
    right_sides = jnp.concatenate([values, keys * state_decay], axis=-1) * betas[..., None]
    solved = solve_unit_lower(key_overlaps, right_sides)
    written, erased = jnp.split(constrain(solved, batch_axis=1), [values.shape[-1]], axis=-1)
    chunks = _Chunk(
        written,
        erased,
        scores=contract("CBNIK,CBNJK->CBNIJ", queries, keys) * pair_decay,
        queries=queries * state_decay,
        keys=keys * pair_decay[..., -1, :, None],
        state_decay=state_decay[..., -1:, :],
    )

    def advance(state: Array, chunk: _Chunk) -> tuple[Array, Array]:
        corrections = chunk.written - contract("BNIK,BNKV->BNIV", chunk.erased, state)
        from_state = contract("BNIK,BNKV->BNIV", chunk.queries, state)
        output = from_state + contract("BNIJ,BNJV->BNIV", chunk.scores, corrections)
        state = state * chunk.state_decay + contract("BNJK,BNJV->BNKV", chunk.keys, corrections)
        return constrain(state), constrain(output)

    recurrent_state, outputs = lax.scan(advance, constrain(recurrent_state), chunks)
    outputs = jnp.moveaxis(outputs, (0, 2), (1, 3)).reshape(batch, -1, *tokens.values.shape[2:])
    return outputs[:, :length], recurrent_state
