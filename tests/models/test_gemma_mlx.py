"""Both Gemmas in the folders that mlx-vlm and mlx-lm write, as `tests/fixtures/record_gemma_mlx.py` has seen them."""

import shutil
import zlib

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxmodels
from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.checkpoint.read.variables import FLOAT32, stored_variables
from jaxmodels.checkpoint.write.save import stored_tensors, table_for
from jaxmodels.formats import mlx
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor
from tests.fixtures.seeded import seeded
from tests.models.test_parity import TOLERANCE
from tests.support import CLIP, FIXTURES, WIDE, edit_tensors, error, recorded

RECORDED = recorded("gemma_mlx")
CASES = {
    "gemma3n.vlm": ["decoder", "vision", "audio"],
    "gemma3n.lm": ["decoder"],
    "gemma4.vlm": ["decoder", "vision", "audio"],
    "gemma4.lm": ["decoder"],
    "gemma4_moe.vlm": ["decoder", "vision"],
    "gemma4_moe_text.lm": ["decoder"],
    "gemma4_moe_text.vlm": ["decoder"],
    "gemma4_unified.vlm": ["decoder", "vision", "audio"],
}


def source_variables(checkpoint):
    """The variables of the model that the tool was given, which had transformers' names."""

    def lazy(link):
        values = np.atleast_1d(seeded(link.name, link.stored_shape).astype(BFLOAT16))
        return LazyTensor(link.stored_shape, BFLOAT16, link.name, lambda start, stop: values[start:stop])

    table = table_for(checkpoint, "safetensors")
    return stored_variables(table, {link.name: lazy(link) for link in table})


def mlx_folder(case, folder):
    """Makes the tool's folder again by running our table backwards, and checks that every byte is the tool's."""
    folder.mkdir()
    for name in ("config.json", "processor_config.json", "tsv"):
        if f"{case}.{name}" in RECORDED:
            (folder / name).write_bytes(RECORDED[f"{case}.{name}"].item())
    shutil.copy(FIXTURES / case.split(".")[0].removesuffix("_text") / "tokenizer.json", folder)
    listed = open_checkpoint((folder / "tsv").rename(folder / "model.safetensors.tsv"))
    listed.check()
    shapes = {name: each.shape for name, each in listed.stored.tensors.items()}
    tensors = stored_tensors(listed.present, source_variables(listed), None, lambda size: None)
    for name, weight in list(tensors.items()):
        if (scales := mlx.companions(name)[0]) in shapes:
            inputs = weight.shape[-1]
            tensors |= mlx.packed(name, weight, 32 * shapes[name][-1] // inputs, inputs // shapes[scales][-1])
    arrays = {name: np.array(each.read(), order="C").reshape(shapes[name]) for name, each in tensors.items()}
    rows = (line.split("\t") for line in RECORDED[f"{case}.tsv"].item().decode().splitlines()[1:])
    assert {name: zlib.crc32(each.tobytes()) for name, each in arrays.items()} == {row[0]: int(row[3]) for row in rows}
    save_file(arrays, folder / "model.safetensors", {"format": "mlx"})
    return folder


@pytest.mark.parametrize("case", CASES)
def test_every_variable_is_that_of_the_model_which_the_tool_was_given(tmp_path, case):
    checkpoint = open_checkpoint(mlx_folder(case, tmp_path / "mlx"))
    # Nothing tells mlx-lm's Gemma 3n from transformers' but its packed weights.
    assert checkpoint.stored.format == ("safetensors" if case == "gemma3n.lm" else "mlx")
    assert checkpoint.parts == CASES[case]
    source = source_variables(checkpoint)
    for name, variable in checkpoint.variables(checkpoint.parts).items():
        is_packed = any(checkpoint.stored.tensors[link.name].dtype == "uint32" for link in variable.links)
        assert error(variable.read(FLOAT32), source[name].read(FLOAT32)) <= (0.2 if is_packed else 0), name


@pytest.mark.parametrize("case", ["gemma3n.vlm", "gemma4.vlm", "gemma4_moe.vlm"])
def test_the_logits_of_a_quantised_folder_are_those_of_mlx(tmp_path, case):
    module = jaxmodels.load(mlx_folder(case, tmp_path / "mlx"), dtype="float32").module
    logits = jax.jit(lambda module, ids: module(ids))(module, RECORDED["token_ids"])
    assert error(logits[0, -2:], RECORDED[f"{case}.logits"]) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma3n", "gemma4", "gemma4_unified"])
def test_the_processor_file_that_mlx_vlm_rewrites_means_the_same(tmp_path, family):
    checkpoints = map(open_checkpoint, (mlx_folder(f"{family}.vlm", tmp_path / "mlx"), FIXTURES / family))
    got, want = (each.processor(each.parts) for each in checkpoints)
    np.testing.assert_equal(got.image(WIDE).arrays, want.image(WIDE).arrays)
    np.testing.assert_equal(got.audio(CLIP).arrays, want.audio(CLIP).arrays)


def test_the_first_gemma3n_folders_have_a_copy_of_the_head_and_no_bias_in_the_stem(tmp_path):
    def as_in_2025(tensors):
        del tensors["vision_tower.timm_model.conv_stem.conv.bias"]
        for piece in ("weight", "scales", "biases"):
            tensors[f"language_model.lm_head.{piece}"] = tensors[f"language_model.model.embed_tokens.{piece}"]

    edit_tensors(folder := mlx_folder("gemma3n.vlm", tmp_path / "mlx"), as_in_2025)
    open_checkpoint(folder).check()


def test_a_kernel_with_mlx_names_and_the_layout_of_pytorch_is_refused(run, tmp_path):
    name = "audio_tower.subsample_conv_projection.layer1.conv.weight"
    folder = mlx_folder("gemma4.vlm", tmp_path / "mlx")
    edit_tensors(folder, lambda tensors: tensors.update({name: np.moveaxis(tensors[name], -1, 1).copy()}))
    run("generate", "--ckpt", folder, "--prompt", "Hi").assert_refused(name, "has shape")
