"""Choosing remat from the memory, and falling back when a compiler or a device refuses the step."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxmodels
from jaxmodels import InputError
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.step import fitting
from jaxmodels.training.step.compiled_step import CompiledStep
from tests.support import FIXTURES
from tests.training.rig import TEXT_ROWS, Rig, assert_same_gradients, loss_and_gradients, released_step

ONE = Devices.choose("data=1", False, 1)


@pytest.fixture
def finetune(tmp_path):
    usual = {
        "data": TEXT_ROWS,
        "steps": 2,
        "dtype": "float32",
        "mesh": "data=1",
        "batch_size": 2,
        "sequence_length": 64,
    }
    return lambda out="run", **more: jaxmodels.finetune(FIXTURES / "llama", out=tmp_path / out, **usual | more)


@pytest.fixture
def tried(monkeypatch):
    """The options of each step that is traced."""
    options, transformed = [], CompiledStep._transformed_step
    monkeypatch.setattr(CompiledStep, "_transformed_step", lambda *call: options.append(call[1]) or transformed(*call))
    return options


@pytest.mark.parametrize("family", ["llama", pytest.param("sapiens2", marks=pytest.mark.slow)])
def test_no_remat_changes_a_gradient(monkeypatch, family):
    rig = Rig(family, batch_size=2)

    def gradients(remat):
        compiled = rig.compiled(ONE)
        compiled.train_step = replace(compiled.train_step, options=replace(compiled.train_step.options, remat=remat))
        loss, gradients = loss_and_gradients(compiled, rig.batch)
        return loss.total, gradients

    want = gradients("full")
    assert_same_gradients(gradients("matmuls"), want, 1e-4)
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")  # It unrolls a tower, and has spellings of its own.
    assert_same_gradients(gradients("none"), want, 1e-4)


@pytest.mark.parametrize(("gigabytes", "remat"), [(30, "none"), (19, "matmuls"), (14, "full")])
def test_gemma_4_e2b_keeps_what_the_chip_has_room_for(monkeypatch, gigabytes, remat):
    class CompilingBegins(BaseException):
        pass

    def lower(*_, **__):
        raise CompilingBegins

    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    step = released_step("gemma4", ONE, gigabytes * 10**9, batch_size=1, lora_rank=16)
    row, _ = step.objective.largest_row({}, 1.0)
    monkeypatch.setattr(jax.stages.Traced, "lower", lower)
    with pytest.raises(CompilingBegins):
        step.compile_for(row)
    assert step.fitter.candidates[0].remat == remat


@pytest.mark.parametrize(("remat", "chosen"), [("auto", "none"), ("matmuls", "matmuls"), ("full", "full")])
def test_remat_overrides_the_choice(finetune, tried, remat, chosen):
    finetune(remat=remat)
    assert [options.remat for options in tried] == [chosen]


def test_a_step_that_the_compiler_finds_too_large_falls_back_before_the_first_step(
    finetune, tried, monkeypatch, capsys
):
    want = finetune("plain").losses
    monkeypatch.setattr(fitting, "memory_of", lambda _: 10**10)
    monkeypatch.setattr(fitting, "_bytes_needed", lambda _: 10**9 if tried[-1].remat == "full" else 2 * 10**10)
    np.testing.assert_allclose(finetune().losses, want, rtol=1e-5)
    assert "does not fit with remat none (it needs 20.0 GB, and there is room for 9.0)" in capsys.readouterr().err
    assert [options.remat for options in tried[1:]] == ["none", "matmuls", "full"]


class SizedTrace:
    """Stands for a traced step and for its program, which needs 20 GB."""

    def __init__(self, options, compiled):
        # Only the host makes its working memory smaller, as for a row that is a single block.
        self.jaxpr = jax.make_jaxpr(jax.numpy.sin)(np.zeros(1 if options.remat == "offload" else 2))
        self._options, self._compiled = options, compiled

    def lower(self):
        return self

    def compile(self):
        self._compiled.append((self._options.remat, self._options.block_tokens))


def test_blocks_that_save_nothing_are_not_compiled(monkeypatch):
    monkeypatch.setattr(fitting, "_bytes_needed", lambda _: 2 * 10**10)
    fitter, compiled = fitting.Fitter(ExecutionOptions(), "full", fitting.MemoryBudget(10**10, 0), 1), []
    fitter.fit(functools.partial(SizedTrace, compiled=compiled))
    assert compiled == [("full", None), ("offload", 4096), ("offload", 1024)]


class Refusing:
    """A jitted step, whose compiler or whose device raises an error."""

    def __init__(self, stage, message):
        self._stage, self._error = stage, jax.errors.JaxRuntimeError(message)

    def install(self, monkeypatch, refuses):
        transformed = CompiledStep._transformed_step

        def maybe_refusing(compiled, options):
            step = transformed(compiled, options)
            if not refuses(options):
                return step
            call = functools.partial(self._raise)
            call.trace = step.trace if self._stage == "running" else functools.partial(self._trace, step)
            return call

        monkeypatch.setattr(CompiledStep, "_transformed_step", maybe_refusing)

    def _trace(self, step, *arguments):
        return type("Traced", (), {"jaxpr": step.trace(*arguments).jaxpr, "lower": self._raise})()

    def _raise(self, *_):
        raise self._error


@pytest.mark.parametrize("stage", ["compiling", "running"])
def test_running_out_of_memory_falls_back_and_at_last_names_the_cure(finetune, monkeypatch, stage):
    want, refusing = finetune("plain").losses, Refusing(stage, "RESOURCE_EXHAUSTED: Out of memory in memory space hbm")
    refusing.install(monkeypatch, lambda options: options.remat != "full")
    np.testing.assert_allclose(finetune().losses, want, rtol=1e-5)
    refusing.install(monkeypatch, lambda _: True)
    with pytest.raises(InputError, match=r"does not fit in the device's memory .*hbm.* Try --accumulate"):
        finetune("hopeless")


def test_a_step_whose_kernel_is_refused_takes_plain_attention_and_keeps_its_remat(finetune, tried, monkeypatch, capsys):
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    Refusing("compiling", "RESOURCE_EXHAUSTED: Ran out of memory in vmem").install(monkeypatch, lambda way: way.kernels)
    assert finetune().finished
    assert [(options.remat, options.kernels) for options in tried] == [("none", True), ("none", False)]
    assert "with plain attention" in capsys.readouterr().err


def test_a_step_whose_use_of_the_host_is_refused_does_without(monkeypatch):
    def trace(options):
        traced = SizedTrace(options, [])
        if options.remat == "offload":
            traced.lower = Refusing("compiling", "UNIMPLEMENTED: no such memory space")._raise
        return traced

    monkeypatch.setattr(fitting, "_bytes_needed", lambda _: 2 * 10**10)
    fitter = fitting.Fitter(ExecutionOptions(kernels=False), "full", fitting.MemoryBudget(10**10, 0), 1)
    options = fitter.fit(trace).options
    assert (options.remat, options.block_tokens) == ("full", 1024)


@pytest.mark.parametrize("setting", [{"remat": "some"}, {"profile": "3"}, {"profile": "5:4"}, {"profile": "0:2"}])
def test_bad_settings_are_refused(finetune, tmp_path, setting):
    with pytest.raises(InputError, match=f"--{next(iter(setting))} is"):
        finetune(**setting)
    assert not (tmp_path / "run").exists()
