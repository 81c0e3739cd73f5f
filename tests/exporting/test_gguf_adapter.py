"""An adapter in GGUF gives its run's model, on a GGUF file of the base."""

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.formats import read_tensors
from tests.checkpoint.llama_cpp import AWKWARD_TEXT, last_logits, needs_llama_cpp
from tests.checkpoint.test_gguf import wider_model
from tests.checkpoint.test_gguf_gemma4 import wider_model as wider_gemma4
from tests.checkpoint.test_gguf_qwen3_5 import wider as wider_qwen
from tests.support import FIXTURES, error, swept

# Every default target that llama.cpp adapts.
GEMMA_TARGETS = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj,per_layer_input_gate,per_layer_projection"
TARGETS = {"gemma4": GEMMA_TARGETS, "gemma3n": f"{GEMMA_TARGETS},linear_left,linear_right"}


def as_gguf(source, out):
    return jaxmodels.export(source, to="gguf", dtype="float32", out=out) / "model.gguf"


def wider(family, folder):
    if family.startswith("qwen"):
        return wider_qwen(family, folder)
    return wider_gemma4(family, folder) if family.startswith("gemma4") else wider_model(family, folder)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_factors_multiply_out_to_the_change_in_each_of_the_files_tensors(shaken, tmp_path, family):
    """These two reorder rows, and Qwen3.5 columns too."""
    folder = shaken(FIXTURES / family)
    before = read_tensors(as_gguf(FIXTURES / family, tmp_path / "before"))
    after = read_tensors(as_gguf(folder, tmp_path / "after"))
    adapter = read_tensors(jaxmodels.export(folder, to="gguf-lora", out=tmp_path / "adapter.gguf"))
    changes = {name: after.tensors[name].read() - tensor.read() for name, tensor in before.tensors.items()}
    changed = [name for name, change in changes.items() if change.any()]
    assert adapter.tensors.keys() == {f"{name}.lora_{side}" for name in changed for side in "ab"}
    for name in changed:
        a, b = (adapter.tensors[f"{name}.lora_{side}"].read() for side in "ab")
        assert error(b @ a * adapter.metadata["adapter.lora.alpha"] / len(a), changes[name]) < 1e-4, name


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"lora_rank": 0, "lora_alpha": None}, "no LoRA adapters"),
        ("llama", {"add_tokens": ["<new>"]}, "embedder.input_embedding"),
        ("llama", {"ship": "q8_0"}, "would leave that rounding out"),
        ("llama", {"quant": "int4"}, "--quant clamp"),
        ("qwen3_5_moe", {"lora_targets": "experts"}, "experts"),
        ("gemma4", {}, "per_layer_model_projection, to which llama.cpp applies no adapter"),
    ],
)
def test_what_llama_cpp_would_lose_is_refused(shaken, run, tmp_path, family, settings, cause):
    folder = shaken(FIXTURES / family, **settings)
    run("export", "--ckpt", folder, "--to", "gguf-lora", "--out", tmp_path / "out").assert_refused(cause)
    assert not (tmp_path / "out").exists()


@needs_llama_cpp
@pytest.mark.parametrize(
    "family", swept(["llama", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe", "gemma3n"], but=["llama"])
)
def test_llama_cpp_gives_the_runs_logits(shaken, tmp_path, family):
    base = wider(family, tmp_path / "base")
    folder = shaken(base, lora_targets=TARGETS.get(family, ()))
    model = jaxmodels.load(folder, dtype="float32", parts=["decoder"])
    ours = jax.jit(type(model.module).__call__)(model.module, np.array([model.tokenizer.encode(AWKWARD_TEXT)]))[0, -1]
    file = as_gguf(base, tmp_path / "gguf")
    adapter = jaxmodels.export(folder, to="gguf-lora", out=tmp_path / "adapter") / "adapter.gguf"
    # Its GELU is looked up in a table of float16 values.
    tolerance = {"gemma4": 2e-3, "gemma3n": 5e-3}.get(family.removesuffix("_moe"), 1e-5)
    assert error(last_logits(file, tmp_path, "--lora", adapter), ours) < tolerance
    assert error(last_logits(file, tmp_path), ours) > 0.05
