"""A streamed corpus is read a window at a time, and resumes at the same row."""

import csv
import itertools
import json
import os
import subprocess
import sys

import datasets
import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.sources import windows
from jaxmodels.training import streaming
from tests.support import SQUARE, write_rows, write_shapes
from tests.training.rig import MEDIA_ROWS, as_preferences, chat, stop_at, two_hosts
from tests.training.run_rows import LLAMA, USUAL, batch_of, chats, marks_of, run_data, texts, worst_stretch

BAD = {"prompt": "No answer."}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_ROWS", 7)


def assert_same(first, second):
    jax.tree.map(lambda *arrays: np.testing.assert_array_equal(*arrays, strict=True), first, second)


def stored_as(kind, rows, folder):
    if kind == "jsonl":
        return write_rows(folder / "rows.jsonl", rows)
    if kind == "shards":
        for shard in range(3):
            write_rows(folder / f"part-{shard}.jsonl", rows[shard::3])
        return folder / "part-*.jsonl"
    if kind == "split column":
        cells = [row | {"split": "train"} for row in rows] + [row | {"split": "test"} for row in texts("b", 3)]
        return write_rows(folder / "rows.jsonl", cells[::-1])
    if kind == "csv":
        with (folder / "rows.csv").open("w") as file:
            csv.writer(file).writerows([["text"], *([row["text"]] for row in rows)])
        return folder / "rows.csv"
    dataset = datasets.Dataset.from_list(rows)
    if kind == "parquet":
        dataset.to_parquet(folder / "rows.parquet")
        return folder / "rows.parquet"
    shuffled = dataset.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=4)
    return {"list": rows, "dataset": dataset, "iterable": shuffled}[kind]


@pytest.mark.parametrize("kind", ["jsonl", "shards", "split column", "csv", "parquet", "list", "dataset", "iterable"])
def test_each_pass_has_every_row_once_and_resumes_anywhere(tmp_path, kind):
    settings = {"data": stored_as(kind, texts("a", 17), tmp_path), "stream": True, "pack": False}
    unbroken = run_data(tmp_path, **settings)
    marks = marks_of(unbroken, range(17))
    assert sorted(marks[:17]) == sorted(marks[17:]) == sorted(f"a{number}" for number in range(17))
    assert marks[:17] != marks[17:]
    for step in (7, 12):
        resumed = run_data(tmp_path, **settings)
        resumed.resume_from(step, json.loads(json.dumps(unbroken.position_after(step))))
        assert marks_of(resumed, range(step, 17)) == marks[2 * step :]


def test_an_endless_iterable_is_read_and_held_only_near_the_step(tmp_path):
    read = [0]

    def endless():
        for number in itertools.count():
            read[0] = number
            yield {"text": f"#a{number}#"}

    data = run_data(tmp_path, data=datasets.IterableDataset.from_generator(endless), pack=False)
    first_window = data.batches.contents(7).dataset
    assert len(set(marks_of(data, range(100)))) == 200
    assert not len(first_window.rows)
    assert read[0] <= 200 + 3 * 7


def test_media_shapes_are_the_same_on_each_host_and_after_a_resume(tmp_path):
    rows = [*texts("a", 7), *MEDIA_ROWS[1:], *texts("b", 4), *MEDIA_ROWS, *texts("c", 12)]
    settings = {"family": "gemma4", "data": rows, "stream": True, "sequence_length": 128}
    unbroken, other_host, resumed = (run_data(tmp_path, **settings) for _ in range(3))
    batches = [batch_of(unbroken, step) for step in range(8)]
    assert set(batches[-1].media) == {"image", "audio"}
    for step, batch in enumerate(batches):
        assert_same(jax.tree.map(lambda array: array[1:], batch), batch_of(other_host, step, local=[1]))
    resumed.resume_from(6, json.loads(json.dumps(unbroken.position_after(6))))
    assert_same([batch_of(resumed, step) for step in (6, 7)], batches[6:])


def test_an_iterable_gives_its_pictures_and_labels_as_its_dataset_does(tmp_path):
    features = datasets.Features(image=datasets.Image(), answer=datasets.ClassLabel(names=["no", "yes"]))
    rows = datasets.Dataset.from_dict({"image": [str(SQUARE)] * 2, "answer": [1, 1]}, features)
    rows = rows.add_column("prompt", ["Square?"] * 2)
    whole, streamed = (
        run_data(tmp_path, "gemma4", data=data, sequence_length=128) for data in (rows, rows.to_iterable_dataset())
    )
    assert streamed.is_streamed
    assert_same(batch_of(whole, 0), batch_of(streamed, 0))


def test_a_text_file_is_cut_as_it_is_without_streaming(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmodels.training.run_data.TRAINING_TEXT_BLOCK", 20)
    (file := tmp_path / "book.txt").write_text("".join(f"This is line {number:03} of it.\n" for number in range(10)))

    def sequences(stream):
        data = run_data(tmp_path, data=file, stream=stream, pack=False)
        return sorted(row for step in range(5) for row in batch_of(data, step).targets.tolist())

    assert sequences(stream=True) == sequences(stream=False)


@pytest.mark.parametrize(
    ("settings", "make_rows", "steps"),
    [({}, texts, 50), ({"objective": "dpo"}, lambda *given: as_preferences(chats(*given)), 80)],
)
def test_streams_mix(tmp_path, settings, make_rows, steps):
    settings |= {"data": [make_rows("a", 30), make_rows("b", 4)], "mix": (3, 1), "stream": True}
    unbroken, resumed = run_data(tmp_path, **settings), run_data(tmp_path, **settings)
    start = marks_of(unbroken, range(9))
    resumed.resume_from(9, unbroken.position_after(9))
    rest = marks_of(unbroken, range(9, steps))
    assert worst_stretch(start + rest, "a", 0.75) <= 1
    assert marks_of(resumed, range(9, steps)) == rest


def test_held_out_rows_are_never_trained_on(tmp_path):
    data = run_data(tmp_path, data=texts("a", 12), stream=True, validation_split=0.3, pack=False)
    held_out = data.validation["held_out"].dataset
    marks = {held_out.row(number).values["text"].split("#")[1] for number in range(len(held_out))}
    assert len(marks) == 2
    assert set(marks_of(data, range(15))) == {f"a{number}" for number in range(12)} - marks


def test_bad_and_long_rows_midway_are_counted(tmp_path):
    rows = [*texts("a", 7), *[BAD] * 7, *[chat("Why?", "Because. " * 40)] * 7, *texts("b", 21)]
    data = run_data(tmp_path, data=rows, stream=True, skip_bad_rows=True, pack=False)
    assert len(set(marks_of(data, range(14)))) == 28
    assert (data.skipped_rows, data.long_rows) == (7, 7)


def test_changed_rows_are_refused_on_a_resume(tmp_path):
    rows = texts("a", 20)
    position = run_data(tmp_path, data=rows, stream=True, pack=False).position_after(5)
    for changed, message in ((rows[:8] + rows[9:], "no longer those"), (rows[:7], "no longer has the row 8")):
        with pytest.raises(InputError, match=message):
            run_data(tmp_path, data=changed, stream=True, pack=False).resume_from(5, position)


def test_what_cannot_be_streamed_is_refused(tmp_path):
    iterable = datasets.Dataset.from_list(texts("a", 3)).to_iterable_dataset()
    refusals = {
        "Give --steps": {"data": iterable, "steps": None, "epochs": 1},
        "without streaming": {"data": iterable, "stream": False},
        r"rows\.take": {"data": iterable, "validation_data": iterable},
        "Only a language model": {"family": "unitok", "data": write_shapes(tmp_path / "shapes", 2, 0), "stream": True},
        "row 2": {"data": [*texts("a", 1), BAD], "stream": True},
        "is empty": {"data": iterable.filter(lambda row: False)},
        "ZeroDivisionError": {"data": iterable.map(lambda row: 1 / 0)},
        "no column `body`": {"data": iterable, "columns": {"text": "body"}},
    }
    for message, settings in refusals.items():
        with pytest.raises(InputError, match=message):
            run_data(tmp_path, **settings)


@pytest.mark.parametrize("streams_first", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_run_keeps_its_choice_and_its_losses(tmp_path, monkeypatch, streams_first):
    def finetune(name, is_large):
        monkeypatch.setattr(streaming, "_LONGEST_CHECK_SECONDS", 0 if is_large else 120)
        return jaxmodels.finetune(LLAMA, data=file, out=tmp_path / name, steps=6, **USUAL).losses

    file = write_rows(tmp_path / "rows.jsonl", texts("a", 30))
    unbroken = finetune("unbroken", streams_first)
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        first = finetune("run", streams_first)
    assert len(first) == 3
    assert first + finetune("run", not streams_first) == unbroken
    assert (tmp_path / "run" / streaming.STREAM_FILE).exists() == streams_first


def test_a_bad_row_midway_costs_no_step(tmp_path):
    def finetune(name, rows):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        return jaxmodels.finetune(LLAMA, data=file, out=tmp_path / name, steps=9, stream=True, pack=False, **USUAL)

    rows = texts("a", 30)
    unbroken = finetune("unbroken", rows)
    with pytest.raises(InputError, match=r"(?s)line 17.*--skip-bad-rows.*Step 7 is saved"):
        finetune("run", [*rows[:16], BAD, *rows[17:]])
    assert finetune("run", rows).losses == unbroken.losses[7:]


def test_grpo_streams(tmp_path):
    def first_id(completion_ids, **others):
        return [ids[0] for ids in completion_ids]

    rows = datasets.Dataset.from_list(
        [{"prompt": f"What follows {number}?"} for number in range(3)]
    ).to_iterable_dataset()
    grpo = {"objective": "grpo", "max_new_tokens": 4, "num_generations": 2, "reward": first_id}
    run = jaxmodels.finetune(LLAMA, data=rows, out=tmp_path / "run", steps=4, **USUAL | grpo)
    assert run.finished
    assert np.isfinite(run.losses).all()


@pytest.mark.slow
def test_two_hosts_train_on_mixed_streams_as_one_does(tmp_path, monkeypatch):
    monkeypatch.undo()  # The other processes have the usual windows.
    files = [write_rows(tmp_path / f"{letter}.jsonl", texts(letter, 20)) for letter in "ab"]
    settings = USUAL | {"steps": 3, "mix": "3,1", "validation_split": 0.1}
    alone = jaxmodels.finetune(LLAMA, data=files, out=tmp_path / "alone", stream=True, **settings)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (settings | {"mesh": "data=2"}).items()]
    flags += [*(f"--data={file}" for file in files), f"--ckpt={LLAMA}", f"--out={tmp_path / 'run'}", *two_hosts()]
    command = [sys.executable, "-m", "jaxmodels", "finetune", "--stream", "--json", *flags, "--process-id"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    hosts = [subprocess.Popen([*command, number], env=environment, stdout=subprocess.PIPE) for number in "01"]
    for host in hosts:
        output, _ = host.communicate(timeout=300)
        np.testing.assert_allclose(json.loads(output)["losses"], alone.losses, atol=1e-5)
