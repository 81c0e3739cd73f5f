import chex
import jax
import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.inference.sampling import LogitBias, Sampling, penalize, sample

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 20_000
draw = jax.jit(chex.assert_max_traces(sample, 1))


def for_rows(rows, **settings):
    pairs = zip(Sampling(**settings).checked(), Sampling(), strict=True)
    return Sampling(*(np.full(rows, value, type(default)) for value, default in pairs))


@pytest.mark.parametrize(
    ("settings", "unnormalised_weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, SHARES),
        ({"temperature": 0.5}, SHARES**2),
        ({"temperature": 1, "top_k": 1}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3}, SHARES * [0, 1, 0, 1, 1]),
        ({"temperature": 1, "top_k": 99}, SHARES),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_p": 0.75}, SHARES * [0, 1, 0, 1, 1]),
        ({"temperature": 1, "min_p": 0.3}, SHARES * [0, 1, 0, 1, 1]),
        ({"temperature": 0.5, "min_p": 0.3}, SHARES**2 * [0, 1, 0, 1, 0]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0, 0]),
        # As in transformers, top-p is a share of what top-k has kept.
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, SHARES * [0, 1, 0, 1, 0]),
    ],
)
def test_frequencies(settings, unnormalised_weights):
    logits = np.tile(np.log(SHARES, dtype=np.float32), (DRAWS, 1))
    tokens = draw(logits, for_rows(DRAWS, **settings), np.arange(DRAWS) % 100, np.arange(DRAWS) // 100)
    frequencies = np.bincount(tokens, minlength=5) / DRAWS
    np.testing.assert_array_equal(frequencies > 0, np.array(unnormalised_weights) > 0)
    np.testing.assert_allclose(frequencies, unnormalised_weights / np.sum(unnormalised_weights), atol=0.015)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": -0.1},
        {"seed": -1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"presence_penalty": np.nan},
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError, match="Give"):
        Sampling(**settings).checked()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [4, -4, 2, 2, 1]),
        ({"repetition_penalty": 2}, [2, -8, 1, 1, 1]),
        ({"presence_penalty": 0.5}, [4, -4, 1.5, 1.5, 1]),
        ({"frequency_penalty": 0.5}, [4, -4, 1, 1.5, 1]),
    ],
)
def test_penalties_count_the_prompt_or_only_the_reply(settings, expected):
    logits, history = np.array([[4, -4, 2, 2, 1]], np.float32), np.array([[0, 1, 2, 2, 3, -1]])
    bias = LogitBias(np.zeros((1, 2), int), np.zeros((1, 2)))
    assert penalize(logits, for_rows(1, **settings), bias, history, np.array([2])).tolist() == [expected]
