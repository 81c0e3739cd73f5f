"""A decoder's jitted passes: prefill, scoring and decoding. Each is given the cache to overwrite."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.inference.programs import RowProgram
from jaxmodels.inference.sampling import sample
from jaxmodels.layers.loss import token_logprobs
from jaxmodels.models.language_model import Cache, LanguageModel, SoftTokens


class Scores(NamedTuple):
    logprobs: Any
    greedy: Any
    """Whether each token is the one that the model would have chosen."""


@functools.partial(RowProgram, static=1, donate=False)
def grow_cache(module: LanguageModel, cache: Cache, rows: Array, _: None, length: int) -> tuple[None, Cache]:
    empty = module.empty_cache(len(rows), length)
    if not cache:
        return None, empty
    # A ring that can still grow has not wrapped, so its entries keep their slots.
    return None, jax.tree.map(lambda new, old: jax.lax.dynamic_update_slice(new, old, (0,) * new.ndim), empty, cache)


@RowProgram
def prefill(module: LanguageModel, cache: Cache, chunk: Any, _: None) -> tuple[None, Cache]:
    # With only the cache returned, XLA drops the head and every layer that shares keys and values.
    tokens, positions, soft, _targets = chunk
    return None, module.decode(tokens, positions, soft, cache)[1]


@RowProgram
def score(module: LanguageModel, cache: Cache, chunk: Any, _: None) -> tuple[Scores, Cache]:
    tokens, positions, soft, targets = chunk
    hidden, cache = module.decode(tokens, positions, soft, cache)
    # Logits are large, so a chunk's worth is shared out over the rows at a time.
    batch, pieces = len(tokens), math.gcd(*tokens.shape)
    columns = tuple(each.reshape(batch, pieces, -1, *each.shape[2:]).swapaxes(0, 1) for each in (hidden, targets))

    def scores(at: tuple[Array, ...]) -> Scores:
        logits = module.logits(at[0])
        chosen = jnp.take_along_axis(logits, at[1][..., None], axis=-1)[..., 0]
        return Scores(chosen - jax.nn.logsumexp(logits, axis=-1), chosen >= logits.max(axis=-1))

    return Scores(*(each.swapaxes(0, 1).reshape(tokens.shape) for each in jax.lax.map(scores, columns))), cache


@RowProgram
def steps(module: LanguageModel, cache: Cache, rows: Any, shared: Any) -> tuple[tuple[Array, Array], Cache]:
    """Each row's next tokens [B, most], with -1 past its count or a stop token, and their log-probabilities."""
    (first_tokens, starts, counts, numbers, shifts), (sampling, stop_ids) = rows, shared

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, going, tokens, (all_chosen, logprobs), cache = state
        positions = jnp.where(going, starts + done, -1)
        soft = SoftTokens(jnp.zeros(1), jnp.zeros(1, bool), shifts[:, done, None]) if module.reads_shifts else None
        # Tied to the step, or XLA would move the weights' widening out of the loop, and keep a float32 copy of all.
        model, tokens = jax.lax.optimization_barrier((module, tokens))
        hidden, cache = model.decode(tokens[:, None], positions[:, None], soft, cache)
        logits = model.logits(hidden[:, 0])
        chosen = sample(logits, sampling, numbers, positions)
        results = (
            all_chosen.at[:, done].set(jnp.where(going, chosen, -1)),
            logprobs.at[:, done].set(token_logprobs(logits, chosen)),
        )
        return done + 1, going & (done + 1 < counts) & ~jnp.isin(chosen, stop_ids), chosen, results, cache

    blank = jnp.full(shifts.shape[:2], -1), jnp.zeros(shifts.shape[:2])
    return jax.lax.while_loop(lambda state: state[1].any(), step, (0, counts > 0, first_tokens, blank, cache))[3:]
