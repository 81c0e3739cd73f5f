"""`--report-to`, against each tracker's own offline or local store."""

import json
import threading

import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.training import trackers
from tests.support import FIXTURES
from tests.training.rig import TEXT_ROWS, stop_at

USUAL = {"data": TEXT_ROWS, "dtype": "float32", "mesh": "data=1", "batch_size": 2, "sequence_length": 64}


@pytest.fixture
def finetune(tmp_path, monkeypatch):
    offline = {
        **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"},
        **dict.fromkeys(("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(tmp_path)),
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    return lambda **more: jaxmodels.finetune(FIXTURES / "llama", out="run", steps=8, lora_rank=2, **USUAL | more)


def in_two_jobs(finetune, monkeypatch, **settings):
    with monkeypatch.context() as patch:
        stop_at(patch, 4)
        first = finetune(**settings)
    return first.losses + finetune(**settings).losses


def test_mlflow_gets_one_run_across_a_resume(finetune, monkeypatch):
    import mlflow

    losses = in_two_jobs(finetune, monkeypatch, report_to="mlflow")
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("jaxmodels").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((metric.step, metric.value) for metric in history) == list(enumerate(losses, 1))
    assert (run.info.status, run.info.run_name, run.data.params["lora_rank"]) == ("FINISHED", "run", "2")


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # After a header of 7 bytes, each record has a checksum, its length and a type, in blocks of 32 KB.
    content, at, pieces = file.read_bytes(), 7, b""
    while at < len(content):
        if (room := -at % 32768 or 32768) < 7:
            at += room
            continue
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_gets_one_id_across_a_resume_and_no_row(finetune, monkeypatch, tmp_path):
    import wandb

    try:
        losses = in_two_jobs(finetune, monkeypatch, report_to="wandb", validation_data=TEXT_ROWS[:1], sample_replies=1)
    finally:
        wandb.teardown()
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((tmp_path / 'run/run.json').read_text())['id']}.wandb"}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in wandb_records(file)
        if record.HasField("history")
    ]
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(losses, 1))
    assert "validation_loss" in rows[-1]
    assert not any(b"replies to" in file.read_bytes() or b"validation_samples" in file.read_bytes() for file in files)


def test_a_store_that_cannot_be_opened_costs_no_step(finetune, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "no-such-scheme://store")
    assert finetune(report_to="mlflow").finished
    assert capsys.readouterr().err.count("Reporting to mlflow failed") == 1


def test_a_tracker_that_hangs_costs_no_step(finetune, monkeypatch, capsys):
    released = threading.Event()
    monkeypatch.setitem(trackers.TRACKERS, "mlflow", lambda *_: released.wait() and None)
    monkeypatch.setattr(trackers, "_SECONDS_TO_FINISH", 0)
    try:
        assert finetune(report_to="mlflow").finished
    finally:
        released.set()
    assert "has not answered" in capsys.readouterr().err


def test_a_tracker_that_is_not_installed_is_refused_at_once(finetune, monkeypatch, tmp_path):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(InputError, match="its `wandb` extra"):
        finetune(report_to="wandb")
    assert not (tmp_path / "run").exists()
