import base64
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

import jaxmodels
from benchmarks.random_checkpoint import random_tensor
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.recognition import recognise
from jaxmodels.checkpoint.sidecars import Sidecars
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.errors import InputError
from jaxmodels.formats import read_tensors, safetensors
from jaxmodels.formats.tensor import TensorSet, header_only
from jaxmodels.models.common.gguf import constant
from jaxmodels.models.common.language_model import SoftTokens
from jaxmodels.models.gemma4 import GEMMA4
from jaxmodels.settings import Settings
from tests.checkpoint.llama_cpp import AWKWARD_TEXT, llama_server, logits_error, needs_llama_cpp
from tests.checkpoint.test_gguf import FLOAT32, rewritten, written
from tests.support import CLIP, FIXTURES, LARGE_GEMMAS, SQUARE, edit_json, edit_tensors, error, swept

MODELS = ["gemma4", *LARGE_GEMMAS]


def values(checkpoint, parts=None):
    return {name: each.read(FLOAT32) for name, each in checkpoint.variables(parts or checkpoint.parts).items()}


def assert_same_values(first, second, parts=None):
    first, second = values(first, parts), values(second, parts)
    # The one tensor that is stored after a softplus.
    for name in [name for name in second if name.endswith("per_dim_scale")]:
        np.testing.assert_allclose(first.pop(name), second.pop(name), atol=1e-6)
    np.testing.assert_equal(first, second)


def downloaded(source, folder):
    """As people get them: the two files, with nothing beside them."""
    for file in written(source, folder).iterdir():
        if file.suffix != ".gguf":
            file.unlink()
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_the_two_files_hold_the_whole_model(model, tmp_path):
    read, original = open_checkpoint(downloaded(FIXTURES / model, tmp_path / "out")), open_checkpoint(FIXTURES / model)
    assert read.full_config == original.full_config
    assert read.tokenizer.encode(AWKWARD_TEXT) == original.tokenizer.encode(AWKWARD_TEXT)
    assert_same_values(read, original)


@pytest.mark.parametrize("model", MODELS)
def test_either_file_opens_alone(model, tmp_path):
    folder, original = downloaded(FIXTURES / model, tmp_path / "out"), open_checkpoint(FIXTURES / model)
    towers = open_checkpoint((folder / "mmproj.gguf").rename(tmp_path / "a.gguf"), FIXTURES / model / "config.json")
    text = open_checkpoint(folder)
    assert text.parts + towers.parts == original.parts
    assert text.decoder_config == original.decoder_config
    for part in (text, towers):
        assert_same_values(part, original, part.parts)


def test_the_bundled_model_is_written_although_its_tokenizer_has_no_merges(run, tmp_path):
    outcome = run("convert", "--ckpt", "gemma4-nano", "--to", "gguf", "--out", out := tmp_path / "out")
    assert outcome.status == 0
    read, original = open_checkpoint(out, None, out), open_checkpoint("gemma4-nano")
    assert read.tokenizer.encode(AWKWARD_TEXT) == original.tokenizer.encode(AWKWARD_TEXT)
    assert_same_values(read, original, ["decoder"])
    (out / "mmproj.gguf").unlink()
    run("generate", "--ckpt", out, "--image", SQUARE, "--prompt", "Hi").assert_refused("Put its mmproj")


@pytest.mark.parametrize("size", ["e2b", "e4b", "12b", "26b-a4b", "31b"])
def test_the_headers_of_a_released_size_say_all_that_its_config_does(size, tmp_path):
    settings = Settings.read(next(each.config for each in releases().values() if each.config.stem == f"gemma4-{size}"))
    config, form = GEMMA4.read_config(settings), GEMMA4.gguf
    text, towers = (
        {row.name: header_only(row.stored_shape, FLOAT32, size) for row in form.table(config.without(others))}
        for others in (["vision", "audio"], ["decoder"])
    )
    (own, text), (clip, towers) = form.write_text(config, text), form.write_towers(config, towers)
    metadata = {f"gemma4.{key}": each for key, each in own.items()} | {f"clip.{k}": each for k, each in clip.items()}
    assert GEMMA4.read_config(form.read_settings(Settings(metadata), text | towers, Settings())) == config
    alone = SimpleNamespace(tensors=lambda _: TensorSet("gguf", towers, metadata), origin=size)
    assert recognise(size, alone, Sidecars(tmp_path), Settings(), False, None).full_config == config


def test_experts_kept_apart_and_fused_attention(tmp_path):
    def rearrange(_, tensors):
        both = tensors.pop("blk.1.ffn_gate_up_exps.weight").read()
        for name, half in zip(("gate", "up"), np.split(both, 2, axis=1), strict=True):
            tensors[f"blk.1.ffn_{name}_exps.weight"] = constant(name, half)
        fused = np.concatenate([tensors.pop(f"blk.0.attn_{name}.weight").read() for name in "qkv"])
        tensors["blk.0.attn_qkv.weight"] = constant("qkv", fused)

    rewritten((folder := downloaded(FIXTURES / "gemma4_moe", tmp_path / "out")) / "model.gguf", rearrange)
    assert_same_values(open_checkpoint(folder), open_checkpoint(FIXTURES / "gemma4_moe"))


def test_settings_that_no_release_has_survive(copy_of, tmp_path):
    def change(config):
        config["tie_word_embeddings"] = False
        config["text_config"] |= {"final_logit_softcapping": None, "use_bidirectional_attention": None}
        config["text_config"]["rope_parameters"]["full_attention"] = {"rope_type": "default", "rope_theta": 5e5}
        config["vision_config"] |= {"pooling_kernel_size": 2, "rope_parameters": {"rope_theta": 50.0}}

    edit_json((folder := copy_of("gemma4_moe")) / "config.json", change)
    edit_json(folder / "generation_config.json", lambda config: config.update(suppress_tokens=[315, 318]))
    edit_tensors(
        folder, lambda each: each.update({"lm_head.weight": -each["model.language_model.embed_tokens.weight"]})
    )
    (written(folder, tmp_path / "out") / "generation_config.json").unlink()
    read, original = open_checkpoint(tmp_path / "out"), open_checkpoint(folder)
    assert read.full_config == original.full_config
    assert read.sidecars.generation_settings().values["suppress_tokens"] == [315, 318]
    assert_same_values(read, original)


def test_a_tied_model_is_written_without_its_stale_head(copy_of, run, tmp_path):
    edit_tensors(
        folder := copy_of("gemma4_unified"), lambda each: each.update({"lm_head.weight": np.zeros((320, 32), "f")})
    )
    assert "lm_head.weight" in run("convert", "--ckpt", folder, "--to", "gguf", "--out", tmp_path / "out").err
    assert "output.weight" not in read_tensors(tmp_path / "out/model.gguf").tensors


def test_what_llama_cpp_would_run_wrongly_is_announced(copy_of, run, tmp_path):
    edit_json(
        (folder := copy_of("gemma4")) / "config.json", lambda config: config["audio_config"].update(residual_weight=1)
    )
    said = run("convert", "--ckpt", folder, "--to", "gguf", "--out", tmp_path / "out").err
    assert "`audio_config.residual_weight` is 0.5, and not this model's 1" in said


def test_layers_that_the_keys_cannot_describe_are_refused():
    settings = Settings.read(FIXTURES / "gemma4/config.json").section("text_config")
    config = GEMMA4.read_config(settings.updated({"per_layer_config": {"0": {"head_dim": 8}}}))
    with pytest.raises(InputError, match="per_layer_config"):
        GEMMA4.gguf.write_text(config, {})


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda _, t: t.update({"rope_freqs.weight": constant("", np.full(12, 2, "f"))}), "rotary angles"),
        (lambda _, t: t.pop("rope_freqs.weight"), "rope_freqs.weight"),
        (lambda m, _: m.update({"gemma4.rope.dimension_count_swa": 6}), "dimension_count_swa"),
        (lambda m, _: m.update({"gemma4.attention.sliding_window_pattern": [True] * 3}), "sliding_window_pattern"),
        (lambda m, _: m.update({"gemma4.attention.head_count_kv": [2, 1]}), "head_count_kv"),
    ],
)
def test_a_file_of_another_model_is_refused(change, phrase, run, tmp_path):
    rewritten((folder := written(FIXTURES / "gemma4_unified", tmp_path / "out")) / "model.gguf", change)
    run("inspect", "--ckpt", folder).assert_refused(phrase)


def test_towers_that_cannot_be_used_are_announced(run, tmp_path):
    def with_towers(metadata, tensors):
        metadata["gemma4.vision.block_count"] = 1
        tensors["v.clamp_data"] = constant("", np.zeros(4, "f"))

    folder = downloaded(FIXTURES / "gemma4_moe", tmp_path / "out")
    rewritten(folder / "model.gguf", with_towers)
    rewritten(folder / "mmproj.gguf", lambda metadata, _: metadata.update({"clip.vision.projection_dim": 64}))
    said = run("inspect", "--ckpt", folder)
    assert said.status == 0
    assert "another width" in said.err
    assert "towers inside" in said.err
    rewritten(folder / "mmproj.gguf", lambda metadata, _: metadata.update({"clip.vision.projector_type": "pixtral"}))
    run("inspect", "--ckpt", folder / "mmproj.gguf", "--config", FIXTURES / "gemma4_moe/config.json").assert_refused()


def wider_model(model, folder):
    """Wide enough for K-quants, and with vision heads that fill the tower's width, as llama.cpp takes for granted."""
    config = json.loads((FIXTURES / model / "config.json").read_text())
    text = config["text_config"]
    text |= {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "moe_intermediate_size": 96}
    text["hidden_size_per_layer_input"] = 64 * bool(text["hidden_size_per_layer_input"])
    for layer in text["per_layer_config"].values():
        layer["head_dim"] = 128
    config["vision_config"] |= {"hidden_size": 32, "head_dim": 16}
    table = GEMMA4.schemes["safetensors"].table(GEMMA4.read_config(Settings(config)))
    tensors = {row.name: random_tensor(row) for row in table if not row.unused}
    for name, tensor in tensors.items():
        # Small keys keep attention soft, as in the releases. Narrow clip ranges show whether they are applied.
        if re.search(r"k_norm|put_m(in|ax)", name):
            tensors[name] = replace(tensor, read_rows=lambda *rows, read=tensor.read_rows: read(*rows) / 8)
    safetensors.write_shards(folder, tensors)
    shutil.copytree(FIXTURES / model, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_export_quantises_the_matrices_that_llama_cpp_does(run, tmp_path):
    source = wider_model("gemma4_moe", tmp_path / "source")
    flags = ("--to", "gguf", "--type", "Q8_0", "--gap-tokens", 0)
    assert run("export", "--ckpt", source, *flags, "--out", tmp_path / "out").status == 0
    found, wanted = (values(open_checkpoint(each)) for each in (tmp_path / "out", source))
    errors = {name: error(found[name], wanted[name]) for name in wanted}
    assert errors["layer_0.moe.router.w"] == 0
    assert errors["layer_0.moe.experts.gating_einsum.w"] > 0
    assert max(errors.values()) < 0.01


@needs_llama_cpp
@pytest.mark.parametrize("model", swept(MODELS, but=["gemma4", "gemma4_moe"]))
def test_llama_cpp_gives_our_tokens_and_logits(model, tmp_path):
    plain = written(wider_model(model, tmp_path / "source"), tmp_path / "plain") / "model.gguf"
    for kind in ("F32", "Q4_K_M"):
        # Its GELU is looked up in a table of float16 values.
        assert logits_error(plain, kind, tmp_path) < 2e-3, kind


def log_probabilities_after(ask, text, file):
    """Asks llama-server what follows a text and a medium."""
    medium = base64.b64encode(file.read_bytes()).decode()
    prompt = {"prompt_string": text + ask("props")["media_marker"], "multimodal_data": [medium]}
    # The server gives no probabilities with a token that is no UTF-8, so a grammar picks one that is.
    settings = {"n_predict": 1, "n_probs": 320, "cache_prompt": False, "grammar": 'root ::= "a"'}
    likeliest = ask("completion", {"prompt": prompt, **settings})["completion_probabilities"][0]["top_logprobs"]
    return np.array([each["logprob"] for each in sorted(likeliest, key=lambda each: each["id"])])


def logits_after(model, text, kind, soft):
    slot = f"<|{kind}|>"
    ids = np.array([model.tokenizer.encode(f"{text}<|{kind}>{slot * len(soft)}<{kind}|>")])
    is_slot, spread = ids == model.tokenizer.token_id(slot), np.zeros((*ids.shape, soft.shape[1]), FLOAT32)
    spread[is_slot] = soft
    return jax.jit(type(model.module).__call__)(model.module, ids, None, SoftTokens(spread, is_slot))[0, -1]


@needs_llama_cpp
@pytest.mark.parametrize("model", swept(["gemma4", "gemma4_moe"], but=["gemma4"]))
def test_llama_cpp_gives_our_logits_after_a_picture_and_a_clip(model, tmp_path):
    source = wider_model(model, tmp_path / "source")
    # llama.cpp lets a picture's tokens see each other at any width but E2B's and E4B's.
    edit_json(source / "config.json", lambda config: config["text_config"].update(use_bidirectional_attention="vision"))
    loaded = jaxmodels.load(source, dtype="float32")
    Image.open(SQUARE).resize((120, 84)).save(picture := tmp_path / "picture.png")  # Neither side resizes this.
    media = {"image": picture} | ({"audio": CLIP} if loaded.module.config.audio else {})
    tolerances = {"image": 2e-3, "audio": 5e-3}
    flags = ("--image-min-tokens", 1, "--image-max-tokens", 70, "--no-jinja", "--chat-template", "gemma")
    with llama_server(written(source, tmp_path / "out"), *flags) as ask:
        for kind, file in media.items():
            theirs, forms = log_probabilities_after(ask, "Hi ", file), [soft := loaded.embed(**{kind: file})]
            if kind == "image":
                # Builds from before June 2026, such as 9222, norm a picture's tokens after their projection.
                forms.append(soft / np.sqrt(np.mean(soft**2, axis=-1, keepdims=True)))
            ours = (logits_after(loaded, "Hi ", kind, each) for each in forms)
            assert min(error(each - each.mean(), theirs - theirs.mean()) for each in ours) < tolerances[kind], kind
