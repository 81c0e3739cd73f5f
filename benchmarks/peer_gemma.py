"""Gemma 4 E2B in DeepMind's `gemma`: the jitted step of its sampler, whose tokenizer is only in a bucket."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gemma import gm

from benchmarks.worker import PROMPT_TOKENS, Job, Timings, serve, timed_reply, token_ids

_CACHE = 256


def reply(job: Job) -> Timings:
    model = gm.nn.Gemma4_E2B()
    prompt = np.array([token_ids(PROMPT_TOKENS)])
    noise = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype(job["dtype"])

    def random(leaf: Any) -> jax.Array:
        return jax.device_put(np.resize(noise, math.prod(leaf.shape)).reshape(leaf.shape)).block_until_ready()

    weights = jax.tree.map(random, jax.eval_shape(model.init, jax.random.key(0), tokens=prompt))

    @functools.partial(jax.jit, donate_argnums=1)
    def step(weights: Any, cache: Any, tokens: jax.Array, first: int) -> tuple[jax.Array, Any]:
        positions = first + jnp.arange(tokens.shape[1])[None]
        mask = positions[..., None] >= jnp.arange(_CACHE)
        out = model.apply(
            weights, tokens=tokens, positions=positions, cache=cache, attention_mask=mask, return_last_only=True
        )
        return out.logits.argmax(axis=-1)[:, None], out.cache

    def generate(tick: Callable[[], None]) -> None:
        tokens = prompt
        cache = model.init_cache(batch_size=1, dtype=jnp.dtype(job["dtype"]), cache_length=_CACHE)
        for first in (0, *range(PROMPT_TOKENS, PROMPT_TOKENS + job["new_tokens"])):
            tokens, cache = jax.block_until_ready(step(weights, cache, tokens, first))
            tick()

    return timed_reply(generate, job)


if __name__ == "__main__":
    serve({"reply": reply}, "gemma", "jax")
