"""What scores a reply: a function with the signature that TRL calls, or a built-in metric."""

import asyncio
import importlib.util
import inspect
import math
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.batches.prompts import Question
from jaxmodels.errors import InputError
from jaxmodels.evaluation.tasks.normalization import answer_tokens
from jaxmodels.inference.generation import Reply
from jaxmodels.metrics import word_errors, words
from jaxmodels.training.run_folder.code_fingerprints import name_of

RewardSource = str | Callable[..., Any]


@dataclass
class Rollouts:
    """The replies of one step, with what the reward functions have asked to log."""

    questions: Sequence[Question]
    replies: Sequence[Reply]
    texts: Sequence[str]
    """Each reply as the model wrote it, with its reasoning and its calls."""
    step: int
    last_step: int
    metrics: dict[str, float] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)


def _exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(answer_tokens(reply) in map(answer_tokens, answers))


def _word_accuracy(reply: str, answers: Sequence[str]) -> float:
    return max(1 - word_errors(words(answer), words(reply)) / len(words(answer)) for answer in answers)


class _Metric(NamedTuple):
    score: Callable[[str, Sequence[str]], float]
    tokenize: Callable[[str], Sequence[Any]]
    """An answer that gives no tokens cannot be scored."""


_BUILT_IN = {"exact-match": _Metric(_exact_match, answer_tokens), "wer": _Metric(_word_accuracy, words)}


@dataclass(frozen=True)
class BuiltInReward:
    name: str
    reads_columns = False

    def check(self, question: Question) -> None:
        if not question.answers or not all(map(_BUILT_IN[self.name].tokenize, question.answers)):
            question.row.refuse("answer", f"the right reply, which --reward {self.name} needs")

    def __call__(self, rollouts: Rollouts) -> list[float]:
        score = _BUILT_IN[self.name].score
        pairs = zip(rollouts.replies, rollouts.questions, strict=True)
        return [score(reply.answer, question.answers) for reply, question in pairs]


@dataclass(frozen=True)
class FunctionReward:
    name: str
    function: Callable[..., Any]
    reads_columns = True

    def check(self, question: Question) -> None:
        """Any row will do, since only the function knows what it needs."""

    def __call__(self, rollouts: Rollouts) -> list[float]:
        """Returns NaN for each reply that the function has left out with None."""
        try:
            scores = self._called(_arguments(rollouts))
        except (Exception, SystemExit) as error:
            raise InputError(f"The reward {self.name} failed:\n{_traceback(error)}") from error
        if not hasattr(scores, "__len__") or isinstance(scores, str | dict) or len(scores) != len(rollouts.replies):
            count = len(rollouts.replies)
            raise InputError(f"The reward {self.name} returned {scores!r:.80}. Return a list of {count} numbers.")
        return list(map(self._number, scores, rollouts.questions, rollouts.replies))

    def _called(self, arguments: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        scores = self.function(**{name: value for name, value in arguments.items() if takes_all or name in parameters})
        if not inspect.iscoroutine(scores):
            return scores
        with ThreadPoolExecutor(1) as thread:  # A notebook's own thread is running an event loop already.
            return thread.submit(asyncio.run, scores).result()

    def _number(self, value: Any, question: Question, reply: Reply) -> float:
        if value is None:
            return math.nan
        if not hasattr(value, "__float__") or np.ndim(value) or not math.isfinite(value):
            raise InputError(
                f"The reward {self.name} gave {value!r:.40} for {question.row.place}, whose reply was "
                f"{reply.text!r:.200}. Return a finite number, or None to leave a reply out."
            )
        return float(value)


Reward = BuiltInReward | FunctionReward


def open_reward(source: RewardSource) -> Reward:
    """Takes a function, FILE.py:FUNCTION, MODULE:FUNCTION or the name of a built-in reward."""
    if callable(source):
        return FunctionReward(name_of(source), source)
    if source in _BUILT_IN:
        return BuiltInReward(source)
    place, _, name = str(source).rpartition(":")
    if not place or (place.endswith(".py") and not Path(place).expanduser().is_file()):
        problem = f"{place} does not exist" if place else "it names no function"
        raise InputError(f"--reward is '{source}', but {problem}. Give FILE.py:FUNCTION, {' or '.join(_BUILT_IN)}.")
    try:
        module = _import_file(Path(place).expanduser()) if place.endswith(".py") else pkgutil.resolve_name(place)
    except Exception as error:
        raise InputError(f"Cannot import {place} for --reward:\n{_traceback(error)}") from error
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{place} has no function `{name}`. Give --reward the name of one that it defines.")
    return FunctionReward(name, function)


def _import_file(file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"_reward_{file.stem}", file)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(file.resolve().parent))  # So that it can import the files beside it.
    spec.loader.exec_module(module)
    return module


def _traceback(error: BaseException) -> str:
    """Shows the user's own frames, without those of this file and of Python's importer."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [
        frame for frame in shown.stack if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(shown.format()).rstrip()


def _columns_of(question: Question) -> dict[str, Any]:
    """Returns the row's own columns, and its answer as `answer`, whatever column that came from."""
    answer = {"answer": question.answers[0]} if question.answers else {}
    return {**answer, **question.row.written}


def _arguments(rollouts: Rollouts) -> dict[str, Any]:
    """Returns TRL's keywords. Each column of the data is one, with a value for each reply."""
    questions = rollouts.questions
    replies = rollouts.replies
    rows = [_columns_of(question) for question in questions]
    names = {name for row in rows for name in row} - {"prompt"}
    columns = {name: [row.get(name) for row in rows] for name in names}
    return columns | {
        "prompts": [question.original_prompt for question in questions],
        "completions": [
            text if isinstance(question.original_prompt, str) else [reply.message]
            for question, reply, text in zip(questions, replies, rollouts.texts, strict=True)
        ],
        "replies": list(replies),
        "completion_ids": [list(reply.token_ids) for reply in replies],
        "trainer_state": SimpleNamespace(global_step=rollouts.step, max_steps=rollouts.last_step),
        "log_metric": lambda name, value: rollouts.metrics.update({name: float(value)}),
        "log_extra": lambda column, values: rollouts.columns.update({column: list(values)}),
    }
