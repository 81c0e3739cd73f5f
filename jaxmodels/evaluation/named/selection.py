"""The benchmarks that one command names."""

import functools
import pkgutil
from collections.abc import Sequence
from dataclasses import replace

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.sources.opening import Rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.named.reading import open_benchmark
from jaxmodels.evaluation.task import EvalOptions, Result, Scoring, Task, run_tasks
from jaxmodels.inference.runner import Runner


class NamedTasks:
    """The hub's data runs to gigabytes, so it is fetched only once a checkpoint has proved to suit it."""

    def __init__(
        self,
        names: Sequence[str],
        data: Sequence[str],
        data_options: DataOptions,
        options: EvalOptions,
        limit: int | None,
        max_new_tokens: int | None,
    ) -> None:
        self._names = names
        self._data = data
        self._data_options = data_options
        self._options = options
        self._limit = limit
        self._max_new_tokens = max_new_tokens
        self.rows: list[Rows] = []
        self._tasks = self._read() if data else {}

    def scoring(self, checkpoint: Checkpoint) -> Scoring:
        parts = checkpoint.parts_for("generate", *(NAMED_TASKS[name].medium for name in self._names))
        if checkpoint.tokenizer.template is None and not self._options.raw:
            raise InputError(f"{checkpoint.name} has no chat template, as is usual for a base model. Add --raw.")
        self._tasks = self._tasks or self._read()
        return Scoring(parts, functools.partial(_run, self._tasks))

    def _read(self) -> dict[str, Task]:
        tasks = {}
        for name in self._names:
            benchmark = NAMED_TASKS[name]
            task_class = pkgutil.resolve_name(f"{__package__}.{benchmark.task}")
            options = replace(self._options, max_new_tokens=self._max_new_tokens or benchmark.max_new_tokens)
            for subset, rows in open_benchmark(benchmark, self._data, self._data_options).items():
                self.rows.append(rows)
                tasks[f"{name}/{subset}" if subset else name] = task_class(rows, options, self._limit)
        return tasks


def _run(tasks: dict[str, Task], runner: Runner) -> dict[str, Result]:
    results = {}
    for name, result in run_tasks(tasks, runner).items():
        metrics = {f"{name}/{key}": metric for key, metric in result.metrics.items()}
        results[name] = replace(result, metrics=metrics)
    return results
