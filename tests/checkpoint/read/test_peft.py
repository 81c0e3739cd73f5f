"""Adapters that PEFT wrote: running them, merging them, training them on, and what is refused."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmodels
from tests.checkpoint.sources.stand_in_hub import COMMIT, serving
from tests.checkpoint.write.test_export import adapter_config, load, logits
from tests.support import FIXTURES, edit_json, error, needs_references, recorded, run_reference, tiny
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS

BASE, WEIGHTS = FIXTURES / "gemma4", "adapter_model.safetensors"
TRAINING = {"steps": 2, "dtype": "float32", "learning_rate": 1e-2, "mesh": "data=1", "batch_size": 2}


@pytest.fixture
def adapter(tmp_path):
    configure(folder := shutil.copytree(FIXTURES / "peft", tmp_path / "adapter"), base_model_name_or_path=str(BASE))
    return folder


def configure(folder, **values):
    edit_json(folder / "adapter_config.json", lambda config: config.update(values))


def test_an_adapter_gives_pefts_logits_applied_merged_and_written_again(adapter, tmp_path):
    want = recorded("peft")["logits"]
    assert error(logits(tiny("gemma4")), want) > 0.05
    beside = shutil.copytree(adapter, shutil.copytree(BASE, tmp_path / "both"), dirs_exist_ok=True)
    merged, again = (
        jaxmodels.export(adapter, to=to, out=tmp_path / to, dtype="float32") for to in ("safetensors", "peft")
    )
    models = [
        load(BASE, adapter=adapter),
        load(BASE, adapter=f"file://{adapter}"),
        *map(load, (adapter, beside, merged, again)),
    ]
    assert max(error(logits(model), want) for model in models) < 1e-4


@pytest.mark.slow
def test_training_on_changes_what_peft_would_and_nothing_else(adapter, tmp_path):
    first = jaxmodels.finetune(BASE, adapter=adapter, data=MEDIA_ROWS, out=tmp_path / "first", **TRAINING)
    second = jaxmodels.finetune(first.out, data=MEDIA_ROWS, out=tmp_path / "second", **TRAINING)
    exported = jaxmodels.export(second.out, to="peft", out=tmp_path / "exported")
    before, after = load_file(adapter / WEIGHTS), load_file(exported / WEIGHTS)
    assert {name: each.shape for name, each in after.items()} == {name: each.shape for name, each in before.items()}
    assert all(error(after[name], before[name]) > 1e-3 for name in before)
    assert adapter_config(exported)["base_model_name_or_path"] == str(BASE)
    assert error(logits(load(exported)), logits(load(second.out))) < 1e-5

    save_file({name: 2 * each for name, each in before.items()}, adapter / WEIGHTS)
    with pytest.raises(jaxmodels.InputError, match="no longer the model"):
        load(first.out)


def test_an_adapter_comes_from_the_hub_with_its_own_template(adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text("Own: " + (BASE / "chat_template.jinja").read_text())
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(TEXT_ROWS[0]))
    with serving(adapter) as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        environment |= {"NO_PROXY": "*", "no_proxy": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "jaxmodels", "preview", "--ckpt", "owner/adapter", "--data", rows, "--json"]
        shown = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert shown.returncode == 0, shown.stderr
    assert "Own: " in json.loads(shown.stdout)["rows"][0]["text"]
    assert any(path == f"/owner/adapter/resolve/{COMMIT}/{WEIGHTS}" for _, path, _ in hub.requests)


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"use_dora": True}, "`use_dora` is true"),
        ({"peft_type": "IA3"}, '`peft_type` is "IA3"'),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights`"),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices`"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "`target_parameters`"),
        ({"a_later_variant": True}, "`a_later_variant`"),
        ({"task_type": "SEQ_CLS"}, "`task_type`"),
        ({"r": 4}, "`r` and `rank_pattern`"),
        ({"target_modules": ["q_proj"]}, "leaves that out"),
        ({"base_model_name_or_path": None}, "--ckpt BASE --adapter"),
        ({"base_model_name_or_path": "/content/gone"}, "--ckpt BASE --adapter"),
        ({"base_model_name_or_path": str(FIXTURES / "llama")}, "has no place"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(adapter, run, values, phrase):
    configure(adapter, **values)
    run("inspect", "--ckpt", adapter).assert_refused(phrase)


def test_a_wrong_use_of_an_adapter_is_refused(adapter, run, tmp_path):
    training = "--data", adapter, "--out", tmp_path / "out", "--steps", 1
    run("inspect", "--ckpt", BASE, "--adapter", BASE).assert_refused("is no PEFT adapter")
    run("inspect", "--ckpt", adapter, "--adapter", FIXTURES / "peft").assert_refused("has a PEFT adapter already")
    run("finetune", "--ckpt", BASE, "--adapter", adapter, "--from-scratch", *training).assert_refused("--from-scratch")
    run("finetune", "--ckpt", adapter, "--lora-rank", 7, *training).assert_refused("of rank 2")
    run("graft", "--ckpt", BASE, "--adapter", adapter, "--tower", BASE, "--out", tmp_path / "out").assert_refused(
        "Merge"
    )
    tensors = load_file(adapter / WEIGHTS)
    del tensors[lost := next(name for name in tensors if "lora_B" in name)]
    save_file(tensors, adapter / WEIGHTS)
    run("inspect", "--ckpt", adapter).assert_refused("lacks the tensor", lost.removeprefix("base_model.model."))


ENDS = ["embed_tokens", "lm_head"]
MERGED_ONLY = {"embeddings", "biases"}
FOREIGN = {
    **{family: (family, {"target_modules": "all-linear"}, {}) for family in ("gemma3n", "gemma4", "qwen3_5")},
    "experts": ("qwen3_5_moe", {"target_modules": r".*(shared_expert\..*proj|in_proj_[az]|attn\.qkv)"}, {}),
    "one half": (
        "llama",
        {"target_modules": ["v_proj"], "layers_to_transform": [1]},
        {"saving": {"safe_serialization": False}},
    ),
    "head": (
        "llama",
        {"target_modules": ["lm_head", "up_proj"], "modules_to_save": ["input_layernorm"]},
        {"saving": {"save_embedding_layers": False}},
    ),
    "new tokens": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ENDS}, {"vocabulary": 400}),
    "untied": ("gemma3n", {"target_modules": ["down_proj"], "modules_to_save": ENDS}, {}),
    "kept tied": (
        "gemma4",
        {"target_modules": r".*language.*o_proj", "modules_to_save": ENDS, "ensure_weight_tying": True},
        {},
    ),
    "embeddings": ("qwen3_5", {"target_modules": ["embed_tokens", "o_proj"]}, {}),
    "convolutions": ("gemma3n", {"target_modules": r".*(conv_1\.conv|pw_exp\.conv|language.*q_proj)"}, {}),
    "biases": ("qwen3_5", {"target_modules": ["linear_fc1"], "bias": "lora_only"}, {}),
}


@needs_references
@pytest.mark.parametrize("names", [[*FOREIGN][::2], [*FOREIGN][1::2]], ids=["even", "odd"])
def test_foreign_adapters_give_pefts_logits_here_and_after_an_export(names, tmp_path):
    def job(name, folder, **more):
        base = FIXTURES / FOREIGN[name][0]
        return {
            "base": base,
            "adapter": tmp_path / folder,
            "out": tmp_path / f"{folder}.npz",
            **FOREIGN[name][2],
            **more,
        }

    run_reference(
        "adapters.py", [job(name, name, lora={"r": 3, "lora_alpha": 7, **FOREIGN[name][1]}) for name in names]
    )
    want = {name: np.load(tmp_path / f"{name}.npz")["logits"] for name in names}
    errors = {name: error(logits(load(tmp_path / name)), want[name]) for name in names}
    assert max(errors.values()) < 1e-4, errors
    exported = []
    for name in names:
        try:
            exported.append((name, jaxmodels.export(tmp_path / name, to="peft", out=tmp_path / f"{name} again").name))
        except jaxmodels.InputError as refusal:
            assert "Use --to safetensors" in str(refusal)
    assert {*names} - {name for name, _ in exported} == MERGED_ONLY & {*names}
    run_reference("adapters.py", [job(*pair) for pair in exported])
    errors = {name: error(np.load(tmp_path / f"{folder}.npz")["logits"], want[name]) for name, folder in exported}
    assert max(errors.values()) < 1e-4, errors


def test_an_adapter_from_mlx_lm_gives_its_logits():
    want, model = recorded("mlx_lm_adapter"), load(FIXTURES / "llama", adapter=FIXTURES / "mlx_lm_adapter")
    forward = jax.jit(lambda module: module(want["ids"]))
    assert error(forward(tiny("llama").module), want["logits"]) > 0.05
    assert error(forward(model.module), want["logits"]) < 1e-4
