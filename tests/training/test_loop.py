"""The loop runs a step ahead of its log, and still stops, saves and finds a NaN at the very step."""

import gzip
import json
import re

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.parallel import chips
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.flops import FlopCounter
from tests.support import FIXTURES, assert_same_weights
from tests.training.rig import TEXT_ROWS, logged, stop_at

SETTINGS = {"data": TEXT_ROWS, "dtype": "float32", "mesh": "data=1", "batch_size": 2, "sequence_length": 64}


@pytest.fixture
def finetune(tmp_path):
    usual = SETTINGS | {"steps": 8, "lora_rank": 2}
    return lambda out="run", **more: jaxmodels.finetune(FIXTURES / "llama", out=tmp_path / out, **usual | more)


def test_a_step_starts_before_the_last_is_logged_unless_that_one_saves_or_compiled(finetune, tmp_path, monkeypatch):
    logged_at_start, run = [], CompiledStep.run

    def noting(*arguments):
        logged_at_start.append(len(logged(tmp_path / "run")))
        return run(*arguments)

    monkeypatch.setattr(CompiledStep, "run", noting)
    finetune(save_every=5)
    assert logged_at_start == [0, 1, 1, 2, 3, 5, 5, 6]


@pytest.mark.parametrize("devices", [{"mesh": "data=1"}, {"mesh": None, "pmap": True, "batch_size": 8}], ids=str)
def test_the_step_is_compiled_once(finetune, caplog, devices):
    with jax.log_compiles():
        finetune(**devices)
    assert len(re.findall(r"Finished XLA compilation of \w+\((train|_fun)\)", caplog.text)) == 1


def test_a_stop_saves_the_weights_that_an_unbroken_run_has_at_that_step(finetune, tmp_path, monkeypatch):
    unbroken = finetune("unbroken", save_every=4)
    with monkeypatch.context() as patch:
        stop_at(patch, 4)
        stopped = finetune()
    assert (stopped.step, len(logged(tmp_path / "run"))) == (4, 4)
    assert_same_weights(jaxmodels.load(stopped.out), jaxmodels.load(tmp_path / "unbroken/checkpoints/4"))
    assert stopped.losses + finetune(remat="auto").losses == unbroken.losses


def test_a_nan_is_laid_to_its_own_step_and_nothing_after_it_is_saved_or_logged(finetune, tmp_path, monkeypatch):
    run = CompiledStep.run

    def failing_at_5(self, state, frozen, batch, stop, step):
        state, metrics = run(self, state, frozen, batch, stop, step)
        return state, metrics._replace(loss=np.nan) if step == 4 else metrics

    monkeypatch.setattr(CompiledStep, "run", failing_at_5)
    with pytest.raises(InputError, match="Step 5 gave a loss of nan"):
        finetune(save_every=3)
    assert len(logged(tmp_path / "run")) == 4
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["3"]


def test_utilisation_and_peak_memory_are_logged_where_the_device_gives_them(finetune, tmp_path, monkeypatch):
    finetune("cpu")
    assert not logged(tmp_path / "cpu")[0].keys() & {"utilisation", "peak_bytes"}
    counts, count = [], FlopCounter.__call__
    monkeypatch.setattr(FlopCounter, "__call__", lambda *call: counts.append(count(*call)) or counts[-1])
    monkeypatch.setitem(chips.CHIPS, "cpu", chips.Chip(("cpu",), 0, 1e11, 0))
    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", lambda _: {"peak_bytes_in_use": 12_345})
    finetune(mesh="data=2")
    lines = logged(tmp_path / "run")
    assert [line["utilisation"] * line["seconds"] * 2e11 for line in lines] == pytest.approx(counts)
    assert min(counts) > 0
    assert {line["peak_bytes"] for line in lines} == {12_345}


def test_a_profile_holds_just_its_steps(finetune, tmp_path):
    finetune(profile="3:4")
    (file,) = tmp_path.glob("run/tensorboard/plugins/profile/*/*.trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    assert sorted(event["args"]["step_num"] for event in events if event.get("name") == "train") == ["3", "4"]
