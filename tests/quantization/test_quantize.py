import json

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from tests.support import CLIP, FIXTURES, SQUARE, TEXT_PROMPT, WIDE, edit_tensors, error, tiny, weights, write_rows

BLOCK = "vision_encoder.transformer.stacked_layers.block"


@pytest.fixture
def quantize(run, tmp_path):
    def quantize(source, *rows):
        data, out = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "int8"
        outcome = run("quantize", "--ckpt", source, "--data", data, "--out", out, "--dtype", "float32", "--json")
        assert json.loads((out / "quantization.json").read_text())["layers"] == outcome.json["layers"]
        return out, {layer.pop("layer"): layer for layer in outcome.json["layers"]}, outcome.err

    return quantize


def test_a_decoder_gets_int8_weights_and_no_ranges(quantize, run, tmp_path):
    held = {id(each): each for each in jax.live_arrays()}
    out, report, _ = quantize(FIXTURES / "llama", {"text": TEXT_PROMPT})
    assert not [each.shape for each in jax.live_arrays() if id(each) not in held and each.size > 1000]
    assert len(report) == 2 * 5 + 1
    assert all(layer["ranges"] == "none" and 0.001 < layer["error"] < 0.02 for layer in report.values())
    model = jaxmodels.load(out, dtype="float32")
    assert {name for name, each in weights(model).items() if each.dtype == np.int8} == {
        "embedder.input_embedding",
        *(f"{name}.w" for name in report),
    }
    rounded, exact = (each.generate(TEXT_PROMPT, max_new_tokens=1) for each in (model, tiny("llama")))
    assert 0 < error(rounded.logprobs, exact.logprobs) < 0.03
    run("convert", "--ckpt", out, "--to", "safetensors", "--out", tmp_path / "no").assert_refused("only Orbax")
    run("quantize", "--ckpt", out, "--data", tmp_path / "data.jsonl", "--out", tmp_path / "no").assert_refused(
        "already"
    )


def test_ranges_are_kept_and_only_infinite_bounds_are_calibrated(quantize, copy_of):
    bound = "model.vision_tower.encoder.layers.1.mlp.down_proj.input_max"
    edit_tensors(folder := copy_of("gemma4"), lambda tensors: tensors[bound].fill(np.inf))
    out, report, _ = quantize(folder, {"prompt": "Hi", "image": SQUARE, "audio": CLIP})
    before, after = weights(tiny("gemma4")), weights(jaxmodels.load(out, dtype="float32"))
    changed = {name: np.flatnonzero(after[name] != before[name]).tolist() for name in after if ".clip_" in name}
    assert {name: layers for name, layers in changed.items() if layers} == {f"{BLOCK}.mlp.linear.clip_input_max": [1]}
    assert np.isfinite(after[f"{BLOCK}.mlp.linear.clip_input_max"]).all()
    assert after["embedder.per_layer_embeddings"].dtype == np.int8
    assert report[f"{BLOCK}.mlp.linear[1]"]["ranges"] == "calibrated"
    layers = [report[f"{BLOCK}.attn.q_einsum[{layer}]"] for layer in range(3)]
    assert all(layer["ranges"] == "kept" and 0.01 < layer["clipped_input"] < 0.3 for layer in layers)
    assert len({layer["clipped_input"] for layer in layers}) == 3


@pytest.mark.slow
def test_a_tower_without_ranges_is_calibrated_if_the_data_has_its_medium(quantize):
    out, report, notices = quantize(FIXTURES / "gemma3n", {"audio": CLIP})
    assert "nothing for the vision tower" in notices
    model = jaxmodels.load(out, dtype="float32")
    for path, einsum in named(model.module, Einsum).items():
        assert einsum.has_finite_ranges == (einsum.range_mode == "int8") == path.startswith("audio_encoder")
    heard = [layer for name, layer in report.items() if name.startswith("audio_encoder")]
    assert len(heard) == 1 + 2 * 11
    assert all(layer["clipped_input"] == 0 and layer["error"] < 0.05 for layer in heard)
    assert error(model.embed(audio=CLIP), tiny("gemma3n").embed(audio=CLIP)) < 0.1


def test_the_three_modes_of_an_int8_checkpoint():
    modes = (None, "int8", "fake", "clamp")
    models = (
        jaxmodels.load(FIXTURES / "format_1/int8", dtype="float32", quant=mode, parts=["vision"]) for mode in modes
    )
    default, int8, fake, clamp = (model.embed(image=WIDE) for model in models)
    np.testing.assert_array_equal(default, int8)
    # One value that falls on the other side of a level's edge moves those after it, so the modes drift a little.
    assert error(int8, fake) < error(int8, clamp) < 0.05
    assert error(clamp, tiny("gemma4").embed(image=WIDE)) < 0.05


def test_fake_quantisation_of_a_float_tower_computes_what_int8_will():
    def features(quant):
        runner = jaxmodels.load("gemma4-nano", dtype="float32", quant=quant, parts=["vision"])._runner
        arrays = runner.prepare_media("image", SQUARE).arrays
        return jax.jit(lambda tower: tower(*arrays))(runner.module.vision_encoder)

    assert error(features("fake"), features("int8")) < 1e-5


def test_fake_quantisation_without_ranges_says_that_it_does_nothing(run):
    outcome = run(
        "generate",
        "--ckpt",
        FIXTURES / "llama",
        "--quant",
        "fake",
        "--dtype",
        "float32",
        "--prompt",
        "Hi",
        "--max-new-tokens",
        1,
    )
    assert "no clip ranges" in outcome.err
