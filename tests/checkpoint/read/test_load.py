import json
import shutil
import tracemalloc

import gguf
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels.checkpoint.read import variables
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.formats import read_tensors
from jaxmodels.models.gemma3n import GEMMA3N
from jaxmodels.models.tables.links import TRANSPOSED, Link
from tests.support import (
    CLIP,
    FAMILIES,
    FIXTURES,
    LISTINGS,
    MULTIMODAL,
    SQUARE,
    TEXT_PROMPT,
    assert_same_weights,
    edit_json,
    edit_tensors,
    error,
    shard,
    tiny,
    weights,
)

LAYER = "model.language_model.layers"


def load(*arguments, **options):
    return jaxmodels.load(*arguments, dtype="float32", **options)


def test_shards_with_or_without_an_index(copy_of):
    shard(folder := copy_of("llama"))
    assert_same_weights(load(folder), tiny("llama"))
    (folder / "model.safetensors.index.json").unlink()
    assert_same_weights(load(folder), tiny("llama"))


@pytest.mark.parametrize("count", [1, 2])
def test_an_index_that_mlx_vlm_copied_from_its_source_is_passed_over(run, copy_of, count):
    folder = copy_of("llama")
    if count > 1:
        shard(folder, count)
    stale = {"weight_map": {"a": "model-00001-of-00003.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(stale))
    outcome = run("inspect", "--ckpt", folder, "--json")
    assert (outcome.json["tensors"], outcome.json["missing"]) == (21, [])
    assert "names none of the files" in outcome.err


def test_unused_keys_and_values_change_nothing(copy_of):
    def add_dead(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            assert f"{LAYER}.3.self_attn.{name}.weight" not in tensors
            tensors[f"{LAYER}.3.self_attn.{name}.weight"] = tensors[f"{LAYER}.0.self_attn.{name}.weight"]

    edit_tensors(folder := copy_of("gemma3n"), add_dead)
    assert_same_weights(load(folder), tiny("gemma3n"))


def test_the_first_releases_absent_stem_bias_is_zero(copy_of):
    edit_tensors(
        folder := copy_of("gemma3n"), lambda tensors: tensors.pop("model.vision_tower.timm_model.conv_stem.conv.bias")
    )
    assert not weights(load(folder, parts=["vision"]))["vision_encoder.conv_stem.conv.bias"].any()


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_text_only_export(copy_of, family):
    folder = copy_of(family)
    tensors = load_file(folder / "model.safetensors")
    text = {name.replace("language_model.", ""): value for name, value in tensors.items() if "language_model" in name}
    save_file(text, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())["text_config"]))
    model = load(folder)
    np.testing.assert_equal(weights(model), weights(load(FIXTURES / family, parts=["decoder"])))
    ids = np.arange(10, 20)[None]
    assert error(*(jax.jit(lambda module: module(ids))(each.module) for each in (model, tiny(family)))) < 1e-6
    with pytest.raises(jaxmodels.InputError, match="no vision weights"):
        model.generate("Hi", image=SQUARE)


def test_the_older_flat_preprocessor_file(copy_of):
    folder = copy_of("gemma3n")
    nested = json.loads((folder / "processor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(
        json.dumps(nested.pop("image_processor") | nested.pop("feature_extractor"))
    )
    (folder / "processor_config.json").write_text(json.dumps(nested))
    np.testing.assert_array_equal(load(folder).embed(image=SQUARE), tiny("gemma3n").embed(image=SQUARE))


@pytest.fixture
def mmproj(tmp_path):
    """The tiny towers under GGUF's names, which the released listing vouches for, with its two reshapes."""
    config, tensors = tiny("gemma3n").module.config, load_file(FIXTURES / "gemma3n/model.safetensors")
    towers = [link for link in GEMMA3N.schemes["safetensors"].table(config) if link.part != "decoder"]
    writer = gguf.GGUFWriter(path := tmp_path / "towers.bin", "clip")
    for source, target in zip(towers, GEMMA3N.schemes["mmproj"].table(config), strict=True):
        values = tensors[source.name].astype(np.float32)
        if target.name.endswith(("gamma", "bias")):
            values = values.reshape(1, -1, 1, 1)
        writer.add_tensor(target.name, values.squeeze(1) if "conv_dw" in target.name else values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_mmproj(mmproj):
    model = load(mmproj, config=FIXTURES / "gemma3n/config.json", tokenizer=FIXTURES / "gemma3n")
    assert_same_weights(model, load(FIXTURES / "gemma3n", parts=["vision", "audio"]))
    assert error(model.embed(audio=CLIP), tiny("gemma3n").embed(audio=CLIP)) < 1e-6
    with pytest.raises(jaxmodels.InputError, match="no decoder weights"):
        model.generate("Hi")


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        ("conv_norm", "lconv.ln"),
        ("norm_conv", "lconv.conv_norm"),
        ("layer_pre_norm", "final_ln"),
        ("ln1", "trans_atten.pre_norm"),
        ("ln2", "trans_atten.post_norm"),
        ("ffn_norm", "fflayer_start.pre_layer_norm"),
        ("ffn_post_norm_1", "fflayer_end.post_layer_norm"),
    ],
)
def test_gguf_norms_of_one_shape_go_to_their_own_places(name, variable):
    table = open_checkpoint(LISTINGS / "gemma3n-e2b-mmproj.gguf.tsv").table
    link = next(link for link in table if link.name == f"a.blk.3.{name}.weight")
    assert (link.variable, link.index) == (f"audio_encoder.conformer.stacked_layers.block.{variable}.scale", (3,))


@pytest.mark.parametrize("kept", [0.0001, 0.002, 0.5])
def test_a_truncated_gguf(run, mmproj, kept):
    mmproj.write_bytes(mmproj.read_bytes()[: int(mmproj.stat().st_size * kept)])
    run("inspect", "--ckpt", mmproj).assert_refused(mmproj, "truncated")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mesh_gets_slices_and_the_same_replies(family):
    mesh = jax.make_mesh((2, 4), ("fsdp", "tensor"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
    model = load(FIXTURES / family, mesh=mesh)
    assert_same_weights(model, tiny(family))
    mlp = model.module.layer_0.mlp
    weight = getattr(mlp, "experts", mlp).linear.w[...]
    assert weight.addressable_shards[0].data.size == weight.size // 8
    sharded, whole = (each.generate(TEXT_PROMPT, temperature=0, max_new_tokens=4) for each in (model, tiny(family)))
    assert error(sharded.logprobs, whole.logprobs) < 1e-5


def test_reading_a_slice_holds_little_beside_it(tmp_path):
    values = np.random.default_rng(0).random((4096, 8192), np.float32).astype(np.float16)
    save_file({"t": values}, tmp_path / "t.safetensors")
    stored = variables.StoredVariable([Link("v", (8192, 4096), "t", TRANSPOSED)], read_tensors(tmp_path).tensors)
    tracemalloc.start()
    part = stored.read(np.dtype(np.float32), (slice(1024, 2048), slice(100, None)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * part.nbytes
    np.testing.assert_array_equal(part, values.T[1024:2048, 100:])
    assert np.shares_memory(np.asarray(jax.device_put(part, jax.devices("cpu")[0])), part)


def remove(name):
    return lambda folder: (folder / name).unlink()


def overwrite(name, content):
    return lambda folder: (folder / name).write_bytes(content(folder / name) if callable(content) else content)


def configure(**values):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(values))


def tensors(change):
    return lambda folder: edit_tensors(folder, change)


ESCAPING_INDEX = b'{"weight_map": {"a": "../a.safetensors"}}'
FAULTS = {
    "truncated": (
        [overwrite("model.safetensors", lambda file: file.read_bytes()[:-9])],
        "model.safetensors is truncated",
    ),
    "foreign": ([overwrite("model.safetensors", b"<html>Not found</html>")], "model.safetensors is not a"),
    "lfs": ([overwrite("model.safetensors", b"version https://git-lfs.github.com/spec/v1")], "git lfs pull"),
    "no weights": ([remove("model.safetensors")], "holds no"),
    "shard": ([shard, remove("model-00002-of-00003.safetensors")], "lacks the shard model-00002-of-00003"),
    "unindexed shard": (
        [shard, remove("model.safetensors.index.json"), remove("model-00003-of-00003.safetensors")],
        "lacks the shard model-00003-of-00003",
    ),
    "escaping index": ([overwrite("model.safetensors.index.json", ESCAPING_INDEX)], "same folder"),
    "missing": ([tensors(lambda each: each.pop("model.norm.weight"))], "lacks the tensor model.norm.weight"),
    "unexpected": ([tensors(lambda each: each.update(extra=np.ones(2)))], "holds extra"),
    "shape": (
        [tensors(lambda each: each.update({"model.norm.weight": np.ones(7)}))],
        "norm.weight has shape [7], not [48]",
    ),
    "dtype": ([tensors(lambda each: each.update({"model.norm.weight": np.ones(48, "i")}))], "norm.weight is int32"),
    "half a PEFT adapter": ([shard, overwrite("adapter_config.json", b'{"peft_type": "LORA"}')], "no adapter_model"),
    "PEFT's tensors": (
        [tensors(lambda each: each.update({"base_model.model.lm_head.lora_A.weight": np.ones(2)}))],
        "holds a PEFT adapter",
    ),
    "no config": ([remove("config.json")], "--config"),
    "broken config": ([overwrite("config.json", b"{,}")], "config.json, line 1"),
    "other family": ([configure(model_type="bert")], '`model_type` is "bert"'),
    "bad size": ([configure(hidden_size="big")], '`hidden_size` is "big"'),
    "scaled rope": ([configure(rope_scaling={"rope_type": "yarn"})], "rope_scaling.rope_type"),
    "no tokenizer": ([remove("tokenizer.json")], "--tokenizer"),
    "broken tokenizer": ([overwrite("tokenizer.json", b"{}")], "tokenizer.json is not a usable"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(run, copy_of, fault):
    folder, (steps, phrase) = copy_of("llama"), FAULTS[fault]
    for step in steps:
        step(folder)
    run("generate", "--ckpt", folder, "--prompt", "Hi").assert_refused(folder, phrase)


@pytest.mark.parametrize(
    ("family", "renamed", "cause"),
    [
        # These are MLX's names, on convolutions that keep PyTorch's layout.
        ("gemma3n", "language_model.model.", "given another's names"),
        ("gemma4", "language_model.model.", "given another's names"),
        ("gemma4", "wrapped.language_model.", "names its tensors in a way that is not read"),
        ("qwen3_5", "model" + ".language_model" * 3 + ".", "names its tensors in a way that is not read"),
    ],
)
def test_tensors_that_another_tool_renamed_are_blamed_not_the_config(run, copy_of, family, renamed, cause):
    file = (folder := copy_of(family)) / "model.safetensors"
    save_file(
        {
            name.replace("model.language_model.", renamed).removeprefix("model." * (family != "qwen3_5")): each
            for name, each in load_file(file).items()
        },
        file,
    )
    outcome = run("generate", "--ckpt", folder, "--prompt", "Hi")
    outcome.assert_refused(cause)
    assert "config" not in outcome.err


def test_a_packed_listing_that_lacks_a_tensor_names_it(run, tmp_path):
    lines = (LISTINGS / "sapiens2-0.4b-seg.mlx.tsv").read_text().splitlines(keepends=True)
    (file := tmp_path / "cut.tsv").write_text(
        "".join(line for line in lines if "blocks.3.attn.proj.weight" not in line)
    )
    outcome = run("inspect", "--ckpt", file)
    assert "blocks.3.attn.proj.weight" in outcome.out + outcome.err


def test_a_folder_that_holds_the_model_twice_is_read_once(copy_of, caplog):
    shutil.copy((folder := copy_of("sapiens2")) / "model.safetensors", folder / "sapiens2_0.4b_seg.safetensors")
    assert_same_weights(jaxmodels.load(folder, dtype="float32"), tiny("sapiens2"))
    assert "not sapiens2_0.4b_seg.safetensors" in caplog.text


def test_a_model_from_a_relative_path_outlasts_a_change_of_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(FIXTURES)
    model = jaxmodels.load("llama", dtype="float32")
    monkeypatch.chdir(tmp_path)
    assert model.generate("Hi", max_new_tokens=2) == tiny("llama").generate("Hi", max_new_tokens=2)
