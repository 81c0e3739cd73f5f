import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import load_file

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.write import save
from jaxmodels.checkpoint.write.convert import convert as convert_checkpoint
from jaxmodels.formats import orbax_writer, read_tensors, safetensors
from tests.support import (
    FAMILIES,
    FIXTURES,
    LARGE_GEMMAS,
    TEXT_PROMPT,
    assert_same_weights,
    edit_tensors,
    recorded,
    tiny,
)


def contents(folder):
    return {name: (t.dtype, t.shape, t.read().tobytes()) for name, t in read_tensors(folder).tensors.items()}


@pytest.fixture
def convert(run, tmp_path):
    def convert(source, to, name, *flags):
        outcome = run("convert", "--ckpt", source, "--to", to, "--out", tmp_path / name, *flags)
        assert outcome.status == 0, outcome.err
        convert.notices = outcome.err
        return tmp_path / name

    return convert


@pytest.mark.parametrize("family", [*FAMILIES, *LARGE_GEMMAS])
def test_through_orbax_and_back_to_the_very_tensors_that_transformers_wrote(convert, family):
    native = convert(FIXTURES / family, "orbax", "native")
    back = convert(native, "safetensors", "back")
    if family == "qwen3_5_moe":  # Its experts come back fused, as they are released.
        assert_same_weights(jaxmodels.load(back, dtype="float32"), tiny(family))
    else:
        assert contents(back) == contents(FIXTURES / family)
    assert json.loads((back / "config.json").read_text()) == json.loads((FIXTURES / family / "config.json").read_text())
    assert (back / "model.safetensors").stat().st_mode == (back / "config.json").stat().st_mode
    assert json.loads((native / "jaxmodels.json").read_text()) == {"format_version": 1}
    reply = jaxmodels.load(native, dtype="float32").generate(TEXT_PROMPT, max_new_tokens=20, temperature=0)
    assert reply.token_ids == recorded(family)["text.token_ids"].tolist()


def test_a_float32_tree_with_dead_tensors_is_bit_exact_through_safetensors(convert, tmp_path):
    rng = np.random.default_rng(0)
    with ocp.StandardCheckpointer() as checkpointer:
        tree = checkpointer.restore(convert(FIXTURES / "gemma4", "orbax", "first", "--dtype", "float32"))
        assert "conformer/stacked_layers_1" in tree["audio_encoder"]
        tree = jax.tree.map(lambda leaf: np.asarray(leaf * rng.uniform(1, 1.01, np.shape(leaf)), np.float32), tree)
        tree["layer_3"]["attn"] |= {key: tree["layer_1"]["attn"][key] for key in ("kv_einsum", "key_norm")}
        tree["embedder"]["mm_input_embedding_extra"] = np.ones((128, 24), np.float32)
        checkpointer.save(source := tmp_path / "source", tree)
    config = ("--config", FIXTURES / "gemma4/config.json")

    assert contents(convert(source, "orbax", "copy", *config)) == contents(source)
    middle = convert(source, "safetensors", "middle", *config)
    assert "embedder.mm_input_embedding_extra" in convert.notices
    assert "model.language_model.layers.3.self_attn.v_proj.weight" in load_file(middle / "model.safetensors")
    live = {name: each for name, each in contents(source).items() if "_extra" not in name}
    assert contents(convert(middle, "orbax", "back")) == live


def test_small_chunks_commits_and_shards_change_nothing(convert, monkeypatch):
    monkeypatch.setattr(orbax_writer, "_CHUNK_BYTES", 700)
    monkeypatch.setattr(orbax_writer, "_COMMIT_BYTES", 20_000)
    monkeypatch.setattr("jaxmodels.formats.tensor.VALUES_PER_READ", 230)
    monkeypatch.setattr(safetensors.write_shards, "__defaults__", (40_000, "pt"))
    back = convert(convert(FIXTURES / "llama", "orbax", "native"), "safetensors", "back")
    assert len(list(back.glob("model-*.safetensors"))) > 2
    assert contents(back) == contents(FIXTURES / "llama")


def test_towers_alone(convert, copy_of):
    def drop_decoder(tensors):
        for name in [name for name in tensors if "language_model" in name]:
            del tensors[name]

    edit_tensors(folder := copy_of("gemma4"), drop_decoder)
    towers = jaxmodels.load(convert(folder, "orbax", "towers"))
    assert_same_weights(towers, jaxmodels.load(FIXTURES / "gemma4", parts=["vision", "audio"]))


@pytest.mark.parametrize("name", ["orbax", "int8"])
def test_format_version_1_still_opens(name):
    """These folders were written by the first release of the format, and are never written again."""
    stored = jaxmodels.load(FIXTURES / "format_1" / name, dtype="float32", tokenizer=FIXTURES / "gemma4")
    assert_same_weights(
        stored, jaxmodels.load(FIXTURES / "gemma4", dtype="float32", quant="int8" if name == "int8" else None)
    )


def test_a_later_format_version_is_refused(run, convert):
    (convert(FIXTURES / "llama", "orbax", "native") / "jaxmodels.json").write_text('{"format_version": 99}')
    run("inspect", "--ckpt", convert(FIXTURES / "llama", "orbax", "other").with_name("native")).assert_refused(
        "Upgrade"
    )


def test_nothing_is_overwritten(run, copy_of):
    folder = copy_of("llama")
    for command in (("convert", "--to", "safetensors"), ("quantize", "--data", FIXTURES / "requirements.txt")):
        run(*command, "--ckpt", folder, "--out", folder).assert_refused("already exists")
    assert_same_weights(jaxmodels.load(folder, dtype="float32"), tiny("llama"))


@pytest.mark.parametrize("to", ["orbax", "safetensors"])
def test_a_full_disk_leaves_nothing_behind(tmp_path, monkeypatch, to):
    def fill_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(save, "write_sidecars", fill_disk)
    with pytest.raises(jaxmodels.InputError, match="No space left"):
        convert_checkpoint(open_checkpoint(FIXTURES / "llama"), to, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_what_a_killed_command_leaves_does_not_load(run, tmp_path):
    run("inspect", "--ckpt", shutil.copytree(FIXTURES / "llama", tmp_path / ".partial-7-out")).assert_refused(
        "half-written"
    )
