"""Generation and training, lowered for CUDA and compiled for TPU. None of it runs on one."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxmodels.inference import passes
from jaxmodels.inference.programs import FlatModule
from jaxmodels.inference.sampling import Sampling
from jaxmodels.sharding import Devices
from jaxmodels.weights.opening import open_checkpoint, open_without_weights
from tests.support import FIXTURES, edit_json, needs_libtpu, tiny
from tests.training.rig import Rig


def exported_for_cuda(function, *arguments):
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda leaves: jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves))))
    return jax.export.export(flat, platforms=["cuda"])(leaves)


@pytest.mark.parametrize("family", ["gemma4", pytest.param("gemma3n", marks=pytest.mark.slow)])
def test_generation_and_training_lower_for_cuda(family):
    module, rows = tiny(family, "bfloat16").module, (*[np.zeros(2, np.int32)] * 4, np.zeros((2, 8, 3), np.int32))
    shared = Sampling(1.0), np.ones(1, np.int32)
    steps = exported_for_cuda(
        passes.steps.jitted.__wrapped__, FlatModule.of(module), module.empty_cache(2, 256), rows, shared
    )
    assert [each.shape for each in steps.out_avals[:2]] == [(2, 8), (2, 8)]

    rig = Rig(family, lora_rank=2, dtype="bfloat16", batch_size=1)
    program = rig.program(Devices.choose("data=1", False, 1))
    arguments = (
        program.abstract_state,
        program.abstract_frozen,
        jax.tree.map(lambda x: x[None], rig.batch),
        np.zeros(1, bool),
    )
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype), arguments)
    assert "stablehlo.convolution" in exported_for_cuda(program.step.train, *shapes).mlir_module()


def plan(*flags):
    command = [sys.executable, "-m", "jaxmodels", "plan", "--json", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def configured(copy_of):
    def configured(**sizes):
        edit_json(
            (folder := copy_of("llama")) / "config.json", lambda values: values.update(num_hidden_layers=1, **sizes)
        )
        return "--ckpt", folder, "--from-scratch", "--sequence-length", 256

    return configured


@needs_libtpu
def test_plan_compiles_splash_attention_for_a_sharded_v5e(configured):
    report = plan(*configured(head_dim=128), "--topology", "v5e-8", "--mesh", "data=2,fsdp=2,tensor=2")
    assert report["fits"]
    assert report["resident_bytes"] < report["bytes_per_chip"] < 1e8


@needs_libtpu
def test_plan_says_when_a_job_does_not_fit(configured):
    report = plan(*configured(hidden_size=4096, vocab_size=262_144), "--topology", "v5e-1")
    assert not report["fits"]
    assert report["bytes_per_chip"] >= report["resident_bytes"] > 2 * 4096 * 262_144 * 12


@needs_libtpu
def test_plan_counts_idle_towers():
    flags = ("--topology", "v5e-1", "--lora-rank", 2, "--lora-targets", "q_einsum", "--images", 0, "--clips", 0)
    report = plan("--ckpt", FIXTURES / "gemma3n", "--sequence-length", 128, *flags)
    assert (
        report["bytes_per_chip"]
        > report["resident_bytes"]
        > 0.9 * (FIXTURES / "gemma3n/model.safetensors").stat().st_size
    )


@needs_libtpu
@pytest.mark.parametrize(
    ("slice_flags", "gibibytes"), [(["v6e-16"], 32), (["v4-16"], 32), (["v5p-16"], 96), (["v5e-4", "--slices", 2], 16)]
)
def test_plan_compiles_for_each_generation_and_for_several_slices(configured, slice_flags, gibibytes):
    report = plan(*configured(), "--topology", *slice_flags, "--batch-size", 8)
    assert report["fits"]
    assert report["chip_bytes"] == pytest.approx(gibibytes * 2**30, rel=0.05)


def test_plan_follows_the_config_given_with_a_short_name():
    config = FIXTURES / "gemma4/config.json"
    assert (
        open_without_weights("gemma4", config, None, blank=False).whole_config
        == open_checkpoint(config.parent).whole_config
    )


@pytest.mark.parametrize("name", ["v5e-3", "v4-12", "v6e-512", "v7-8"])
def test_an_unknown_topology(run, name):
    run("plan", "--ckpt", "gemma4", "--topology", name).assert_refused("v5e-8")
