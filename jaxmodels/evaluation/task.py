"""What every task has in common."""

import abc
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from jaxmodels.data.checking import check_again, read_checked
from jaxmodels.data.examples.marked_chat import render_row
from jaxmodels.data.examples.palette import PaletteSource
from jaxmodels.data.rows.forms import template_variables
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.data.sources.opening import Rows
from jaxmodels.evaluation.own_metrics import OwnMetric
from jaxmodels.evaluation.reply_functions import TrainingProgress
from jaxmodels.inference.options import DEFAULT_BATCH_SIZE
from jaxmodels.inputs.media import LABEL_TEMPLATE
from jaxmodels.inputs.prompt import Prompt, PromptBuilder
from jaxmodels.metrics import Metric
from jaxmodels.progress import progress

if TYPE_CHECKING:
    from jaxmodels.inference.runner import Runner

Item = TypeVar("Item")


@dataclass(frozen=True)
class EvalOptions:
    batch_size: int | None = None
    max_new_tokens: int | None = None
    window: int | None = None
    stride: int | None = None
    raw: bool = False
    spell_digits: bool = False
    labels: tuple[str, ...] = ()
    template: str = LABEL_TEMPLATE
    palette: PaletteSource | None = None
    own_metrics: tuple[OwnMetric, ...] = ()
    progress: TrainingProgress = field(default_factory=TrainingProgress)


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Metric]
    samples: list[dict[str, Any]]
    tokens_digest: bytes = b""
    """A hash of the scored tokens, where the metrics are per token and so depend on the tokenizer."""
    skipped_rows: int = 0
    cut_replies: int = 0


@dataclass(frozen=True)
class Scoring:
    """What is to be run on one checkpoint, once these parts of it are loaded. It may be run any number of times."""

    parts: Sequence[str]
    run: Callable[["Runner"], dict[str, Result]]


class Task(abc.ABC):
    """A way to score a model on rows. It checks them at once, so a bad one is reported before the model loads."""

    uses: tuple[str, ...] = ("generate",)
    """What the model must be able to do."""
    generates_replies = False

    def __init__(self, rows: Rows, options: EvalOptions, limit: int | None = None) -> None:
        def parsed(row: Row) -> Any:
            example = self.parse(row)
            row.finish(hands_on_columns=bool(options.own_metrics))
            return example

        self.options = options
        self._source = rows
        self._rows_asked_for = len(range(len(rows))[:limit])
        self.cut_replies = 0
        self._keep(read_checked(rows, parsed, limit))

    def _keep(self, pairs: Sequence[tuple[Row, Any]]) -> None:
        self.rows = [row for row, _ in pairs]
        self.examples = [example for _, example in pairs]

    def check_with_model(self, check: Callable[[Row, Any], object]) -> None:
        """Tries every row before the long work starts, since only the model can show some rows to be bad."""
        self._keep(check_again(self._source, list(zip(self.rows, self.examples, strict=True)), check))

    @property
    def batch_size(self) -> int:
        return self.options.batch_size or DEFAULT_BATCH_SIZE

    def question(self, runner: "Runner", row: Row, turns: list[Turn], *, await_reply: bool = True) -> Prompt:
        """Builds a row's prompt. Unless the row says otherwise thinking is off, as the whole reply is the answer."""
        variables = template_variables(row)
        if self.options.raw or runner.tokenizer.template is None:
            return runner.prompt(turns, self.options.raw, await_reply=await_reply, variables=variables)
        chat = render_row(PromptBuilder(runner.tokenizer, runner.processor), row, turns)
        if any(piece.start < 0 for piece in chat.pieces):
            row.notes.add("The chat template leaves out some reasoning.")
        if await_reply and not variables.get("enable_thinking") and "enable_thinking" in chat.variables:
            chat.variables["enable_thinking"] = False
        return runner.prompt(chat.messages, await_reply=await_reply, variables=chat.variables)

    @abc.abstractmethod
    def parse(self, row: Row) -> Any: ...

    @abc.abstractmethod
    def run(self, runner: "Runner") -> Result: ...

    def counted(self, runner: "Runner") -> Result:
        """Runs the task, and adds the counts of what it could not score in full."""
        result = self.run(runner)
        return replace(result, skipped_rows=self._rows_asked_for - len(self.rows), cut_replies=self.cut_replies)


def run_tasks(tasks: dict[str, Task], runner: "Runner") -> dict[str, Result]:
    """Runs copies, so that the rows which one model cannot take are still there for the next."""
    return {name: copy.copy(task).counted(runner) for name, task in tasks.items()}


def batches(items: Sequence[Item], size: int, label: str, unit: str) -> Iterator[Sequence[Item]]:
    with progress(label, len(items), unit) as bar:
        for start in range(0, len(items), size):
            batch = items[start : start + size]
            yield batch
            bar.update(len(batch))
