"""Each way of computing attention, against JAX's own under a mask that is written out here."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.layers.backend import AttentionMask, Lookahead, attend
from jaxmodels.layers.costs import matmul_flops, working_bytes
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.parallel.sharding import Devices
from tests.support import error

rng = np.random.default_rng(0)
TOKENS = 515
SEGMENTS = np.array([[1] * 200 + [2] * 300 + [0] * 15, [1] * TOKENS], np.int32)
IN_PICTURE = np.isin(np.arange(TOKENS), [*range(20, 60), *range(230, 270)]) & np.array([[True], [False]])
QUERIES, (KEYS, VALUES) = (
    rng.normal(size=(2, TOKENS, 4, 8)).astype("f"),
    rng.normal(size=(2, 2, 2, TOKENS, 8)).astype("f"),
)
# One CPU takes its own paths, and a mesh of them the accelerators'.
everywhere = pytest.mark.parametrize("mesh", ["data=1", "fsdp=2,tensor=2"])


def causal(window=None, two_way=False):
    """Returns the structured mask of packed rows, and the same written out."""
    distance, picture = np.arange(TOKENS)[:, None] - np.arange(TOKENS), np.cumsum(~IN_PICTURE, axis=1)
    together = (picture[:, :, None] == picture[:, None]) & IN_PICTURE[:, :, None] & IN_PICTURE[:, None] & two_way
    seen = (SEGMENTS[:, :, None] == SEGMENTS[:, None]) & ((distance >= 0) | together) & (distance < (window or TOKENS))
    lookahead = Lookahead.within(IN_PICTURE, 40) if two_way else None
    return AttentionMask(True, window, lookahead, SEGMENTS, SEGMENTS), seen


def with_gradients(attention, *arrays):
    def run(*arrays):
        result, backward = jax.vjp(attention, *arrays)
        return result, *backward(jnp.cos(result))

    return jax.jit(run)(*arrays)


def assert_attends(mask, seen, mesh, queries=QUERIES):
    def reference(queries, keys, values):
        keys, values = keys.swapaxes(1, 2), values.swapaxes(1, 2)
        return jax.nn.dot_product_attention(queries, keys, values, mask=seen[:, None], scale=0.3)

    with Devices.choose(mesh, False, 2).scope():
        got = with_gradients(functools.partial(attend, mask=mask, scale=0.3), queries, KEYS, VALUES)
    assert max(map(error, got, with_gradients(reference, queries, KEYS, VALUES))) < 1e-5


@everywhere
@pytest.mark.parametrize(("window", "two_way"), [(None, False), (33, False), (130, False), (400, False), (50, True)])
def test_packed_rows(mesh, window, two_way):
    assert_attends(*causal(window, two_way), mesh)


@everywhere
@pytest.mark.parametrize(("count", "window", "two_way"), [(40, None, False), (40, 50, True), (300, 50, True)])
def test_queries_at_some_places(mesh, count, window, two_way):
    places = np.stack([rng.permutation(TOKENS)[:count] for _ in range(2)])

    def picked(x):
        return np.asarray(x)[np.arange(2)[:, None], places]

    mask, seen = causal(window, two_way)
    assert_attends(replace(mask.map_queries(picked), query_places=places), picked(seen), mesh, picked(QUERIES))


@everywhere
def test_a_block_of_queries_at_a_time(mesh):
    real = np.arange(TOKENS) < np.array([[400], [TOKENS]])
    with executing(attention_scores=200_000):
        assert_attends(AttentionMask.without_padding(real), np.repeat(real[:, None], TOKENS, axis=1), mesh)
        assert_attends(*causal(), mesh)


@pytest.mark.parametrize(
    ("count", "window", "two_way", "mesh"),
    [
        (TOKENS, None, False, "data=1"),
        (TOKENS, 400, True, "fsdp=2,tensor=2"),
        (100, None, False, "fsdp=2,tensor=2"),
        (100, 50, True, "data=1"),
    ],
)
def test_a_long_row_in_tiles(count, window, two_way, mesh):
    mask, seen = causal(window, two_way)
    queries = QUERIES
    if count < TOKENS:
        places = np.stack([np.arange(180, 180 + count), np.sort(rng.permutation(TOKENS)[:count])])

        def picked(x):
            return np.asarray(x)[np.arange(2)[:, None], places]

        mask, seen, queries = replace(mask.map_queries(picked), query_places=places), picked(seen), picked(queries)
    with executing(long_row=TOKENS, kernels=False):
        assert_attends(mask, seen, mesh, queries)


def test_tiles_read_no_key_of_an_earlier_example_or_far_past_the_queries():
    queries = rng.normal(size=(1, 64, 2, 8)).astype("f")
    keys, values = rng.normal(size=(2, 1, 1, 2048, 8)).astype("f")
    segments, places = 1 + (np.arange(2048)[None] >= 600), np.arange(900, 964)[None]
    mask = AttentionMask(True, None, None, segments[:, 900:964], segments, places)
    attention = functools.partial(attend, mask=mask, scale=0.3)
    want = with_gradients(attention, queries, keys, values)
    poisoned = values.copy()
    poisoned[:, :, :600] = poisoned[:, :, 1200:] = np.nan
    with executing(long_row=2048):
        got = with_gradients(attention, queries, keys, poisoned)
    assert np.max(list(map(error, got, want))) < 1e-5


def test_a_stretch_of_queries_against_a_whole_context_takes_little_memory():
    def total(queries, keys, values, places):
        return attend(queries, keys, values, AttentionMask(causal=True, query_places=places), 1.0).astype("f").sum()

    queries, keys = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, 16_384, 8, 512), (1, 1, 131_072, 512)])
    with executing(ExecutionOptions()):
        traced = jax.make_jaxpr(jax.grad(total, (0, 1, 2)))(queries, keys, keys, np.arange(16_384)[None])
    # The scores alone would take 69 GB.
    assert working_bytes(traced.jaxpr) < 4e9


def abstract(rows, tokens):
    return [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(rows, tokens, 8, 64), *[(rows, 8, tokens, 64)] * 2]
    ]


def test_a_sliding_layer_costs_its_window():
    sliding = functools.partial(attend, mask=AttentionMask(causal=True, window=512), scale=1.0)
    assert matmul_flops(sliding, *abstract(1, 32_768)) == 4 * 8 * 64 * 32_768 * (512 + 128)


def test_a_towers_scores_take_no_more_memory_in_a_larger_batch():
    def gradient_bytes(rows):
        gradient = jax.grad(lambda *arrays: attend(*arrays, AttentionMask(), 1.0).astype("f").sum(), (0, 1, 2))
        with executing(attention_scores=1 << 24, kernels=False):
            return working_bytes(jax.make_jaxpr(gradient)(*abstract(rows, 3081)).jaxpr)

    assert gradient_bytes(8) < 8 * 8 * 3081**2 * 4 / 3


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_long_cache_is_read_only_as_far_as_it_is_filled(tokens):
    queries = rng.normal(size=(2, tokens, 4, 8)).astype("f")
    keys, values = rng.normal(size=(2, 2, 2, 4096, 8)).astype("f")
    positions = np.array([[7], [1500]]) + np.arange(tokens)
    seen = np.arange(4096) <= positions[..., None]
    want = jax.nn.dot_product_attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask=seen[:, None])
    values[:, :, 2048:] = np.nan
    mask = AttentionMask(
        causal=True, query_places=positions, key_places=np.where(seen.any(axis=1), np.arange(4096), -1)
    )
    assert error(jax.jit(attend, static_argnums=4)(queries, keys, values, mask, 8**-0.5), want) < 1e-5
