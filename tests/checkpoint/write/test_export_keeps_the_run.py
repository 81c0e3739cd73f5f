"""An export, loaded with the defaults, does what its run does."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.merge import merged_variables
from jaxmodels.inputs.text.template import ChatTemplate
from tests.checkpoint.llama_cpp import AWKWARD_TEXT
from tests.support import FIXTURES, SQUARE, edit_json, edit_tensors, error, weights
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS, stop_at

LLAMA = FIXTURES / "llama"


@pytest.fixture
def finetune(tmp_path):
    usual = {"data": TEXT_ROWS, "out": tmp_path / "run", "steps": 2, "lora_rank": 2, "batch_size": 2, "mesh": "data=1"}
    return lambda model=LLAMA, **more: jaxmodels.finetune(model, **usual | {"dtype": "float32"} | more).out


def export(source, tmp_path, to="safetensors", **options):
    return jaxmodels.export(source, to=to, out=tmp_path / "-".join([to, *options.values()]), gap_tokens=0, **options)


def flat(arrays, names):
    return np.concatenate([np.ravel(arrays[name]).astype(np.float32) for name in names])


def share_kept(got, exact, base):
    """Returns how much of the change from `base` to `exact` is in `got`."""
    return float((got - base) @ (exact - base) / np.square(exact - base).sum())


@pytest.mark.parametrize(
    "settings", [{"lora_rank": 2, "learning_rate": 1e-3}, {"lora_rank": 0, "learning_rate": 3e-5}], ids=str
)
def test_a_small_change_outlasts_a_cast_to_bfloat16(finetune, tmp_path, settings):
    folder = finetune(**settings)
    default, exact = export(folder, tmp_path), export(folder, tmp_path, dtype="float32")
    stored = [load_file(each / "model.safetensors") for each in (default, exact, LLAMA)]
    names = [name for name in stored[2] if "_proj" in name]
    got, wanted, base = (flat(each, names) for each in stored)
    assert share_kept(wanted.astype(ml_dtypes.bfloat16).astype(np.float32), wanted, base) < 0.7
    assert share_kept(got.astype(ml_dtypes.bfloat16).astype(np.float32), wanted, base) == pytest.approx(1, abs=0.1)

    loaded = [
        weights(jaxmodels.load(each, dtype=dtype))
        for each, dtype in ((exact, "bfloat16"), (exact, "float32"), (LLAMA, "float32"))
    ]
    names = [name for name in loaded[2] if name.endswith(".w")]
    assert share_kept(*(flat(each, names) for each in loaded)) == pytest.approx(1, abs=0.1)


def test_the_rounding_is_the_same_however_a_weight_is_read(finetune):
    merged = merged_variables(open_checkpoint(finetune(learning_rate=1e-3)))["layer_0.mlp.linear.w"]
    whole = merged.read(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(merged.read(ml_dtypes.bfloat16, (slice(3, 9), slice(5, 20))), whole[3:9, 5:20])
    assert 0 < error(whole, merged.read(FLOAT32)) < 2**-8


def test_adapters_are_merged_onto_the_four_bit_weights_that_they_were_trained_on(finetune, run, tmp_path):
    folder = finetune("gemma4-nano", quant="int4", train="decoder")

    def perplexity(model, **options):
        model = jaxmodels.load(model, dtype="float32", parts=["decoder"], **options)
        return jaxmodels.evaluate(model, "perplexity", data=TEXT_ROWS[:2])["perplexity"]

    trained, unrounded = perplexity(folder), perplexity(folder, quant="clamp")
    assert unrounded != pytest.approx(trained, rel=0.01)
    assert perplexity(export(folder, tmp_path, dtype="float32")) == pytest.approx(trained, rel=1e-3)
    assert perplexity(export(folder, tmp_path, dtype="float32", quant="clamp")) == pytest.approx(unrounded, rel=1e-3)
    run("export", "--ckpt", folder, "--to", "peft", "--out", tmp_path / "peft").assert_refused("--quant clamp")


@pytest.mark.parametrize(("family", "budget"), [("gemma4", 2), ("qwen3_5", 4)])
def test_the_budget_for_pictures_is_kept(finetune, tmp_path, family, budget):
    def tokens(model, **options):
        runner = jaxmodels.load(model, dtype="float32", parts=["vision"], **options)._runner
        return runner.prepare_media("image", SQUARE).soft_tokens

    folder = finetune(FIXTURES / family, data=MEDIA_ROWS[2:], steps=1, max_image_tokens=budget)
    wanted = tokens(FIXTURES / family, max_image_tokens=budget)
    assert wanted != tokens(FIXTURES / family)
    assert [tokens(each) for each in (folder, export(folder, tmp_path), export(folder, tmp_path, "peft"))] == [
        wanted
    ] * 3


def test_an_unfinished_run_names_its_step(finetune, monkeypatch, run, tmp_path):
    stop_at(monkeypatch, 3)
    folder = finetune(steps=6)
    assert "3 of 6" in run("inspect", "--ckpt", folder).out
    assert {"step": 3, "steps": 6}.items() <= run("inspect", "--ckpt", folder, "--json").json.items()
    assert "step 3 of 6" in run("export", "--ckpt", folder, "--to", "peft", "--out", tmp_path / "peft").out


@pytest.mark.parametrize("has_head", [True, False])
def test_qwens_draft_head_and_its_setting_go_together(finetune, copy_of, tmp_path, has_head):
    base, head = copy_of("qwen3_5"), np.arange(8, dtype=np.float32).astype(ml_dtypes.bfloat16)
    edit_json(base / "config.json", lambda config: config["text_config"].update(mtp_num_hidden_layers=1))
    if has_head:
        edit_tensors(base, lambda tensors: tensors.update({"mtp.norm.weight": head}))
    merged = export(finetune(base, data=MEDIA_ROWS[2:], steps=1), tmp_path)
    assert json.loads((merged / "config.json").read_text())["text_config"]["mtp_num_hidden_layers"] == has_head
    np.testing.assert_array_equal(
        load_file(merged / "model.safetensors").get("mtp.norm.weight"), head if has_head else None
    )


def test_a_gguf_file_alone_gives_the_models_tokens(tmp_path):
    folder = export("gemma4-nano", tmp_path, "gguf")
    for file in folder.iterdir():
        if file.suffix != ".gguf":
            file.unlink()
    got, want = (open_checkpoint(each).tokenizer.encode(AWKWARD_TEXT) for each in (folder, "gemma4-nano"))
    assert got == want


@pytest.mark.parametrize(("family", "target"), [("gemma4", "k_proj"), ("llama", "up_proj"), ("qwen3_5", "v_proj")])
def test_only_the_named_projection_is_adapted(finetune, tmp_path, family, target):
    folder = finetune(FIXTURES / family, data=MEDIA_ROWS[2:], lora_targets=target, learning_rate=1e-2)
    after, before = (load_file(each / "model.safetensors") for each in (export(folder, tmp_path), FIXTURES / family))
    assert {name.split(".")[-2] for name in before if not np.array_equal(before[name], after[name])} == {target}
    adapter = load_file(export(folder, tmp_path, "peft") / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in adapter} == {target}


@pytest.mark.parametrize("to", ["safetensors", "peft"])
def test_the_exported_template_has_the_runs_default_for_thinking(finetune, tmp_path, to):
    base = open_checkpoint(FIXTURES / "qwen3_5_moe").tokenizer.template
    exported = ChatTemplate.find(export(finetune(FIXTURES / "qwen3_5_moe", steps=1), tmp_path, to))

    def prompt(template, **switch):
        return template.render([{"role": "user", "content": "Hi"}], add_generation_prompt=True, **switch)

    assert prompt(exported) == prompt(base, enable_thinking=False) != prompt(base)
    assert prompt(exported, enable_thinking=True) == prompt(base, enable_thinking=True)
