"""`--report-to`: sends a run's settings and numbers to Weights & Biases or MLflow. No row or reply is sent."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any, Protocol

from jaxmodels.errors import InputError, first_line
from jaxmodels.parallel import hosts
from jaxmodels.progress import log
from jaxmodels.training.callbacks import Callback, StepEnd
from jaxmodels.training.state import TrainerState

_DEFAULT_PROJECT = "jaxmodels"
_SECONDS_TO_FINISH = 60


class Tracker(Protocol):
    """Its constructor takes the run's id, name and settings. A resume has the same id, and adds to the same run."""

    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class WeightsAndBiases:
    def __init__(self, run_id: str, name: str, settings: Mapping[str, Any]) -> None:
        import wandb  # An extra.

        # It would otherwise upload the console, which shows rows and replies, and the user's script.
        private = wandb.Settings(console="off", save_code=False, disable_git=True)
        project = os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT)
        name = os.environ.get("WANDB_NAME", name)
        self._run = wandb.init(id=run_id, name=name, project=project, resume="allow", settings=private)
        self._run.config.update(dict(settings), allow_val_change=True)
        # Its own step can only grow, and a resume after a crash takes some steps again.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))


class MLflow:
    _ID_TAG = "jaxmodels.id"

    def __init__(self, run_id: str, name: str, settings: Mapping[str, Any]) -> None:
        import mlflow  # An extra.

        self._client = mlflow.MlflowClient()
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
        experiment = self._client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(experiment_name)
        if earlier := self._client.search_runs([experiment_id], f"tags.`{self._ID_TAG}` = '{run_id}'"):
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, status="RUNNING")
        else:
            self._id = self._client.create_run(experiment_id, tags={self._ID_TAG: run_id}, run_name=name).info.run_id
            # MLflow's parameters cannot change, so they stay those of the first job.
            parameters = [mlflow.entities.Param(key, str(value)) for key, value in settings.items()]
            self._client.log_batch(self._id, params=parameters)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(1000 * time.time())
        self._client.log_batch(self._id, [Metric(key, value, milliseconds, step) for key, value in metrics.items()])

    def finish(self, failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if failed else "FINISHED")


TRACKERS: dict[str, Callable[[str, str, Mapping[str, Any]], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
"""Each under the name of its package, which is also that of its extra."""


class Reporting(Callback):
    """Calls a tracker from a thread of its own, so that one which fails or hangs never costs a step."""

    def __init__(self, name: str) -> None:
        if find_spec(name) is None:
            raise InputError(f"--report-to {name} needs that package. Install jaxmodels with its `{name}` extra.")
        self._name = name
        self._steps: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._run_failed = True
        self._has_warned = False

    @contextlib.contextmanager
    def during_training(self, state: TrainerState) -> Iterator[None]:
        if not hosts.is_first():
            yield
            return
        thread = threading.Thread(target=self._report, args=(state,), daemon=True)
        thread.start()
        try:
            yield
            self._run_failed = False
        finally:
            self._steps.put(None)
            thread.join(_SECONDS_TO_FINISH)
            if thread.is_alive():
                self._warn(f"it has not answered for {_SECONDS_TO_FINISH} s")

    def on_step_end(self, state: TrainerState, end: StepEnd) -> None:
        if hosts.is_first():
            numbers = {name: value for name, value in end.metrics.items() if isinstance(value, int | float)}
            self._steps.put((state.step, numbers))

    def _report(self, state: TrainerState) -> None:
        tracker = None
        with self._warning_of_errors():
            tracker = TRACKERS[self._name](state.folder.id, PurePath(state.folder.name).name, state.folder.settings)
        for step, metrics in iter(self._steps.get, None):
            if tracker:
                with self._warning_of_errors():
                    tracker.log(step, metrics)
        if tracker:
            with self._warning_of_errors():
                tracker.finish(self._run_failed)

    @contextlib.contextmanager
    def _warning_of_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The trackers' errors have no common base class.
            self._warn(first_line(error))

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("Reporting to %s failed (%s). The run goes on, and metrics.jsonl is whole.", self._name, cause)
