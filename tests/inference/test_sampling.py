import chex
import jax
import numpy as np
import pytest

from jaxmodels import InputError
from jaxmodels.inference.sampling import LogitBias, Sampling, penalize, sample

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 20_000
draw = jax.jit(chex.assert_max_traces(sample, 1))
draw_any_shape = jax.jit(sample)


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


def kept_by_sorting(logits, top_k, top_p):
    """Tokens that tie with the last one kept stay too."""
    ordered = np.sort(logits.astype(np.float64))[::-1]
    ordered = ordered[ordered >= ordered[top_k - 1]]
    masses = np.exp(ordered - ordered[0]).cumsum()
    return logits >= ordered[np.searchsorted(masses, top_p * masses[-1]) if top_p < 1 else -1]


@pytest.mark.parametrize("spread", [0.3, 4])
@pytest.mark.parametrize("has_ties", [False, True])
@pytest.mark.parametrize("largest_top_k", [128, 1000])
def test_a_large_vocabulary_is_cut_where_sorting_cuts_it(spread, has_ties, largest_top_k):
    """A top-k over 128, or a top-p alone on flat logits, needs the search, and the other rows must not notice."""
    limits = [(64, 0.95), (1, 1), (3, 1), (largest_top_k, 0.9), (largest_top_k, 1), (0, 0.5), (0, 1), (100, 0.3)] * 16
    rows = len(limits)
    logits = spread * np.random.default_rng(0).standard_normal((rows, 5003), np.float32)
    logits = logits.round() if has_ties else logits
    kept = np.stack([kept_by_sorting(row, *limit) for row, limit in zip(logits, limits, strict=True)])
    unlimited = for_rows(rows, temperature=1)
    top_k, top_p = np.array(limits).T
    limited = unlimited._replace(top_k=top_k.astype(int), top_p=top_p)
    numbers = np.arange(rows)
    found = draw_any_shape(logits, limited, numbers, numbers)
    np.testing.assert_array_equal(found, draw_any_shape(np.where(kept, logits, -np.inf), unlimited, numbers, numbers))
    assert kept[numbers, found].all()
