"""Choosing the next token. Each row has its own settings, which are traced, so changing them compiles nothing."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.errors import InputError


class Sampling(NamedTuple):
    """One reply's settings, or under jit an array [B] of each."""

    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = 1.0
    presence_penalty: Any = 0.0
    frequency_penalty: Any = 0.0
    seed: Any = 0

    def checked(self) -> "Sampling":
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature is {self.temperature}. Give 0 for greedy, or a positive number.")
        if self.top_k < 0:
            raise InputError(f"top-k is {self.top_k}. Give 0 for no limit, or a positive count.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p is {self.top_p}. Give a share above 0 and at most 1.")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min-p is {self.min_p}. Give a share from 0 to 1.")
        if not 0.01 <= self.repetition_penalty <= 100:
            raise InputError(f"The repetition penalty is {self.repetition_penalty}. Give 0.01 to 100; 1 is none.")
        for name, penalty in (("presence", self.presence_penalty), ("frequency", self.frequency_penalty)):
            if not -100 <= penalty <= 100:
                raise InputError(f"The {name} penalty is {penalty}. Give -100 to 100; 0 is none.")
        if not 0 <= self.seed < 2**31:
            raise InputError(f"The seed is {self.seed}. Give a whole number from 0 to {2**31 - 1}.")
        return self._replace(top_k=min(int(self.top_k), 2**31 - 1), seed=int(self.seed))


class LogitBias(NamedTuple):
    token_ids: Any  # [B, N]
    values: Any  # [B, N], 0 on padding


def penalize(logits: Array, sampling: Sampling, bias: LogitBias, history: Array, prompt_lengths: Array) -> Array:
    """Adds the bias and the penalties to logits [B, V]. `history` [B, S] has each row's tokens so far, and then -1.

    As in transformers and vLLM, the repetition penalty also counts the prompt, and the other two only the reply.
    """

    def row(logits: Array, sampling: Sampling, bias: LogitBias, history: Array, prompt_length: Array) -> Array:
        def counts(counted: Array) -> Array:
            return jnp.zeros_like(logits).at[history].add(counted.astype(logits.dtype))

        seen = counts(history >= 0)
        written = counts((history >= 0) & (jnp.arange(len(history)) >= prompt_length))
        factor = jnp.where(seen > 0, sampling.repetition_penalty, 1)
        logits = jnp.where(logits > 0, logits / factor, logits * factor)
        logits -= sampling.presence_penalty * (written > 0) + sampling.frequency_penalty * written
        return logits.at[bias.token_ids].add(bias.values)

    changes = (sampling.repetition_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty, bias.values)
    return lax.cond(
        jnp.stack([jnp.any(each) for each in changes]).any(),
        lambda: jax.vmap(row)(logits, sampling, bias, history, prompt_lengths),
        lambda: logits,
    )


def sample(logits: Array, sampling: Sampling, numbers: Array, positions: Array) -> Array:
    """Samples tokens [B] from logits [B, V]. A draw depends only on the seed, the reply's number and the position."""

    def draw(logits: Array, sampling: Sampling, number: Array, position: Array) -> Array:
        scaled = (logits - logits.max()) / sampling.temperature
        weights = jnp.exp(scaled)
        weights = jnp.where(weights >= _cutoff(weights, jnp.ones_like(weights), sampling.top_k), weights, 0)
        least = jnp.maximum(_cutoff(weights, weights, sampling.top_p * weights.sum()), sampling.min_p)
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampling.seed), number), position)
        drawn = jax.random.categorical(key, jnp.where((weights >= least) & (weights > 0), scaled, -jnp.inf))
        return jnp.where(sampling.temperature > 0, drawn, logits.argmax())

    return lax.cond(
        jnp.any(sampling.temperature > 0),
        lambda: jax.vmap(draw)(logits, sampling, numbers, positions),
        lambda: logits.argmax(axis=-1),
    )


def _cutoff(unnormalised_weights: Array, masses: Array, wanted: Array | float) -> Array:
    """Finds the highest threshold at which the masses of the tokens above it add up to `wanted`, or 0 for no limit.

    Floats in 0..1 are ordered as their 30 bits are, so a binary search takes 30 sums. Sorting a vocabulary of 262,144
    tokens costs far more.
    """

    def try_bit(step: Array, bits: Array) -> Array:
        raised = bits | (1 << (29 - step))
        total = jnp.where(unnormalised_weights >= lax.bitcast_convert_type(raised, jnp.float32), masses, 0).sum()
        return jnp.where((total >= wanted) & (wanted > 0), raised, bits)

    return lax.bitcast_convert_type(lax.fori_loop(0, 30, try_bit, jnp.int32(0)), jnp.float32)
