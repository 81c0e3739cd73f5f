"""Which tasks to run: one on the user's file, or the bundled suite on each modality that the model has."""

import functools
import pkgutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from jaxmodels.data.sources.opening import Rows, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError, first_few
from jaxmodels.evaluation.task import EvalOptions, Scoring, Task, run_tasks
from jaxmodels.progress import log

if TYPE_CHECKING:
    from jaxmodels.checkpoint.read.checkpoint import Checkpoint

# By name, so that the command line can list them without importing JAX.
TASKS = {
    "perplexity": "jaxmodels.evaluation.tasks.likelihood:Perplexity",
    "multiple-choice": "jaxmodels.evaluation.tasks.likelihood:MultipleChoice",
    "exact-match": "jaxmodels.evaluation.tasks.answers:ExactMatch",
    "json": "jaxmodels.evaluation.tasks.answers:JsonMatch",
    "wer": "jaxmodels.evaluation.tasks.answers:WordErrorRate",
    "cer": "jaxmodels.evaluation.tasks.answers:CharacterErrorRate",
    "segmentation": "jaxmodels.evaluation.tasks.pictures:Segmentation",
    "pose": "jaxmodels.evaluation.tasks.heads:PoseEvaluation",
    "normal": "jaxmodels.evaluation.tasks.heads:NormalEvaluation",
    "pointmap": "jaxmodels.evaluation.tasks.heads:PointmapEvaluation",
    "matting": "jaxmodels.evaluation.tasks.heads:MattingEvaluation",
    "reconstruction": "jaxmodels.evaluation.tasks.pictures:Reconstruction",
}
_OWN_METRICS_ALONE = "--metric"
"""Stands for the task where the user's functions give the only metrics."""
_CLASSES = TASKS | {_OWN_METRICS_ALONE: "jaxmodels.evaluation.tasks.answers:RepliesAlone"}
_ONLY_TASK = {"segment": "segmentation", "encode": "reconstruction"}

BUNDLED = Path(__file__).with_name("bundled")


@dataclass(frozen=True)
class _Entry:
    name: str
    uses: tuple[str, ...]
    task: str
    file: str
    max_new_tokens: int = 1


_SUITE = (
    _Entry("text", ("generate",), "perplexity", "text.txt"),
    _Entry("digits", ("generate", "image"), "exact-match", "digits.jsonl", max_new_tokens=8),
    _Entry("speech", ("generate", "audio"), "wer", "speech.jsonl", max_new_tokens=32),
    _Entry("digits", ("encode", "decode"), "reconstruction", "digits.jsonl"),
)


def default_task(uses: Collection[str], data: str) -> str:
    """Returns the task for a model that can be scored in only one way."""
    for use, task in _ONLY_TASK.items():
        if use in uses:
            return task
    raise InputError(f"Say how to score {data} with --task: {', '.join(TASKS)}.")


def own_task(name: str, rows: Rows, options: EvalOptions, limit: int | None) -> Task:
    return pkgutil.resolve_name(_CLASSES[name])(rows, options, limit)


def bundled_tasks(
    name: str | None, uses: Collection[str], options: EvalOptions, limit: int | None, max_new_tokens: int | None
) -> dict[str, Task]:
    entries = [entry for entry in _SUITE if set(entry.uses) <= set(uses) and name in (None, entry.task)]
    if not entries:
        raise InputError(f"No bundled {name or 'test'} data suits this model. Give your own with --data.")
    # The answers are digits, and "7" is as right as "seven".
    options = replace(options, spell_digits=True)
    return {
        entry.name: own_task(
            entry.task,
            open_rows(BUNDLED / entry.file, DataOptions(quiet=True)),
            replace(options, max_new_tokens=max_new_tokens or entry.max_new_tokens),
            limit,
        )
        for entry in entries
    }


def _task_for_own_metrics(task: str | None, rows: Rows | None) -> str:
    if task is None and rows is None:
        raise InputError("--metric needs prompts to reply to. Give --data, or a --task such as docvqa.")
    if task and not pkgutil.resolve_name(TASKS[task]).generates_replies:
        raise InputError(f"--metric scores replies, and --task {task} generates none. Give each a command of its own.")
    return task or _OWN_METRICS_ALONE


class OwnTasks:
    """One task on the user's rows, or without rows the bundled suite."""

    def __init__(
        self, task: str | None, rows: Rows | None, options: EvalOptions, limit: int | None, max_new_tokens: int | None
    ) -> None:
        if options.own_metrics:
            task = _task_for_own_metrics(task, rows)
        self._task = task
        self._rows = rows
        self._options = options
        self._limit = limit
        self._max_new_tokens = max_new_tokens
        self._checked: dict[str, Task] = {}
        if rows and task:  # Where the task is known, bad rows are reported before any download.
            self._on_rows(task, rows)

    def scoring(self, checkpoint: "Checkpoint") -> Scoring:
        if rows := self._rows:
            name = self._task or checkpoint.task or default_task(checkpoint.family.needs, rows.name)
            tasks = self._on_rows(name, rows)
        else:
            tasks = self._bundled(checkpoint)
        checkpoint.parts_for(*(use for task in tasks.values() for use in task.uses))
        return Scoring(checkpoint.parts, functools.partial(run_tasks, tasks))

    def _on_rows(self, task: str, rows: Rows) -> dict[str, Task]:
        if task not in self._checked:
            self._checked[task] = own_task(task, rows, self._options, self._limit)
        file_names = [Path(source.name).name for source in rows.sources]
        return {first_few(file_names, 2): self._checked[task]}

    def _bundled(self, checkpoint: "Checkpoint") -> dict[str, Task]:
        options = self._options
        if checkpoint.family.generates:
            checkpoint.require("decoder")
            if not options.raw and checkpoint.tokenizer.template is None and len(checkpoint.parts) > 1:
                log.warning("%s has no chat template, so the suite's prompts are given raw.", checkpoint.name)
                options = replace(options, raw=True)
        return bundled_tasks(self._task, checkpoint.uses, options, self._limit, self._max_new_tokens)
