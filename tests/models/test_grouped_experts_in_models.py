"""Whole models whose experts run as an accelerator's do, against the CPU's loop and the recordings."""

import functools
from dataclasses import replace

import jax
import pytest

import jaxmodels
from jaxmodels.layers import experts
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from tests.models.test_parity import assert_reply_matches
from tests.support import SQUARE, WIDE, folder_of, recorded
from tests.training.rig import TEXT_ROWS, Rig, assert_same_gradients

pytestmark = pytest.mark.slow


@pytest.fixture
def groupings(monkeypatch, request):
    """Turns on the ragged products or the padded blocks, and collects the layouts that are traced."""
    traced = []
    options = replace(ExecutionOptions.for_platform("cpu"), expert_bytes=1 << 30)
    run_grouped = experts._run_grouped

    def recording(grouping, *arguments):
        traced.append(grouping)
        return run_grouped(grouping, *arguments)

    monkeypatch.setattr(ExecutionOptions, "for_platform", classmethod(lambda cls, _: options))
    monkeypatch.setattr(experts, "suits_ragged_products", lambda _: request.param == "ragged")
    monkeypatch.setattr(experts, "_run_grouped", recording)
    jax.clear_caches()
    yield traced
    jax.clear_caches()


@functools.cache
def rig():
    return Rig("gemma4_moe", TEXT_ROWS, train="decoder", lora_rank=2, lora_targets="experts,router", remat="full")


@pytest.fixture(scope="module")
def gradients_of_the_loop():
    return rig().gradients(Devices.choose("data=1", False, 8))


@pytest.mark.parametrize(
    ("groupings", "mesh", "pmap"),
    [("padded", None, True), ("ragged", "data=2,fsdp=2,tensor=2", False)],
    indirect=["groupings"],
)
def test_a_step_has_the_loops_gradients(gradients_of_the_loop, groupings, mesh, pmap):
    assert_same_gradients(rig().gradients(Devices.choose(mesh, pmap, 8)), gradients_of_the_loop, 1e-3)
    assert groupings


@pytest.mark.parametrize("groupings", ["padded"], indirect=True)
def test_a_grouped_prefill_and_decoding_give_the_recorded_reply(groupings):
    model = jaxmodels.load(folder_of("qwen3_5_moe"), dtype="float32")
    reply = model.generate("What do they share?", image=[SQUARE, WIDE], max_new_tokens=20, temperature=0)
    assert_reply_matches(reply, recorded("qwen3_5_moe"), "media")
    assert groupings
