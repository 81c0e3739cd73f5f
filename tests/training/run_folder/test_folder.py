"""A run's folder belongs to one job, one model and one set of settings."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels import InputError
from jaxmodels.training.objectives.next_token import NextTokenObjective
from jaxmodels.training.run_folder.lock import locked
from tests.support import FIXTURES, assert_same_weights, edit_json, write_rows
from tests.training.rig import TEXT_ROWS

SETTINGS = {"steps": 2, "save_every": 1, "lora_rank": 2, "lora_targets": "mlp", "dtype": "float32", "mesh": "data=1"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", TEXT_ROWS)


@pytest.fixture
def base(copy_of):
    return copy_of("llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def finetune(base, data, out):
    return lambda **more: jaxmodels.finetune(base, **{"data": data, "out": out, **SETTINGS, **more})


def test_a_job_that_ran_while_this_one_checked_its_data_keeps_the_folder(finetune, out, monkeypatch):
    def let_another_job_run(*arguments, batch_source=NextTokenObjective.batch_source):
        monkeypatch.undo()
        finetune(seed=1)
        return batch_source(*arguments)

    monkeypatch.setattr(NextTokenObjective, "batch_source", let_another_job_run)
    with pytest.raises(InputError, match="seed was 1 and is now 0"):
        finetune()
    assert json.loads((out / "run.json").read_text())["settings"]["seed"] == 1


def test_of_two_jobs_started_together_one_trains(finetune, out):
    with locked(str(out)), pytest.raises(InputError, match="Another process is training"):
        finetune()
    assert not [*out.iterdir()]


@pytest.mark.slow
def test_a_deep_base_replaced_by_its_merged_export_is_noticed(finetune, base, out, run, tmp_path):
    """With 16 layers, every ninth tensor by name is of one kind, which LoRA on the MLP leaves alone."""
    tensors = load_file(base / "model.safetensors")
    layer = {name: each for name, each in tensors.items() if ".layers.0." in name}
    tensors |= {name.replace(".0.", f".{number}."): each for name, each in layer.items() for number in range(16)}
    save_file(tensors, base / "model.safetensors")
    edit_json(base / "config.json", lambda config: config.update(num_hidden_layers=16))
    finetune()
    jaxmodels.export(out, to="safetensors", out=tmp_path / "merged", gap_tokens=0)
    shutil.copy(tmp_path / "merged/model.safetensors", base)
    with pytest.raises(InputError, match="no longer the model"):
        jaxmodels.load(out)
    with pytest.raises(InputError, match="its weights changed"):
        finetune()


def test_an_edited_config_is_noticed_and_stays_out_of_the_run(finetune, base, out):
    finetune()
    before = (out / "config.json").read_bytes()
    edit_json(base / "config.json", lambda config: config["rope_parameters"].update(rope_theta=123.0))
    with pytest.raises(InputError, match="its config changed"):
        finetune()
    assert (out / "config.json").read_bytes() == before


def test_a_setting_that_an_older_record_lacks_was_at_its_default(finetune, out):
    finetune()
    edit_json(out / "run.json", lambda record: record["settings"].pop("max_grad_norm"))
    with pytest.raises(InputError, match=r"max_grad_norm was 1\.0 and is now 5"):
        finetune(max_grad_norm=5)
    assert finetune().finished


def test_weights_that_the_last_step_ruins_are_not_saved(finetune, out):
    with pytest.raises(InputError, match="NaN or infinite weights"):
        finetune(steps=1, learning_rate=3e38, weight_decay=3e38)
    assert not [*out.glob("checkpoints/*")]


def test_a_damaged_log_does_not_keep_a_run_from_resuming(finetune, out):
    losses = finetune().losses
    shutil.rmtree(out / "checkpoints/2")
    first, second = (out / "metrics.jsonl").read_text().splitlines()
    (out / "metrics.jsonl").write_text(f"\n{first}\n\nMy note\n{second[:20]}")
    assert finetune().losses == losses[1:]
    kept, note, again = (out / "metrics.jsonl").read_text().splitlines()
    assert (kept, note, json.loads(again)["step"]) == (first, "My note", 2)


@pytest.mark.parametrize("spell", [str, lambda path: path.as_uri()], ids=["path", "url"])
def test_a_step_of_a_run_is_a_checkpoint(finetune, out, spell):
    finetune()
    first, last = (jaxmodels.load(spell(out / f"checkpoints/{step}")) for step in (1, 2))
    assert_same_weights(last, jaxmodels.load(out))
    with pytest.raises(InputError, match=r"90.*1.*2"):
        jaxmodels.load(spell(out / "checkpoints/90"))
    shutil.rmtree(out / "checkpoints/2")
    assert_same_weights(first, jaxmodels.load(out))


@pytest.mark.parametrize("number", [3, 400])
def test_a_numbered_folder_that_is_not_a_step_is_named_and_kept(finetune, out, number):
    finetune(steps=4)
    shutil.rmtree(out / "checkpoints/3")
    shutil.rmtree(out / "checkpoints/4")
    shutil.copytree(FIXTURES / "llama", stray := out / f"checkpoints/{number}")
    with pytest.raises(InputError, match=f"checkpoints/{number} .*Move"):
        finetune(steps=4)
    assert (stray / "model.safetensors").exists()
