"""Epochs, validation, kept checkpoints, schedules, a resume's index, and going on from another run."""

import collections
import json
import re
import shutil
import threading
import types

import numpy as np
import pytest
from PIL import Image

import jaxmodels
from jaxmodels import InputError
from jaxmodels.data.index import Index
from jaxmodels.training import trainer
from jaxmodels.training.state import TrainerState
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.train_step import TrainStep
from jaxmodels.training.trainable import make_trainable
from tests.support import FIXTURES, SQUARE, WIDE, weights, write_rows, write_shapes
from tests.training.rig import TEXT_ROWS, logged, objective, stop_at


@pytest.fixture
def finetune(tmp_path):
    usual = {"data": TEXT_ROWS, "out": tmp_path / "run", "dtype": "float32", "mesh": "data=1", "batch_size": 2}
    return lambda model=FIXTURES / "llama", **more: jaxmodels.finetune(model, **usual | {"sequence_length": 64} | more)


def kept(folder):
    return sorted(int(each.name) for each in (folder / "checkpoints").iterdir())


def test_epochs_train_on_each_row_that_often_and_a_split_holds_rows_out(finetune, tmp_path, monkeypatch, capsys):
    seen, run = collections.Counter(), CompiledStep.run

    def counting(self, state, frozen, batch, *rest):
        seen.update(row.tobytes() for row in batch.tokens if row.any())
        return run(self, state, frozen, batch, *rest)

    monkeypatch.setattr(CompiledStep, "run", counting)
    settings = {"epochs": 3, "validation_split": 0.25, "validate_every": 5, "pack": False}
    done = finetune(**settings)
    assert (list(seen.values()), done.step, list(done.validation_losses)) == ([3] * 9, 14, [0, 5, 10, 14])
    assert logged(tmp_path / "run")[0]["initial_validation_loss"] == done.validation_losses[0]
    assert re.search(r"row \d+: \d+ tokens(?s:.*)⟦\d+!*<.im_end.>⟧", capsys.readouterr().err)
    assert finetune(**settings) == done


def test_the_best_checkpoint_is_kept_beside_the_latest_across_a_resume(finetune, tmp_path, monkeypatch):
    losses = iter([9, 5, 1, 4, 3, 2])
    monkeypatch.setattr(CompiledStep, "validate", lambda *_: {"loss": next(losses), "targets": 1.0})
    settings = {"steps": 14, "validation_data": TEXT_ROWS[:1], "validate_every": 3, "save_every": 4, "keep": 3}
    with monkeypatch.context() as patch:
        stop_at(patch, 7)
        assert finetune(**settings).best_step == 6
    assert (finetune(**settings).best_step, kept(tmp_path / "run")) == (6, [6, 8, 12, 14])
    best, last = (weights(jaxmodels.load(tmp_path / name)) for name in ("run/checkpoints/6", "run"))
    assert any(not np.array_equal(best[name], last[name]) for name in best)


@pytest.mark.parametrize(
    ("schedule", "rates"), [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 0.75, 0.5, 0.25])]
)
def test_schedules(schedule, rates):
    made = objective("llama", steps=5, warmup_steps=1, learning_rate=1, schedule=schedule)
    assert [float(TrainStep(None, made).schedule(step)) for step in range(5)] == rates


def test_the_logged_time_holds_the_wait_for_data(finetune, tmp_path, monkeypatch):
    """The clock is a counter here, which a batch advances by 9 and a step by 1."""
    clock, arrivals, run, batches = [0.0], threading.Semaphore(), CompiledStep.run, TrainerState.batches

    def taking(seconds, result):
        clock[0] += seconds
        return result

    def slow_batches(*arguments):
        for batch in batches(*arguments):
            arrivals.acquire()  # The step before ends while this batch is being made.
            yield taking(9, batch)

    def arrival(metrics, read=trainer._arrival):
        found = read(metrics)
        arrivals.release()
        return found

    monkeypatch.setattr(trainer, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(trainer, "_arrival", arrival)
    monkeypatch.setattr(CompiledStep, "run", lambda *arguments: taking(1, run(*arguments)))
    monkeypatch.setattr(TrainerState, "batches", slow_batches)
    finetune(steps=14, data=[{"text": "a"}] * 4, pack=False)
    assert {(row["seconds"], row["data_wait"], row["tokens_per_second"]) for row in logged(tmp_path / "run")} == {
        (10, 0.9, 0.2)
    }


@pytest.mark.slow
def test_a_resume_checks_no_row_again_but_notices_a_changed_picture(finetune, tmp_path, monkeypatch):
    shutil.copy(SQUARE, picture := tmp_path / "a.png")
    data = write_rows(tmp_path / "rows.jsonl", [{"image": "a.png", "text": "A"}, {"bad": 1}])
    settings = {"data": data, "steps": 1, "lora_rank": 2, "skip_bad_rows": True, "max_image_tokens": 4}
    finetune(FIXTURES / "gemma4", **settings)
    index = (file := tmp_path / "run/data.index.npz").read_bytes()
    file.write_bytes(index[:100])
    assert finetune(FIXTURES / "gemma4", **settings).finished
    monkeypatch.setattr(Index, "build", None)
    assert finetune(FIXTURES / "gemma4", **settings).finished
    shutil.copy(WIDE, picture)
    with pytest.raises(InputError, match=r"have changed or gone: a\.png"):
        finetune(FIXTURES / "gemma4", **settings)


def test_going_on_from_a_runs_adapters(finetune, tmp_path, run):
    rows = {"validation_data": TEXT_ROWS[:2], "learning_rate": 1e-2, "steps": 2}
    first = finetune(**rows, lora_rank=2, lora_targets="q_proj")
    second = finetune(first.out, **rows, out=tmp_path / "second")
    assert second.validation_losses[0] == first.validation_losses[2] != second.validation_losses[2]
    assert run("export", "--ckpt", second.out, "--to", "peft", "--out", tmp_path / "adapter").status == 0
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(FIXTURES / "llama")
    assert {name.rpartition(".")[2] for name in config["target_modules"]} == {"q_proj"}
    with pytest.raises(InputError, match="of rank 2"):
        finetune(first.out, **rows, out=tmp_path / "third", lora_rank=4)
    more = finetune(first.out, **rows, out=tmp_path / "third", lora_targets="o_proj")
    before, after = (weights(jaxmodels.load(each.out)) for each in (first, more))
    assert len(after) > len(before) and all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("family", ["gemma3n", "gemma4", "qwen3_5", "llama"])
def test_lora_targets_take_pefts_names(family):
    def adapted(targets):
        made = objective(family, lora_rank=2, lora_targets=targets, train="decoder")
        return set(make_trainable(made.checkpoint, made.config, {}).trained)

    assert adapted("all-linear") == adapted(()) >= adapted("q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj")
    assert adapted("up_proj") == adapted("gating_einsum")


def test_masks_in_black_and_white_are_refused(tmp_path):
    for mask in (write_shapes(tmp_path / "data", 2, 0) / "masks").rglob("*.png"):
        Image.open(mask).point(lambda value: 255 * bool(value)).save(mask)
    with pytest.raises(InputError, match="If white is a class, save it as 1"):
        jaxmodels.finetune(
            "sapiens2-nano", data=tmp_path / "data", out=tmp_path / "run", steps=1, classes="background,person"
        )
