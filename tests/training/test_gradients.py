"""Losses and gradients on 8 simulated devices against one device's."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.layers import backend
from jaxmodels.layers.projection import einsum
from jaxmodels.layers.projection.clip_ranges import Range
from jaxmodels.parallel.sharding import Devices
from tests.support import CLIP, error, folder_of
from tests.training.rig import TEXT_ROWS, Rig, assert_same_gradients, chat, in_small_chunks

MESH = "data=2,fsdp=2,tensor=2"
MODES = {
    "full": {},
    "lora": {"lora_rank": 2},
    "int8 lora": {"lora_rank": 2, "quant": "int8"},
    "int4 lora": {"lora_rank": 2, "quant": "int4"},
    "qat": {"quant": "fake"},
}
OBJECTIVES = {
    "dpo": {"objective": "dpo"},
    "grpo": {"objective": "grpo", "reward": "exact-match", "max_new_tokens": 4, "num_generations": 2},
    "distill": {"objective": "distill"},
}
QUICK = {("llama", "full"), ("llama", "int8 lora")}
MODES_OF = {
    "llama": ("full", "lora", "int8 lora"),  # A decoder has no ranges.
    "gemma4": ("full", "lora", "int8 lora", "qat"),
    "gemma3n": ("full", "lora", "int8 lora", "qat"),
    "gemma4_moe": ("full",),
    "gemma4_unified": ("int4 lora",),
    "qwen3_5_moe": ("full", "int8 lora"),
    "sapiens2": ("full",),
    "unitok": ("full",),
}
CASES = [
    pytest.param(family, mode, marks=() if (family, mode) in QUICK else pytest.mark.slow)
    for family, modes in MODES_OF.items()
    for mode in modes
]


# pmap runs one device's program and sums the gradients, so it differs little from one family to the next.
UNDER_PMAP = {*QUICK, ("gemma4", "lora"), ("unitok", "full")}


# Compiling the towers and the decoder takes most of the time. So a mode trains only where it differs from "full",
# but for Gemma 4's LoRA, which covers the adapters of towers.
TEXT_ONLY = {"rows": TEXT_ROWS, "train": "decoder"}
NARROWED = {
    ("gemma4", "int8 lora"): {"train": "decoder"},
    ("gemma3n", "lora"): TEXT_ONLY,
    ("gemma3n", "int8 lora"): TEXT_ONLY,
    ("gemma3n", "qat"): {"rows": [chat("This?", "A clip.", audio=[CLIP])], "train": "audio"},
    ("qwen3_5_moe", "int8 lora"): TEXT_ONLY,
}


def rig_of(family, mode):
    return Rig(family, **MODES[mode], **NARROWED.get((family, mode), {}))


@functools.cache
def on_one_device(family, mode):
    return rig_of(family, mode).gradients(Devices.choose("data=1", False, 8))


@pytest.fixture
def unrounded(monkeypatch):
    """Rounding an activation turns the last bit of a sum into a whole level, and deep models amplify that to several
    percent of a gradient. Without it, the int8 weights, the ranges and the backward passes are held to a tight limit.
    """
    clamp, constant = Range.clamp, jax.lax.stop_gradient

    def ramped(self, x):
        # Of ten million activations some lie on a bound to the last bit, where the true gradient jumps from 1 to 0.
        inside = jnp.clip(0.5 + 100 * jnp.minimum(x - self.low, self.high - x), 0, 1)
        return constant(clamp(self, x)) + constant(inside) * (x - constant(x))

    def widened(x, w, scales, inputs, weights):
        return backend.project(x, w.astype(x.dtype), inputs, weights) * scales

    monkeypatch.setattr(backend.project_scaled, "fun", widened)
    monkeypatch.setattr(Range, "level", lambda self, x: jnp.clip((x - self.low) / self.step, 0, 255))
    monkeypatch.setattr(Range, "clamp", ramped)
    monkeypatch.setattr(einsum, "_with_value", lambda floats, integers: floats)


@pytest.mark.parametrize(("family", "mode"), CASES)
def test_a_mesh_and_pmap_equal_one_device(request, family, mode):
    if family != "llama":  # Its two layers are shallow enough to be compared with their rounding.
        request.getfixturevalue("unrounded")
    for mesh, pmap in [(MESH, False), *[(None, True)] * ((family, mode) in UNDER_PMAP)]:
        got = rig_of(family, mode).gradients(Devices.choose(mesh, pmap, 8))
        assert_same_gradients(got, on_one_device(family, mode), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "dpo"), ("llama", "grpo"), ("llama", "distill"), ("qwen3_5", "dpo")],
)
def test_each_objective_on_a_mesh_and_under_pmap_equals_one_device(monkeypatch, family, name):
    in_small_chunks(monkeypatch)
    teacher = {"teacher": folder_of(family)} if name == "distill" else {}
    rig = Rig(family, lora_rank=2, sequence_length=144, **OBJECTIVES[name], **teacher)
    want = rig.gradients(Devices.choose("data=1", False, 8))
    assert_same_gradients(rig.gradients(Devices.choose(MESH, False, 4), accumulate=2), want, 1e-3)
    if family == "llama":
        assert_same_gradients(rig.gradients(Devices.choose(None, True, 8)), want, 1e-3)


def test_more_tensor_shards_than_key_heads():
    assert_same_gradients(
        Rig("llama").gradients(Devices.choose("tensor=8", False, 8)), on_one_device("llama", "full"), 1e-4
    )


@pytest.mark.parametrize(("mesh", "accumulate"), [("data=1", 4), ("fsdp=4", 1), ("fsdp=2", 2)])
def test_rows_of_1_5_50_and_0_targets_weigh_each_target_alike(mesh, accumulate):
    rig = Rig("llama", batch_size=4, sequence_length=64)
    rng, scored = np.random.default_rng(0), np.arange(64) < np.array([[1], [5], [50], [0]])
    tokens, targets = rng.integers(300, size=(2, 4, 64), dtype=np.int32)
    batch = rig.batch._replace(
        tokens=tokens, positions=np.indices((4, 64), np.int32)[1], targets=np.where(scored, targets, -1)
    ).with_target_places(56)
    got = rig.gradients(Devices.choose(mesh, False, 4), accumulate, batch)
    assert_same_gradients(got, rig.gradients(Devices.choose("data=1", False, 4), 1, batch), 1e-4)
    logprobs = np.asarray(jax.jit(lambda module: jax.nn.log_softmax(module(tokens)))(rig.module))
    assert error(got[0], -np.take_along_axis(logprobs, targets[..., None], -1)[scored].mean()) < 1e-5


def test_weights_and_moments_are_float32_and_sharded_under_bfloat16_compute():
    compiled = Rig("llama", dtype="bfloat16").compiled(Devices.choose(MESH, False, 8))
    state = compiled.first_state()
    arrays = [leaf for path, leaf in jax.tree.leaves_with_path(state) if "layer_0.mlp.linear.w" in str(path)]
    assert [(each.dtype, each.size // each.addressable_shards[0].data.size) for each in arrays] == [(np.float32, 4)] * 3
