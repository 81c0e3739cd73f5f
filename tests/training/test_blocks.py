"""Layers that take a block of tokens at a time, and whose inputs wait on the host, change no loss and no gradient."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.step import fitting
from tests.support import FIXTURES
from tests.training.rig import (
    MEDIA_ROWS,
    TEXT_ROWS,
    Rig,
    assert_same_gradients,
    loss_and_gradients,
    released_step,
    stop_at,
)

ONE = Devices.choose("data=1", False, 1)
# These blocks do not divide the rows, so the last one is padded.
WHOLE_LAYERS = {"remat": "offload", "block_tokens": 50, "long_row": 64}
CASES = {
    "llama": (TEXT_ROWS, {"lora_rank": 2, "lora_dropout": 0.3}),
    "gemma4": (TEXT_ROWS, {"lora_rank": 2, "lora_dropout": 0.3}),
    "gemma3n": (TEXT_ROWS, {}),
    "gemma4_unified": (MEDIA_ROWS[1:], {}),  # Its pictures attend both ways.
    "qwen3_5_moe": (MEDIA_ROWS[1:], {"load_balancing": 0.1}),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def rig_of(family):
    rows, settings = CASES[family]
    return Rig(family, rows, train="decoder", batch_size=2, sequence_length=160, **settings)


def gradients(family, devices, **changes):
    rig = rig_of(family)
    compiled = rig.compiled(devices)
    compiled.train_step = replace(compiled.train_step, options=replace(compiled.train_step.options, **changes))
    loss, gradients = loss_and_gradients(compiled, rig.batch)
    return loss.total, gradients


@functools.cache
def plain_gradients(family):
    return gradients(family, ONE)


@pytest.mark.parametrize(
    ("family", "mesh", "changes"),
    [
        ("llama", "fsdp=2,tensor=2", WHOLE_LAYERS),
        slow("llama", "context=4", WHOLE_LAYERS),
        slow("gemma4", "data=1", WHOLE_LAYERS),
        slow("gemma3n", "data=1", WHOLE_LAYERS),
        slow("gemma4_unified", "fsdp=2", WHOLE_LAYERS),
        slow("qwen3_5_moe", "data=1", WHOLE_LAYERS),
    ],
)
def test_packed_rows_in_blocks_have_the_plain_gradients(family, mesh, changes):
    assert (rig_of(family).batch.positions == 0).sum(axis=1).max() > 1
    got = gradients(family, Devices.choose(mesh, False, 2), **changes)
    assert_same_gradients(got, plain_gradients(family), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [{"mesh": "data=1"}, {"pmap": True}])
def test_a_run_resumes_with_the_leanest_step_where_nothing_else_fits(tmp_path, monkeypatch, devices):
    def losses(out):
        settings = {"steps": 4, "dtype": "float32", "batch_size": 8, "sequence_length": 64, **devices}
        return jaxmodels.finetune(FIXTURES / "llama", data=TEXT_ROWS, out=tmp_path / out, **settings).losses

    want = losses("plain")
    with monkeypatch.context() as stopping:
        stop_at(stopping, 2)
        assert len(losses("lean")) == 2
    monkeypatch.setattr(fitting, "memory_of", lambda _: 10**10)
    monkeypatch.setattr(fitting.MemoryBudget, "may_hold", lambda *_: False)
    monkeypatch.setattr(fitting, "_LEAN_BLOCK_TOKENS", 32)
    np.testing.assert_allclose(losses("lean"), want[2:], rtol=1e-5)


@pytest.mark.slow
def test_a_long_row_with_a_picture_lowers_for_tpu(monkeypatch):
    monkeypatch.setattr(ExecutionOptions, "platform", "tpu")
    step = released_step(
        "gemma4", Devices.choose("fsdp=2", False, 2), batch_size=2, lora_rank=16, sequence_length=32_768
    )
    row, _ = step.objective.largest_row({"image": 1}, 0.25)
    options = replace(ExecutionOptions(), device=jax.devices()[0], remat="offload", block_tokens=4096)
    assert "pinned_host" in step.trace(row, options).lower(lowering_platforms=("tpu",)).as_text()
