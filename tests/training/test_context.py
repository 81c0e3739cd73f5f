"""Rows that are split over the mesh's `context` axis, against whole rows on one device."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.layers.backend import attend, step_compiler_options
from jaxmodels.layers.backend.mask import AttentionMask, Lookahead
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from tests.support import error, folder_of, write_rows
from tests.training.rig import MEDIA_ROWS, TEXT_ROWS, Rig, assert_same_gradients, in_small_chunks, released_step

LENGTH = 136  # A quarter of it does not divide by four, so dealing the queries out needs padding.


def packed_mask(window, longest_picture):
    segments = np.searchsorted([20, 70, 71, 130], np.arange(LENGTH), side="right")[None]
    in_picture = (np.arange(LENGTH) >= 30) & (np.arange(LENGTH) < 40)  # It lies on two devices.
    lookahead = Lookahead.within(jnp.asarray(in_picture[None]), longest_picture)
    return AttentionMask(True, window, lookahead, jnp.asarray(segments), jnp.asarray(segments))


@pytest.mark.parametrize(
    ("mask", "gathers_keys"),
    [
        (lambda: AttentionMask(causal=True), True),
        (lambda: AttentionMask(causal=True, window=17), False),
        (lambda: packed_mask(window=17, longest_picture=10), False),
        (lambda: packed_mask(window=50, longest_picture=10), True),
    ],
)
def test_attention_over_split_rows_equals_that_over_whole_ones(mask, gathers_keys):
    rng = np.random.default_rng(0)
    queries, cotangent = rng.normal(size=(2, 1, LENGTH, 4, 8)).astype(np.float32)
    keys, values = rng.normal(size=(2, 1, 2, LENGTH, 8)).astype(np.float32)

    def with_gradients(*arrays):
        attended, pull_back = jax.vjp(lambda *arrays: attend(*arrays, mask(), 0.5), *arrays)
        return attended, *pull_back(cotangent)

    want = jax.jit(with_gradients)(queries, keys, values)
    with Devices.choose("context=4,tensor=2", False, 1).scope():
        lowered = jax.jit(with_gradients).lower(queries, keys, values)
        got = lowered.compile()(queries, keys, values)
    assert max(map(error, got, want)) < 1e-5
    assert ("all_gather" in lowered.as_text()) == gathers_keys


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mesh", "settings"),
    [
        ("llama", "fsdp=2,context=2,tensor=2", {"batch_size": 2}),
        ("llama", "context=4", {"objective": "dpo", "lora_rank": 2}),
        ("gemma4", "context=4", {"rows": MEDIA_ROWS[:1] + TEXT_ROWS, "lora_rank": 2, "train": "decoder"}),
        ("qwen3_5_moe", "context=4", {"rows": TEXT_ROWS, "lora_rank": 2, "train": "decoder"}),
    ],
)
def test_a_step_on_split_rows_equals_one_devices(monkeypatch, family, mesh, settings):
    in_small_chunks(monkeypatch)
    rig = Rig(family, **{"batch_size": 1, "sequence_length": 192} | settings)
    want = rig.gradients(Devices.choose("data=1", False, 1))
    assert_same_gradients(rig.gradients(Devices.choose(mesh, False, 1)), want, 1e-4)


@pytest.mark.slow
def test_a_run_resumes_with_its_rows_split_and_samples_replies_so(run, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", TEXT_ROWS)
    command = "finetune", "--ckpt", folder_of("llama"), "--data", data, "--batch-size", 1, "--dtype", "float32"
    command += "--schedule", "constant", "--warmup-steps", 0, "--mesh", "data=1", "--json"
    unbroken = run(*command, "--steps", 4, "--out", tmp_path / "unbroken").json["losses"]
    run(*command, "--steps", 2, "--out", tmp_path / "broken")
    resumed = run("finetune", "--resume", tmp_path / "broken", "--steps", 4, "--mesh", "context=4", "--json")
    assert resumed.json["losses"] == pytest.approx(unbroken[2:], rel=1e-5)

    ask = "generate", "--ckpt", tmp_path / "broken", "--prompt", "What follows 3?", "--max-new-tokens", 4
    ask += "--temperature", 0, "--dtype", "float32", "--json"
    assert run(*ask, "--mesh", "context=4").json["logprobs"] == pytest.approx(run(*ask).json["logprobs"], abs=1e-4)


def test_a_length_that_does_not_divide_is_refused(run, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", TEXT_ROWS)
    flags = "--data", data, "--out", tmp_path / "run", "--steps", 1, "--batch-size", 1, "--sequence-length", 50
    outcome = run("finetune", "--ckpt", folder_of("llama"), *flags, "--mesh", "context=4")
    outcome.assert_refused("--sequence-length that is a multiple of 4")


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5-0.8b"])
def test_a_released_size_lowers_for_tpu_with_its_rows_split(monkeypatch, name):
    monkeypatch.setattr(ExecutionOptions, "platform", "tpu")
    devices = Devices.choose("context=8", False, 1)
    step = released_step(name, devices, batch_size=1, sequence_length=32768, lora_rank=16)
    row, _ = step.objective.largest_row({}, 1)
    traced = step.trace(row, replace(ExecutionOptions.for_device(jax.devices()[0], 16 << 30), remat="full"))
    assert "all_to_all" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(("remat", "gathers"), [("none", 1), ("full", 2)])
def test_fsdp_gathers_a_weight_once_for_each_pass_that_keeps_nothing_of_it(remat, gathers):
    rig = Rig("llama", lora_rank=2, batch_size=8, sequence_length=128, remat=remat)
    step = rig.compiled(Devices.choose("fsdp=8", False, 8))
    row = jax.tree.map(lambda array: array[:1], rig.batch)
    program = step.compile_for(row).compiled.as_text()
    shape = ",".join(map(str, rig.module.layer_0.mlp.gating_einsum.w.shape))
    assert len(re.findall(rf"\[{shape}\]\S* all-gather\(", program)) == gathers * len(rig.module.layers)


def test_gpus_overlap_their_communication_unless_the_user_has_chosen(monkeypatch):
    flag = "xla_gpu_enable_latency_hiding_scheduler"
    assert step_compiler_options("cuda", 8)[flag] is True
    assert flag not in step_compiler_options("cuda", 1) | step_compiler_options("tpu", 8)
    monkeypatch.setenv("XLA_FLAGS", f"--{flag}=false")
    assert flag not in step_compiler_options("cuda", 8)
