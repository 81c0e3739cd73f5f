"""Runs tasks of lm-evaluation-harness for `eval`."""

import contextlib
import dataclasses
import functools
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.sources.arrow import only_the_hub
from jaxmodels.errors import InputError, first_few
from jaxmodels.evaluation.harness.backend import Backend
from jaxmodels.evaluation.harness.results import results_of
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.suite import TASKS
from jaxmodels.evaluation.task import EvalOptions, Result, Scoring
from jaxmodels.inference.options import DEFAULT_BATCH_SIZE
from jaxmodels.inference.runner import Runner
from jaxmodels.progress import log


class HarnessTasks:
    """Some tasks of the harness. Their names are checked at once, and their data is read before the model loads."""

    def __init__(
        self,
        names: tuple[str, ...],
        folder: Path | None,
        options: EvalOptions,
        limit: int | None,
        examples: int | None,
        *,
        apply_chat_template: bool,
        paired: bool,
    ) -> None:
        self._manager = TaskManager(include_path=folder)
        if unknown := [name for name in names if not self._manager.match_tasks([name])]:
            raise InputError(
                f"There is no task {first_few(unknown)}. "
                f"Give {', '.join((*TASKS, *NAMED_TASKS))}, or one that `jaxmodels harness ls tasks` lists."
            )
        self._names = self._manager.match_tasks(list(names))
        self._options = options
        self._limit = limit
        self._examples = examples
        self._apply_chat_template = apply_chat_template
        self._paired = paired

    def scoring(self, checkpoint: Checkpoint) -> Scoring:
        checkpoint.parts_for("generate")
        has_template = checkpoint.tokenizer.template is not None
        if self._apply_chat_template and not has_template:
            raise InputError(f"{checkpoint.name} has no chat template. Leave out --apply-chat-template.")
        kinds = {kind for task in self._loaded["tasks"].values() for kind in _media_kinds(task)}
        parts = checkpoint.parts_for("generate", *sorted(kinds))
        if kinds and not has_template and not self._options.raw:
            raise InputError(f"{checkpoint.name} has no chat template, which tasks with media use. Add --raw.")
        return Scoring(parts, self._run)

    @functools.cached_property
    def _loaded(self) -> dict[str, Any]:
        # The harness sets these seeds before it reads data, as some tasks shuffle their choices then.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        with self._calling_the_harness():
            return self._manager.load(self._names)

    def _run(self, runner: Runner) -> dict[str, Result]:
        backend = Backend(runner, self._options.batch_size or DEFAULT_BATCH_SIZE, self._options.window, thinking=False)
        results: dict[str, Result] = {}
        for with_template, tasks in self._by_template().items():
            if with_template and not self._apply_chat_template:
                log.info("Tasks with media go through the chat template. --raw turns that off.")
            settings = {"limit": self._limit, "num_fewshot": self._examples, "apply_chat_template": with_template}
            with self._calling_the_harness():
                output = lm_eval.simple_evaluate(backend, tasks=tasks, task_manager=self._manager, **settings)
            results |= results_of(output, self._loaded, paired=self._paired)
        # The harness mixes the requests of its tasks, so only their total is known.
        first = next(iter(results))
        results[first] = dataclasses.replace(results[first], cut_replies=backend.cut_replies)
        return results

    def _by_template(self) -> dict[bool, list[Any]]:
        """Sorts the outermost groups and tasks by whether they get the chat template, which is set for a whole run."""
        groups = self._loaded["groups"]
        runs: dict[bool, list[Any]] = {}
        children = {child for group in groups.values() for child in group.child_names}
        for name, item in (groups | self._loaded["tasks"]).items():
            if name in children:
                continue
            tasks = item.get_all_tasks() if name in groups else [item]
            has_media = any(_media_kinds(task) for task in tasks)
            with_template = self._apply_chat_template or (has_media and not self._options.raw)
            runs.setdefault(with_template, []).append(item)
        return runs

    @contextlib.contextmanager
    def _calling_the_harness(self) -> Iterator[None]:
        try:
            with only_the_hub(), contextlib.redirect_stdout(sys.stderr):  # Some tasks print.
                yield
        except OSError as error:
            raise InputError(f"The harness cannot get the data of {first_few(self._names)}: {error}") from error


def _media_kinds(task: Any) -> list[str]:
    return [kind for kind in ("image", "audio") if task.get_config(f"doc_to_{kind}")]
