"""The `Trainer`, which takes a run from its start, or from its last checkpoint, to its last step."""

import collections
import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmodels.compilation_cache import use_persistent_cache
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import log
from jaxmodels.training.callbacks import (
    Callback,
    Checkpointing,
    EarlyStopping,
    Logging,
    Profiling,
    ProgressBar,
    StepEnd,
    Validation,
)
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.extension import announce_new_rate, with_length
from jaxmodels.training.fitted_start import fitted_weights
from jaxmodels.training.held_out_replies import SampleReplies, TaskMetrics
from jaxmodels.training.model_defaults import fit_to_model, open_model
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder
from jaxmodels.training.run_folder.record import JobRecord, model_notes
from jaxmodels.training.state import Run, TrainerState
from jaxmodels.training.step.compiled_step import check_batch
from jaxmodels.training.step.device_usage import DeviceUsage
from jaxmodels.training.step.offloading import Workload
from jaxmodels.training.step.prepare import calibrated_ranges, prepare_step, random_weights
from jaxmodels.training.step.train_step import AnyBatch, StepMetrics
from jaxmodels.training.trackers import Reporting


class _RunningStep(NamedTuple):
    """A step that the devices have been given, and that the callbacks have not yet seen."""

    arrival: Future[tuple[StepMetrics, float]]
    """Its metrics, and the time at which they reached the host."""
    data_seconds: float
    """How long the loop waited for its batch."""
    flops: float | None
    rollout_metrics: dict[str, Any]
    was_compiled: bool


class Trainer:
    def __init__(self, config: TrainingConfig, callbacks: Sequence[Callback] = ()) -> None:
        """Checks the settings, the run's folder and the data, and builds the step. It loads no weights for it yet."""
        hosts.require_joined()
        trackers = [Reporting(name) for name in config.job.report_to]
        checkpoint, config = fit_to_model(open_model(config), config)
        devices = Devices.choose(config.job.mesh, config.job.pmap, config.micro_batch_size)
        check_batch(config.batch.size, config.job.accumulate, config.batch.sequence_length, devices)
        use_persistent_cache()

        self.folder = RunFolder(config.job.out, checkpoint, config.job.keep)
        with hosts.failing_together():
            checkpoint, config = self.folder.as_it_began(config)
            objective = objective_for(checkpoint, config)
            self._record = JobRecord.of(objective)
            self.folder.check(self._record)
        objective.announce()

        self.data = RunData(objective, self.folder)
        batches = self.data.batches
        objective.config = config = with_length(config, batches.per_epoch, self.folder.settings)
        self.config = config
        self.objective = objective
        self.rollouts = objective.rollout_source(devices)
        self.callbacks = self._all_callbacks(devices, callbacks, trackers)

        initial = random_weights(checkpoint, config)
        self._ranges = calibrated_ranges(checkpoint, batches.dataset, initial) if config.weights.quant == "fake" else {}
        workload = Workload.of(objective, self.data)
        self.compiled = prepare_step(objective, devices, initial | self._ranges, workload=workload)
        log.info("Training %s, on %s.", self.compiled.model.summary(), devices)
        log.info("An epoch is %s.", batches)

    def train(self) -> Run:
        steps = self.config.steps
        earlier_settings = self.folder.settings
        record = self._record.with_data(self.config, self.data.batches.dataset.fingerprint)
        with self.folder.opened(record, self._notes(), self.data.new_files):
            run = Run(self.folder.name, self.folder.step)
            if run.step:
                log.info("%s has done %d of %d steps.", run.out, run.step, steps)
            _warn_of_idle_profile(self.config.job.profile, run.step + 1, steps)
            if self.folder.position.get("stopped_early") and not self.config.job.resume:
                log.info("It has stopped early. To take it further, give --resume %s.", run.out)
                run.stopped_early = True
            elif run.step < steps:
                announce_new_rate(self.config, earlier_settings, run.step)
                self.data.resume_from(run.step, self.folder.position.get("data", {}))
                if not run.step:
                    self._fit_start()
                self._take_steps(TrainerState(self.compiled, self.folder, self.data, run))
        hosts.gather("Done")  # The first host has more to write, and the others would not wait long at exit.
        run.finished = run.step == steps or run.stopped_early
        run.skipped_rows = self.data.skipped_rows
        run.long_rows = self.data.long_rows
        run.best_step = self.folder.best.step if self.folder.best else None
        losses = run.validation_losses
        if len(losses) > 1 and min(losses, key=losses.__getitem__) == 0:
            log.warning("The validation loss was lowest before the first step. Try a lower --learning-rate.")
        return run

    def _fit_start(self) -> None:
        model = self.compiled.model
        dtype = np.dtype(self.config.weights.dtype)
        model.sources.update(fitted_weights(self.objective.checkpoint, model, self.data.batches, dtype))

    def _all_callbacks(
        self, devices: Devices, extra: Sequence[Callback], trackers: Sequence[Callback]
    ) -> list[Callback]:
        """The order matters: first those that add metrics or stop the run, then the log, and then the checkpoint."""
        job = self.config.job
        held_out = {name: source.dataset for name, source in self.data.validation.items()}
        scores_task = job.validation_task or job.validation_metric
        if (job.sample_replies or scores_task) and devices.pmap and jax.process_count() > 1:
            raise InputError("On several hosts, generating needs a mesh. Give --mesh data=-1 in place of --pmap.")
        callbacks: list[Callback] = []
        if held_out:
            callbacks.append(Validation(self.rollouts))
        if job.sample_replies:
            callbacks.append(SampleReplies(self.objective.checkpoint, self.config, held_out))
        if scores_task:
            callbacks.append(TaskMetrics(self.objective.checkpoint, self.config, held_out))
        if job.stop_early:
            callbacks.append(EarlyStopping(job.stop_early))
        callbacks += [*extra, Logging(), *trackers, Checkpointing(job.save_every), ProgressBar(self.data.batches.unit)]
        if job.profile:
            callbacks.append(Profiling(job.profile))
        return callbacks

    def _notes(self) -> dict[str, Any]:
        """Returns what a new run's record holds beside its settings."""
        notes = model_notes(self.objective.checkpoint)
        if self.config.weights.from_scratch:
            notes["base"] = None
        return notes | {"calibrated": bool(self._ranges), "thinking": self.data.batches.dataset.index.thinks}

    def _take_steps(self, state: TrainerState) -> None:
        """Starts each step before it reads the metrics of the one before, so the devices never wait for the host."""
        source = self.data.batches
        total_sequences = self.config.total_sequences(source.per_epoch)
        running: collections.deque[_RunningStep] = collections.deque()
        self._usage = DeviceUsage(self.compiled)
        self._is_stopping = False
        with contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                stack.enter_context(callback.during_training(state))
            stop_request = stack.enter_context(_stop_requests())
            metrics_reader = stack.enter_context(ThreadPoolExecutor(1))
            batches = state.batches(source, range(state.step, self.config.steps), total_sequences, self.config.batch)
            self._last_arrival = asked_for_batch = time.monotonic()
            for step, batch in enumerate(self._saving_if_a_stream_fails(batches, state, running), state.step + 1):
                data_seconds = time.monotonic() - asked_for_batch
                rollout_metrics: dict[str, Any] = {}
                if self.rollouts:
                    with state.saving_if_a_reward_fails():
                        batch, rollout_metrics = self.rollouts.batch(state.module(), source, batch, state.step)
                for callback in self.callbacks:
                    callback.on_step_begin(state, step)

                wants_stop = stop_request.is_set()
                with (
                    state.showing_compilation("the step", batch) as was_compiled,
                    jax.profiler.StepTraceAnnotation("train", step_num=step),
                ):
                    state.train_state, metrics = self.compiled.run(
                        state.train_state, state.frozen, batch, wants_stop, step - 1
                    )
                arrival = metrics_reader.submit(_arrival, metrics)
                flops = self._usage.flops(batch)
                running.append(_RunningStep(arrival, data_seconds, flops, rollout_metrics, was_compiled))

                # Other hosts hear of a stop request only from this step's metrics, so several take one step more.
                stops_now = wants_stop and jax.process_count() == 1
                must_wait = was_compiled or stops_now or self._needs_weights_after(state, step)
                while len(running) > (0 if must_wait or self._is_stopping else 1):
                    self._end_step(state, running.popleft(), is_newest=not running)
                if state.error:
                    log.warning("Step %d is saved, and the same command resumes the run.", state.step)
                    raise state.error
                if self._is_stopping or state.is_stopped:
                    break
                asked_for_batch = time.monotonic()

    def _saving_if_a_stream_fails(
        self, batches: Iterator[AnyBatch], state: TrainerState, running: collections.deque[_RunningStep]
    ) -> Iterator[AnyBatch]:
        """A stream meets its bad rows midway. They have done no harm to the weights, so no step need be lost."""
        try:
            yield from batches
        except InputError as error:
            if not self.data.is_streamed:
                raise
            while running:
                self._end_step(state, running.popleft(), is_newest=not running)
            raise state.saved_after(error) from error

    def _needs_weights_after(self, state: TrainerState, step: int) -> bool:
        if self.rollouts or step == self.config.steps:
            return True
        return any(callback.needs_weights_after(state, step) for callback in self.callbacks)

    def _end_step(self, state: TrainerState, running: _RunningStep, is_newest: bool) -> None:
        """Waits for a step's metrics, and hands them to the callbacks."""
        metrics, arrival = running.arrival.result()
        seconds = arrival - self._last_arrival
        self._last_arrival = arrival
        if not (math.isfinite(metrics.loss) and math.isfinite(metrics.gradient_norm)):
            raise InputError(
                f"Step {state.step + 1} gave a loss of {metrics.loss} and a gradient of {metrics.gradient_norm}. "
                f"The checkpoints in {state.run.out} are whole. Start a new run with a lower --learning-rate."
            )
        logged: dict[str, Any] = metrics.as_floats()
        logged["seconds"] = seconds
        logged[f"{self.data.batches.unit}_per_second"] = int(metrics.size) / seconds
        logged["data_wait"] = min(running.data_seconds / seconds, 1.0)
        logged |= self._usage.metrics(running.flops, seconds)
        logged |= running.rollout_metrics

        self._is_stopping |= bool(metrics.stop_requested)
        state.run.step += 1
        state.run.losses.append(logged["loss"])
        is_last = state.step == self.config.steps
        end = StepEnd(logged, is_last, self._is_stopping and is_newest, running.was_compiled)
        for callback in self.callbacks:
            callback.on_step_end(state, end)


def _arrival(metrics: StepMetrics) -> tuple[StepMetrics, float]:
    """Runs in a thread of its own, so that the time is the step's end, whatever the loop is doing then."""
    return jax.device_get(metrics), time.monotonic()


def _warn_of_idle_profile(profiled: range, first_step: int, last_step: int) -> None:
    if profiled and (profiled[-1] < first_step or profiled[0] > last_step):
        log.warning(
            "This job runs steps %d to %d. --profile names none of them, so nothing is traced.", first_step, last_step
        )


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Yields an event that SIGTERM or Ctrl-C sets, to ask for a save. A second Ctrl-C acts as it would have."""
    stop_request = threading.Event()
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGINT) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signals}

    def request_stop(number: int, frame: object) -> None:
        stop_request.set()
        if number == signal.SIGINT:
            signal.signal(number, previous_handlers[signal.SIGINT])

    for number in signals:
        signal.signal(number, request_stop)
    try:
        yield stop_request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
