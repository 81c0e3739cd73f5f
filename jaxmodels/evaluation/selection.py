"""Which tasks a request names, and the checks of its options."""

from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from jaxmodels.data.sources.base import DataOptions
from jaxmodels.data.sources.opening import Data, Rows, open_rows
from jaxmodels.data.sources.splits import VALIDATION_SPLITS
from jaxmodels.errors import InputError
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.suite import TASKS, OwnTasks
from jaxmodels.evaluation.task import EvalOptions, Result, Scoring
from jaxmodels.progress import log
from jaxmodels.settings import split_names

if TYPE_CHECKING:
    from jaxmodels.checkpoint.read.checkpoint import Checkpoint

OUR_TASKS = ", ".join((*TASKS, *NAMED_TASKS))


class _Tasks(Protocol):
    def scoring(self, checkpoint: "Checkpoint") -> Scoring:
        """Refuses a checkpoint that does not suit the tasks."""


def require_harness(what: str) -> None:
    if find_spec("lm_eval") is None:
        raise InputError(f"{what} needs lm-evaluation-harness. Install jaxmodels with its `harness` extra.")


class Selection:
    """Takes the flags of `eval`. The user's own data is read and checked at once, before any model loads."""

    def __init__(
        self,
        task: str | None,
        data: Data,
        *,
        limit: int | None = None,
        task_folder: Path | None = None,
        examples: int | None = None,
        apply_chat_template: bool = False,
        paired: bool = False,
        **flags: Any,
    ) -> None:
        sources = data if isinstance(data, tuple) else () if data is None else (data,)
        reading = DataOptions.from_flags(flags, default_splits=("test", *VALIDATION_SPLITS))
        flags["labels"] = split_names(flags["labels"]) if flags.get("labels") else None
        options = EvalOptions(**{key: value for key, value in flags.items() if value is not None})
        if any(count is not None and count < 1 for count in (limit, options.batch_size, options.max_new_tokens)):
            raise InputError("limit, batch_size and max_new_tokens must be at least 1.")
        max_new_tokens = flags.get("max_new_tokens")
        named, for_harness = _sorted_names(task, bool(sources), reading)
        if not for_harness and (task_folder or examples is not None or apply_chat_template):
            raise InputError(
                "--task-folder, --examples and --apply-chat-template are for the tasks of lm-evaluation-harness. "
                "Name one in --task."
            )
        if apply_chat_template and options.raw:
            raise InputError(
                "--raw skips the chat template, which --apply-chat-template asks for. Give one of the two."
            )
        names = [fspath(each) for each in sources if isinstance(each, str | PathLike)]

        self._selected: list[_Tasks] = []
        self._has_palette = options.palette is not None
        self.rows: list[Rows] = []
        """The user's data."""
        if named:
            from jaxmodels.evaluation.named.selection import NamedTasks

            if len(names) < len(sources):
                raise InputError(f"Your copy of {named[0]} must be a path or a hub id. Save it, and give that.")
            self._selected.append(benchmarks := NamedTasks(named, names, reading, options, limit, max_new_tokens))
            self.rows = benchmarks.rows
        if for_harness:
            require_harness(f"'{for_harness[0]}' is none of {OUR_TASKS}, and any other task")
            from jaxmodels.evaluation.harness.tasks import HarnessTasks

            if max_new_tokens:
                log.warning("--max-new-tokens has no effect on the harness's tasks, which set their own max_gen_toks.")
            switches = {"apply_chat_template": apply_chat_template, "paired": paired}
            self._selected.append(HarnessTasks(for_harness, task_folder, options, limit, examples, **switches))
        if not self._selected:
            task = task or ("perplexity" if names and all(name.lower().endswith(".txt") for name in names) else None)
            self.rows = [open_rows(sources, reading)] if sources else []
            self._selected.append(OwnTasks(task, next(iter(self.rows), None), options, limit, max_new_tokens))

    def scoring(self, checkpoint: "Checkpoint") -> Scoring:
        """Refuses a checkpoint that does not suit the tasks, or that is not whole."""
        if self._has_palette and "segment" not in checkpoint.uses:
            raise InputError(f"--palette is for segmentation, which {checkpoint.name} does not do. Leave it out.")
        several = [tasks.scoring(checkpoint) for tasks in self._selected]
        checkpoint.check()
        return Scoring(
            [*dict.fromkeys(part for each in several for part in each.parts)],
            lambda runner: {name: result for each in several for name, result in each.run(runner).items()},
        )


def _sorted_names(task: str | None, has_data: bool, reading: DataOptions) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the named tasks and those of the harness, and refuses the data flags that do not go with them."""
    names = tuple(dict.fromkeys(split_names(task))) if task and task not in TASKS else ()
    named, others = (tuple(name for name in names if (name in NAMED_TASKS) == is_named) for is_named in (True, False))
    if alone := [name for name in names if name in TASKS]:
        raise InputError(f"--task {alone[0]} cannot be one of several. Give it a command of its own.")
    if has_data and others:
        raise InputError(f"--data goes with a --task of {OUR_TASKS}, and '{others[0]}' is none of them.")
    if not (has_data or named):
        reading.refuse_without_data()
    if others and (given := reading.given_flags):
        raise InputError(f"{given[0]} does not reach the harness's task '{others[0]}'. Give that a command of its own.")
    if len(named) > 1 and (has_data or reading.subset or reading.columns.pairs):
        raise InputError("--data, --subset and --columns describe one data set. Give each task a command of its own.")
    return named, others


def summary_of(results: dict[str, Result]) -> dict[str, Any]:
    """Returns what `eval --json` prints for one checkpoint."""
    metrics = {
        name: {"data": data, "value": metric.value, "stderr": metric.stderr, "samples": metric.samples}
        for data, result in results.items()
        for name, metric in result.metrics.items()
    }
    scored = metrics.get("perplexity")
    counts = {
        name: sum(getattr(result, name) for result in results.values()) for name in ("skipped_rows", "cut_replies")
    }
    return {"metrics": metrics, **counts} | (
        {"perplexity": scored["value"], "tokens": scored["samples"]} if scored else {}
    )


def samples_of(results: dict[str, Result]) -> list[dict[str, Any]]:
    return [{"data": name, **sample} for name, result in results.items() for sample in result.samples]
