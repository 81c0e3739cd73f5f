"""Qwen3.5 in GGUF. The names, keys and transforms asserted here are those of llama.cpp's converter."""

import base64
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import jaxmodels
from benchmarks.random_checkpoint import random_tensor
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.errors import InputError
from jaxmodels.formats import read_tensors, safetensors
from jaxmodels.models.common.gguf import constant
from jaxmodels.models.qwen3_5.config import read_config
from jaxmodels.models.qwen3_5.tables import release_table
from jaxmodels.settings import Settings
from tests.checkpoint.llama_cpp import llama_server, logits_error, needs_llama_cpp
from tests.checkpoint.test_gguf import FLOAT32, rewritten, written
from tests.support import FIXTURES, QWENS, WIDE, edit_json, error, swept


def wider(family, folder):
    """Wide enough for K-quants, and as llama.cpp assumes. Three value heads share each key head."""
    config = json.loads((FIXTURES / family / "config.json").read_text())
    text = config["text_config"]
    text |= {key: 256 for key in text if "intermediate" in key} | {"hidden_size": 256, "head_dim": 64}
    text |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 6}
    text["rope_parameters"]["mrope_section"] = [6, 5, 5]
    config["vision_config"] |= {"out_hidden_size": 256, "hidden_size": 64, "num_position_embeddings": 64}
    table = release_table(read_config(Settings(config)))
    safetensors.write_shards(folder, {link.name: random_tensor(link) for link in table if not link.unused})
    shutil.copytree(FIXTURES / family, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def values_of(checkpoint):
    return {name: source.read(FLOAT32) for name, source in checkpoint.variables(checkpoint.parts).items()}


def assert_same_model(checkpoint, source):
    original = open_checkpoint(source)
    assert checkpoint.full_config == original.full_config
    found, want = values_of(checkpoint), values_of(original)
    assert found.keys() == want.keys()
    for name, values in want.items():
        # These have had 1 added, or gone through exp, in float32.
        rounding = 2e-7 if name.endswith(("_norm.scale", "log_decay_scale")) else 0
        np.testing.assert_allclose(found[name], values, rtol=rounding, atol=rounding, err_msg=name)


def bare(family, out):
    """The two GGUF files, with nothing beside them."""
    for file in written(FIXTURES / family, out).iterdir():
        if file.suffix != ".gguf":
            file.unlink()
    return out / "model.gguf"


@pytest.mark.parametrize("family", QWENS)
def test_the_two_files_hold_the_whole_model(tmp_path, family):
    read, original = open_checkpoint(file := bare(family, tmp_path / "model")), open_checkpoint(FIXTURES / family)
    assert read_tensors(file).metadata["general.architecture"] == ("qwen35moe" if "moe" in family else "qwen35")
    assert_same_model(read, FIXTURES / family)
    assert read.stop_ids == original.stop_ids
    assert read.tokenizer.template.text == original.tokenizer.template.text
    file.with_name("mmproj.gguf").unlink()
    assert (alone := open_checkpoint(file)).parts == ["decoder"]
    assert alone.decoder_config == original.decoder_config


def test_an_mmproj_opens_alone_and_is_never_written_in_place_of_the_model(run, tmp_path):
    file = tmp_path / "alone.gguf"
    run("convert", "--ckpt", FIXTURES / "qwen3_5", "--to", "gguf", "--out", file).assert_refused("Give --out a folder")
    (written(FIXTURES / "qwen3_5", tmp_path / "both") / "mmproj.gguf").rename(file)
    read = open_checkpoint(file, FIXTURES / "qwen3_5/config.json")
    read.check()
    assert read.parts == ["vision"]


def test_the_tensors_are_transformed_as_the_converter_does(tmp_path):
    file = bare("qwen3_5_moe", tmp_path / "model")
    stored = read_tensors(file).tensors | read_tensors(file.with_name("mmproj.gguf")).tensors
    source = {name: each.astype("f") for name, each in load_file(FIXTURES / "qwen3_5_moe/model.safetensors").items()}
    first = {name.partition("layers.0.")[2].removeprefix("linear_attn."): each for name, each in source.items()}
    heads = [0, 2, 1, 3]
    rows = np.arange(24).reshape(4, 6)[heads].ravel()
    want = {
        "blk.0.attn_norm.weight": first["input_layernorm.weight"] + 1,
        "blk.0.ssm_norm.weight": first["norm.weight"],
        "blk.0.ssm_a": -np.exp(first["A_log"])[heads],
        "blk.0.ssm_alpha.weight": first["in_proj_a.weight"][heads],
        "blk.0.ssm_conv1d.weight": first["conv1d.weight"][[*range(32), *(32 + rows)], 0],
        "blk.0.attn_gate.weight": first["in_proj_z.weight"][rows],
        "blk.0.ssm_out.weight": first["out_proj.weight"][:, rows],
        "blk.0.ffn_up_exps.weight": np.stack([first[f"mlp.experts.{each}.up_proj.weight"] for each in range(8)]),
        "v.patch_embd.weight.1": source["model.visual.patch_embed.proj.weight"][:, :, 1],
    }
    np.testing.assert_equal({name: stored[name].read() for name in want}, want)


def test_fused_tensors_and_a_draft_head_are_read(tmp_path):
    def as_newer_converter(metadata, tensors):
        metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
        tensors |= {name.replace("blk.1", "blk.2"): each for name, each in tensors.items() if "blk.1" in name}
        tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
        for layer, fused, names in (
            (0, "attn_qkv_gate", ("attn_qkv", "attn_gate")),
            (0, "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
            (0, "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
            (1, "attn_qkv", ("attn_q", "attn_k", "attn_v")),
        ):
            values = np.concatenate([tensors.pop(f"blk.{layer}.{name}.weight").read() for name in names], axis=-2)
            tensors[f"blk.{layer}.{fused}.weight"] = constant(fused, values)

    rewritten(file := bare("qwen3_5_moe", tmp_path / "model"), as_newer_converter)
    assert_same_model(open_checkpoint(file), FIXTURES / "qwen3_5_moe")


def test_a_damaged_file_is_refused(tmp_path):
    def damage(_, tensors):
        tensors["blk.0.attn_gate.weight"] = tensors["blk.0.attn_gate.weight"].with_rows(np.arange(30) % 24)

    rewritten(file := bare("qwen3_5", tmp_path / "model"), damage)
    with pytest.raises(InputError, match=r"attn_gate.weight has shape \[30, 32\]"):
        open_checkpoint(file).check()


def test_what_llama_cpp_cannot_run_is_announced_or_refused(copy_of, tmp_path, caplog):
    written(folder := copy_of("qwen3_5"), tmp_path / "first")
    assert "have one size" in caplog.text and "mrope_section" in caplog.text and "intervals" not in caplog.text
    edit_json(folder / "config.json", lambda each: each["vision_config"]["rope_parameters"].update(rope_theta=50.0))
    with pytest.raises(InputError, match=r"rope_theta.*Use safetensors"):
        written(folder, tmp_path / "second")


def test_export_quantises_all_but_what_llama_cpp_wants_as_floats(run, tmp_path):
    source = wider("qwen3_5_moe", tmp_path / "source")
    run("export", "--ckpt", source, "--to", "gguf", "--type", "Q8_0", "--out", tmp_path / "out", "--gap-tokens", 0)
    found, want = (values_of(open_checkpoint(each)) for each in (tmp_path / "out", source))
    errors = {name: error(found[name], want[name]) for name in want}
    assert errors["layer_0.mlp.experts.gating_einsum.w"] > 0 and max(errors.values()) < 0.01
    assert errors["layer_0.attn.taps"] == errors["layer_0.mlp.router.w"] == errors["layer_0.mlp.shared_gate.w"] == 0


@needs_llama_cpp
@pytest.mark.parametrize("family", swept(QWENS, but=["qwen3_5_moe"]))
def test_llama_cpp_gives_our_tokens_and_logits(tmp_path, family):
    plain = written(wider(family, tmp_path / "source"), tmp_path / "plain") / "model.gguf"
    for kind in ("F32", "Q4_K_M"):
        assert logits_error(plain, kind, tmp_path) < 1e-5, kind


@needs_llama_cpp
def test_llama_cpp_gives_our_reply_to_a_picture(tmp_path):
    folder = written(wider("qwen3_5", tmp_path / "source"), tmp_path / "model")
    # At this size neither side resizes the picture or the table of positions, which each does in its own way.
    Image.open(WIDE).convert("RGB").resize((48, 48)).save(picture := tmp_path / "picture.png")
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Why?"}]
    # The server fails on a reply that is no UTF-8, as a random model's soon is.
    settings = {"max_tokens": 1, "temperature": 0, "logprobs": True}
    with llama_server(folder, "-c", 256) as ask:
        theirs = ask("v1/chat/completions", {"messages": [{"role": "user", "content": content}], **settings})
    ours = jaxmodels.load(folder, dtype="float32").generate("Why?", image=picture, max_new_tokens=1, temperature=0)
    (token,) = theirs["choices"][0]["logprobs"]["content"]
    assert (theirs["usage"]["prompt_tokens"], [token["id"]]) == (len(ours.prompt_token_ids), ours.token_ids)
    # Its GELU is looked up in a table of float16 values.
    assert ours.logprobs == pytest.approx([token["logprob"]], abs=2e-3)
