"""Choosing the next token. Each row has its own settings, which are traced, so changing them compiles nothing."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.errors import InputError
from jaxmodels.inference.options import DEFAULT_SEED, SAMPLING_OPTIONS, SEED_LIMIT

_MAX_INT32 = 2**31 - 1
# Top-k and top-p nearly always end within this many tokens, which spares a search over the whole vocabulary.
_CANDIDATES = 128
_BLOCK = 32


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

    return lax.cond(
        has_penalties(sampling, bias),
        lambda: jax.vmap(penalize_row)(logits, sampling, bias, history, prompt_lengths),
        lambda: logits,
    )


def has_penalties(sampling: Sampling, bias: LogitBias) -> Array:
    changes = (sampling.repetition_penalty - 1, sampling.presence_penalty, sampling.frequency_penalty, bias.values)
    return jnp.stack([jnp.any(change) for change in changes]).any()


def forbid(logits: Array, forbidden: Array) -> Array:
    """Rules tokens out of logits [B, V]. `forbidden` [B, V / 8] has a bit for each, with the lowest bit first."""

    def masked() -> Array:
        is_forbidden = jnp.unpackbits(forbidden, axis=-1, count=logits.shape[-1], bitorder="little")
        return jnp.where(is_forbidden, -jnp.inf, logits)

    return lax.cond(forbidden.any(), masked, lambda: logits)


def sample(logits: Array, sampling: Sampling, numbers: Array, positions: Array) -> Array:
    """Samples tokens [B] from logits [B, V]. A draw depends only on the seed, the reply's number and the position."""

    def draw_rows() -> Array:
        candidates = _largest(logits)
        largest = candidates[:, 0]
        floors, is_settled = jax.vmap(_floor_among)(candidates, logits, sampling)

        def searched() -> Array:
            # Settled rows keep their floors, so that no row's draw depends on the others' settings.
            return jnp.where(is_settled, floors, jax.vmap(_floor_by_search)(logits, largest, sampling))

        with jax.named_scope("settled"):
            final_floors = lax.cond(is_settled.all(), lambda: floors, searched)
        return jax.vmap(_draw)(logits, largest, final_floors, sampling, numbers, positions)

    with jax.named_scope("sampled"):
        return lax.cond(jnp.any(sampling.temperature > 0), draw_rows, lambda: logits.argmax(axis=-1))


def _draw(logits: Array, largest: Array, floor: Array, sampling: Sampling, number: Array, position: Array) -> Array:
    """Draws one of the tokens whose logits reach the floor. The Gumbel-max trick takes one pass, greedy or not."""
    scaled = (logits - largest) / sampling.temperature
    weights = jnp.exp(scaled)
    is_kept = (logits >= floor) & (weights >= sampling.min_p) & (weights > 0)
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(sampling.seed), number), position)
    noisy = jnp.where(is_kept, scaled, -jnp.inf) + jax.random.gumbel(key, logits.shape, logits.dtype)
    return jnp.where(sampling.temperature > 0, noisy, logits).argmax()


def _largest(logits: Array) -> Array:
    """Returns each row's largest logits, in order. They all lie in as many blocks, those with the largest maxima."""
    batch, vocab_size = logits.shape
    if vocab_size > _CANDIDATES * _BLOCK:
        padded = jnp.pad(logits, ((0, 0), (0, -vocab_size % _BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(batch, -1, _BLOCK)
        _, best = lax.top_k(blocks.max(axis=-1), _CANDIDATES)
        logits = jnp.take_along_axis(blocks, best[..., None], axis=1, mode="clip").reshape(batch, -1)
    return lax.top_k(logits, min(_CANDIDATES, vocab_size))[0]


def _floor_among(candidates: Array, logits: Array, sampling: Sampling) -> tuple[Array, Array]:
    """Returns the least logit that top-k and top-p keep, and whether the row's largest logits suffice to tell."""

    def mass_from(floor: Array, logits: Array) -> Array:
        weights = jnp.exp((logits - candidates[0]) / sampling.temperature)
        return jnp.where(logits >= floor, weights, 0).sum(axis=-1)

    top_k_floor = jnp.where(sampling.top_k > 0, candidates.take(sampling.top_k - 1, mode="clip"), -jnp.inf)
    # The whole vocabulary counts, since any number of tokens may tie with the last candidate.
    is_enough = mass_from(candidates[:, None], candidates) >= _kept_mass(mass_from(top_k_floor, logits), sampling)
    top_p_floor = jnp.where(is_enough, candidates, -jnp.inf).max()
    is_settled = (sampling.top_k <= len(candidates)) & ((sampling.top_k > 0) | (sampling.top_p >= 1) | is_enough.any())
    return jnp.maximum(top_k_floor, top_p_floor), is_settled | (sampling.temperature == 0)


def _floor_by_search(logits: Array, largest: Array, sampling: Sampling) -> Array:
    """Returns the least logit that top-k and top-p keep, however many tokens that is."""
    weights = jnp.exp((logits - largest) / sampling.temperature)
    top_k_cutoff = _cutoff(weights, jnp.ones_like(weights), sampling.top_k)
    weights = jnp.where(weights >= top_k_cutoff, weights, 0)
    top_p_cutoff = _cutoff(weights, weights, _kept_mass(weights.sum(), sampling))
    return jnp.where((weights >= top_p_cutoff) & (weights > 0), logits, jnp.inf).min()


def _kept_mass(total: Array, sampling: Sampling) -> Array:
    # The likeliest token weighs 1, and stays even with a top-p of 0. With a top-p of 1, rounding must drop none.
    return jnp.where(sampling.top_p < 1, jnp.maximum(sampling.top_p * total, 1), jnp.inf)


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
