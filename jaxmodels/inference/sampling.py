"""Choosing the next token. Each row has its own settings, which are traced, so changing them compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.errors import InputError
from jaxmodels.inference.options import DEFAULT_SEED, SAMPLING_OPTIONS, SEED_LIMIT

_MAX_INT32 = 2**31 - 1


class Sampling(NamedTuple):
    """One reply's settings, or under jit an array [B] of each."""

    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    seed: Any = DEFAULT_SEED

    def checked(self) -> "Sampling":
        for name, option in SAMPLING_OPTIONS.items():
            option.check(getattr(self, name))
        if not 0 <= self.seed < SEED_LIMIT:
            raise InputError(f"The seed is {self.seed}. Give a whole number from 0 to {SEED_LIMIT - 1}.")
        return self._replace(top_k=min(int(self.top_k), _MAX_INT32), seed=int(self.seed))


class LogitBias(NamedTuple):
    token_ids: Any  # [B, N]
    values: Any  # [B, N], 0 on padding


def penalize(logits: Array, sampling: Sampling, bias: LogitBias, history: Array, prompt_lengths: Array) -> Array:
    """Adds the bias and the penalties to logits [B, V]. `history` [B, S] has each row's tokens so far, and then -1.

    As in transformers and vLLM, the repetition penalty also counts the prompt, and the other two only the reply.
    """

    def penalize_row(logits: Array, sampling: Sampling, bias: LogitBias, history: Array, prompt_length: Array) -> Array:
        def counts(counted: Array) -> Array:
            return jnp.zeros_like(logits).at[history].add(counted.astype(logits.dtype))

        seen = counts(history >= 0)
        generated = counts((history >= 0) & (jnp.arange(len(history)) >= prompt_length))
        factor = jnp.where(seen > 0, sampling.repetition_penalty, 1)
        logits = jnp.where(logits > 0, logits / factor, logits * factor)
        logits -= sampling.presence_penalty * (generated > 0) + sampling.frequency_penalty * generated
        return logits.at[bias.token_ids].add(bias.values)

    changes = (sampling.repetition_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty, bias.values)
    return lax.cond(
        jnp.stack([jnp.any(change) for change in changes]).any(),
        lambda: jax.vmap(penalize_row)(logits, sampling, bias, history, prompt_lengths),
        lambda: logits,
    )


def forbid(logits: Array, forbidden: Array) -> Array:
    """Rules tokens out of logits [B, V]. `forbidden` [B, V / 8] has a bit for each, with the lowest bit first."""

    def masked() -> Array:
        is_forbidden = jnp.unpackbits(forbidden, axis=-1, count=logits.shape[-1], bitorder="little")
        return jnp.where(is_forbidden, -jnp.inf, logits)

    return lax.cond(forbidden.any(), masked, lambda: logits)


def sample(logits: Array, sampling: Sampling, numbers: Array, positions: Array) -> Array:
    """Samples tokens [B] from logits [B, V]. A draw depends only on the seed, the reply's number and the position."""

    def draw(logits: Array, sampling: Sampling, number: Array, position: Array) -> Array:
        scaled = (logits - logits.max()) / sampling.temperature
        weights = jnp.exp(scaled)
        weights = jnp.where(weights >= _cutoff(weights, jnp.ones_like(weights), sampling.top_k), weights, 0)
        # The likeliest token weighs 1, and stays even with a top-p of 0.
        kept_mass = jnp.maximum(sampling.top_p * weights.sum(), 1)
        threshold = jnp.maximum(_cutoff(weights, weights, kept_mass), sampling.min_p)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampling.seed), number), position)
        drawn = jax.random.categorical(key, jnp.where((weights >= threshold) & (weights > 0), scaled, -jnp.inf))
        return jnp.where(sampling.temperature > 0, drawn, logits.argmax())

    return lax.cond(
        jnp.any(sampling.temperature > 0),
        lambda: jax.vmap(draw)(logits, sampling, numbers, positions),
        lambda: logits.argmax(axis=-1),
    )


def _cutoff(weights: Array, masses: Array, wanted: Array | float) -> Array:
    """Finds the highest threshold at which the masses of the tokens above it add up to `wanted`, or 0 for no limit.

    Floats in 0..1 are ordered as their 30 bits are, so a binary search takes 30 sums. Sorting a vocabulary of 262,144
    tokens costs far more.
    """

    def try_bit(step: Array, bits: Array) -> Array:
        raised = bits | (1 << (29 - step))
        total = jnp.where(weights >= lax.bitcast_convert_type(raised, jnp.float32), masses, 0).sum()
        return jnp.where((total >= wanted) & (wanted > 0), raised, bits)

    return lax.bitcast_convert_type(lax.fori_loop(0, 30, try_bit, jnp.int32(0)), jnp.float32)
