import json
import re
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from PIL import Image

import jaxmodels
from jaxmodels.checkpoint.read.load import abstract_module
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.formats import read_tensors
from jaxmodels.layers.projection.clip_ranges import ClipRange
from jaxmodels.layers.variables import named, named_variables
from jaxmodels.models.gemma4 import GEMMA4
from jaxmodels.settings import Settings
from tests.support import CLIP, FIXTURES, LISTINGS, SQUARE, WIDE, error, tiny

LISTING = LISTINGS / "gemma4-e2b.orbax.tsv"


def test_inspect_accounts_for_the_listing(run):
    report = run("inspect", "--ckpt", LISTING, "--json").json
    assert (report["family"], report["tensors"], report["parameters"]) == ("gemma4", 1318, 5_123_473_763)
    assert report["parts"] == ["decoder", "vision", "audio"]
    assert report["missing"] == report["unexpected"] == report["misshapen"] == []


def test_the_module_tree_and_what_is_written_are_the_listings():
    listed = {name: tensor.shape for name, tensor in read_tensors(LISTING).tensors.items()}
    config = GEMMA4.read_config(Settings.read(releases()["gemma4"].config))
    table = GEMMA4.schemes["orbax"].table(config)
    assert {link.name: link.stored_shape for link in table if link.name != "head.w"} == listed

    expected = {}
    for name in listed.keys() - {link.name for link in table if link.unused}:
        stacked = re.sub(r"conformer/stacked_layers_\d+", "conformer.stacked_layers.block", name)
        expected[stacked] = listed[name] if stacked == name else (12, *listed[name])
    assert {name: each.shape for name, each in named_variables(abstract_module(GEMMA4, config)).items()} == expected


@pytest.mark.parametrize(("kind", "source"), [("image", WIDE), ("audio", CLIP)])
def test_a_towers_program_does_not_grow_with_its_depth(kind, source):
    config, arrays = tiny("gemma4").module.config, tiny("gemma4")._runner.prepare_media(kind, source).arrays

    def program(depth):
        audio = replace(config.audio, tower=replace(config.audio.tower, depth=depth))
        vision = replace(config.vision, tower=replace(config.vision.tower, depth=depth))
        module = abstract_module(GEMMA4, replace(config, vision=vision, audio=audio))
        return str(jax.make_jaxpr(lambda module: module.encode(kind, *arrays))(module))

    shallow, deep = program(2), program(9)
    assert re.sub(r"\d", "0", shallow) == re.sub(r"\d", "0", deep)
    assert "length=9" in deep
    assert re.search("remat|checkpoint", deep)


def test_empty_patch_slots_change_neither_features_nor_gradients():
    graph, parameters, rest = nnx.split(tiny("gemma4").module.vision_encoder, nnx.Param, ...)
    patches, positions = (array[:, :18] for array in tiny("gemma4")._runner.prepare_media("image", WIDE).arrays)

    def gradients(padding):
        widths = ((0, 0), (0, padding), (0, 0))
        padded = np.pad(patches, widths), np.pad(positions, widths, constant_values=-1)
        loss = jax.grad(lambda each: jnp.sin(nnx.merge(graph, each, rest)(*padded)[:, :2]).sum())
        return np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(jax.jit(loss)(parameters))])

    assert error(gradients(612), gradients(0)) < 1e-4


def test_ranges_are_per_layer_and_weight_decay_leaves_them_alone():
    module = nnx.clone(tiny("gemma4").module)
    before = {name: np.array(variable[...]) for name, variable in named(module, ClipRange).items()}
    assert len(set(before["vision_encoder.transformer.stacked_layers.block.mlp.linear.clip_input_max"])) == 3
    parameters, decay = nnx.state(module, nnx.Param), optax.add_decayed_weights(-0.5)
    nnx.update(
        module,
        jax.jit(lambda each: optax.apply_updates(each, decay.update(each, decay.init(each), each)[0]))(parameters),
    )
    assert error(module.final_norm.scale[...], tiny("gemma4").module.final_norm.scale[...]) == pytest.approx(0.5)
    chex.assert_trees_all_equal({name: each[...] for name, each in named(module, ClipRange).items()}, before)


def test_both_spellings_of_the_global_head_size():
    new = json.loads((FIXTURES / "gemma4/config.json").read_text())
    old = {key: value for key, value in new["text_config"].items() if key != "per_layer_config"}
    config = GEMMA4.read_config(Settings(new))
    assert config == GEMMA4.read_config(Settings({**new, "text_config": {**old, "global_head_dim": 24}}))
    assert [spec.head_dim for spec in config.decoder.attention] == [12, 24, 12, 24]


@pytest.mark.parametrize(("size", "tokens"), [((20, 20), 64), ((400, 100), 64), ((60, 900), 64)])
def test_the_token_budget(size, tokens):
    processor = tiny("gemma4")._runner.processor
    width, height = processor._size(Image.new("RGB", size), 70)
    assert (width % 12, height % 12, width * height // 144) == (0, 0, tokens)
    assert processor._size(Image.new("RGB", (9000, 10)), 70) == (70 * 12, 12)


def test_the_picture_budget_is_an_option(run, tmp_path):
    def tokens(*flags):
        model = ("--ckpt", FIXTURES / "gemma4", "--dtype", "float32")
        return run("embed", *model, "--image", SQUARE, "--out", tmp_path / "out.npy", "--json", *flags).json["shape"][0]

    assert tokens("--max-image-tokens", 4) == 4 < tokens() < tokens("--max-image-tokens", 81) == 81
    with pytest.raises(jaxmodels.InputError, match="1120"):
        jaxmodels.load(FIXTURES / "gemma4", max_image_tokens=5000)
    with pytest.raises(jaxmodels.InputError, match="every picture"):
        jaxmodels.load(FIXTURES / "gemma3n", max_image_tokens=1)
