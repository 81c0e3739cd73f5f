import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.checkpoint.write.merge import merged_variables
from jaxmodels.inference.towers import run_frames
from jaxmodels.inputs.text.gguf_vocabulary import _QWEN35_WORDS, _splitting_at
from jaxmodels.models.common.language_model import SoftTokens
from tests.checkpoint.sources.stand_in_hub import COMMIT, serving
from tests.models.test_nano import media_for
from tests.support import (
    CLIP,
    FAMILIES,
    FIXTURES,
    LARGE_GEMMAS,
    QWENS,
    SQUARE,
    TALL,
    TEXT_PROMPT,
    WIDE,
    edit_json,
    error,
    needs_references,
    run_reference,
    shard,
    swept,
    text_only,
    tiny,
    weights,
    write_rows,
    write_shapes,
)
from tests.training.rig import TEXT_ROWS, usual_rows, with_noise_for_steps

forward = jax.jit(lambda module, ids, soft: module(ids, soft=soft))


@pytest.fixture
def adapted(tmp_path, monkeypatch):
    """A run whose one step adds noise to every adapter, which shows a mistake better than training does."""

    def adapted(base, family, rows=None, **settings):
        with_noise_for_steps(monkeypatch)
        if family == "sapiens2":
            data = write_shapes(tmp_path / "shapes", 8, 0)
        else:
            data = write_rows(tmp_path / "rows.jsonl", rows or usual_rows(tiny(family).parts))
        options = {"train": tiny(family).parts, "lora_rank": 3, "lora_alpha": 5, "mesh": "data=1", **settings}
        return jaxmodels.finetune(base, data=data, out=tmp_path / "run", steps=1, **options).out

    return adapted


@pytest.fixture
def export(run, tmp_path):
    def export(source, to):
        """In float32, which is exact. test_export_keeps_the_run.py tests the default."""
        outcome = run("export", "--ckpt", source, "--to", to, "--out", tmp_path / to, "--dtype", "float32")
        assert outcome.status == 0, outcome.err
        return tmp_path / to, outcome.err

    return export


@pytest.fixture
def export_from_hub(tmp_path, monkeypatch):
    """Moves a run's base to a stand-in hub, which later processes use too."""
    with serving(None) as hub:

        def export_from_hub(folder, base):
            hub.folder = base
            for name in [name for name in os.environ if name.upper().startswith(("HF_", "HUGGING"))]:
                monkeypatch.delenv(name)
            stand_in = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*", "no_proxy": "*"}
            for name, value in {**stand_in, "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": tmp_path / "ours"}.items():
                monkeypatch.setenv(name, str(value))
            edit_json((moved := shutil.copytree(folder, tmp_path / "moved")) / "run.json", point_at_hub)
            command = ["export", "--ckpt", moved, "--to", "peft", "--out", tmp_path / "from-hub"]
            subprocess.run([sys.executable, "-m", "jaxmodels", *command], check=True)
            monkeypatch.setenv("HF_HOME", str(tmp_path / "theirs"))
            hub.requests.clear()
            return tmp_path / "from-hub", hub

        yield export_from_hub


def point_at_hub(record):
    record["base"] = f"owner/name@{COMMIT}"


def adapter_config(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def logits(model):
    """On the prompt that references/logits.py uses."""
    media = {
        kind: each
        for kind, each in {"image": [SQUARE, WIDE], "audio": CLIP}.items()
        if kind in model._runner.checkpoint.uses
    }
    prompt = model._runner.prompt("What do they share?" if media else TEXT_PROMPT, request=media)
    ids, width = np.array([prompt.token_ids]), model.module.config.decoder.hidden_size
    soft = SoftTokens(
        np.zeros((*ids.shape, width), "f"),
        np.isin(np.arange(ids.size), prompt.placeholders)[None],
        prompt.rope_offsets()[None, :-1],
    )
    for (_, slots), tokens in zip(prompt.placed_media(), run_frames(model.module, prompt.media), strict=True):
        soft.values[0, slots] = tokens[0]
    return np.asarray(forward(model.module, ids, soft)[0])


def load(folder, **options):
    return jaxmodels.load(folder, dtype="float32", **options)


def test_adapters_act_inside_ranges_that_bite_so_merged_equals_unmerged(adapted, export):
    folder = adapted(FIXTURES / "gemma4", "gemma4")
    unmerged = logits(load(folder))
    assert error(unmerged, logits(tiny("gemma4"))) > 0.05
    assert error(logits(load(export(folder, "safetensors")[0])), unmerged) < 1e-4


def test_only_the_targeted_tower_gets_adapters_and_nothing_else_moves(adapted):
    after = weights(load(adapted(FIXTURES / "gemma4", "gemma4", train="audio", lora_targets="lconv")))
    before, block = weights(tiny("gemma4")), "audio_encoder.conformer.stacked_layers.block"
    assert after.keys() - before.keys() == {
        f"{block}.lconv.linear_{end}.lora_{piece}" for end in ("start", "end") for piece in ("a", "b", "gain")
    }
    np.testing.assert_equal({name: after[name] for name in before}, before)


def test_an_adapter_on_an_int8_checkpoint(adapted, export, run, tmp_path):
    data = write_rows(tmp_path / "text.jsonl", TEXT_ROWS[:1])
    assert run("quantize", "--ckpt", FIXTURES / "llama", "--data", data, "--out", tmp_path / "int8").status == 0
    folder = adapted(tmp_path / "int8", "llama")
    assert weights(load(folder))["layer_0.mlp.linear.w"].dtype == np.int8
    assert error(logits(load(export(folder, "safetensors")[0])), logits(load(folder))) < 1e-3
    assert "PEFT will run this one without them" in export(folder, "peft")[1]


def test_stop_ids_from_every_file_and_the_template_are_kept(adapted, export, copy_of):
    edit_json((base := copy_of("llama")) / "generation_config.json", lambda values: values.update(eos_token_id=[9]))
    merged, _ = export(adapted(base, "llama"), "safetensors")
    assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [2, 9]
    assert load(merged)._runner.prompt("Hi") == tiny("llama")._runner.prompt("Hi")


@pytest.mark.slow
def test_ranges_that_transformers_would_ignore_are_kept_with_a_warning(adapted, export):
    folder = adapted(FIXTURES / "gemma3n", "gemma3n", quant="fake", train="decoder")
    merged, notices = export(folder, "safetensors")
    assert "transformers will ignore this model's clip ranges" in notices
    trained, exported = (
        {name: each for name, each in weights(load(x)).items() if ".clip_" in name} for x in (folder, merged)
    )
    assert len(trained) > 100
    np.testing.assert_equal(exported, trained)


def test_peft_needs_adapters(run, tmp_path):
    run("export", "--ckpt", FIXTURES / "llama", "--to", "peft", "--out", tmp_path / "x").assert_refused(
        "no LoRA adapters"
    )


def test_an_adapter_names_a_hub_base_and_its_commit_apart_and_brings_the_tokenizer(adapted, export_from_hub):
    adapter, _ = export_from_hub(adapted(FIXTURES / "llama", "llama"), FIXTURES / "llama")
    wanted = {"base_model_name_or_path": "owner/name", "revision": COMMIT, "task_type": "CAUSAL_LM"}
    assert wanted.items() <= adapter_config(adapter).items()
    # With a config.json, transformers would take the folder for the base itself.
    assert {file.name for file in adapter.iterdir()} == {
        *("README.md", "adapter_config.json", "adapter_model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }


def test_a_qwen_adapter_names_the_class_with_the_tower_and_the_folder_of_a_file(adapted, export, copy_of, tmp_path):
    base = copy_of("qwen3_5").rename(tmp_path / "not@hub")
    adapter, notices = export(adapted(base / "model.safetensors", "qwen3_5", TEXT_ROWS, train="decoder"), "peft")
    config = adapter_config(adapter)
    assert (config["base_model_name_or_path"], config["revision"], config["task_type"]) == (str(base), None, None)
    assert config["auto_mapping"]["base_model_class"] == "Qwen3_5ForConditionalGeneration"
    assert (adapter / "processor_config.json").is_file() and "cannot open" not in notices


def test_an_adapter_names_the_folder_of_a_bundled_base(adapted, export):
    adapter, notices = export(adapted("gemma4-nano", "gemma4", TEXT_ROWS, train="decoder"), "peft")
    assert adapter_config(adapter)["base_model_name_or_path"] == str(releases()["gemma4-nano"].folder)
    assert "a square picture becomes 32 by 32" in notices


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("orbax", "is in orbax format"),
        ("gguf", "is in gguf format"),
        ("url", "is behind a URL"),
        ("run", "is a fine-tuning run"),
        ("renamed", "has neither a model.safetensors nor an index"),
        ("other config", "has no config.json that describes it"),
    ],
)
def test_a_base_that_transformers_cannot_open_is_named_with_a_cure(
    adapted, export, run, copy_of, tmp_path, kind, cause
):
    base, options = copy_of("llama"), {}
    if kind in ("orbax", "gguf"):
        assert run("convert", "--ckpt", base, "--to", kind, "--out", tmp_path / kind).status == 0
        base = tmp_path / kind
    elif kind == "url":
        base = base.as_uri()
    elif kind == "run":
        first_run = shutil.move(adapted(base, "llama", lora_rank=0, lora_alpha=None), tmp_path / "first")
        (base,) = (first_run / "checkpoints").iterdir()
    elif kind == "renamed":
        (base / "model.safetensors").rename(base / "weights.safetensors")
    else:
        options["config"] = shutil.copy(base / "config.json", tmp_path)
        edit_json(base / "config.json", lambda config: config.update(rms_norm_eps=0.1))
    folder = adapted(base, "llama", **options)
    notices = export(folder, "peft")[1]
    assert f"{base}, which {cause}" in notices

    cure = notices.split("`jaxmodels ")[1].split("`")[0].replace("FOLDER", str(tmp_path / "cured"))
    assert run(*cure.split()).status == 0
    assert error(logits(load(tmp_path / "cured")), logits(load(base, **options))) < 1e-6


def with_a_token_too_many(folder):
    def add(tokenizer):
        rows = json.loads((folder / "config.json").read_text())["vocab_size"]
        known = {*tokenizer["model"]["vocab"].values(), *(each["id"] for each in tokenizer["added_tokens"])}
        more = range(max(known) + 1, rows + 1)
        tokenizer["added_tokens"] += [tokenizer["added_tokens"][0] | {"id": i, "content": f"<{i}>"} for i in more]

    edit_json(folder / "tokenizer.json", add)
    return folder


def test_a_tokenizer_for_which_peft_would_grow_the_model_is_kept_apart(adapted, export, copy_of):
    adapter, notices = export(adapted(with_a_token_too_many(copy_of("llama")), "llama"), "peft")
    assert (adapter / "tokenizer/tokenizer_config.json").is_file() and not (adapter / "tokenizer_config.json").exists()
    assert 'subfolder="tokenizer"' in notices


def assert_references_agree(jobs, ours, tmp_path, script="logits.py"):
    """`ours` has the logits for each job."""
    run_reference(script, [job | {"out": tmp_path / f"{number}.npz"} for number, job in enumerate(jobs)])
    for number, (job, want) in enumerate(zip(jobs, ours, strict=True)):
        assert error(np.load(tmp_path / f"{number}.npz")["logits"], want) < 1e-4, job


def assert_fetched_at_the_commit(hub):
    weights = [path for _, path, _ in hub.requests if path.endswith(".safetensors")]
    assert weights and all(path.startswith(f"/owner/name/resolve/{COMMIT}/") for path in weights)


QWEN_PRE_TOKENIZER = {"type": "Sequence", "pretokenizers": _splitting_at(_QWEN35_WORDS)}


@needs_references
@pytest.mark.parametrize("family", swept([*FAMILIES, *LARGE_GEMMAS], but=["llama", "gemma4", "qwen3_5_moe"]))
def test_transformers_and_peft_give_our_logits(adapted, export, export_from_hub, copy_of, tmp_path, family):
    base = copy_of(family)
    if family in QWENS:  # transformers splits words by Qwen's rule, whatever the file says.
        edit_json(base / "tokenizer.json", lambda tokenizer: tokenizer.update(pre_tokenizer=QWEN_PRE_TOKENIZER))
    folder = adapted(base, family)
    jobs = [
        {"folder": export(folder, "safetensors")[0]},
        {"folder": export(folder, "peft")[0], "peft_class": "AutoPeftModelForCausalLM"},
    ]
    from_hub, hub = export_from_hub(folder, base)
    jobs.append({"folder": from_hub, "peft_class": "AutoPeftModel" if family in QWENS else "AutoPeftModelForCausalLM"})
    if family == "gemma4_moe":  # Its processor takes sound, which the model does not.
        jobs = [job | {"media": [("image", SQUARE.name), ("image", WIDE.name)]} for job in jobs]
    assert_references_agree(jobs, [logits(load(folder))] * 3, tmp_path)
    assert_fetched_at_the_commit(hub)


@needs_references
def test_peft_gives_our_sapiens2_logits_from_a_hub_base(adapted, export_from_hub, tmp_path):
    model = load(folder := adapted(FIXTURES / "sapiens2", "sapiens2"))
    adapter, hub = export_from_hub(folder, FIXTURES / "sapiens2")
    ours = model._runner.segmentation_logits([model._runner.prepare_media("image", TALL)])[0]
    assert_references_agree([{"adapter": adapter, "image": TALL}], [ours], tmp_path, "sapiens2.py")
    assert_fetched_at_the_commit(hub)


@needs_references
def test_peft_gives_our_logits_from_a_bundled_a_text_only_and_a_sharded_base(adapted, export, copy_of, tmp_path):
    media = media_for("gemma4-nano", tmp_path)
    shard(sharded := with_a_token_too_many(copy_of("llama")))
    edit_json(sharded / "model.safetensors.index.json", lambda index: index.update(metadata={}))
    bases = {
        "gemma4": ("gemma4-nano", {"media": media}),
        "qwen3_5": (text_only(copy_of("qwen3_5")), {}),
        "llama": (sharded, {"subfolder": "tokenizer"}),
    }
    jobs, ours = [], []
    for family, (base, job) in bases.items():
        folder = adapted(base, family, TEXT_ROWS, train="decoder")
        ours.append(logits(load(folder)))
        adapter = export(folder, "peft")[0].rename(tmp_path / f"{family}-adapter")
        jobs.append(job | {"folder": adapter, "peft_class": "AutoPeftModelForCausalLM"})
        shutil.rmtree(folder)
    assert_references_agree(jobs, ours, tmp_path)


def test_a_run_goes_to_gguf_in_one_command_with_a_choice_of_type(adapted, run, tmp_path):
    folder = adapted(FIXTURES / "gemma3n", "gemma3n", TEXT_ROWS, train="decoder")
    export, merged = ("export", "--ckpt", folder, "--to", "gguf", "--out"), merged_variables(open_checkpoint(folder))

    def error_of(name, out):
        return error(open_checkpoint(out).variables(["decoder"])[name].read(FLOAT32), merged[name].read(FLOAT32))

    assert run(*export, tmp_path / "plain", "--dtype", "float32").status == 0
    outcome = run(*export, tmp_path / "small", "--type", "q4_0", "--gap-tokens", 0)
    assert "stay float" in outcome.err
    assert error_of("layer_0.attn.q_einsum.w", tmp_path / "plain") == 0
    assert 0.05 < error_of("layer_0.attn.q_einsum.w", tmp_path / "small") < 0.12
    assert 0 < error_of("embedder.input_embedding", tmp_path / "small") < 0.01
    run(*export, tmp_path / "one.gguf").assert_refused("second file")
    run(*export, tmp_path / "both", "--type", "q8_0", "--dtype", "float32").assert_refused("one of the two")
