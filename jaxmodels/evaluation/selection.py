"""Which tasks a request names, and the checks of its options."""

from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from jaxmodels.data.rows.columns import ColumnMapping
from jaxmodels.data.sources.opening import Data, Rows, open_rows
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.errors import InputError
from jaxmodels.evaluation.named import NAMED_TASKS
from jaxmodels.evaluation.own_metrics import MetricSources, open_metrics
from jaxmodels.evaluation.suite import TASKS, OwnTasks
from jaxmodels.evaluation.task import EvalOptions, Result, Scoring
from jaxmodels.progress import log
from jaxmodels.settings import split_names

if TYPE_CHECKING:
    from jaxmodels.checkpoint.read.checkpoint import Checkpoint
    from jaxmodels.inference.runner import Runner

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
        metric: MetricSources = None,
        task_folder: Path | None = None,
        examples: int | None = None,
        apply_chat_template: bool = False,
        paired: bool = False,
        split: str | None = None,
        subset: str | None = None,
        columns: ColumnMapping = None,
        skip_bad_rows: bool | None = None,
        workers: int | None = None,
        **flags: Any,
    ) -> None:
        sources = _as_sources(data)
        data_options = DataOptions.of(
            split=split, subset=subset, columns=columns, skip_bad_rows=skip_bad_rows, workers=workers
        )
        data_options = data_options.for_scoring()
        flags["labels"] = split_names(flags["labels"]) if flags.get("labels") else None
        given = {key: value for key, value in flags.items() if value is not None}
        options = EvalOptions(**given, own_metrics=open_metrics(metric))
        if any(count is not None and count < 1 for count in (limit, options.batch_size, options.max_new_tokens)):
            raise InputError("limit, batch_size and max_new_tokens must be at least 1.")
        max_new_tokens = flags.get("max_new_tokens")
        named, for_harness = _split_task_names(task, bool(sources), data_options)
        if not for_harness and (task_folder or examples is not None or apply_chat_template):
            raise InputError(
                "--task-folder, --examples and --apply-chat-template are for the tasks of lm-evaluation-harness. "
                "Name one in --task."
            )
        if for_harness and options.own_metrics:
            raise InputError(
                f"--metric does not reach the harness's task '{for_harness[0]}'. Give that a command of its own."
            )
        if apply_chat_template and options.raw:
            raise InputError(
                "--raw skips the chat template, which --apply-chat-template asks for. Give one of the two."
            )
        paths = [fspath(source) for source in sources if isinstance(source, str | PathLike)]

        self._selected: list[_Tasks] = []
        self._has_palette = options.palette is not None
        self.rows: list[Rows] = []
        """The user's data."""
        if named:
            from jaxmodels.evaluation.named.selection import NamedTasks  # This imports JAX.

            if len(paths) < len(sources):
                raise InputError(f"Your copy of {named[0]} must be a path or a hub id. Save it, and give that.")
            benchmarks = NamedTasks(named, paths, data_options, options, limit, max_new_tokens)
            self._selected.append(benchmarks)
            self.rows = benchmarks.rows
        if for_harness:
            require_harness(f"'{for_harness[0]}' is none of {OUR_TASKS}, and any other task")
            from jaxmodels.evaluation.harness.tasks import HarnessTasks

            if max_new_tokens:
                log.warning("--max-new-tokens has no effect on the harness's tasks, which set their own max_gen_toks.")
            self._selected.append(
                HarnessTasks(
                    for_harness,
                    task_folder,
                    options,
                    limit,
                    examples,
                    apply_chat_template=apply_chat_template,
                    paired=paired,
                )
            )
        if not self._selected:
            are_texts = bool(paths) and all(path.lower().endswith(".txt") for path in paths)
            if are_texts and not (task or options.own_metrics):
                task = "perplexity"
            rows = None
            if sources:
                rows = open_rows(sources, data_options)
                self.rows = [rows]
            self._selected.append(OwnTasks(task or None, rows, options, limit, max_new_tokens))

    def scoring(self, checkpoint: "Checkpoint") -> Scoring:
        """Refuses a checkpoint that does not suit the tasks, or that is not whole."""
        if self._has_palette and "segment" not in checkpoint.uses:
            raise InputError(f"--palette is for segmentation, which {checkpoint.name} does not do. Leave it out.")
        scorings = [tasks.scoring(checkpoint) for tasks in self._selected]
        checkpoint.check()

        def run(runner: "Runner") -> dict[str, Result]:
            results: dict[str, Result] = {}
            for scoring in scorings:
                results |= scoring.run(runner)
            return results

        distinct_parts = dict.fromkeys(part for scoring in scorings for part in scoring.parts)
        return Scoring(list(distinct_parts), run)


def _as_sources(data: Data) -> tuple[Any, ...]:
    if data is None:
        return ()
    return data if isinstance(data, tuple) else (data,)


def _split_task_names(
    task: str | None, has_data: bool, data_options: DataOptions
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the named tasks and those of the harness, and refuses the data flags that do not go with them."""
    names = tuple(dict.fromkeys(split_names(task))) if task and task not in TASKS else ()
    named = tuple(name for name in names if name in NAMED_TASKS)
    for_harness = tuple(name for name in names if name not in NAMED_TASKS)
    if own_tasks := [name for name in names if name in TASKS]:
        raise InputError(f"--task {own_tasks[0]} cannot be one of several. Give it a command of its own.")
    if has_data and for_harness:
        raise InputError(f"--data goes with a --task of {OUR_TASKS}, and '{for_harness[0]}' is none of them.")
    if not (has_data or named):
        data_options.refuse_without_data()
    if for_harness and data_options.given_flags:
        flag = data_options.given_flags[0]
        raise InputError(
            f"{flag} does not reach the harness's task '{for_harness[0]}'. Give that a command of its own."
        )
    if len(named) > 1 and (has_data or data_options.subset or data_options.columns.pairs):
        raise InputError("--data, --subset and --columns describe one data set. Give each task a command of its own.")
    return named, for_harness


def summary_of(results: dict[str, Result]) -> dict[str, Any]:
    """Returns what `eval --json` prints for one checkpoint."""
    metrics = {
        name: {"data": data, "value": metric.value, "stderr": metric.stderr, "samples": metric.samples}
        for data, result in results.items()
        for name, metric in result.metrics.items()
    }
    summary: dict[str, Any] = {
        "metrics": metrics,
        "skipped_rows": sum(result.skipped_rows for result in results.values()),
        "cut_replies": sum(result.cut_replies for result in results.values()),
    }
    if perplexity := metrics.get("perplexity"):
        summary |= {"perplexity": perplexity["value"], "tokens": perplexity["samples"]}
    return summary


def samples_of(results: dict[str, Result]) -> list[dict[str, Any]]:
    return [{"data": name, **sample} for name, result in results.items() for sample in result.samples]
