"""The pieces of a run on a tiny model, without its loop."""

import copy
import functools
import json
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxmodels.checkpoint.read.opening import open_checkpoint, open_without_weights
from jaxmodels.checkpoint.read.variables import ArraySource
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.files import cache_folder
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.rollouts.generator import ScoredReplies
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.prepare import calibrated_ranges, placeholder_ranges, prepare_step
from jaxmodels.training.step.train_step import StepMetrics
from tests.support import CLIP, SQUARE, WIDE, folder_of, tiny, write_rows, write_shapes


def chat(question, answer, **media):
    return {"messages": [user_turn(question, **media), {"role": "assistant", "content": answer}]}


TEXT_ROWS = [chat(f"What follows {number}?", f"{number + 1}{'!' * number}") for number in range(12)]
MEDIA_ROWS = [chat("Both?", "Yes.", image=[SQUARE], audio=[CLIP]), chat("This?", "Wide.", image=[WIDE]), *TEXT_ROWS[:2]]


def as_preferences(rows):
    return [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": f"No{'.' * number}"}
        for number, row in enumerate(rows)
    ]


def usual_rows(parts):
    return MEDIA_ROWS if "audio" in parts else MEDIA_ROWS[1:] if "vision" in parts else TEXT_ROWS


def objective(family, **settings):
    checkpoint = open_checkpoint(folder_of(family))
    usual = {"steps": 1, "dtype": "float32", "train": checkpoint.parts}
    return objective_for(*fit_to_model(checkpoint, TrainingConfig.of(**usual | settings)))


def indexed(objective, data):
    return IndexedDataset.checked(open_rows(data), objective.example_maker())


def batch_source(objective, rows):
    with tempfile.TemporaryDirectory() as folder:
        return objective.batch_source(indexed(objective, write_rows(Path(folder, "data.jsonl"), rows)), 0)


def dataset(family, rows):
    return batch_source(objective(family), rows).dataset


class Rig:
    def __init__(self, family, rows=None, **settings):
        self.family, self.objective = family, objective(family, **settings)
        checkpoint, config = self.objective.checkpoint, self.objective.config
        if checkpoint.family.generates:
            rows = rows or usual_rows(checkpoint.parts)
            source = batch_source(self.objective, as_preferences(rows) if config.objective.name == "dpo" else rows)
        else:
            shapes = write_shapes(Path(tempfile.mkdtemp(dir=cache_folder())), 8, 0)
            source = self.objective.batch_source(indexed(self.objective, shapes), 0)
        self.dataset, self.batch = source.dataset, source.batch(range(config.batch.size))
        if config.objective.name == "grpo":  # Made-up replies, which are the same on any devices.
            replies = [each.answered(range(70, 71 + number % 3)) for number, each in enumerate(self.batch.questions)]
            advantages = np.random.default_rng(0).normal(size=len(replies)).astype(np.float32)
            self.batch = ScoredReplies(source.one_to_a_row(self.batch.numbers, None, replies), advantages)
        ranges = calibrated_ranges(checkpoint, source.dataset, {}) if config.weights.quant == "fake" else {}
        # Narrowed, so that they bite.
        self._ranges = {name: ArraySource(0.9 * each.read(np.float32)) for name, each in ranges.items()}

    @property
    def module(self):
        return tiny(self.family).module

    def compiled(self, devices, accumulate=1, **chip):
        objective = copy.copy(self.objective)
        objective.config = objective.config.replace(job=objective.config.job.replace(accumulate=accumulate))
        compiled = prepare_step(objective, devices, self._ranges, **chip)
        sources = compiled.model.sources
        for name in compiled.model.trained:
            if name.endswith("lora_b"):  # At its usual zero, the first factor would have no gradient.
                sources[name] = ArraySource(np.random.default_rng(0).normal(0, 0.05, sources[name].shape))
        return compiled

    def gradients(self, devices, accumulate=1, batch=None):
        loss, gradients = loss_and_gradients(self.compiled(devices, accumulate), batch or self.batch)
        return loss.total, gradients


def released_step(name, devices, memory=None, workload=None, **settings):
    """The step of a released size, which can be traced with no weights."""
    model = open_without_weights(name, None, None, blank=False)
    checkpoint, config = fit_to_model(model, TrainingConfig.of(steps=9, **settings))
    ranges = placeholder_ranges(checkpoint, config)
    return prepare_step(objective_for(checkpoint, config), devices, ranges, memory=memory, workload=workload)


def loss_and_gradients(compiled, batch, step=0):
    arguments = compiled.load(compiled.abstract_state.weights), compiled.load(compiled.abstract_frozen)
    gradients, sharded = functools.partial(compiled.train_step.gradients, step=step), compiled.shard_batch(batch)
    with compiled.devices.scope():
        return jax.device_get(compiled.transform(gradients)(*arguments, sharded))


def assert_same_gradients(got, want, tolerance):
    assert got[0] == pytest.approx(want[0], rel=tolerance)
    # Each tensor is held to the typical size of a gradient, since some are zero but for rounding.
    typical = np.median([np.linalg.norm(each) for each in want[1].values()])
    assert typical > 0
    for name, gradient in want[1].items():
        assert np.linalg.norm(got[1][name] - gradient) < tolerance * max(np.linalg.norm(gradient), typical), name


def in_small_chunks(monkeypatch):
    """Makes a tiny model's loss take several chunks, as a real one's does."""
    monkeypatch.setattr(ExecutionOptions, "for_platform", classmethod(lambda cls, _: cls(loss_tokens=8)))


def with_noise_for_steps(monkeypatch):
    """Makes each step add noise to all that is trained, which compiles nothing."""

    def shake(self, state, *rest):
        rng = np.random.default_rng(0)
        weights = {
            name: jax.device_put(np.asarray(weight) + rng.normal(0, 0.03, weight.shape).astype("f"), weight.sharding)
            for name, weight in state.weights.items()
        }
        return state._replace(weights=weights), StepMetrics(1, 1, 1, 1, False, {})

    monkeypatch.setattr(CompiledStep, "run", shake)


def logged(folder):
    file = folder / "metrics.jsonl"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def stop_at(monkeypatch, step):
    """Sends this process SIGTERM as the step, counted from this call, begins."""
    run, calls = CompiledStep.run, []

    def signalling(*arguments):
        calls.append(None)
        if len(calls) == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return run(*arguments)

    monkeypatch.setattr(CompiledStep, "run", signalling)


def wait_for_step(process, folder, step):
    while len(logged(folder)) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def two_hosts():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--processes", "2"
