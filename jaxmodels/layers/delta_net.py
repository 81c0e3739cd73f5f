"""Gated DeltaNet: attention whose memory is one matrix a head, which each token decays and then corrects.

Axes: B batch, T tokens, D width, F channels, N value heads, K key size, V value size, C chunks, I and J tokens in one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxmodels.layers.backend import contract, solve_unit_lower
from jaxmodels.layers.cache import AttentionState, DeltaCache
from jaxmodels.layers.einsum import linear
from jaxmodels.layers.norms import RMSNorm
from jaxmodels.layers.specs import DeltaSpec
from jaxmodels.layers.weights import random_weight
from jaxmodels.sharding import constrain

_CHUNK = 64


class Tokens(NamedTuple):
    """All in float32."""

    queries: Array  # [B, T, N, K]
    keys: Array  # [B, T, N, K]
    values: Array  # [B, T, N, V]
    rates: Array  # [B, T, N], how far a token corrects the memory
    log_decays: Array  # [B, T, N]


class DeltaNet(nnx.Module):
    def __init__(self, spec: DeltaSpec, *, rngs: nnx.Rngs) -> None:
        self.spec, width, heads = spec, spec.width, spec.value_heads
        self.qkv = linear(width, spec.channels, ("embed", "heads"), bias=False, rngs=rngs)
        self.taps = random_weight((spec.kernel, spec.channels), (), spec.kernel, rngs)
        self.rate, self.decay = (linear(width, heads, bias=False, rngs=rngs) for _ in range(2))
        self.decay_bias = nnx.Param(jnp.full(heads, -3.0, jnp.float32), float32=True)
        self.log_decay_scale = nnx.Param(jnp.linspace(-2.0, 2.0, heads), float32=True)
        self.gate = linear(width, heads * spec.value_size, ("embed", "heads"), bias=False, rngs=rngs)
        self.output_norm = RMSNorm(spec.value_size, spec.norm_eps)
        self.output = linear(heads * spec.value_size, width, ("heads", "embed"), bias=False, rngs=rngs)

    def __call__(
        self, x: Array, positions: Array, state: AttentionState, places: Array | None = None
    ) -> tuple[Array, AttentionState]:
        """Padding changes nothing, and position 0 starts afresh. With a cache, padding must follow the real tokens."""
        cache = state.cache or self.empty_cache(len(x), 0, x.dtype)
        mixed, recent = self._convolve(constrain(self.qkv(x)), positions, cache.recent)
        tokens = self._tokens(x, mixed, positions >= 0)
        read, memory = (one_step if x.shape[1] == 1 else in_chunks)(tokens, positions == 0, cache.memory)
        gates = jax.nn.silu(self.gate(x).astype(jnp.float32))
        y = self.output_norm(constrain(read)).reshape(gates.shape) * gates
        return self.output(y.astype(x.dtype)), AttentionState(state.cache and DeltaCache(memory, recent), None)

    def empty_cache(self, batch: int, length: int, dtype: DTypeLike) -> DeltaCache:
        spec = self.spec
        memory = jnp.zeros((batch, spec.value_heads, spec.key_size, spec.value_size), jnp.float32)
        return DeltaCache(memory, jnp.zeros((batch, spec.kernel - 1, spec.channels), dtype))

    def _convolve(self, inputs: Array, positions: Array, recent: Array) -> tuple[Array, Array]:
        """No tap reaches back past the start of its example."""
        past, length, taps = recent.shape[1], inputs.shape[1], self.taps[...].astype(jnp.float32)
        whole = jnp.concatenate([recent, inputs], axis=1)
        terms = [
            jnp.where(positions[..., None] >= past - tap, whole[:, tap : tap + length], 0) * taps[tap]
            for tap in range(past + 1)
        ]
        latest = (positions >= 0).sum(axis=1)[:, None] + jnp.arange(past)
        return jax.nn.silu(sum(terms[1:], terms[0])), jnp.take_along_axis(whole, latest[..., None], axis=1)

    def _tokens(self, x: Array, mixed: Array, real: Array) -> Tokens:
        spec, split = self.spec, 2 * self.spec.key_heads * self.spec.key_size
        pair = mixed[..., :split].reshape(*x.shape[:2], 2, spec.key_heads, spec.key_size)
        pair *= lax.rsqrt(jnp.square(pair).sum(axis=-1, keepdims=True) + 1e-6)
        queries, keys = jnp.unstack(jnp.repeat(pair, spec.value_heads // spec.key_heads, axis=3), axis=2)
        values = mixed[..., split:].reshape(*x.shape[:2], spec.value_heads, spec.value_size)
        rates = jax.nn.sigmoid(self.rate(x).astype(jnp.float32))
        decays = -jnp.exp(self.log_decay_scale[...]) * jax.nn.softplus(self.decay(x) + self.decay_bias[...])
        scalars = (jnp.where(real[..., None], each, 0) for each in (rates, decays))
        return Tokens(*map(constrain, (queries * spec.key_size**-0.5, keys, values, *scalars)))


def one_step(tokens: Tokens, starts: Array, memory: Array) -> tuple[Array, Array]:
    """The recurrence itself, for one token. Gives what it reads [B, 1, N, V], and the memory [B, N, K, V]."""
    queries, keys, values, rates, log_decays = (each[:, 0] for each in tokens)
    memory *= jnp.where(starts, 0, jnp.exp(log_decays))[..., None, None]
    correction = rates[..., None] * (values - (keys[..., None] * memory).sum(axis=2))
    memory += keys[..., None] * correction[:, :, None]
    return (queries[..., None] * memory).sum(axis=2)[:, None], memory


def in_chunks(tokens: Tokens, starts: Array, memory: Array) -> tuple[Array, Array]:
    """As `one_step` over many tokens. Within a chunk, the corrections solve one triangular system."""
    batch, length = starts.shape
    size = min(_CHUNK, length)

    def chunked(x: Array) -> Array:
        """From [B, T, N, ...] to [C, B, N, I, ...]."""
        padded = jnp.pad(x, ((0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)))
        return constrain(jnp.moveaxis(padded.reshape(batch, -1, size, *x.shape[2:]), (1, 3), (0, 2)), 1)

    queries, keys, values, rates, log_decays = map(chunked, tokens)
    totals, examples = jnp.cumsum(log_decays, axis=-1), jnp.cumsum(chunked(starts[..., None]), axis=-1)
    # How much is left at token I of what token J wrote, and of the memory that the chunk began with.
    visible = (examples[..., None] == examples[..., None, :]) & jnp.tri(size, dtype=bool)
    left = jnp.exp(jnp.where(visible, totals[..., None] - totals[..., None, :], -jnp.inf))
    carried = jnp.where(examples == 0, jnp.exp(totals), 0)[..., None]

    overlaps = contract("CBNIK,CBNJK->CBNIJ", keys * rates[..., None], keys) * left
    sides = jnp.concatenate([values, keys * carried], axis=-1) * rates[..., None]
    solved = solve_unit_lower(overlaps, sides)
    written, erased = jnp.split(constrain(solved, 1), [values.shape[-1]], axis=-1)
    scores = contract("CBNIK,CBNJK->CBNIJ", queries, keys) * left

    def advance(memory: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        written, erased, scores, queries, keys, kept = chunk
        corrections = written - contract("BNIK,BNKV->BNIV", erased, memory)
        read = contract("BNIK,BNKV->BNIV", queries, memory) + contract("BNIJ,BNJV->BNIV", scores, corrections)
        return constrain(memory * kept + contract("BNJK,BNJV->BNKV", keys, corrections)), constrain(read)

    chunks = written, erased, scores, queries * carried, keys * left[..., -1, :, None], carried[..., -1:, :]
    memory, read = lax.scan(advance, constrain(memory), chunks)
    return jnp.moveaxis(read, (0, 2), (1, 3)).reshape(batch, -1, *tokens.values.shape[2:])[:, :length], memory
