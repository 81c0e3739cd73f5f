"""`plan`, with the TPU and GPU compilers where they are installed."""

import json
import subprocess
import sys

import jax
import pytest

from jaxmodels.checkpoint.read.opening import open_checkpoint, open_without_weights
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.planning.plan import plan_run
from jaxmodels.training.planning.topology import Topology
from tests.support import FIXTURES, edit_json, needs_gpu_compiler, needs_libtpu, write_rows
from tests.training.rig import TEXT_ROWS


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


@needs_gpu_compiler
def test_plan_prices_a_step_for_a_gpu_with_the_share_of_targets_in_the_data(configured, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", TEXT_ROWS)
    model = configured(vocab_size=65_536)
    whole, part = (plan(*model, "--topology", "h100-1", *flags) for flags in ([], ["--data", data]))
    for report in (whole, part):
        estimate = report["estimate"]
        assert (report["fits"], report["remat"]) == (True, "none")
        assert report["step_seconds"] == pytest.approx(sum(estimate["by_part"].values()))
        assert report["utilisation"] == pytest.approx(report["model_flops"] / report["step_seconds"] / 989e12)
        assert {"layers", "attention", "head and loss", "optimiser"} <= estimate["by_part"].keys()
    assert whole["estimate"]["flops"] == pytest.approx(whole["model_flops"], rel=0.05)
    assert (whole["scored"], part["scored"]) == (1, pytest.approx(0.2, abs=0.1))
    assert part["estimate"]["flops"] < 0.5 * whole["estimate"]["flops"]


@needs_gpu_compiler
def test_plan_prices_the_communication_between_gpus_and_says_what_does_not_fit(configured):
    report = plan(*configured(hidden_size=4096, vocab_size=524_288), "--topology", "t4-2")
    assert (report["fits"], report["remat"]) == (False, "offload")
    assert report["estimate"]["by_bound"]["communication"] > 0


@needs_gpu_compiler
def test_several_rows_that_are_split_over_gpus_compile_with_no_loop_over_their_tokens():
    model = "--ckpt", FIXTURES / "llama", "--lora-rank", 2, "--lora-targets", "q_einsum", "--sequence-length", 1024
    report = plan(*model, "--topology", "l4-2", "--mesh", "context=2", "--batch-size", 3)
    assert report["estimate"]["by_bound"]["communication"] > 0
    assert report["estimate"]["kernels"] < 512


@needs_gpu_compiler
def test_plan_for_a_small_card_leaves_weights_out_and_prices_the_rows_that_are_sent():
    model = "--ckpt", FIXTURES / "gemma4", "--lora-rank", 2, "--lora-targets", "q_einsum", "--sequence-length", 128
    report = plan(*model, "--topology", "l4-1", "--memory", 1, "--images", 0, "--clips", 0)
    assert report["left_out"] == ["vision tower", "audio tower", "per-layer table"]
    assert (report["fits"], report["chip_bytes"]) == (True, 10**9)
    _, layers, size = open_checkpoint(FIXTURES / "gemma4").decoder_config.per_layer_shape
    assert report["estimate"]["by_bound"]["host transfers"] == pytest.approx(128 * layers * size * 2 / 32e9)
    assert report["step_seconds"] == pytest.approx(sum(report["estimate"]["by_part"].values()))


@pytest.mark.parametrize("gigabytes", ["0", "-3", "nan", "6e9"])
def test_bad_memory(run, gigabytes):
    run("plan", "--ckpt", "gemma4", "--topology", "l4-1", f"--memory={gigabytes}").assert_refused("--memory is", "GB")


@pytest.mark.parametrize(
    ("flags", "cure"),
    [(["h100-0"], "as in h100-8"), (["l4"], "as in l4-8"), (["a100-8", "--slices", 2], "as in a100-16")],
)
def test_bad_gpu_topologies(run, flags, cure):
    run("plan", "--ckpt", "gemma4", "--topology", *flags).assert_refused(cure)


def test_data_that_cannot_be_read_is_planned_as_all_scored(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("jaxmodels.training.planning.plan._compile", lambda step, row, *_: row.mask.mean())
    checkpoint, chip = open_checkpoint(FIXTURES / "llama"), (Topology("v5e", 1), jax.devices()[:1], {})

    def share(data):
        return plan_run(checkpoint, TrainingConfig.of(steps=9, data=data), *chip, exact=True)

    assert 0.1 < share(TEXT_ROWS) < 0.3
    assert share(tmp_path / "on-the-tpu.jsonl") == 1
    assert "Give --scored" in capsys.readouterr().err


def test_plan_follows_the_config_given_with_a_short_name():
    config = FIXTURES / "gemma4/config.json"
    assert (
        open_without_weights("gemma4", config, None, blank=False).full_config
        == open_checkpoint(config.parent).full_config
    )


@pytest.mark.parametrize("name", ["v5e-3", "v4-12", "v6e-512", "v7-8"])
def test_an_unknown_topology(run, name):
    run("plan", "--ckpt", "gemma4", "--topology", name).assert_refused("v5e-8")


@pytest.mark.parametrize("family", ["llama", "sapiens2"])
def test_plan_compiles_a_model_without_weights_for_simulated_devices(family):
    checkpoint = open_without_weights(str(FIXTURES / family), None, None, blank=True)
    config = TrainingConfig.of(steps=9, from_scratch=True, sequence_length=16)
    plan = plan_run(checkpoint, config, Topology("v5e", 1), jax.devices()[:1], {}, exact=True)
    # Each weight has two moments beside it, and all three are float32.
    assert plan.resident_bytes == pytest.approx(12 * sum(each.size for each in checkpoint.tensors.values()), rel=0.01)
    assert plan.resident_bytes < plan.bytes_per_chip
    assert plan.fits
