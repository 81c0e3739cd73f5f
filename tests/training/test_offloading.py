"""Small cards: idle towers and Gemma's per-layer table stay off the chip, and no result depends on that."""

import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmodels
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.step import fitting
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.offloading import Workload
from jaxmodels.training.step.prepare import prepare_step
from jaxmodels.training.step.train_step import StepMetrics
from tests.support import FIXTURES, SQUARE, weights, write_rows
from tests.training.rig import (
    MEDIA_ROWS,
    TEXT_ROWS,
    Rig,
    assert_same_gradients,
    chat,
    logged,
    loss_and_gradients,
    objective,
    released_step,
    stop_at,
    two_hosts,
)

ONE = Devices.choose("data=1", False, 1)
SMALL = 10**9
GEMMA4 = FIXTURES / "gemma4"
TABLE = "embedder.per_layer_embeddings"
TOWERS = ["vision tower", "audio tower"]
EVERYTHING = [*TOWERS, "per-layer table"]
TEXT = Workload(64, frozenset())
USUAL = {"dtype": "float32", "lora_rank": 2, "batch_size": 2, "sequence_length": 64}
GRPO = {"objective": "grpo", "max_new_tokens": 4, "num_generations": 2, "beta": 0.1}


def on_a_small_card(monkeypatch):
    monkeypatch.setattr(fitting, "memory_of", lambda _: SMALL)


@pytest.mark.parametrize(
    ("gigabytes", "left_out"),
    [(64, []), pytest.param(17, TOWERS, marks=pytest.mark.slow), (11.7, EVERYTHING)],
)
def test_gemma_4_e2b_leaves_out_what_the_chip_has_no_room_for(gigabytes, left_out):
    workload = Workload(2048, frozenset())
    step = released_step("gemma4", ONE, int(gigabytes * 1e9), workload, batch_size=1, lora_rank=16)
    assert step.offloading.left_out == left_out
    assert step.resident_bytes / 1e9 == pytest.approx({0: 10.5, 2: 9.6, 3: 4.9}[len(left_out)], abs=0.1)


@pytest.mark.parametrize(
    ("workload", "settings", "left_out"),
    [
        (Workload(64, frozenset({"video"})), {}, ["audio tower", "per-layer table"]),
        (replace(TEXT, is_streamed=True), {}, ["per-layer table"]),
        (TEXT, {"train": "vision", "lora_rank": 0}, ["audio tower", "per-layer table"]),
        (TEXT, {"lora_rank": 0}, TOWERS),
        (TEXT, {"batch_size": 8}, TOWERS),  # The rows would outweigh the table.
    ],
)
def test_what_is_used_or_trained_stays(workload, settings, left_out):
    training = objective("gemma4", **USUAL | {"train": "decoder"} | settings)
    assert prepare_step(training, ONE, memory=SMALL, workload=workload).offloading.left_out == left_out


def test_the_step_lowers_for_tpu_with_the_rows_and_without_the_table(monkeypatch):
    monkeypatch.setattr(ExecutionOptions, "platform", "tpu")
    training = objective("gemma4", **USUAL, train="decoder")
    step = prepare_step(training, Devices.choose("data=2", False, 2), memory=SMALL, workload=TEXT)
    row, _ = training.largest_row({}, 0.5)
    program = step.trace(row, step.train_step.options).lower(lowering_platforms=("tpu",)).as_text()
    _, layers, size = training.checkpoint.decoder_config.per_layer_shape
    assert f"tensor<1x2x64x{layers}x{size}xf32>" in program
    assert f"tensor<320x{layers}x{size}xf32>" not in program


def test_nothing_that_is_left_out_passes_through_the_chip_and_the_export_is_whole(monkeypatch, tmp_path):
    on_a_small_card(monkeypatch)
    monkeypatch.setattr(CompiledStep, "run", lambda _, state, *rest: (state, StepMetrics(1, 1, 1, 1, False, {})))
    placed = set()
    load_arrays = CompiledStep.load
    monkeypatch.setattr(CompiledStep, "load", lambda step, arrays: placed.update(arrays) or load_arrays(step, arrays))
    run = jaxmodels.finetune(GEMMA4, data=TEXT_ROWS, out=tmp_path / "run", steps=1, mesh="data=1", **USUAL)
    assert "embedder.input_embedding" in placed
    assert TABLE not in placed
    assert all(".clip_" in name for name in placed if "_encoder." in name)
    exported = jaxmodels.export(run.out, to="safetensors", out=tmp_path / "export", gap_tokens=0)
    np.testing.assert_equal(load_file(exported / "model.safetensors"), load_file(GEMMA4 / "model.safetensors"))


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "accumulate", "settings"),
    [
        sweep("gemma4", "data=1", 1, {"quant": "int4", "rows": MEDIA_ROWS[1:], "sequence_length": 128}),
        ("gemma4", "data=2,tensor=2", 1, {"objective": "dpo"}),
        sweep("gemma3n", "data=1", 2, {"add_tokens": ["follows"]}),
        sweep("gemma4", None, 1, {"objective": "distill", "teacher": GEMMA4, "quant": "int8", "batch_size": 8}),
    ],
)
def test_the_loss_and_gradients_are_the_same(family, mesh, accumulate, settings):
    rig = Rig(family, **USUAL | {"rows": TEXT_ROWS, "train": "decoder"} | settings)
    devices = Devices.choose(mesh, mesh is None, rig.objective.config.batch.size)
    workload = Workload(rig.objective.longest_allowed, frozenset(rig.dataset.media_kinds))
    lean = rig.compiled(devices, accumulate, memory=SMALL, workload=workload)
    assert lean.offloading.left_out[-2:] == EVERYTHING[-2:]
    assert not any(name.endswith(TABLE) for name in lean.abstract_frozen)
    loss, gradients = loss_and_gradients(lean, rig.batch)
    assert_same_gradients((loss.total, gradients), rig.gradients(devices, accumulate), 1e-4)


@pytest.mark.slow
def test_a_run_validates_replies_and_resumes_under_the_other_choice(monkeypatch, tmp_path, capsys):
    features = []

    def embed_a_picture(step):
        features.append(step.model.embed(image=SQUARE))

    rows = [chat(f"Bill {number}?", f"<total>{number}") for number in range(8)]
    watching = {"validation_split": 0.25, "validate_every": 1, "sample_replies": 1, "max_new_tokens": 4}
    settings = USUAL | watching | {"data": rows, "steps": 6, "mesh": "data=1", "add_tokens": ["<total>"]}
    settings |= {"learning_rate": 1e-2, "callbacks": [embed_a_picture]}
    jaxmodels.finetune(GEMMA4, out=tmp_path / "plain", **settings)
    for is_small, stops in ((True, True), (False, True), (True, False)):
        with monkeypatch.context() as patch:
            if is_small:
                on_a_small_card(patch)
            if stops:
                stop_at(patch, 2)
            capsys.readouterr()
            assert jaxmodels.finetune(GEMMA4, out=tmp_path / "run", **settings).finished != stops
            assert (", ".join(EVERYTHING) in capsys.readouterr().err) == is_small
    for got, want in zip(logged(tmp_path / "run"), logged(tmp_path / "plain"), strict=True):
        assert got["loss"] == pytest.approx(want["loss"], rel=1e-5)
        if got["step"] not in (2, 4):  # A step that gets SIGTERM saves at once, and does not validate.
            assert got["validation_loss"] == pytest.approx(want["validation_loss"], rel=1e-5)
            assert got["validation_samples"] == want["validation_samples"] != []
    np.testing.assert_allclose(features[-1], features[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.sweep
def test_the_users_own_loss_may_read_other_tokens(monkeypatch, tmp_path, capsys):
    def reversed_loss(module, batch):
        batch = batch._replace(tokens=batch.tokens[:, ::-1])
        return -jaxmodels.token_logprobs(module, batch).sum() / batch.mask.sum()

    settings = USUAL | {"data": TEXT_ROWS, "steps": 2, "mesh": "data=1", "loss": reversed_loss, "learning_rate": 1e-2}
    want = jaxmodels.finetune(GEMMA4, out=tmp_path / "plain", **settings).losses
    on_a_small_card(monkeypatch)
    np.testing.assert_allclose(jaxmodels.finetune(GEMMA4, out=tmp_path / "run", **settings).losses, want, rtol=1e-5)
    assert "memory: per-layer table." in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.sweep
def test_grpo_samples_and_trains_alike_on_two_hosts_with_small_cards(monkeypatch, tmp_path):
    (tmp_path / "rewards.py").write_text("def mean_id(completion_ids, **_):\n    return [*map(sum, completion_ids)]\n")
    settings = USUAL | GRPO | {"data": write_rows(tmp_path / "rows.jsonl", TEXT_ROWS), "steps": 2}
    settings |= {"reward": f"{tmp_path}/rewards.py:mean_id", "learning_rate": 1e-2}
    jaxmodels.finetune(GEMMA4, out=tmp_path / "plain", mesh="data=1", **settings)

    program = (
        f"from jaxmodels.training.step import fitting; fitting.memory_of = lambda _: {SMALL}; import jaxmodels.__main__"
    )
    settings |= {"ckpt": GEMMA4, "out": tmp_path / "run", "mesh": "data=2"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-c", program, "finetune", *flags, *two_hosts(), "--process-id"]
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    hosts = [subprocess.Popen([*command, number], stderr=subprocess.PIPE, text=True) for number in "01"]
    errors = [host.communicate(timeout=600)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], errors
    assert ", ".join(EVERYTHING) in errors[0]
    for got, want in zip(logged(tmp_path / "run"), logged(tmp_path / "plain"), strict=True):
        assert got["reward"] == want["reward"]
        assert got["gradient_norm"] == pytest.approx(want["gradient_norm"], rel=1e-4)


def test_a_loaded_model_that_would_fill_the_chip_keeps_its_table_on_the_host_and_saves(monkeypatch, tmp_path):
    monkeypatch.setattr("jaxmodels.parallel.sharding.memory_of", lambda _: SMALL)
    model = jaxmodels.load(GEMMA4, dtype="float32", parts=["decoder"])
    assert TABLE not in weights(model)
    model.module.final_norm.scale[...] += 1
    model.save(tmp_path / "saved")

    monkeypatch.setattr("jaxmodels.parallel.sharding.memory_of", lambda _: 2 * SMALL)
    saved = jaxmodels.load(tmp_path / "saved", dtype="float32", parts=["decoder"])
    assert TABLE in weights(saved)
    tokens = np.arange(300, 320)[None]
    embed = jax.jit(lambda module: module.embed(tokens, tokens, None)[1].per_layer_input)
    np.testing.assert_allclose(embed(model.module), embed(saved.module), atol=1e-6)
