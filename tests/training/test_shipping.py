"""`finetune --ship`: the run computes what its GGUF file does."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmodels
from benchmarks.random_checkpoint import random_tensor
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.recognition import family_of
from jaxmodels.checkpoint.read.shipped import file_roundings
from jaxmodels.errors import InputError
from jaxmodels.files import cache_folder
from jaxmodels.formats import read_tensors, safetensors
from jaxmodels.formats.tensor import BFLOAT16, QuantizedTensor
from jaxmodels.layers.variables import named_variables
from jaxmodels.parallel.sharding import Devices
from jaxmodels.settings import Settings
from jaxmodels.training.reference import PREFIX
from jaxmodels.training.step.prepare import prepare_step
from tests.support import FIXTURES, error, folder_of, weights, write_rows
from tests.training.rig import (
    TEXT_ROWS,
    Rig,
    as_preferences,
    assert_same_gradients,
    logged,
    loss_and_gradients,
    stop_at,
    with_noise_for_steps,
)

ONE_DEVICE = Devices.choose("data=1", False, 8)
SHIPPED = {"ship": "q4_0", "train": "decoder"}
LONG = [pytest.mark.slow, pytest.mark.sweep]


@functools.cache
def wide(family):
    """A tiny decoder in bfloat16, whose every matrix has rows of whole blocks. Qwen's value heads are half a block."""
    config = json.loads((FIXTURES / family / "config.json").read_text())
    text = config.get("text_config", config)
    sizes = {"hidden_size": 64, "head_dim": 16, "hidden_size_per_layer_input": 32, "laurel_rank": 32}
    sizes |= {key: 32 for key in text if "intermediate" in key} | {"linear_value_head_dim": 16}
    if family.startswith("qwen"):
        del sizes["head_dim"]
    text |= {key: size for key, size in sizes.items() if text.get(key)}
    settings = Settings(text)
    table = family_of(settings).schemes["safetensors"].table(family_of(settings).read_config(settings))
    folder = Path(tempfile.mkdtemp(dir=cache_folder()), family)
    safetensors.write_shards(folder, {link.name: random_tensor(link) for link in table if not link.unused})
    others = shutil.ignore_patterns("model.*", "*processor*")
    shutil.copytree(FIXTURES / family, folder, ignore=others, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(text))
    return folder


def finetune(model, folder, rows=TEXT_ROWS, **settings):
    data = write_rows(folder / "data.jsonl", rows)
    usual = {"steps": 1, "dtype": "float32", "mesh": "data=1", "out": folder / "run"}
    return jaxmodels.finetune(model, data=data, **usual | settings)


def load(path, dtype="float32", **options):
    return jaxmodels.load(path, dtype=dtype, mesh="data=1", **options)


def values(module):
    return {name: np.asarray(variable[...]) for name, variable in named_variables(module).items()}


def logits(model):
    return jax.jit(type(model.module).__call__)(model.module, np.arange(40, 56)[None])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"ship": "q4_1"}),
        ("gemma3n", {"lora_rank": 2}),
        ("gemma4", {"lora_rank": 2, "lora_targets": "k_proj,up_proj,o_proj"}),
        ("qwen3_5", {"lora_rank": 2}),
        pytest.param("llama", {"ship": "q8_0", "lora_rank": 2, "add_tokens": "<new>"}, marks=LONG),
        pytest.param("gemma3n", {}, marks=LONG),
        pytest.param("gemma4", {}, marks=LONG),
        pytest.param("gemma4", {"lora_rank": 2, "add_tokens": "<new>"}, marks=LONG),
        pytest.param("gemma4_moe", {"lora_rank": 2, "lora_targets": "experts,attn"}, marks=LONG),
        pytest.param("qwen3_5_moe", {}, marks=LONG),
    ],
)
def test_the_step_the_run_and_its_file_have_the_same_weights_and_logits(family, settings, tmp_path, monkeypatch):
    with_noise_for_steps(monkeypatch)
    live = {}
    settings = SHIPPED | settings
    run = finetune(wide(family), tmp_path, callbacks=lambda step: live.update(weights(step.model)), **settings)
    file = jaxmodels.export(run, to="gguf", out=tmp_path / "model.gguf")
    tensors = read_tensors(file).tensors
    matrices = [name for name, tensor in tensors.items() if len(tensor.shape) > 1]
    floats = [name for name in matrices if not isinstance(tensors[name], QuantizedTensor)]
    assert all(any(word in name for word in ("_coef", "router", "gate_inp", "conv1d")) for name in floats)
    assert any(getattr(tensor, "fits_four_bits", False) for tensor in tensors.values()) != ("q8_0" in settings.values())

    run = load(tmp_path / "run")
    np.testing.assert_equal(live, weights(run))
    in_file = weights(load(file, quant="clamp"))
    rounded = file_roundings(open_checkpoint(file), "q4_0", in_file)
    assert len(rounded) > 10
    for name in rounded:
        expected = live[name].copy()
        if f"{name}_tokens.rows" in live:
            expected[live[f"{name}_tokens.ids"].astype(int)] = live[f"{name}_tokens.rows"]
        np.testing.assert_array_equal(in_file[name][: len(expected)], expected, name)  # A table may be padded.
    assert error(logits(load(file)), logits(run)) < 1e-4


def test_in_bfloat16_the_levels_come_from_the_stored_float32_weights(tmp_path, monkeypatch):
    with_noise_for_steps(monkeypatch)
    finetune(wide("llama"), tmp_path, out=tmp_path / "base")
    live = {}

    def keep(step):
        live.update(weights(step.model))

    finetune(tmp_path / "base", tmp_path, dtype="bfloat16", lora_rank=2, callbacks=keep, **SHIPPED)
    in_file = weights(load(jaxmodels.export(tmp_path / "run", to="gguf", out=tmp_path / "m.gguf"), quant="clamp"))
    for name, array in in_file.items():
        if array.ndim > 1:
            np.testing.assert_array_equal(live[name], array.astype(BFLOAT16), name)


def test_the_gradient_passes_straight_through_to_the_adapters():
    rig = Rig(wide("llama"), TEXT_ROWS, lora_rank=2, **SHIPPED)
    compiled = rig.compiled(ONE_DEVICE)
    loss, gradients = loss_and_gradients(compiled, rig.batch)
    factors = compiled.load(compiled.abstract_state.weights)
    module = compiled.train_step.filled(factors, compiled.load(compiled.abstract_frozen))

    plain = Rig(wide("llama"), TEXT_ROWS).compiled(ONE_DEVICE)
    rounded = values(module)
    plain.load = lambda abstract: {name: rounded[name] for name in abstract}
    plain_loss, of_weights = loss_and_gradients(plain, rig.batch)
    assert loss.total == pytest.approx(plain_loss.total, rel=1e-6)
    path = "layer_0.attn.q_einsum"
    a, b, of_weight = factors[f"{path}.lora_a"], factors[f"{path}.lora_b"], of_weights[f"{path}.w"]
    assert error(gradients[f"{path}.lora_a"], np.einsum("ndh,knh->dk", of_weight, b)) < 1e-4
    assert error(gradients[f"{path}.lora_b"], np.einsum("ndh,dk->knh", of_weight, a)) < 1e-4


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}])
@pytest.mark.parametrize("objective", ["dpo", "grpo", "distill"])
def test_a_reference_is_rounded_and_a_teacher_is_not(objective, settings):
    own = {"grpo": {"reward": "exact-match", "max_new_tokens": 4}, "distill": {"teacher": wide("llama")}}
    rig = Rig(wide("llama"), TEXT_ROWS, objective=objective, **SHIPPED | settings | own.get(objective, {}))
    compiled = prepare_step(rig.objective, ONE_DEVICE)
    step, frozen = compiled.train_step, compiled.load(compiled.abstract_frozen)
    first = step.filled(compiled.load(compiled.abstract_state.weights), frozen)
    expected = load(wide("llama")).module if objective == "distill" else first
    np.testing.assert_equal(values(step.filled_reference(frozen)), values(expected))
    if settings:  # A teacher shares the adapted weights, and a reference the others.
        assert (f"{PREFIX}layer_0.mlp.linear.w" in frozen) == (objective != "distill")
        assert (f"{PREFIX}embedder.input_embedding" in frozen) == (objective == "distill")


@pytest.mark.parametrize(
    ("family", "ship"),
    [
        ("llama", "q4_0"),
        pytest.param("qwen3_5", "q4_1", marks=LONG),
        pytest.param("gemma3n", "q4_0", marks=LONG),
        pytest.param("gemma4_moe", "q4_0", marks=LONG),
    ],
)
def test_a_model_that_learns_from_itself_starts_nearer_than_its_nearest_levels(family, ship, tmp_path, monkeypatch):
    with_noise_for_steps(monkeypatch)
    model = wide(family)
    settings = {"ship": ship, "objective": "distill", "teacher": model, "validation_data": tmp_path / "data.jsonl"}
    fitted = finetune(model, tmp_path, **settings).validation_losses[0]
    monkeypatch.setattr("jaxmodels.training.trainer.fitted_weights", lambda *_: {})
    nearest = finetune(model, tmp_path, out=tmp_path / "nearest", **settings).validation_losses[0]
    assert 0 < fitted < 0.6 * nearest


def test_a_run_that_is_resumed_ends_as_a_whole_one_does(tmp_path, monkeypatch):
    settings = {"steps": 4, "objective": "distill", "teacher": wide("llama"), "learning_rate": 1e-3, **SHIPPED}
    finetune(wide("llama"), tmp_path, out=tmp_path / "whole", **settings)
    with monkeypatch.context() as patch:
        stop_at(patch, 2)
        assert not finetune(wide("llama"), tmp_path, **settings).finished
    with pytest.raises(InputError, match="ship"):
        finetune(wide("llama"), tmp_path, **settings | {"ship": "q8_0"})
    assert jaxmodels.finetune(resume=tmp_path / "run").finished
    np.testing.assert_equal(weights(load(tmp_path / "run")), weights(load(tmp_path / "whole")))


def test_other_uses_of_a_run_keep_its_rounding_or_refuse(run, tmp_path, monkeypatch):
    with_noise_for_steps(monkeypatch)
    finetune(wide("llama"), tmp_path, lora_rank=2, **SHIPPED)
    shipped = tmp_path / "run"
    model = load(shipped)
    merged = jaxmodels.export(shipped, to="safetensors", out=tmp_path / "merged")
    np.testing.assert_equal(weights(load(merged)), weights(model))
    outcome = run("export", "--ckpt", shipped, "--to", "gguf", "--type", "q4_1", "--out", tmp_path / "other.gguf")
    assert outcome.status == 0
    assert "rounds them again" in outcome.err
    run("export", "--ckpt", shipped, "--to", "peft", "--out", tmp_path / "peft").assert_refused("q4_0", "--to gguf")
    run("convert", "--ckpt", shipped, "--to", "orbax", "--out", tmp_path / "orbax").assert_refused("q4_0", "export")
    with pytest.raises(InputError, match="your own loop"):
        model.add_lora(2)
    finetune(shipped, tmp_path, out=tmp_path / "next")
    assert open_checkpoint(tmp_path / "next").ship == "q4_0"


@pytest.mark.parametrize(
    ("family", "flags", "phrase"),
    [
        ("llama", ("--lora-rank", 2, "--lora-dropout", 0.1), "Leave out --lora-dropout"),
        ("llama", ("--lora-rank", 2, "--quant", "int4"), "both round the weights"),
        ("sapiens2", (), "for language models"),
    ],
)
def test_what_cannot_be_shipped_is_refused_before_the_run(run, tmp_path, family, flags, phrase):
    data = write_rows(tmp_path / "data.jsonl", TEXT_ROWS)
    command = ("finetune", "--ckpt", folder_of(family), "--data", data, "--out", tmp_path / "run", "--steps", 1)
    run(*command, "--ship", "q4_0", *flags).assert_refused(phrase)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.sweep
def test_dpo_and_grpo_start_with_no_divergence_from_their_reference(tmp_path):
    settings = {"lora_rank": 2, "steps": 2, **SHIPPED}
    dpo = finetune(wide("llama"), tmp_path, as_preferences(TEXT_ROWS), objective="dpo", **settings)
    assert dpo.losses[0] == pytest.approx(np.log(2), abs=1e-5)

    def code_points(completions, **columns):
        return [sum(map(ord, reply[0]["content"])) for reply in completions]

    finetune(
        wide("llama"), tmp_path, objective="grpo", reward=code_points, max_new_tokens=4, out=tmp_path / "g", **settings
    )
    first = logged(tmp_path / "g")[0]
    assert first["kl"] == pytest.approx(0, abs=1e-8)
    assert first["gradient_norm"] > 0


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("mesh", "pmap"), [("data=2,fsdp=2,tensor=2", False), (None, True)])
def test_eight_devices_give_one_devices_gradients(mesh, pmap):
    rig = Rig(wide("llama"), TEXT_ROWS, lora_rank=2, **SHIPPED)
    assert_same_gradients(rig.gradients(Devices.choose(mesh, pmap, 8)), rig.gradients(ONE_DEVICE), 1e-4)
