import numpy as np
import pytest

from jaxmodels.checkpoint.read.opening import open_checkpoint
from jaxmodels.verification.compare import Comparison
from jaxmodels.verification.verify import report_on
from tests.checkpoint.test_gguf import LLAMA3_ROPE
from tests.support import FIXTURES, REFERENCE_PYTHON, edit_json, edit_tensors, needs_references, swept, traced


@pytest.mark.parametrize(
    ("family", "part", "layer", "tensor"),
    [
        ("llama", "decoder", "model.layers.1", "mlp.down_proj.weight"),
        ("gemma4", "vision", "model.vision_tower.encoder.layers.1", "post_feedforward_layernorm.weight"),
    ],
)
def test_the_first_layer_that_diverges_is_named(copy_of, family, part, layer, tensor):
    edit_tensors(folder := copy_of(family), lambda tensors: tensors[f"{layer}.{tensor}"].__imul__(1.05))
    report = report_on(open_checkpoint(folder), [part], np.dtype("float32"), traced(family))
    assert report.parts[part].first_divergence(1e-4) == layer


@pytest.mark.parametrize(
    ("errors", "first"),
    [
        ([2e-6 * 2**layer for layer in range(12)], None),
        ([2e-6 * 2**layer for layer in range(15)], "13"),
        ([2e-6, 3e-6, 2e-4, 3e-4], "2"),
        ([2e-4, 3e-4], "0"),
        ([1e-7, 5e-5], None),
        ([1e-7, float("nan")], "1"),
    ],
)
def test_an_error_may_creep_up_but_not_jump(errors, first):
    comparison = Comparison(errors[-1], {str(layer): each for layer, each in enumerate(errors)})
    assert comparison.first_divergence(1e-2, 1e-4) == first


def test_what_cannot_be_verified(run, tmp_path):
    run("verify", "--ckpt", "unitok-nano").assert_refused("transformers has no unitok")
    run("verify", "--ckpt", FIXTURES / "format_1/int8").assert_refused("int8")
    run("verify", "--ckpt", FIXTURES / "llama", "--parts", "vision").assert_refused("no vision weights")
    run("verify", "--ckpt", FIXTURES / "llama", "--reference-python", tmp_path / "none").assert_refused(
        "`verify` extra"
    )


@needs_references
def test_a_llama3_gguf_against_transformers_itself(run, copy_of, tmp_path):
    edit_json((folder := copy_of("llama")) / "config.json", lambda config: config.update(rope_parameters=LLAMA3_ROPE))
    run("convert", "--ckpt", folder, "--to", "gguf", "--out", tmp_path / "model.gguf")
    flags = ("verify", "--ckpt", tmp_path / "model.gguf", "--reference-python", REFERENCE_PYTHON, "--json")
    report = run(*flags).json
    assert report["same_prompt"] and report["parts"]["decoder"]["error"] < 5e-5


@needs_references
def test_a_difference_exits_with_1(run):
    outcome = run("verify", "--ckpt", FIXTURES / "qwen3_5", "--reference-python", REFERENCE_PYTHON, "--tolerance", 1e-9)
    assert outcome.status == 1
    assert "model.language_model.layers.0" in outcome.out and "model.visual.blocks.0" in outcome.out


@needs_references
@pytest.mark.parametrize("name", swept(["gemma3n-nano", "gemma4-nano"], but=["gemma4-nano"]))
def test_the_bundled_gemmas_agree(run, name):
    report = run("verify", "--ckpt", name, "--reference-python", REFERENCE_PYTHON, "--json").json
    assert report["agrees"] and list(report["parts"]) == ["decoder", "vision", "audio"]
