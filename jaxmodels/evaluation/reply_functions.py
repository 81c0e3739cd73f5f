"""The user's own function that scores replies, with the signature that TRL calls: a reward, or a metric of `eval`."""

import asyncio
import importlib.util
import inspect
import math
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.errors import InputError, first_few

if TYPE_CHECKING:
    from jaxmodels.inference.generation import Reply

FunctionSource = str | Callable[..., Any]


class AskedRow(Protocol):
    @property
    def row(self) -> Row: ...

    @property
    def original_prompt(self) -> str | list[Turn]:
        """The prompt in the row's own form: a text or a conversation."""

    @property
    def answers(self) -> Sequence[str]: ...


@dataclass
class TrainingProgress:
    """What a function gets as `trainer_state`, under TRL's names. Outside a run both are 0."""

    global_step: int = 0
    max_steps: int = 0


@dataclass
class Rollouts:
    """The replies that are scored in one call, with what the functions have asked to log."""

    questions: Sequence[AskedRow]
    replies: Sequence["Reply"]
    texts: Sequence[str]
    """Each reply as the model wrote it, with its reasoning and its calls."""
    progress: TrainingProgress = field(default_factory=TrainingProgress)
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class ReplyFunction:
    name: str
    function: Callable[..., Any]

    role: ClassVar[str]
    """What messages call it, which is also the name of its flag."""
    choices: ClassVar[str] = "FILE.py:FUNCTION or MODULE:FUNCTION"
    """What that flag takes."""

    @classmethod
    def open(cls, source: FunctionSource) -> Self:
        """Takes a function, FILE.py:FUNCTION or MODULE:FUNCTION."""
        if callable(source):
            return cls(name_of(source), source)
        flag = f"--{cls.role}"
        place, _, name = str(source).rpartition(":")
        if not place or (place.endswith(".py") and not Path(place).expanduser().is_file()):
            problem = f"{place} does not exist" if place else "it names no function"
            raise InputError(f"{flag} is '{source}', but {problem}. Give {cls.choices}.")
        try:
            module = _import_file(Path(place).expanduser()) if place.endswith(".py") else pkgutil.resolve_name(place)
        except (Exception, SystemExit) as error:
            raise InputError(f"Cannot import {place} for {flag}:\n{_traceback(error)}") from error
        function = getattr(module, name, None)
        if not callable(function):
            raise InputError(f"{place} has no function `{name}`. Give {flag} the name of one that it defines.")
        return cls(name, function)

    def check_parameters(self, questions: Sequence[AskedRow]) -> None:
        """Refuses a function that needs an argument which these rows cannot give it."""
        offered = _column_names(questions) | _arguments(Rollouts([], [], [])).keys()
        for name, parameter in inspect.signature(self.function).parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic and name not in offered:
                raise InputError(
                    f"The {self.role} {self.name} takes `{name}`, which is no column of the data. Name its "
                    f"parameters after some of {first_few(sorted(map(str, offered)), 30)}."
                )

    def __call__(self, rollouts: Rollouts) -> list[float]:
        """Returns NaN for each reply that the function has left out with None."""
        try:
            scores = self._called(_arguments(rollouts))
        except (Exception, SystemExit) as error:
            raise InputError(f"The {self.role} {self.name} failed:\n{_traceback(error)}") from error
        count = len(rollouts.replies)
        if not hasattr(scores, "__len__") or isinstance(scores, str | dict) or len(scores) != count:
            raise InputError(f"The {self.role} {self.name} returned {scores!r:.80}. Return a list of {count} numbers.")
        return list(map(self._number, scores, rollouts.questions, rollouts.replies))

    def _called(self, arguments: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        scores = self.function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})
        if not inspect.iscoroutine(scores):
            return scores
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread is running an event loop already.
            return thread.submit(asyncio.run, scores).result()

    def _number(self, value: Any, question: AskedRow, reply: "Reply") -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or np.ndim(value) or not math.isfinite(value):
            raise InputError(
                f"The {self.role} {self.name} gave {value!r:.40} for {question.row.place}, whose reply was "
                f"{reply.text!r:.200}. Return a finite number, or None to leave a reply out."
            )
        return float(value)


def name_of(function: Callable[..., Any]) -> str:
    named = getattr(function, "func", function)  # A functools.partial has no name of its own.
    return getattr(named, "__name__", type(named).__name__)


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_reward_{file.stem}", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    folder = str(file.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # So that it can import the files beside it.
    spec.loader.exec_module(module)
    return module


def _traceback(error: BaseException) -> str:
    """Shows the user's own frames, without those of this file and of Python's importer."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [
        frame for frame in shown.stack if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(shown.format()).rstrip()


def _columns_of(question: AskedRow) -> dict[str, Any]:
    """Returns the row's own columns, and its answer as `answer`, whatever column that came from."""
    answer = {"answer": question.answers[0]} if question.answers else {}
    return {**answer, **question.row.written}


def _column_names(questions: Sequence[AskedRow]) -> set[str]:
    return {name for question in questions for name in _columns_of(question)} - {"prompt"}


def _copied(value: Any) -> Any:
    """Copies lists and dictionaries, but not the media in them. Rows are used again, and a function may edit them."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, list) else value


def _arguments(rollouts: Rollouts) -> dict[str, Any]:
    """Returns TRL's keywords. Each column of the data is one, with a value for each reply."""
    questions = rollouts.questions
    replies = rollouts.replies
    rows = [_copied(_columns_of(question)) for question in questions]
    columns = {name: [row.get(name) for row in rows] for name in _column_names(questions)}
    return columns | {
        "prompts": [_copied(question.original_prompt) for question in questions],
        "completions": [
            text if isinstance(question.original_prompt, str) else [reply.message]
            for question, reply, text in zip(questions, replies, rollouts.texts, strict=True)
        ],
        "replies": list(replies),
        "completion_ids": [list(reply.token_ids) for reply in replies],
        "trainer_state": replace(rollouts.progress),
        "log_metric": lambda name, value: rollouts.metrics.update({name: float(value)}),
        "log_extra": lambda column, values: rollouts.columns.update({column: list(values)}),
    }
