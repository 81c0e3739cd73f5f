import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxmodels
from jaxmodels.training.run_folder.metrics_log import MetricsLog
from tests.support import FIXTURES, edit_tensors, tiny, weights, write_rows
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS, logged, stop_at, two_hosts, wait_for_step

STEPS = 60
SETTINGS = {"steps": STEPS, "learning_rate": 3e-3, "dtype": "float32", "sequence_length": 64, "save_every": 10}
FLAGS = [each for key, value in SETTINGS.items() for each in (f"--{key.replace('_', '-')}", str(value))]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", TEXT_ROWS)


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return jaxmodels.finetune(FIXTURES / "llama", data=data, validation_data=data, out=out, mesh="data=1", **SETTINGS)


@pytest.fixture
def finetune(data, tmp_path):
    return lambda **more: jaxmodels.finetune(
        FIXTURES / "llama", **{"data": data, "out": tmp_path / "run", **SETTINGS, **more}
    )


@pytest.fixture
def start(data, tmp_path):
    processes = []

    def start(*flags, devices=1):
        command = [sys.executable, "-m", "jaxmodels", "finetune", "--ckpt", FIXTURES / "llama", "--data", data, *FLAGS]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(
            subprocess.Popen([*command, "--out", tmp_path / "run", "--json", *flags], env=environment, **pipes)
        )
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_run_learns_logs_and_is_a_checkpoint(unbroken, run, data):
    folder, validation = Path(unbroken.out), unbroken.validation_losses
    assert list(validation) == [0, 10, 20, 30, 40, 50, 60]
    assert validation[60] < 0.5 * unbroken.losses[0]
    assert [row["loss"] for row in logged(folder)] == unbroken.losses
    rates = [row["learning_rate"] for row in logged(folder)]
    assert rates[0] < rates[3] == pytest.approx(3e-3) and rates[-1] < 4e-4
    assert b"validation_loss" in next((folder / "tensorboard").iterdir()).read_bytes()
    assert run("inspect", "--ckpt", folder, "--json").json["missing"] == []
    assert jaxmodels.load(folder, dtype="float32").generate("What follows 9?").text.endswith("!")
    again = run("finetune", "--ckpt", FIXTURES / "llama", "--data", data, "--out", folder, *FLAGS, "--json")
    assert (again.json["losses"], again.json["finished"]) == ([], True)


@pytest.mark.slow
def test_sigterm_on_8_devices_then_4_then_pmap_then_1(finetune, unbroken, monkeypatch):
    losses = []
    for devices in ({"mesh": "data=2,fsdp=2,tensor=2"}, {"mesh": "fsdp=4", "accumulate": 2}, {"pmap": True}):
        with monkeypatch.context() as patch:
            stop_at(patch, 4)
            stopped = finetune(**devices)
        losses += stopped.losses
        assert (stopped.step, stopped.finished) == (len(losses), False)
    assert len(losses) == 12
    np.testing.assert_allclose(losses + finetune(mesh="data=1").losses, unbroken.losses, rtol=1e-3)


@pytest.mark.slow
def test_kill_9_while_saving(start, finetune, unbroken, tmp_path):
    # With as many devices as this process has, since a sum's last bit depends on how the CPU is shared out.
    # By step 21, the save of step 20 has begun, and so that of step 10 has ended.
    wait_for_step(process := start("--mesh", "data=1", devices=8), tmp_path / "run", 21)
    process.kill()
    process.wait()
    resumed = finetune(mesh="data=1")
    assert 0 < len(resumed.losses) < STEPS
    assert [row["loss"] for row in logged(tmp_path / "run")] == unbroken.losses


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_leaves_the_last_checkpoint_whole(start, finetune, unbroken, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        finetune(mesh="data=1")
    # Under the limit, Python would leave cut-off bytecode in the environment, which breaks every later import.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    process = start()
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
    out, err = process.communicate()
    assert (process.returncode, out) == (2, ""), err
    assert "Cannot write to" in err
    assert "Traceback" not in err
    assert finetune(mesh="data=1").losses == unbroken.losses[3:]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--mesh", "fsdp=2,tensor=2"), ("--pmap",)])
def test_two_hosts_save_the_same_step_when_one_gets_sigterm(start, finetune, unbroken, tmp_path, flags):
    cluster = two_hosts()
    hosts = [start(*flags, *cluster, "--process-id", str(number), devices=2) for number in range(2)]
    wait_for_step(hosts[0], tmp_path / "run", 2)
    hosts[1].terminate()
    outputs = [host.communicate(timeout=200) for host in hosts]
    assert [host.returncode for host in hosts] == [143, 143], outputs
    first, second = (json.loads(out) for out, _ in outputs)
    assert first == second
    np.testing.assert_allclose(first["losses"] + finetune(mesh="data=1").losses, unbroken.losses, rtol=1e-3)


@pytest.mark.slow
def test_two_hosts_stop_together_when_they_do_not_share_the_folder(start, tmp_path):
    cluster = two_hosts()
    hosts = [start(*cluster, "--process-id", str(number), "--out", tmp_path / str(number)) for number in range(2)]
    errors = [host.communicate(timeout=200)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [2, 2], errors
    assert all("not the same folder on every host" in each for each in errors)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux")
def test_a_disk_that_fills_between_two_saves_ends_the_run(finetune, unbroken, tmp_path, monkeypatch):
    def fill_at_step_12(log, step, values, write=MetricsLog.write):
        if step == 12:  # From here on, TensorBoard's open file takes nothing more.
            with Path("/dev/full").open("wb") as full:
                os.dup2(full.fileno(), log._events._py_recordio_writer._writer.fileno())
        write(log, step, values)

    with monkeypatch.context() as patch, pytest.raises(jaxmodels.InputError, match=r"Cannot write to .*No space left"):
        patch.setattr(MetricsLog, "write", fill_at_step_12)
        finetune(mesh="data=1")
    finetune(mesh="data=1")
    assert [row["loss"] for row in logged(tmp_path / "run")] == unbroken.losses


def test_a_non_finite_loss_is_never_saved(finetune, tmp_path):
    with pytest.raises(jaxmodels.InputError, match=r"Step \d gave .*nan"):
        finetune(mesh="data=1", learning_rate=1e30, save_every=1)
    assert all(np.isfinite(each).all() for each in weights(jaxmodels.load(tmp_path / "run", dtype="float32")).values())


def test_data_and_run_behind_urls(finetune, unbroken, data, tmp_path, monkeypatch):
    """file:// takes the code path of gs://."""
    urls = {"data": data.as_uri(), "out": (tmp_path / "bucket").as_uri(), "mesh": "data=1"}
    with monkeypatch.context() as patch:
        stop_at(patch, 3)
        finetune(**urls)
    assert finetune(**urls).losses == unbroken.losses[3:]
    assert [row["loss"] for row in logged(tmp_path / "bucket")] == unbroken.losses
    np.testing.assert_equal(weights(jaxmodels.load(urls["out"])), weights(jaxmodels.load(unbroken.out)))


def test_changed_settings_or_data_are_refused(run, unbroken, data, tmp_path):
    command = ("finetune", "--ckpt", FIXTURES / "llama", "--out", unbroken.out, *FLAGS)
    run(*command, "--data", data, "--seed", 1).assert_refused("seed was 0 and is now 1")
    run(*command, "--data", write_rows(tmp_path / "other.jsonl", TEXT_ROWS[1:])).assert_refused(
        "rows of", "have changed"
    )


def test_an_adapter_needs_the_very_model_that_it_began_with(copy_of, data, tmp_path):
    jaxmodels.finetune(base := copy_of("llama"), data=data, out=tmp_path / "run", steps=1, lora_rank=2, mesh="data=1")
    edit_tensors(base, lambda tensors: tensors["lm_head.weight"].fill(0))
    with pytest.raises(jaxmodels.InputError, match="no longer the model"):
        jaxmodels.load(tmp_path / "run")
    shutil.rmtree(base)
    with pytest.raises(jaxmodels.InputError, match="mend `base`"):
        jaxmodels.load(tmp_path / "run")


def test_from_scratch_needs_no_weights(copy_of, data, tmp_path):
    (folder := copy_of("llama")).joinpath("model.safetensors").unlink()
    done = jaxmodels.finetune(folder, data=data, out=tmp_path / "run", from_scratch=True, mesh="data=1", **SETTINGS)
    shutil.rmtree(folder)
    assert done.losses[-1] < 0.5 * done.losses[0]
    assert jaxmodels.load(tmp_path / "run").parts == ("decoder",)


@pytest.mark.slow
def test_quantisation_aware_training_of_one_tower_moves_it_alone_and_keeps_ranges(copy_of, tmp_path, run):
    bound = "model.vision_tower.encoder.layers.1.mlp.down_proj.input_max"
    edit_tensors(base := copy_of("gemma4"), lambda tensors: tensors[bound].fill(np.inf))
    data, out = write_rows(tmp_path / "rows.jsonl", MEDIA_ROWS[1:]), tmp_path / "run"
    flags = ("--train", "vision", "--quant", "fake", "--weight-decay", 1, "--batch-size", 3, "--mesh", "data=1")
    outcome = run("finetune", "--ckpt", base, "--data", data, "--out", out, "--steps", 2, *flags, "--json")
    assert len(outcome.json["losses"]) == 2
    assert "Training weights of vision" in outcome.err
    jaxmodels.export(out, to="safetensors", out=tmp_path / "merged", gap_tokens=0)
    assert run("convert", "--ckpt", out, "--to", "orbax", "--out", tmp_path / "native").status == 0
    before = weights(tiny("gemma4"))
    for folder in (out, tmp_path / "merged", tmp_path / "native"):
        after = weights(jaxmodels.load(folder, dtype="float32"))
        moved = {name for name in before if not np.array_equal(before[name], after[name])}
        calibrated = "vision_encoder.transformer.stacked_layers.block.mlp.linear.clip_input_max"
        assert moved == {name for name in before if ("vision" in name or ".mm_" in name) and ".clip_" not in name} | {
            calibrated
        }
        assert np.isfinite(after[calibrated]).all()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--batch-size", 6, "--pmap"), "multiple of 8"),
        (("--mesh", "data=3,fsdp=3"), "there are 8"),
        (("--mesh", "rows=2"), "data=2,fsdp=2"),
        (("--mesh", "data=2", "--pmap"), "not both"),
        (("--lora-rank", 2, "--lora-targets", "q_einsun"), "q_einsum"),
        (("--train", "vision"), "no vision weights"),
        (("--quant", "int8"), "--lora-rank"),
        (("--sequence-length", 5000), "context, 1024"),
        (("--epochs", 1), "only one of the two"),
        (("--validation-split", 1), "a share between 0 and 1"),
        (("--validation-split", 0.99), "too few rows"),
        (("--validate-every", 1), "--validation-data"),
        (("--max-image-tokens", 8), "no vision weights"),
        (("--processes", 2), "--coordinator"),
        (("--weight-decay", "nan"), "--weight-decay"),
        (("--weight-decay", "inf"), "--weight-decay"),
        (("--max-grad-norm", "nan"), "--max-grad-norm"),
        (("--learning-rate", "nan"), "--learning-rate"),
        (("--lora-rank", 2, "--lora-alpha", "nan"), "--lora-alpha"),
        (("--out", FIXTURES / "llama"), "nothing is overwritten"),
    ],
)
def test_impossible_runs_are_refused_before_anything_is_written(run, data, tmp_path, flags, phrase):
    command = ("finetune", "--ckpt", FIXTURES / "llama", "--data", data, "--out", tmp_path / "run", "--steps", 2)
    run(*command, *flags).assert_refused(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", [{"max_grad_norm": -1}, {"weight_decay": -1}, {"batch_size": 2.5}, {"seed": "1"}])
def test_python_is_held_to_the_same_ranges_as_the_flags(finetune, setting):
    with pytest.raises(jaxmodels.InputError, match=f"--{next(iter(setting)).replace('_', '-')} is"):
        finetune(**setting)
