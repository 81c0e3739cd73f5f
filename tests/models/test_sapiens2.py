"""Sapiens2 against transformers and MLX, in each of its layouts."""

import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.inputs.pictures.masks import mask_from_logits
from tests.support import (
    FIXTURES,
    LISTINGS,
    TALL,
    assert_same_weights,
    edit_json,
    error,
    needs_references,
    recorded,
    run_reference,
    tiny,
    weights,
)

MODEL, MLX = FIXTURES / "sapiens2", FIXTURES / "sapiens2_mlx"


def load(path, **options):
    return jaxmodels.load(path, dtype="float32", **options)


def logits(model, picture=TALL):
    return model._runner.segmentation_logits([model._runner.prepare_media("image", picture)])[0]


def test_logits_tokens_and_mask_match_transformers():
    expected = recorded("sapiens2")
    assert error(logits(tiny("sapiens2")), expected["logits"]) < 5e-5
    assert error(tiny("sapiens2").embed(image=TALL), expected["tokens"]) < 5e-5
    np.testing.assert_equal(mask_from_logits(expected["logits"], (17, 131)), expected["mask"])
    assert error(logits(tiny("sapiens2", "bfloat16")), expected["logits"]) < 0.06


def test_transformers_own_names():
    assert_same_weights(load(FIXTURES / "sapiens2_own_names"), tiny("sapiens2"))


@pytest.mark.parametrize("layout", ["early-8bit", "fused-4bit"])
def test_mlx_exports_match_mlx(layout):
    model, expected = load(MLX / layout), np.load(MLX / "expected.npz")
    assert error(model.embed(image=MLX / "picture.png"), expected[layout]) < 5e-5
    assert error(logits(model, MLX / "picture.png")[::3, ::3], expected[f"{layout}.logits"]) < 5e-5
    assert model.classes[22] == "Torso"


def test_the_listing_is_accounted_for(run):
    report = run("inspect", "--ckpt", LISTINGS / "sapiens2-0.4b-seg.mlx.tsv", "--json").json
    assert (report["format"], report["tensors"], report["parameters"]) == ("mlx", 712, 406_601_693 + 16)
    assert report["missing"] == report["unexpected"] == report["misshapen"] == []


@pytest.mark.parametrize("to", ["orbax", "safetensors", "mlx"])
def test_each_format_reads_back_equal_with_its_periods_and_preprocessing(run, tmp_path, to):
    assert run("convert", "--ckpt", MLX / "early-8bit", "--to", to, "--out", tmp_path / to).status == 0
    first, second = (load(each, quant="clamp") for each in (MLX / "early-8bit", tmp_path / to))
    assert_same_weights(first, second)
    np.testing.assert_equal(*(each._runner.prepare_media("image", TALL).arrays for each in (first, second)))
    assert open_checkpoint(tmp_path / to).stored.format == to


def test_quantising_for_mlx_packs_the_blocks_alone(run, tmp_path):
    flags = ("--to", "mlx", "--bits", 6, "--dtype", "float32", "--out", tmp_path / "mlx")
    run("convert", "--ckpt", MODEL, *flags).assert_refused("groups of 64")
    assert run("convert", "--ckpt", MODEL, *flags, "--group-size", 32).status == 0
    before, after = weights(tiny("sapiens2")), weights(load(tmp_path / "mlx", quant="clamp"))
    for name, values in before.items():
        assert 0 < error(after[name], values) < 0.03 if name.endswith(".w") else np.array_equal(after[name], values)


@pytest.mark.parametrize("prefix", ["", "backbone."])
def test_a_backbone_alone_embeds_and_converts_but_cannot_segment(run, copy_of, tmp_path, prefix):
    tensors = load_file((folder := copy_of("sapiens2")) / "model.safetensors")
    kept = {prefix + name.removeprefix("backbone."): each for name, each in tensors.items() if "head" not in name}
    save_file(kept, folder / "model.safetensors")
    assert error(load(folder).embed(image=TALL), recorded("sapiens2")["tokens"]) < 5e-5
    run("segment", "--ckpt", folder, "--image", TALL, "--out", tmp_path / "m.png").assert_refused("no head weights")
    assert run("convert", "--ckpt", folder, "--to", "safetensors", "--out", tmp_path / "out").status == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["architectures"] == ["Sapiens2Model"]


def test_key_heads_follow_the_shapes_and_not_transformers_default(copy_of):
    edit_json(
        (folder := copy_of("sapiens2")) / "config.json", lambda values: values.pop("num_key_value_heads_per_layer")
    )
    assert_same_weights(load(folder), tiny("sapiens2"))


def test_the_4k_model_and_other_mlx_modes_are_refused_by_name(run, copy_of):
    run("inspect", "--ckpt", "facebook/sapiens2-pretrain-1b-4k").assert_refused("4K", "not supported")
    folder = copy_of("sapiens2")
    edit_json(folder / "config.json", lambda values: values.update(quantization={"mode": "mxfp4"}))
    run("inspect", "--ckpt", folder).assert_refused("mxfp4", "affine")


def test_a_marker_comes_back_within_a_pixel(copy_of):
    settings = copy_of("sapiens2") / "preprocessor_config.json"
    edit_json(settings, lambda values: values.update(size={"height": 1024, "width": 768}))
    picture = np.zeros((517, 333), np.uint8)
    picture[400, 71] = 255
    seen = open_checkpoint(settings.parent).processor(["vision"]).image(Image.fromarray(picture)).arrays[0][0, ..., 0]
    mask = mask_from_logits(np.stack([np.full_like(seen, (seen.min() + seen.max()) / 2), seen], axis=-1), (333, 517))
    assert np.argwhere(mask).tolist() == [[400, 71]]


@needs_references
def test_mlx_reads_what_we_write(run, tmp_path):
    jobs = [{"mlx": tmp_path / str(bits), "out": tmp_path / f"{bits}.npz"} for bits in (2, 3, 4, 5, 6, 8)]
    for job in jobs:
        flags = ("--bits", job["mlx"].name, "--group-size", 32, "--dtype", "float32", "--out", job["mlx"])
        assert run("convert", "--ckpt", MODEL, "--to", "mlx", *flags).status == 0
    run_reference("sapiens2.py", jobs)
    for job in jobs:
        theirs, ours = np.load(job["out"]), open_checkpoint(job["mlx"]).tensors
        assert len(theirs) == 5 * 4
        assert max(error(ours[name].read(), theirs[name]) for name in theirs) < 1e-6
