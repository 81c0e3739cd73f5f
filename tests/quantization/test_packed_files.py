"""The quantised weights of GGUF and MLX files stay packed, and keep their exact values."""

import logging
import statistics

import gguf
import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.grouped import grouped_weight
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, StoredVariable
from jaxmodels.formats import read_tensors
from jaxmodels.formats.gguf_blocks import DECODERS
from jaxmodels.layers.projection.weight_types import GroupedInt8Weight, Int4Weight
from jaxmodels.models.tables.links import link
from tests.checkpoint.test_gguf import wider_model
from tests.support import FIXTURES, error, weights
from tests.training.rig import TEXT_ROWS

IDS = np.arange(5, 17)[None]


def random_blocks(file, **types):
    """Writes tensors [8, 512] of random bytes, in the gguf library's own way. No float16 among them is infinite."""
    writer, rng = gguf.GGUFWriter(file, "llama"), np.random.default_rng(0)
    for name, kind in types.items():
        kind = gguf.GGMLQuantizationType[kind]
        blocks = rng.integers(0, 256, gguf.quant_shape_to_byte_shape((8, 512), kind), np.uint8)
        if kind.name in DECODERS:
            fields = blocks.view(DECODERS[kind.name].fields)
            for factor in {"d", "m"} & {*fields.dtype.names}:
                fields[factor] = rng.normal(0, 0.01, fields[factor].shape)
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return read_tensors(file).tensors


def read(sources):
    return type(sources)(*(each.read(each.dtype) for each in sources))


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("shape", "layout"), [((2, 512, 4), "NDH -> (NH)D"), ((8, 64, 8), "NHD -> D(NH)")])
def test_each_block_type_gives_the_values_of_the_gguf_library(tmp_path, kind, shape, layout):
    floats = StoredVariable(link("w", shape, "a", layout), random_blocks(tmp_path / "a.gguf", a=kind))
    sources = grouped_weight(floats, 1)
    assert type(sources) is (Int4Weight if kind in ("Q4_0", "Q4_1", "Q4_K") else GroupedInt8Weight)
    np.testing.assert_array_equal(read(sources).dequantize(), floats.read(FLOAT32))
    for each in sources:
        region = tuple(slice(size // 2, size) for size in each.shape)
        np.testing.assert_array_equal(each.read(each.dtype, region), each.read(each.dtype)[region])


@pytest.mark.parametrize("kinds", [("Q4_K", "Q6_K"), ("Q4_0", "Q4_K"), ("Q8_0", "Q5_1")])
def test_fused_tensors_of_two_types_and_rearranged_rows_stay_exact(tmp_path, kinds):
    tensors = random_blocks(tmp_path / "a.gguf", keys=kinds[0], values=kinds[1])
    tensors["keys"] = tensors["keys"].reshaped((64, 64)).with_rows(np.arange(64)[::-1]).reshaped((8, 512))
    floats = StoredVariable(link("w", (2, 512, 8), ["keys", "values"], "DH -> HD"), tensors)
    np.testing.assert_array_equal(read(grouped_weight(floats, 1)).dequantize(), floats.read(FLOAT32))


@pytest.mark.parametrize(
    ("kind", "shape", "layout", "axis"),
    [("IQ2_XXS", (8, 512), "", 1), ("Q4_0", (8, 512), "", 0), ("Q4_0", (64, 8, 8), "NHD -> D(NH)", 1)],
    ids=["a codebook", "groups of outputs", "groups that span heads"],
)
def test_what_has_no_exact_form_is_not_packed(tmp_path, kind, shape, layout, axis):
    tensors = random_blocks(tmp_path / "a.gguf", a=kind)
    assert grouped_weight(StoredVariable(link("w", shape, "a", layout), tensors), axis) is None


def test_a_tensor_whose_values_are_changed_is_no_longer_packed(tmp_path):
    changed = random_blocks(tmp_path / "a.gguf", a="Q4_0")["a"].mapped(np.negative, FLOAT32)
    tensors = {"a": changed.with_rows(np.arange(8)).reshaped((8, 512))}
    assert grouped_weight(StoredVariable(link("w", (8, 512), "a"), tensors), 1) is None


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    floats = wider_model("llama", folder / "floats")
    return jaxmodels.export(floats, to="gguf", type="Q4_0", out=folder / "model.gguf", gap_tokens=0)


def logits(model):
    return jax.jit(lambda module: module(IDS))(model.module)


def size(model):
    return sum(each.nbytes for each in weights(model).values())


def test_a_gguf_file_gives_the_logits_of_its_floats_in_less_memory(file, caplog):
    caplog.set_level(logging.INFO, "jaxmodels")
    packed = jaxmodels.load(file, dtype="float32")
    assert "stay packed" in caplog.text and "memory of floats" not in caplog.text
    floats = jaxmodels.load(file, dtype="float32", quant="clamp")
    assert "memory of floats" in caplog.text
    assert size(packed) < 1.15 * file.stat().st_size
    assert error(logits(packed), logits(floats)) < 1e-6


def test_the_activations_have_the_compute_dtype_and_not_that_of_the_scales(file):
    module = jaxmodels.load(file, dtype="bfloat16").module
    assert jax.eval_shape(lambda: module.hidden_states(IDS, IDS, None, None)).hidden.dtype == "bfloat16"


def test_rounding_on_loading_keeps_what_is_narrow_enough(file):
    packed, four, eight = (weights(jaxmodels.load(file, quant=quant)) for quant in (None, "int4", "int8"))
    np.testing.assert_array_equal(four["layer_0.mlp.linear.w"], packed["layer_0.mlp.linear.w"])
    assert eight["layer_0.mlp.linear.w"].dtype == np.int8
    assert four["embedder.input_embedding_scale"].shape == (512, 1)


@pytest.mark.slow
def test_lora_trains_on_the_packed_weights_and_a_full_run_on_floats(file, tmp_path):
    settings = {"data": TEXT_ROWS[:2], "steps": 2, "dtype": "float32", "batch_size": 2, "learning_rate": 1e-3}
    lora = jaxmodels.finetune(file, out=tmp_path / "lora", lora_rank=2, mesh="fsdp=2,tensor=2", **settings).losses
    full = jaxmodels.finetune(file, out=tmp_path / "full", mesh="data=1", **settings).losses
    assert lora[0] == pytest.approx(full[0], rel=1e-5) and lora[1] < lora[0]
    held = [
        weights(jaxmodels.load(tmp_path / run, dtype="float32"))["layer_0.mlp.linear.w"] for run in ("lora", "full")
    ]
    assert [each.dtype for each in held] == [np.uint8, np.float32]
    jaxmodels.export(tmp_path / "lora", to="safetensors", out=tmp_path / "merged", gap_tokens=0)
    base, run, merged = (
        logits(jaxmodels.load(each, dtype="float32")) for each in (file, tmp_path / "lora", tmp_path / "merged")
    )
    assert error(merged, run) < 1e-5 < error(base, run)


@pytest.mark.parametrize(("name", "usual"), [("fused-4bit", Int4Weight), ("early-8bit", GroupedInt8Weight)])
def test_the_files_that_mlx_wrote_stay_packed_and_exact(name, usual):
    folder = FIXTURES / "sapiens2_mlx" / name
    held, floats = weights(jaxmodels.load(folder)), open_checkpoint(folder).variables(["vision"])
    packed = [each for each in floats if f"{each}_offset" in held]
    kinds = [GroupedInt8Weight if held[each].shape == floats[each].shape else Int4Weight for each in packed]
    assert len(packed) >= 4 and usual is statistics.mode(kinds)
    for each, kind in zip(packed, kinds, strict=True):
        weight = kind(held[each], held[f"{each}_scale"], held[f"{each}_offset"])
        np.testing.assert_array_equal(weight.dequantize(), floats[each].read(FLOAT32))
