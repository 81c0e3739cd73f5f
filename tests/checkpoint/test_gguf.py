import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece

import jaxmodels
from benchmarks.random_checkpoint import random_tensor
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.recognition import family_of
from jaxmodels.checkpoint.write import gguf as gguf_saving
from jaxmodels.checkpoint.write.convert import convert
from jaxmodels.evaluation.suite import BUNDLED
from jaxmodels.formats import gguf, read_tensors, safetensors
from jaxmodels.models.gemma3n import GEMMA3N
from jaxmodels.settings import Settings
from tests.checkpoint.llama_cpp import AWKWARD_TEXT, logits_error, needs_llama_cpp
from tests.support import (
    CLIP,
    FIXTURES,
    LISTINGS,
    SQUARE,
    TEXT_PROMPT,
    assert_same_weights,
    edit_json,
    error,
    swept,
    tiny,
)

FLOAT32 = np.dtype(np.float32)
LLAMA3_ROPE = {
    **{"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


def written(source, out, dtype=FLOAT32):
    convert(open_checkpoint(source), "gguf", out, dtype)
    return out


def rewritten(file, change):
    stored = read_tensors(file)
    metadata, tensors = dict(stored.metadata), dict(stored.tensors)
    change(metadata, tensors)
    del metadata["general.file_type"]
    gguf.write_file(new := file.with_suffix(".new"), metadata, tensors)
    new.replace(file)


def assert_same_reply(first, second, **media):
    replies = [each.generate(TEXT_PROMPT, max_new_tokens=6, temperature=0, **media) for each in (first, second)]
    assert replies[0].prompt_token_ids == replies[1].prompt_token_ids
    assert replies[0].token_ids == replies[1].token_ids
    assert error(replies[0].logprobs, replies[1].logprobs) < 1e-6


def test_a_lone_llama_file_holds_the_config_and_the_tokenizer(tmp_path):
    model = jaxmodels.load(written(FIXTURES / "llama", tmp_path / "model.gguf"), dtype="float32")
    assert_same_weights(model, tiny("llama"))
    assert model.module.config == tiny("llama").module.config
    assert_same_reply(model, tiny("llama"))


def test_llama3s_rotary_scaling_survives(copy_of, tmp_path):
    edit_json((folder := copy_of("llama")) / "config.json", lambda config: config.update(rope_parameters=LLAMA3_ROPE))
    config = open_checkpoint(written(folder, tmp_path / "model.gguf")).full_config
    assert config == open_checkpoint(folder).full_config
    assert max(config.decoder.attention[0].rope_factors) == 32


def test_a_text_file_and_the_mmproj_beside_it_are_one_model(tmp_path):
    folder = written(FIXTURES / "gemma3n", tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    assert open_checkpoint(folder / "model.gguf").parts == ["decoder", "vision", "audio"]
    model = jaxmodels.load(folder, dtype="float32")
    assert_same_weights(model, tiny("gemma3n"))
    assert_same_reply(model, tiny("gemma3n"), image=SQUARE, audio=CLIP)
    (folder / "mmproj.gguf").unlink()
    assert open_checkpoint(folder).parts == ["decoder"]


def test_ollamas_keys_and_an_older_files_short_vocabulary(tmp_path):
    def as_ollama(metadata, tensors):
        for key in ("attention.key_length", "attention.value_length", "final_logit_softcapping"):
            del metadata[f"gemma3n.{key}"]
        metadata["gemma3n.rope.freq_base_local"] = metadata.pop("gemma3n.rope.freq_base_swa")
        metadata["gemma3n.attention.shared_kv_layers"] = 2.0
        for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
            metadata[key] = metadata[key][:320]
        for name in ("token_embd.weight", "per_layer_token_embd.weight"):
            tensors[name] = tensors[name].with_rows(np.arange(320))

    rewritten((folder := written(FIXTURES / "gemma3n", tmp_path / "model")) / "model.gguf", as_ollama)
    model, original = jaxmodels.load(folder, dtype="float32"), tiny("gemma3n")
    assert model.module.config == original.module.config
    first, second = (
        each.generate("Hi", image=SQUARE, audio=CLIP, max_new_tokens=1, temperature=0) for each in (model, original)
    )
    assert (first.prompt_token_ids, first.token_ids) == (second.prompt_token_ids, second.token_ids)


def test_the_mmproj_has_the_listings_names_shapes_and_dtypes(tmp_path, monkeypatch):
    listing, files = open_checkpoint(LISTINGS / "gemma3n-e2b-mmproj.gguf.tsv"), []
    table = GEMMA3N.schemes["safetensors"].table(listing.full_config)
    tensors = {link.name: random_tensor(link) for link in table if link.part != "decoder"}
    source = replace(listing, stored=replace(listing.stored, tensors=tensors), table=table)
    monkeypatch.setattr(gguf_saving.gguf, "write_file", lambda path, _, each, *__: (path.touch(), files.append(each)))
    convert(source, "gguf", tmp_path / "mmproj.gguf")
    found, listed = ({name: (t.shape, t.dtype) for name, t in each.items()} for each in (*files, listing.tensors))
    assert found == listed


def test_unsupported_pairs_are_refused_with_the_supported_ones(run, tmp_path):
    pairs = ("gemma3n as safetensors, orbax, gguf", "llama as safetensors, orbax, gguf")
    run("convert", "--ckpt", FIXTURES / "sapiens2", "--to", "gguf", "--out", tmp_path / "out").assert_refused(*pairs)
    rewritten(
        file := written(FIXTURES / "llama", tmp_path / "a.gguf"), lambda m, _: m.update({gguf.ARCHITECTURE: "phi3"})
    )
    run("inspect", "--ckpt", file).assert_refused("phi3", *pairs)


def wider_model(family, folder):
    """Wide enough for K-quants. Gemma 3n has the released pattern of layers, which llama.cpp takes for granted."""
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 256}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
    gemma = {"model_type": "gemma3n_text", "num_hidden_layers": 25, "num_kv_shared_layers": 5, "sliding_window": 8}
    llama = {"model_type": "llama", "rope_parameters": LLAMA3_ROPE | {"rope_theta": 1e6}}
    settings = Settings(sizes | (gemma | {"vocab_size_per_layer_input": 512} if family == "gemma3n" else llama))
    table = family_of(settings).schemes["safetensors"].table(family_of(settings).read_config(settings))
    tensors = {link.name: random_tensor(link) for link in table if family == "llama" or link.name != "lm_head.weight"}
    for name, tensor in tensors.items():
        # Milder, since 25 random layers amplify any rounding.
        if family == "gemma3n" and re.search("q_norm|coefs|post_", name):
            tensors[name] = replace(tensor, read_rows=lambda *rows, read=tensor.read_rows: read(*rows) / 8)
    safetensors.write_shards(folder, tensors)
    (folder / "config.json").write_text(json.dumps(settings.values))
    if family == "llama":
        shutil.copytree(
            FIXTURES / "llama", folder, ignore=shutil.ignore_patterns("config.json", "model.*"), dirs_exist_ok=True
        )
        return folder
    train_sentencepiece(folder)
    return folder


def train_sentencepiece(folder):
    """With Gemma's settings."""
    sentencepiece.SentencePieceTrainer.train(
        **{"input": BUNDLED / "text.txt", "model_prefix": folder / "tokenizer", "model_type": "bpe", "vocab_size": 512},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
        **{"byte_fallback": True, "add_dummy_prefix": False, "remove_extra_whitespaces": False, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "user_defined_symbols": ["\n\n", "\u2581\u2581"]},
    )
    return folder / "tokenizer.model"


def test_a_sentencepiece_tokenizer_survives(tmp_path):
    folder = wider_model("gemma3n", tmp_path / "source")
    original, read = (open_checkpoint(each).tokenizer for each in (folder, written(folder, tmp_path / "a.gguf", None)))
    assert read.encode(AWKWARD_TEXT) == original.encode(AWKWARD_TEXT)
    assert read.decode(read.encode(AWKWARD_TEXT)) == AWKWARD_TEXT


@needs_llama_cpp
@pytest.mark.parametrize("family", swept(["llama", "gemma3n"], but=["llama"]))
def test_llama_cpp_gives_our_tokens_and_logits_in_each_quantisation(tmp_path, family):
    plain = written(wider_model(family, tmp_path / "source"), tmp_path / "plain.gguf")
    for kind in ("F32", "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0", "IQ4_XS", "Q3_K_M", "Q2_K"):
        # Its GELU is looked up in a table of float16 values.
        assert logits_error(plain, kind, tmp_path) < (1e-5 if family == "llama" else 5e-3), kind
