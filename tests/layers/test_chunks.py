"""The loss in chunks, with its gradient taken in the forward pass, against whole logits and JAX's own gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxmodels.layers.chunks import map_tokens, sum_tokens
from jaxmodels.layers.costs import matmul_flops
from jaxmodels.layers.execution import executing
from jaxmodels.layers.loss import logprobs_from_logits
from jaxmodels.layers.norms import soft_cap
from tests.support import error

rng = np.random.default_rng(0)
HIDDEN, TABLE = rng.normal(size=(2, 300, 8)).astype("f"), rng.normal(size=(50, 8)).astype("f")
TARGETS = np.where(np.arange(300) < [[130], [70]], rng.integers(50, size=(2, 300)), -1)
FACTORS = rng.normal(size=(2, 300)).astype("f")


def losses_by(table):
    def of_chunk(hidden, targets):
        return -logprobs_from_logits(soft_cap(hidden @ table.T, 5), targets, 5) * (targets >= 0), targets >= 0

    return of_chunk


def summed(hidden, table, targets=TARGETS, needed_columns=None):
    return 3 * sum_tokens(losses_by(table), hidden, targets, needed_columns=needed_columns)[0]


def weighted(hidden, table, needed_columns=None):
    return (map_tokens(losses_by(table), hidden, TARGETS, needed_columns=needed_columns)[0] * FACTORS).sum()


@pytest.mark.parametrize("needed_columns", [None, jnp.int32(130)], ids=["all", "traced"])
@pytest.mark.parametrize("trained", [(0,), (0, 1)], ids=["frozen head", "trained head"])
@pytest.mark.parametrize(("loss", "factors"), [(summed, 3), (weighted, FACTORS)], ids=["sum", "per token"])
def test_the_same_value_and_gradients_as_whole_logits(loss, factors, trained, needed_columns):
    def whole(hidden, table):
        losses = optax.softmax_cross_entropy_with_integer_labels(soft_cap(hidden @ table.T, 5), TARGETS.clip(0))
        return jnp.sum(losses * (TARGETS >= 0) * factors)

    with executing(loss_tokens=90):
        got = jax.jit(jax.value_and_grad(loss, trained))(HIDDEN, TABLE, needed_columns=needed_columns)
    want = jax.jit(jax.value_and_grad(whole, trained))(HIDDEN, TABLE)
    assert max(map(error, jax.tree.leaves(got), jax.tree.leaves(want))) < 1e-5


def test_chunks_past_the_needed_columns_do_not_run():
    hidden = np.where(np.arange(300)[:, None] < 150, HIDDEN, np.nan)
    with executing(loss_tokens=100):
        total, count = sum_tokens(losses_by(TABLE), hidden, TARGETS, needed_columns=jnp.int32(130))
        assert (float(3 * total), count) == (pytest.approx(float(summed(HIDDEN, TABLE))), 200)


@pytest.mark.parametrize(("loss", "trained", "matmuls"), [(summed, 0, 2), (weighted, 0, 2), (summed, (0, 1), 3)])
def test_no_logit_is_computed_twice(loss, trained, matmuls):
    with executing(loss_tokens=100):
        assert matmul_flops(jax.value_and_grad(loss, trained), HIDDEN, TABLE) == matmuls * 2 * 600 * 8 * 50


@pytest.mark.parametrize(("size", "bound"), [(30, 30), (300, 300), (300, None)])
def test_large_logits_give_finite_log_probabilities(size, bound):
    logits = size * np.array([[1, 1, -1], [-1, -1, -1]], np.float32)
    assert error(logprobs_from_logits(logits, np.array([2, 0]), bound), [-2 * size - np.log(2), -np.log(3)]) < 1e-6


def test_the_logits_of_8192_tokens_and_a_vocabulary_of_262144_are_never_held():
    shapes = [((1, 8192, 16), "f"), ((262_144, 16), "f"), ((1, 8192), "i")]
    lowered = jax.jit(jax.value_and_grad(summed, (0, 1))).lower(*(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 8192 * 262_144 * 4 / 10
