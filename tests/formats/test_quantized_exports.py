import ml_dtypes
import numpy as np
import pytest

import jaxmodels
from jaxmodels.formats import safetensors
from jaxmodels.formats.quantized_exports import expanded
from jaxmodels.formats.tensor import LazyTensor, TensorSet
from jaxmodels.settings import Settings
from tests.support import FIXTURES, edit_json, edit_tensors, error, tiny, weights

RECORDED = safetensors.read_file(FIXTURES / "quantized_exports.safetensors").tensors
FOUR_BITS = {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}}}


def read(case, settings=FOUR_BITS, without=None):
    own = {name.partition("/")[2]: each for name, each in RECORDED.items() if name.startswith(f"{case}/m.")}
    own.pop(without, None)
    return expanded(TensorSet("safetensors", own), Settings(settings)).tensors


@pytest.mark.parametrize("case", sorted({name.partition("/")[0] for name in RECORDED}))
def test_a_weight_is_what_its_own_library_expands_it_to(case):
    tensors, want = read(case), RECORDED[f"{case}/expected"].read()
    assert [*tensors] == ["m.weight"]
    got = tensors["m.weight"].read()
    # compressed-tensors expands NVFP4 in bfloat16.
    assert error(got, want) < (1e-6 if want.dtype == np.float32 else 4e-3)
    np.testing.assert_array_equal(tensors["m.weight"].read_rows(13, 38), got[13:38])


def test_a_stated_block_may_overhang_the_weight():
    scales = RECORDED["transformers-fp8/m.weight_scale_inv"].read().repeat(20, axis=0).repeat(40, axis=1)[:64, :96]
    want = RECORDED["transformers-fp8/m.weight"].read().astype(np.float32) * scales
    np.testing.assert_array_equal(read("transformers-fp8", {"weight_block_size": [20, 40]})["m.weight"].read(), want)


@pytest.mark.parametrize(
    ("case", "settings", "without", "phrase"),
    [
        ("awq", {"version": "gemv"}, None, "`version`"),
        ("gptq-4", {"checkpoint_format": "marlin"}, None, "`checkpoint_format`"),
        ("gptq-4", {}, "m.qzeros", "lacks the tensor m.qzeros"),
        ("compressed-int4", {}, None, "`config_groups`"),
    ],
)
def test_an_unknown_layout_is_refused(case, settings, without, phrase):
    with pytest.raises(jaxmodels.InputError, match=phrase):
        read(case, settings, without)


def test_a_model_loads_with_its_experts_apart_and_in_fp8(copy_of, run, tmp_path, caplog):
    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.rpartition(".")
            for number, expert in enumerate(tensors.pop(name)):
                parts = (
                    {"down": expert}
                    if kind == "down_proj"
                    else dict(zip(("gate", "up"), np.split(expert, 2), strict=True))
                )
                for part, weight in parts.items():
                    module = f"{prefix}.{number}.{part}_proj"
                    tensors[f"{module}.weight"] = (weight.astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
                    tensors[f"{module}.weight_scale"], tensors[f"{module}.input_scale"] = np.float32([[1 / 64], [1]])

    edit_tensors(folder := copy_of("gemma4_moe"), quantize)
    edit_json(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "modelopt"}))
    got, want = weights(jaxmodels.load(folder, dtype="float32")), weights(tiny("gemma4_moe"))
    assert "Activations stay in float" in caplog.text
    assert all((0.01 < error(got[name], each) < 0.04) == (".experts." in name) for name, each in want.items())
    assert run("convert", "--ckpt", folder, "--to", "safetensors", "--out", tmp_path / "floats").status == 0
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()


AUTO_ROUND = safetensors.read_file(FIXTURES / "auto_round.safetensors").tensors


def read_auto_round(case, **changes):
    own = {name.partition("/")[2]: each for name, each in AUTO_ROUND.items() if name.startswith(f"{case}/m.")}
    settings = {"quant_method": "auto-round", "packing_format": case.partition("-")[0], "group_size": 128} | changes
    return expanded(TensorSet("safetensors", own), Settings(settings)).tensors["m.weight"].read()


@pytest.mark.parametrize("case", sorted({name.partition("/")[0] for name in AUTO_ROUND}))
def test_auto_rounds_short_last_group_and_its_two_kinds_of_zeros(case):
    assert error(read_auto_round(case), AUTO_ROUND[f"{case}/expected"].read()) < 1e-6


@pytest.mark.parametrize("change", [{"packing_format": "marlin"}, {"quant_method": "hqq"}, {"group_size": 32}], ids=str)
def test_settings_that_do_not_describe_the_tensors_are_refused(change):
    with pytest.raises(jaxmodels.InputError, match=next(iter(change))):
        read_auto_round("auto_round-4", **change)


def test_gemma_4s_experts_under_moe(copy_of):
    def part(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            prefix, _, kind = name.replace(".experts.", ".moe.experts.").rpartition(".")
            for number, expert in enumerate(tensors.pop(name)):
                names = kind.removesuffix("_proj").split("_")
                for half, weight in zip(names, np.split(expert, len(names)), strict=True):
                    tensors[f"{prefix}.{number}.{half}_proj.weight"] = weight

    edit_tensors(folder := copy_of("gemma4_moe"), part)
    np.testing.assert_equal(weights(jaxmodels.load(folder, dtype="float32")), weights(tiny("gemma4_moe")))


def test_experts_that_are_packed_together():
    """Each of two experts is the recorded weight, the second with twice its scales."""
    packed, scales = (RECORDED[f"compressed-int4/m.weight_{each}"].read() for each in ("packed", "scale"))
    stored = {"packed": np.stack([packed, packed]), "scale": np.stack([scales, 2 * scales])}
    tensors = {
        f"experts.gate_up_proj_{name}": LazyTensor(
            each.shape, each.dtype, "", lambda start, stop, each=each: each[start:stop]
        )
        for name, each in stored.items()
    }
    got = expanded(TensorSet("safetensors", tensors), Settings(FOUR_BITS)).tensors["experts.gate_up_proj"]
    want = RECORDED["compressed-int4/expected"].read()
    assert error(got.read(), np.stack([want, 2 * want])) < 1e-6
