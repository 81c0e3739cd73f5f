"""--mix gives each source its share of the rows."""

import collections

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.batches.mixture import turns
from tests.support import write_rows, write_shapes
from tests.training.rig import MEDIA_ROWS, as_preferences, chat, stop_at
from tests.training.run_rows import LLAMA, USUAL, batch_of, chats, marks_of, run_data, texts, worst_stretch


@pytest.mark.parametrize("weights", [(3, 1), (1, 3), (0.7, 0.2, 0.1), (1, 1, 1, 1, 1, 20), (5, 4, 3, 2, 1), (1,)])
def test_every_stretch_has_each_share(weights):
    sources, given_before = turns(weights, 10**9 + np.arange(2000))
    for source, weight in enumerate(weights):
        counts = np.convolve(sources == source, np.ones(100), "valid")
        assert np.abs(counts - 100 * weight / sum(weights)).max() < 2
        assert (np.diff(given_before[sources == source]) == 1).all()


@pytest.mark.parametrize(
    ("settings", "make_rows", "steps"),
    [
        ({}, texts, 40),
        ({"pack": False}, texts, 80),
        ({"objective": "distill", "teacher": LLAMA}, texts, 40),
        ({"objective": "dpo"}, lambda *given: as_preferences(chats(*given)), 80),
        ({"objective": "grpo", "reward": "exact-match", "num_generations": 2, "max_new_tokens": 4}, chats, 160),
    ],
)
def test_a_mixture_keeps_its_shares_and_each_source_its_epochs(tmp_path, settings, make_rows, steps):
    data = run_data(tmp_path, data=[make_rows("a", 20), make_rows("b", 13)], mix="3,1", **settings)
    marks = marks_of(data, range(steps))
    assert worst_stretch(marks, "a", 0.75) <= 1
    for letter, count in (("a", 20), ("b", 13)):
        own = [mark for mark in marks if mark[0] == letter]
        first, second = own[:count], own[count : 2 * count]
        assert first != second
        assert len(set(first)) == len(set(second)) == count


def test_a_batch_follows_from_the_step_on_any_host(tmp_path):
    settings = {"data": [MEDIA_ROWS, texts("b", 9)], "mix": (1, 2), "sequence_length": 128, "family": "gemma4"}
    unbroken = run_data(tmp_path, **settings)
    whole = [batch_of(unbroken, step) for step in range(12)][-1]
    share = batch_of(run_data(tmp_path, **settings), 11, local=[1])
    jax.tree.map(lambda all_rows, one: np.testing.assert_array_equal(all_rows[1:], one, strict=True), whole, share)


def test_long_texts_stay_whole_and_long_conversations_take_no_turn(tmp_path):
    long_texts = [{"text": row["text"] + " word" * 40} for row in texts("b", 5)]
    with_long = [*chats("a", 6), *[chat("Why?", "Because. " * 40)] * 3]
    data = run_data(tmp_path, data=[with_long, long_texts], mix=(3, 1), skip_bad_rows=True)
    assert worst_stretch(marks_of(data, range(130)), "a", 0.75) <= 1
    assert data.long_rows == 3


def test_pictures_mix(tmp_path):
    folders = [write_shapes(tmp_path / name, count, seed=count) for name, count in (("a", 2), ("b", 6))]
    source = run_data(tmp_path, "unitok", data=folders, mix=(3, 1)).batches
    pixels = source.batch(range(24)).pixels
    counts = collections.Counter(picture.tobytes() for picture in pixels)
    first_folder = run_data(tmp_path, "unitok", data=folders[0]).batches.batch([0, 1]).pixels
    assert source.per_epoch == 8
    assert min(counts[picture.tobytes()] for picture in first_folder) >= 9


def test_each_source_gives_its_share_for_validation(tmp_path):
    data = run_data(tmp_path, data=[texts("a", 40), texts("b", 4)], mix=(1, 1), validation_split=0.25, pack=False)
    held_out = data.validation["held_out"].dataset
    marks = {held_out.row(number).values["text"].split("#")[1] for number in range(len(held_out))}
    assert collections.Counter(mark[0] for mark in marks) == {"a": 10, "b": 1}
    assert data.batches.per_epoch == 33
    assert not marks & set(marks_of(data, range(40)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mix": "3,1,1"}, "one weight for each --data"),
        ({"mix": "3,1", "data": texts("a", 2)}, "one weight for each --data"),
        ({"mix": "inf,1"}, "--mix"),
        ({"mix": "3,1", "data": [texts("a", 2), [{"text": 1, "prompt": 2}]], "skip_bad_rows": True}, "no row to learn"),
    ],
)
def test_a_mixture_that_cannot_be_kept_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        run_data(tmp_path, **{"data": [texts("a", 2), texts("b", 2)]} | settings)


def test_a_mixture_resumes_with_the_losses_of_an_unbroken_run(tmp_path, monkeypatch):
    files = [write_rows(tmp_path / f"{letter}.jsonl", texts(letter, 9)) for letter in "ab"]
    settings = USUAL | {"data": files, "mix": "3,1", "epochs": 2.5}
    unbroken = jaxmodels.finetune(LLAMA, out=tmp_path / "unbroken", **settings)
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        first = jaxmodels.finetune(LLAMA, out=tmp_path / "run", **settings)
    assert not first.finished
    assert first.losses + jaxmodels.finetune(LLAMA, out=tmp_path / "run", **settings).losses == unbroken.losses
