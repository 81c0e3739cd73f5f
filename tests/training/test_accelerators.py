"""Generation and training, lowered for TPU and CUDA. None of it runs on one."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxmodels.inference import passes
from jaxmodels.inference.compilation import FlatModule
from jaxmodels.inference.session import DecodeSession, RowRequest
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from tests.support import tiny
from tests.training.rig import released_step


def exported(function, *arguments):
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    return jax.export.export(flat, platforms=["tpu", "cuda"])(leaves)


@pytest.mark.parametrize("family", ["gemma4", "gemma3n"])
def test_generation_lowers_for_accelerators(family):
    module = tiny(family, "bfloat16").module
    session = DecodeSession(module, 2)
    session.capacity = 256
    rows, shared = session.decode_inputs({0: RowRequest(5, 8, GenerationSettings())}), np.ones(1, np.int32)
    steps = exported(passes.decode.jitted.__wrapped__, FlatModule.of(module), module.empty_cache(2, 256), rows, shared)
    assert [each.shape for each in steps.out_avals[:2]] == [(2, 32), (2, 32)]


@pytest.mark.parametrize(
    ("name", "remat", "settings", "has_float32_matmuls"),
    [
        ("gemma4", "matmuls", {"lora_rank": 16, "train": "all"}, False),
        ("gemma3n", "full", {}, False),
        ("gemma4-26b-a4b", "full", {"lora_rank": 16}, True),  # The router is float32.
        ("qwen3.5-0.8b", "none", {"lora_rank": 16, "objective": "dpo"}, False),  # The delta rule's are of like arrays.
        ("sapiens2", "none", {"train": "all"}, False),
        ("unitok", "full", {}, True),  # The search of the codebooks is float32.
    ],
)
def test_a_released_sizes_whole_step_lowers_for_tpu(monkeypatch, name, remat, settings, has_float32_matmuls):
    monkeypatch.setattr(ExecutionOptions, "platform", "tpu")
    step = released_step(name, Devices.choose("fsdp=2,tensor=2", False, 2), batch_size=2, **settings)
    row, _ = step.objective.largest_row({"image": 1, "audio": 1}, 0.25)
    traced = step.trace(row, replace(ExecutionOptions.for_device(jax.devices()[0], 16 << 30), remat=remat))
    program = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in program
    operands = re.findall(r"stablehlo\.dot_general.* : \(tensor<(\w+)>, tensor<(\w+)>\)", program)
    # Splash's backward pass writes a sum over each head as a product of two like arrays.
    dtypes = {operand.rpartition("x")[2] for pair in operands if len(set(pair)) == 2 for operand in pair}
    assert dtypes == ({"bf16", "f32"} if has_float32_matmuls else {"bf16"})
