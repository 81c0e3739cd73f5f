"""The training loop: taking steps, logging, validating, saving, and stopping when asked to."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm import tqdm

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.batches.prompts import RepeatedQuestions
from jaxmodels.data.workers import prefetched
from jaxmodels.errors import InputError
from jaxmodels.progress import elapsed_time, log, progress
from jaxmodels.training.compiled_step import CompiledStep, shapes_of
from jaxmodels.training.device_usage import DeviceUsage
from jaxmodels.training.rollouts.sampler import Sampler
from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder
from jaxmodels.training.run_folder.retention import Best
from jaxmodels.training.step import Arrays, StepMetrics

_SHOWN = ("loss", "accuracy", "reward")


@dataclass
class Run:
    """What one call of `finetune` did."""

    out: str
    step: int
    """The last step that has run, in this call or an earlier one."""
    finished: bool = False
    """False if SIGTERM or Ctrl-C ended it early."""
    losses: list[float] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)
    best_step: int | None = None
    """The step with the lowest validation loss, whose checkpoint is kept."""
    validation_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """The objective's other figures at each validation, such as DPO's `accuracy`."""
    skipped_rows: int = 0
    """The bad rows that `skip_bad_rows` has left out."""
    long_rows: int = 0
    """The rows that were left out since they fit into no sequence."""


@dataclass(frozen=True)
class Intervals:
    """When a job saves, validates and profiles. They may change when it resumes."""

    save: int
    validate: int
    profile: range = range(0)


class _Started(NamedTuple):
    """A step that the devices have been given, and that is not yet in the log."""

    arrival: Future[tuple[StepMetrics, float]]
    """Its metrics, and the time at which they reached the host."""
    waited: float
    """The seconds for which the loop waited for its batch."""
    flops: float | None
    extras: dict[str, Any]
    """Further values for its line of the log."""


class TrainingLoop:
    """Starts each step before it reads the metrics of the one before, so that the devices never wait for the host.

    A step overwrites the weights. So the loop does not run ahead of a step after which it needs them.
    """

    def __init__(
        self, compiled: CompiledStep, folder: RunFolder, data: RunData, intervals: Intervals, sampler: Sampler | None
    ) -> None:
        self._compiled = compiled
        self._folder = folder
        self._recipe = compiled.step.recipe
        self._source = data.batches
        self._validation = data.validation
        self._intervals = intervals
        self._best = folder.best
        self._compiled_for = set[Any]()
        self._sampler = sampler
        self._saved = folder.step
        # Under pmap each host holds whole copies, which Orbax takes only as host arrays.
        self._via_host = compiled.devices.pmap
        self._frozen: Arrays = compiled.load(compiled.abstract_frozen)
        if folder.step:
            self._state = compiled.resumed_state(folder.restore(compiled.abstract_state, self._via_host))
        else:
            self._state = compiled.first_state()
        self._usage = DeviceUsage(compiled)
        self._started: collections.deque[_Started] = collections.deque()
        self._last_arrival = 0.0
        self._stops = False

    def run(self, run: Run) -> None:
        steps = self._recipe.steps
        sequences = self._recipe.sequences(self._source.per_epoch)
        # The log has a line for each step and no other, so this loss goes into the first step's.
        scores = self._validate(run) if self._validation and not run.step else {}
        extras: dict[str, Any] = {f"initial_{name}": value for name, value in scores.items()}
        profiled = range(max(self._intervals.profile.start, run.step + 1), self._intervals.profile.stop)
        batches = self._batches(self._source, range(run.step, steps), sequences)
        with (
            _stop_requests() as stop,
            progress("Training", steps, "step", run.step) as bar,
            ThreadPoolExecutor(1) as reader,
            contextlib.ExitStack() as profile,
        ):
            self._last_arrival = asked = time.monotonic()
            for step, batch in enumerate(batches, run.step + 1):
                waited = time.monotonic() - asked
                if self._sampler:
                    batch, sampled = self._sample(run, batch)
                    extras |= sampled
                if step in profiled[:1]:
                    profile.enter_context(self._folder.tracing())
                wants_stop = stop.is_set()
                with self._showing_compilation("the step", batch) as compiles:
                    metrics = self._start(step, batch, wants_stop)
                if compiles:
                    bar.unpause()  # This leaves the time out of the estimate of what is left.
                arrival = reader.submit(_arrival, metrics)
                self._started.append(_Started(arrival, waited, self._usage.flops(batch), extras))
                extras = {}
                # Other hosts hear of a stop request only from this step's metrics, so several take one step more.
                is_awaited = compiles or self._needs_weights_after(step) or (wants_stop and jax.process_count() == 1)
                while len(self._started) > (0 if is_awaited or self._stops else 1):
                    self._finish_oldest(run, bar)
                if step in profiled[-1:]:
                    profile.close()
                if self._stops:
                    break
                asked = time.monotonic()

    def _start(self, step: int, batch: Any, wants_stop: bool) -> StepMetrics:
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            self._state, metrics = self._compiled.run(self._state, self._frozen, batch, wants_stop, step - 1)
        return metrics

    def _needs_weights_after(self, step: int) -> bool:
        intervals = self._intervals
        saves = step == self._recipe.steps or step % intervals.save == 0
        validates = self._validation is not None and step % intervals.validate == 0
        borders_profile = step + 1 in (intervals.profile.start, intervals.profile.stop)
        return saves or validates or borders_profile or self._sampler is not None

    def _finish_oldest(self, run: Run, bar: tqdm) -> None:
        started = self._started.popleft()
        metrics, arrival = started.arrival.result()
        seconds = arrival - self._last_arrival
        self._last_arrival = arrival
        values = self._values(run, metrics, seconds, started.waited) | self._usage.values(started.flops, seconds)
        values |= started.extras
        self._stops |= bool(metrics.stop)
        self._after_step(run, values, stops=self._stops and not self._started)
        shown = [f"{name} {values[name]:.4f}" for name in _SHOWN if name in values]
        shown.append(f"{values[f'{self._source.unit}_per_second']:,.1f} {self._source.unit}/s")
        if "utilisation" in values:
            shown.append(f"{values['utilisation']:.0%} utilisation")
        bar.set_postfix_str(f"{', '.join(shown)}, {values['data_wait']:.0%} waiting for data", False)
        bar.update()

    def _sample(self, run: Run, questions: Any) -> tuple[Any, dict[str, Any]]:
        assert self._sampler and isinstance(self._source, RepeatedQuestions)
        with self._saving_on_error(run):
            return self._sampler.batch(self._live_module(), self._source, questions, run.step)

    def _live_module(self) -> Any:
        step = self._compiled.step
        return step.filled(step.stacks.unstack(self._state.weights), self._frozen)

    @contextlib.contextmanager
    def _saving_on_error(self, run: Run) -> Iterator[None]:
        """A reward that fails has done no harm to the weights, so no step need be lost."""
        try:
            yield
        except InputError as error:
            self._folder.forget_reward()
            if run.step > self._saved:
                self._save(run.step)
            saved = f"Step {run.step} is saved. " if run.step else ""
            raise InputError(f"{error}\n{saved}Once that is mended, the same command resumes the run.") from error

    def _batches(self, source: BatchSource, steps: Iterable[int], sequences: int) -> Iterator[Any]:
        """Yields this host's part of each step's batch. Rows past the last of the `sequences` are padding."""
        size = self._recipe.batch_size
        local = self._compiled.local_rows.ravel().tolist()

        def batch(step: int) -> Any:
            return source.batch(
                [each if each < sequences else None for each in range(step * size, (step + 1) * size)], local
            )

        return prefetched(batch, steps)

    @contextlib.contextmanager
    def _showing_compilation(self, what: str, batch: Any) -> Iterator[bool]:
        """Yields whether this is the first batch of its shapes, for which `what` must be compiled."""
        key = what, shapes_of(batch)
        is_new = key not in self._compiled_for
        self._compiled_for.add(key)
        with elapsed_time(f"Compiling {what}") if is_new else contextlib.nullcontext():
            yield is_new

    def _values(self, run: Run, metrics: StepMetrics, seconds: float, waited: float) -> dict[str, float]:
        """Returns a step's line of the log. `seconds` is all the time since the step before it ended."""
        if not (math.isfinite(metrics.loss) and math.isfinite(metrics.gradient_norm)):
            raise InputError(
                f"Step {run.step + 1} gave a loss of {metrics.loss} and a gradient of {metrics.gradient_norm}. "
                f"The checkpoints in {run.out} are whole. Start a new run with a lower --learning-rate."
            )
        return {
            "loss": float(metrics.loss),
            **{name: float(value) for name, value in metrics.of_objective.items()},
            "gradient_norm": float(metrics.gradient_norm),
            **({} if metrics.learning_rate is None else {"learning_rate": float(metrics.learning_rate)}),
            "seconds": seconds,
            f"{self._source.unit}_per_second": int(metrics.size) / seconds,
            "data_wait": min(waited / seconds, 1.0),
        }

    def _after_step(self, run: Run, values: dict[str, Any], stops: bool) -> None:
        """Validates, logs and saves, as far as each is due. A new best is always saved."""
        run.step += 1
        run.losses.append(values["loss"])
        is_last = run.step == self._recipe.steps
        if self._validation and not stops and (is_last or run.step % self._intervals.validate == 0):
            values |= self._validate(run)
            loss = values["validation_loss"]
            data = self._validation.dataset.fingerprint
            if loss < (self._best.loss if self._best and self._best.data == data else math.inf):
                self._best = Best(run.step, loss, data)
        self._folder.log(run.step, values)
        is_best = self._best and self._best.step == run.step
        if stops or is_last or is_best or run.step % self._intervals.save == 0:
            self._save(run.step)

    def _validate(self, run: Run) -> dict[str, float]:
        if self._sampler:
            assert isinstance(self._validation, RepeatedQuestions)
            with self._saving_on_error(run):
                scores = self._sampler.validate(self._live_module(), self._validation, run.step)
        else:
            scores = self._validation_means()
        log.info("Step %d: validation %s.", run.step, ", ".join(f"{name} {each:.4f}" for name, each in scores.items()))
        run.validation_losses[run.step] = scores["loss"]
        if others := {name: value for name, value in scores.items() if name != "loss"}:
            run.validation_metrics[run.step] = others
        return {f"validation_{name}": value for name, value in scores.items()}

    def _validation_means(self) -> dict[str, float]:
        assert self._validation
        count = self._validation.per_epoch
        totals = collections.defaultdict[str, float](float)
        steps = range(math.ceil(count / self._recipe.batch_size))
        with progress("Validating", len(steps), "batch") as bar:
            for batch in self._batches(self._validation, steps, count):
                with self._showing_compilation("the validation", batch):
                    for name, total in self._compiled.validate(self._state, self._frozen, batch).items():
                        totals[name] += total
                bar.update()
        targets = totals.pop("targets")
        return {name: total / targets for name, total in totals.items()}

    def _save(self, step: int) -> None:
        # The loss shows only the weights before a step's update.
        if not _all_finite(self._state.weights):
            raise InputError(
                f"Step {step} left NaN or infinite weights, which are not saved. The checkpoints in "
                f"{self._folder.name} are whole. Start a new run with a lower --learning-rate or --weight-decay."
            )
        constants = {name: self._frozen[name] for name in self._compiled.model.constants}
        state = self._compiled.step.stacks.unstack(self._state)
        if self._via_host:
            state, constants = jax.device_get((state, constants))
        # All randomness follows from these numbers, so they are the whole random state and data position.
        position = {"step": step, "seed": self._recipe.seed, "sequences": step * self._recipe.batch_size}
        self._folder.save(step, state, constants, position, self._best)
        self._saved = step


def _arrival(metrics: StepMetrics) -> tuple[StepMetrics, float]:
    """Runs in a thread of its own, so that the time is the step's end, whatever the loop is doing then."""
    return jax.device_get(metrics), time.monotonic()


@jax.jit
def _all_finite(weights: Arrays) -> jax.Array:
    return jnp.array([jnp.isfinite(each).all() for each in weights.values()]).all()


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM or Ctrl-C sets, to ask for a save. A second Ctrl-C acts as it would have."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in signals}

    def request(number: int, frame: object) -> None:
        stop.set()
        if number == signal.SIGINT:
            signal.signal(number, previous[signal.SIGINT])

    for number in previous:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
