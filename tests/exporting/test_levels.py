"""A GGUF export keeps the levels that its weights have, or chooses them by the inputs' importance."""

import gguf
import numpy as np
import pytest

import jaxmodels
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.checkpoint.write.export import export_as
from jaxmodels.checkpoint.write.merge import merged_variables
from jaxmodels.checkpoint.write.save import save
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.exporting.gap import measure_gap
from jaxmodels.exporting.samples import Sample
from jaxmodels.formats import gguf_blocks, mlx, read_tensors, safetensors
from jaxmodels.formats.gguf import BLOCK_TYPES
from jaxmodels.layers.projection.quantizable import quantizable_weights
from jaxmodels.layers.projection.weight_types import Int4Weight
from tests.checkpoint.llama_cpp import llama_cpp, needs_llama_cpp
from tests.checkpoint.test_gguf_gemma4 import wider_model as wider_gemma4
from tests.checkpoint.test_gguf_qwen3_5 import wider as wider_qwen
from tests.support import edit_json, error
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS


def export(source, out, kind, **options):
    return jaxmodels.export(source, to="gguf", type=kind, out=out, gap_tokens=0, **options)


def values(source):
    variables = merged_variables(open_checkpoint(source))
    return {name: each.read(FLOAT32) for name, each in variables.items() if name.startswith(("layer", "embedder.in"))}


def stored_bytes(file):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_are_encoded_as_the_gguf_library_does(kind):
    floats = np.random.default_rng(0).normal(size=(64, 32)).astype(np.float32)
    floats[0] = 0
    theirs = gguf_blocks.quantize(floats, kind)
    decoder = gguf_blocks.DECODERS[kind]
    blocks = theirs.view(decoder.fields).ravel()
    ours = gguf_blocks.encode(gguf_blocks.dequantize(theirs, kind), kind, decoder.scale(blocks), decoder.offset(blocks))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("kind", ["q4_0", "q4_1"])
def test_a_files_own_levels_are_written_again_bit_for_bit(wide, tmp_path, caplog, kind):
    importance = {name: np.ones((1,) * each.ndim, "f") for name, each in values(wide).items()}
    export_as(
        lambda: open_checkpoint(wide), "gguf", first := tmp_path / "a.gguf", None, kind, None, lambda _: importance
    )
    assert stored_bytes(export(first, tmp_path / "b.gguf", kind)) == stored_bytes(first)
    for wider in ("q4_1", "q5_0", "q5_1", "q8_0") if kind == "q4_0" else ("q5_1",):
        np.testing.assert_equal(values(export(first, tmp_path / f"{wider}.gguf", wider)), values(first))
    assert "rounds them again" not in caplog.text
    if kind == "q4_0":  # Plain rounding would not find these fitted levels again.
        floats = jaxmodels.export(first, to="gguf", out=tmp_path / "floats.gguf")
        assert stored_bytes(export(floats, tmp_path / "c.gguf", kind)) != stored_bytes(first)


@pytest.mark.parametrize(("quant", "kind"), [("int4", "q4_1"), ("int8", "q8_0")])
def test_our_own_packed_weights_keep_their_values(wide, tmp_path, caplog, quant, kind):
    model = open_checkpoint(wide)
    save(model, module_and_sources(model, model.parts, quant)[1], "orbax", packed := tmp_path / "packed")
    np.testing.assert_equal(values(export(packed, tmp_path / "same.gguf", kind)), values(packed))
    assert "rounds them again" not in caplog.text
    export(packed, tmp_path / "other.gguf", "q4_0")
    assert "rounds them again in blk.0" in caplog.text


def test_mlx_weights_keep_their_values(tmp_path):
    folder = wider_gemma4("gemma4", tmp_path / "mlx")
    tensors = {name: each.mapped(np.copy, np.dtype("float16")) for name, each in read_tensors(folder).tensors.items()}
    for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
        tensors |= mlx.packed(name, tensors.pop(name), *mlx.Quantization(bits=4, group_size=64))
    safetensors.write_shards(tmp_path / "packed", tensors, writer="mlx")
    (tmp_path / "packed/model.safetensors").replace(folder / "model.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(quantization={"bits": 4, "group_size": 64}))
    found, wanted = values(export(folder, tmp_path / "out", "q4_1")), values(folder)
    for name in ("layer_0.mlp.gating_einsum.w", "layer_0.attn.q_einsum.w", "layer_0.attn.attn_vec_einsum.w"):
        np.testing.assert_array_equal(found[name], wanted[name])


@needs_llama_cpp
def test_q4_k_keeps_its_levels_in_q4_1(wide, tmp_path):
    """Its scales are products, which float16 holds to 11 bits."""
    llama_cpp("quantize", "--pure", export(wide, tmp_path / "f16.gguf", "f16"), packed := tmp_path / "k.gguf", "Q4_K")
    found, wanted = values(export(packed, tmp_path / "out.gguf", "q4_1")), values(packed)
    assert max(error(found[name], wanted[name]) for name in wanted if name.endswith(".w")) < 2e-3


def test_importance_follows_its_weight_into_the_file(tmp_path):
    """Qwen3.5 splits its experts' tensors, and reorders both rows and columns."""
    source = wider_qwen("qwen3_5_moe", tmp_path / "source")
    module, _ = module_and_sources(open_checkpoint(source), ["decoder"])
    rng, floats = np.random.default_rng(0), values(source)
    axes = {
        path: owner.input_axes()[name]
        for path, owner, name in quantizable_weights(module)
        if path.startswith("layer_0")
        and owner.usable_type(name, Int4Weight) is Int4Weight
        and "shared_gate" not in path
    }
    importance = {name: rng.lognormal(0, 2, floats[name].shape).astype("f") for name in axes}
    export_as(lambda: open_checkpoint(source), "gguf", tmp_path / "out", None, "q4_1", None, lambda _: importance)
    found = values(tmp_path / "out")
    assert len(axes) >= 8
    for name in axes:
        wanted = Int4Weight.quantize(floats[name], axes[name], importance[name]).dequantize()
        # Sums along another axis differ in their last bit, which now and then moves a scale.
        assert np.mean(abs(found[name] - wanted) < 1e-6) > 0.995, name


@pytest.mark.parametrize("kind", ["q4_0", "q4_1"])
def test_data_chooses_levels_that_lose_less_and_is_not_what_the_gap_is_measured_on(wide, tmp_path, kind):
    fitted = jaxmodels.export(wide, to="gguf", type=kind, out=tmp_path / "fitted", data=TEXT_ROWS)
    plain = jaxmodels.export(wide, to="gguf", type=kind, out=tmp_path / "plain", gap_tokens=0)
    held_out = jaxmodels.export(wide, to="gguf", type="q8_0", out=tmp_path / "q8", data=TEXT_ROWS[1::4]).gap
    assert fitted.gap["data"] == "held-out rows of the given data"
    assert fitted.gap["source_perplexity"] == pytest.approx(held_out["source_perplexity"], rel=1e-5)
    sample = Sample.given(TEXT_ROWS[1::4], DataOptions())
    assert fitted.gap["kl"] < measure_gap(open_checkpoint(wide), open_checkpoint(plain), sample, 2048).kl
    assert "levels chosen by the inputs' importance" in (fitted / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("make", [lambda to: wider_gemma4("gemma4_moe", to), lambda to: wider_qwen("qwen3_5_moe", to)])
def test_models_with_experts_and_pictures_are_weighed_and_measured(tmp_path, make):
    source = make(tmp_path / "source")
    rows = [MEDIA_ROWS[1], MEDIA_ROWS[1], *TEXT_ROWS[:2]]
    fitted = jaxmodels.export(source, to="gguf", type="q4_0", out=tmp_path / "fitted", data=rows)
    assert 0 < fitted.gap["kl"] < 1
    found, plain = values(fitted), values(export(source, tmp_path / "plain", "q4_0"))
    experts = next(name for name in found if "experts.gating" in name)
    assert not np.array_equal(found[experts], plain[experts])
