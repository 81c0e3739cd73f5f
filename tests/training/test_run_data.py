"""Which rows a run trains on, and what a resume may change."""

import json

import datasets
import optax
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.batches.packing import PackedSequences
from tests.support import write_rows
from tests.training.rig import TEXT_ROWS, chat, stop_at
from tests.training.run_rows import LLAMA, USUAL, run_data, texts


@pytest.fixture
def finetune(tmp_path):
    usual = USUAL | {"data": TEXT_ROWS, "out": tmp_path / "run", "steps": 2}
    return lambda model=LLAMA, **more: jaxmodels.finetune(model, **usual | more)


def test_losing_many_rows_to_their_length_is_refused_unless_asked_for(run, tmp_path):
    rows = [*TEXT_ROWS[:2], *(chat("Why?", "Because. " * count) for count in (40, 40, 50, 40))]
    flags = [word for key, value in USUAL.items() for word in (f"--{key.replace('_', '-')}", value)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    command = ("finetune", "--ckpt", LLAMA, "--data", data, "--out", tmp_path / "run", "--steps", 1, "--json", *flags)
    run(*command).assert_refused("4 of 6 rows", "64 tokens", "line 5", "--sequence-length", "--skip-bad-rows")
    assert {"long_rows": 4, "skipped_rows": 0}.items() <= run(*command, "--skip-bad-rows").json.items()


def test_one_text_file_gives_its_end_for_validation(finetune, tmp_path, monkeypatch):
    (file := tmp_path / "book.txt").write_text(text := "".join(f"Line {number:03}.\n" for number in range(100)))
    read, start = [], PackedSequences.__init__

    def noting(self, dataset, *others, **options):
        read.append(dataset.row(0).values["text"])
        start(self, dataset, *others, **options)

    monkeypatch.setattr(PackedSequences, "__init__", noting)
    assert finetune(data=file, validation_split=0.1).validation_losses
    assert read == [text[:900], text[900:]]


@pytest.mark.parametrize("pack", [False, True])
def test_training_on_from_a_run_takes_the_unseen_rows_first(finetune, tmp_path, monkeypatch, pack):
    taken, batch = [], PackedSequences.batch

    def noting(self, numbers, *others):
        taken.append((numbers[0], [piece.row for number in numbers if number is not None for piece in self[number]]))
        return batch(self, numbers, *others)

    def rows_of(*arguments, **settings):
        taken.clear()
        out = finetune(*arguments, pack=pack, sequence_length=64 + 32 * pack, steps=1 if pack else 2, **settings).out
        return out, {row for _, rows in taken for row in rows}

    monkeypatch.setattr(PackedSequences, "batch", noting)
    first, seen = rows_of()
    second, then = rows_of(first, out=tmp_path / "second")
    _, last = rows_of(second, out=tmp_path / "third")
    assert len(seen) > 1
    assert not seen & then
    assert {*range(12)} - seen - then >= last or last >= {*range(12)} - seen - then


def test_another_optimiser_is_seen_on_a_resume(finetune, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        assert finetune(steps=4, optimizer=optax.adam(1e-4)).step == 2
    for other in (optax.adam(0.1), optax.adam(1e-4, b1=0.5)):
        with pytest.raises(InputError, match=r"optimizer has changed.*allow_changed_code"):
            finetune(steps=4, optimizer=other)
    assert finetune(steps=4, optimizer=optax.adam(0.1), allow_changed_code=True).step == 4
    assert finetune(steps=4, optimizer=optax.adam(0.1)).finished


def test_another_reward_is_seen_on_a_resume_and_one_that_failed_may_be_mended(finetune, tmp_path):
    def resume(name, body, **more):
        (tmp_path / name).write_text(f"def score(completion_ids, trainer_state, **others):\n    {body}\n")
        settings = {"objective": "grpo", "max_new_tokens": 4, "num_generations": 2, "steps": 3}
        return finetune(reward=f"{tmp_path / name}:score", **settings, **more)

    with pytest.raises(InputError, match="Step 1 is saved"):
        resume("a.py", "return [ids[0] / (1 - trainer_state.global_step) for ids in completion_ids]")
    assert resume("a.py", "return [ids[0] for ids in completion_ids]").step == 3
    assert resume("a.py", "return [ids[0]   for ids in completion_ids]  # The first token.").finished
    with pytest.raises(InputError, match=r"reward has changed.*--allow-changed-code"):
        resume("b.py", "return [-ids[0] for ids in completion_ids]")
    assert resume("b.py", "return [-ids[0] for ids in completion_ids]", allow_changed_code=True).finished
    assert json.loads((tmp_path / "run/run.json").read_text())["run_version"] == 3


def test_each_validation_source_has_the_loss_that_it_has_alone(finetune, tmp_path):
    (tmp_path / "more").mkdir()
    files = [write_rows(tmp_path / "val.jsonl", TEXT_ROWS[:2]), write_rows(tmp_path / "more/val.jsonl", TEXT_ROWS[2:4])]
    both = finetune(validation_data=files).validation_metrics[2]
    for name, file in zip(("val", "val_2"), files, strict=True):
        alone = finetune(validation_data=(file,), out=tmp_path / name)
        assert both[f"loss/{name}"] == alone.validation_losses[2]
        assert not alone.validation_metrics
        assert (tmp_path / name / "validation.index.npz").exists()


def test_the_names_of_validation_sources(tmp_path):
    def sizes(validation_data, **more):
        data = run_data(tmp_path, **{"data": TEXT_ROWS} | more, validation_data=validation_data)
        return {name: len(source.dataset) for name, source in data.validation.items()}

    (tmp_path / "maths").mkdir()
    write_rows(tmp_path / "maths/a.jsonl", TEXT_ROWS[:4])
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list(texts("a", 5)))
    assert sizes(TEXT_ROWS[:3]) == {"held_out": 3}
    assert sizes(splits) == {"held_out": 5}
    assert sizes([splits, TEXT_ROWS[:2], tmp_path / "maths/*.jsonl"]) == {"rows": 5, "rows_2": 2, "maths": 4}
    assert sizes({"a/b": TEXT_ROWS[:1], "c": [TEXT_ROWS[:1], TEXT_ROWS[:2]]}) == {"a/b": 1, "c": 3}
    with pytest.raises(InputError, match="a name for each source"):
        sizes({})

    (tmp_path / "set/en").mkdir(parents=True)
    write_rows(tmp_path / "set/en/train.jsonl", TEXT_ROWS)
    write_rows(tmp_path / "set/en/val.jsonl", TEXT_ROWS[:6])
    write_rows(tmp_path / "set/val.jsonl", TEXT_ROWS[:1])
    subset = {"data": (tmp_path / "set",), "subset": "en"}
    assert sizes((tmp_path / "set",), **subset) == {"held_out": 6}
    assert sizes((tmp_path / "set", tmp_path / "maths"), **subset) == {"set": 6, "maths": 4}
