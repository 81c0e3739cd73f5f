"""The chunked delta rule against the recurrence, token by token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.layers.attention import delta_rule
from jaxmodels.layers.attention.delta_rule import Tokens, chunk_gated_delta_rule, recurrent_gated_delta_rule
from jaxmodels.layers.costs import working_bytes
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.parallel.sharding import Devices
from tests.support import error

LENGTH = 150
KEYS = pytest.mark.parametrize("spread", [1, 0], ids=["varied keys", "one key throughout"])


def token_by_token(tokens, starts, state):
    def step(state, column):
        output, state = recurrent_gated_delta_rule(*jax.tree.map(lambda x: x[:, None], column), state)
        return state, output[:, 0]

    state, outputs = jax.lax.scan(step, state, jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, starts)))
    return outputs.swapaxes(0, 1), state


def example(spread=1, dtype=np.float32):
    """Returns two rows, of which the second is packed. The heads decay at rates from slow to instant."""
    rng = np.random.default_rng(0)
    queries, keys, values = rng.normal(size=(3, 2, LENGTH, 4, 8))
    keys = spread * keys + 0.3
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    betas, decays = rng.random((2, 2, LENGTH, 4), "f")
    log_decays = -decays * np.float32([0.001, 0.01, 0.3, 40])
    tokens = Tokens(queries.astype(dtype), keys.astype(dtype), values.astype(dtype), betas, log_decays)
    starts = np.stack([np.isin(np.arange(LENGTH), places) for places in ([], [0, 5, 64, 127, 128])])
    return tokens, starts, rng.normal(size=(2, 4, 8, 8)).astype("f")


def with_gradients(rule, tokens, starts, state):
    results, pull_back = jax.vjp(lambda tokens, state: rule(tokens, starts, state), tokens, state)
    return [array.astype(jnp.float32) for array in jax.tree.leaves((results, pull_back(results)))]


jitted = jax.jit(with_gradients, static_argnums=0)


def assert_equals_the_recurrence(got, arguments, tolerance):
    tokens, starts, state = arguments
    widened = Tokens(*(array.astype("f") for array in tokens))
    for got_array, want_array in zip(got, jitted(token_by_token, widened, starts, state), strict=True):
        assert error(got_array, want_array) < tolerance


@KEYS
def test_chunks_equal_the_recurrence_and_have_its_gradients(spread):
    arguments = example(spread)
    assert_equals_the_recurrence(jitted(chunk_gated_delta_rule, *arguments), arguments, 1e-4)


@KEYS
def test_bfloat16_stays_near_the_recurrence(spread):
    arguments = example(spread, jnp.bfloat16)
    assert_equals_the_recurrence(jitted(chunk_gated_delta_rule, *arguments), arguments, 0.03)


def test_spans_and_a_gpus_unrolled_loop_equal_the_recurrence_on_a_mesh(monkeypatch):
    # Ten chunks, padded to three spans of four, each of which takes two trips.
    monkeypatch.setattr(delta_rule, "_CHUNK_SIZE", 16)
    monkeypatch.setattr(delta_rule, "_MOST_UNROLLED_CHUNKS", 2)
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    arguments = example()
    with Devices.choose("data=2,tensor=2", False, 2).scope(), executing(attention_scores=1 << 14):
        traced = jax.jit(functools.partial(with_gradients, chunk_gated_delta_rule)).trace(*arguments)
        lowered = traced.lower()
        compiled = lowered.compile()
        got = compiled(*arguments)
    assert "length=3" in str(traced.jaxpr)
    assert "all-gather" not in compiled.as_text()
    assert_equals_the_recurrence(got, arguments, 1e-4)


def test_a_long_row_takes_little_memory_and_lowers_for_tpu():
    vectors = jax.ShapeDtypeStruct((1, 1 << 17, 16, 128), jnp.bfloat16)
    scalars = jax.ShapeDtypeStruct(vectors.shape[:3], jnp.float32)
    tokens = Tokens(vectors, vectors, vectors, scalars, scalars)
    starts = jax.ShapeDtypeStruct(vectors.shape[:2], bool)
    state = jax.ShapeDtypeStruct((1, 16, 128, 128), jnp.float32)

    def gradients(tokens, starts, state):
        return jax.grad(lambda tokens: chunk_gated_delta_rule(tokens, starts, state)[0].sum())(tokens)

    with executing(ExecutionOptions()):
        traced = jax.jit(gradients).trace(tokens, starts, state)
    assert working_bytes(traced.jaxpr.jaxpr) < 12 * vectors.size * vectors.dtype.itemsize
    assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
