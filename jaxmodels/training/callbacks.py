"""What happens round each step: validation, the log, checkpoints, the progress bar and profiling."""

import abc
import collections
import contextlib
import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.progress import log, progress
from jaxmodels.training.objectives.base import RolloutSource
from jaxmodels.training.run_folder.retention import Best
from jaxmodels.training.state import TrainerState

_METRICS_IN_THE_BAR = ("loss", "accuracy", "reward")


@dataclass(frozen=True)
class StepEnd:
    """A step whose metrics have reached the host. Its number is `TrainerState.step`."""

    metrics: dict[str, Any]
    """Its line of the log, to which a callback may add."""
    is_last: bool
    is_interrupted: bool
    """Whether SIGTERM or Ctrl-C ends the job after it."""
    was_compiled: bool

    @property
    def was_validated(self) -> bool:
        return "validation_loss" in self.metrics


class Callback:
    """The `Trainer` calls each hook on its callbacks in order, on every host."""

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        """Surrounds the job's steps."""
        yield

    def on_step_begin(self, state: TrainerState, step: int) -> None:
        """Runs before the devices get a step. The step before may not have ended."""

    def needs_weights_after(self, state: TrainerState, step: int) -> bool:
        """Tells whether the next step must wait for `on_step_end`, since it would overwrite this step's weights."""
        return False

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        """The weights are this step's only if a callback has asked for them, or if the job ends with it."""


class AtValidation(Callback, abc.ABC):
    """Measures the model before the first step, at the interval of validation, and at the end."""

    @abc.abstractmethod
    def measure(self, state: TrainerState) -> dict[str, Any]:
        """Returns values for the log, where their names get the prefix `validation_`."""

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        self._initial = self.measure(state) if state.step == 0 else {}
        yield

    def needs_weights_after(self, state: TrainerState, step: int) -> bool:
        return step % state.config.job.validation_interval == 0

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        if state.step == 1:  # The log has a line for each step and no other.
            end.metrics.update({f"initial_validation_{name}": value for name, value in self._initial.items()})
        if not end.is_interrupted and (end.is_last or self.needs_weights_after(state, state.step)):
            end.metrics.update({f"validation_{name}": value for name, value in self.measure(state).items()})


class Validation(AtValidation):
    """Takes the objective's loss and metrics on the held-out rows, and notes the best step."""

    def __init__(self, rollouts: RolloutSource | None) -> None:
        self._rollouts = rollouts

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        super().on_step_end(state, end)
        if not end.was_validated:
            return
        loss = end.metrics["validation_loss"]
        data = " ".join(source.dataset.fingerprint for source in state.data.validation.values())
        loss_to_beat = state.best.loss if state.best else math.inf
        if state.best and state.best.data != data:
            log.info("The validation data is new, so the best step is chosen anew. Step %d is kept.", state.best.step)
            loss_to_beat = math.inf
        if loss < loss_to_beat:
            state.best = Best(state.step, loss, data)
            state.validations_since_best = 0
        else:
            state.validations_since_best += 1

    def measure(self, state: TrainerState) -> dict[str, Any]:
        by_source = {name: self._scores(state, source) for name, source in state.data.validation.items()}
        scores = _weighted_means(by_source.values())
        if len(by_source) > 1:
            scores |= {f"loss/{name}": of_source.means["loss"] for name, of_source in by_source.items()}
        log_scores(state.step, scores)
        state.run.add_validation(state.step, scores)
        return scores

    def _scores(self, state: TrainerState, source: BatchSource) -> "_Scores":
        if self._rollouts:
            with state.saving_if_a_reward_fails():
                return _Scores(self._rollouts.validate(state.module(), source, state.step), source.per_epoch)
        sequences = source.per_epoch
        steps = range(math.ceil(sequences / state.config.batch.size))
        totals = collections.defaultdict[str, float](float)
        with progress("Validating", len(steps), "batch") as bar:
            for batch in state.batches(source, steps, sequences, state.config.batch.replace(padding=())):
                with state.showing_compilation("the validation", batch):
                    sums = state.compiled.validate(state.train_state, state.frozen, batch)
                for name, total in sums.items():
                    totals[name] += total
                bar.update()
        targets = totals.pop("targets")
        return _Scores({name: total / targets for name, total in totals.items()}, targets)


def log_scores(step: int, scores: dict[str, float]) -> None:
    log.info("Step %d: validation %s.", step, ", ".join(f"{name} {score:.4f}" for name, score in scores.items()))


class _Scores(NamedTuple):
    means: dict[str, float]
    weight: float
    """The count of the targets or replies that they are means over."""


def _weighted_means(sources: Collection[_Scores]) -> dict[str, float]:
    """Returns the means over all the sources' targets, of the metrics that every source has."""
    total = sum(source.weight for source in sources)
    names = [name for name in next(iter(sources)).means if all(name in source.means for source in sources)]
    return {name: sum(source.means[name] * (source.weight / total) for source in sources) for name in names}


class EarlyStopping(Callback):
    """Follows `Validation`, which counts the validations since the best one."""

    def __init__(self, patience: int) -> None:
        self._patience = patience

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        interval = state.config.job.validation_interval
        # The first validation sets the loss to beat, and the one at the last step comes too late.
        if (self._patience + 1) * interval >= state.config.steps:
            log.warning(
                "With a validation every %d steps, --stop-early %d cannot act in %d steps. Lower --validate-every.",
                interval,
                self._patience,
                state.config.steps,
            )
        yield

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        if end.was_validated and not end.is_last and state.validations_since_best >= self._patience:
            log.info("Stopping, after %d validations without a new lowest loss.", state.validations_since_best)
            state.stop()


class Logging(Callback):
    """Writes each step's metrics to `metrics.jsonl` and for TensorBoard."""

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        end.metrics.update({name: _as_json(value) for name, value in end.metrics.items()})
        state.folder.log(state.step, end.metrics)


def _as_json(value: Any) -> Any:
    """A user's callback may add arrays, or any other object."""

    def plain(unknown: Any) -> Any:
        return unknown.tolist() if hasattr(unknown, "tolist") else str(unknown)

    return json.loads(json.dumps(value, default=plain, skipkeys=True))


class Checkpointing(Callback):
    """Saves at intervals, at a new best validation loss, and when the job ends."""

    def __init__(self, interval: int) -> None:
        self._interval = interval

    def needs_weights_after(self, state: TrainerState, step: int) -> bool:
        return step % self._interval == 0

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        is_best = state.best is not None and state.best.step == state.step
        ends_job = end.is_last or end.is_interrupted or state.is_stopped
        if ends_job or is_best or state.step % self._interval == 0:
            state.save()


class ProgressBar(Callback):
    def __init__(self, unit: str) -> None:
        self._unit = unit

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        with progress("Training", state.config.steps, "step", state.step) as self._bar:
            yield

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        metrics = end.metrics
        if end.was_compiled:
            self._bar.unpause()  # This leaves the compilation out of tqdm's estimate of the time that is left.
        speed = metrics[f"{self._unit}_per_second"]
        shown = [f"{name} {metrics[name]:.4f}" for name in _METRICS_IN_THE_BAR if name in metrics]
        shown.append(f"{speed:,.1f} {self._unit}/s")
        if "utilisation" in metrics:
            shown.append(f"{metrics['utilisation']:.0%} utilisation")
        shown.append(f"{metrics['data_wait']:.0%} waiting for data")
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update()


class Profiling(Callback):
    """Records a trace of some steps, for XProf, TensorBoard or Perfetto."""

    def __init__(self, steps: range) -> None:
        self._steps = steps
        self._trace = contextlib.ExitStack()

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        self._first = max(self._steps.start, state.step + 1)
        with self._trace:
            yield

    def on_step_begin(self, state: TrainerState, step: int) -> None:
        if step == self._first and step in self._steps:
            self._trace.enter_context(self._tracing(state))

    def needs_weights_after(self, state: TrainerState, step: int) -> bool:
        """No step may straddle the start or the end of the trace."""
        return step + 1 in (self._steps.start, self._steps.stop)

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        if state.step == self._steps[-1]:
            self._trace.close()

    @contextlib.contextmanager
    def _tracing(self, state: TrainerState) -> Iterator[None]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Python's calls would crowd out the device's work, and slow the host.
        with jax.profiler.trace(state.folder.tensorboard, profiler_options=options):
            yield
        log.info("Wrote a profile. Open it with `xprof %s/tensorboard`.", state.folder.name)
