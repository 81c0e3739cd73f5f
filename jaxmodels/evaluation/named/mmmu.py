"""MMMU, with the prompts of lm-evaluation-harness and both our reading of a reply and its authors'."""

import ast
import contextlib
import re
import string
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxmodels.data.rows.cells import is_empty, listed
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn
from jaxmodels.evaluation.harness.placeholders import interleaved, marked_text
from jaxmodels.evaluation.named.options import named_option, without_markup
from jaxmodels.evaluation.task import Result
from jaxmodels.evaluation.tasks.answers import AnsweredRow, ReplyTask
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.embedded import unwrapped
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.metrics import ratio
from jaxmodels.progress import log

_LETTERS = string.ascii_uppercase
_PLACEHOLDER = re.compile(r"<image ([1-7])>")
_CHOOSE = "Answer with the option's letter from the given choices directly."
_ANSWER = "Answer the question using a single word or phrase."

_LEADS = ("could be ", "so ", "is ", "thus ", "therefore ", "final ", "answer ", "result ")
"""The words after which a line of a reply may state its answer."""
_NUMBERS = (
    r"-?\b\d{1,3}(,\d{3})+\b",
    r"-?\d+(\.\d+)?[eE][+-]?\d+",
    r"-?(\d*\.\d+|\d+\b)(?![,\d]|[eE][+-]?\d)",
)


@dataclass(frozen=True)
class _Question(AnsweredRow):
    options: tuple[str, ...]
    """An open question has none."""
    seed: int


class Mmmu(ReplyTask):
    def parse(self, row: Row) -> _Question:
        text = row.required_text("prompt", "the question")
        options = _options(row)
        answers = _answers(row)
        if options and not set(answers) <= set(_LETTERS[: len(options)]):
            row.refuse("answer", "the letter of an option")
        lines = "\n".join(f"({letter}) {option}" for letter, option in zip(_LETTERS, options, strict=False))
        text = f"{text}\n\n{lines}\n\n{_CHOOSE}" if options else f"{text}\n\n{_ANSWER}"
        with row.blamed():
            content = interleaved(_PLACEHOLDER.sub("<image>", text), {"image": _pictures(row, text)})
        return _Question([{"role": "user", "content": content}], answers, options, zlib.crc32(text.encode()))

    def question(self, runner: Runner, row: Row, turns: list[Turn], *, await_reply: bool = True) -> Prompt:
        if self.options.raw:  # A raw prompt would put all the pictures first, and options may be pictures.
            text, media = marked_text(runner, turns[0]["content"])
            parts: list[dict[str, Any]] = [{"type": "image", "image": medium} for medium in media]
            parts.append({"type": "text", "text": text})
            turns = [{"role": "user", "content": parts}]
        return super().question(runner, row, turns, await_reply=await_reply)

    def run(self, runner: Runner) -> Result:
        samples = [sample | _judged(sample["reply"], example) for example, sample in self.replies(runner)]
        if unnamed := sum(sample.get("chosen", "") is None for sample in samples):
            log.warning("%d of %d replies name no option, and count as wrong.", unnamed, len(samples))
        metrics = {
            "accuracy": ratio([sample["correct"] for sample in samples]),
            "accuracy_by_authors_rule": ratio([sample["correct_by_authors_rule"] for sample in samples]),
        }
        return Result(metrics, samples)


def _as_list(cell: Any) -> Any:
    """The data set stores lists as Python spells them."""
    if isinstance(cell, str) and cell.startswith("["):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = ast.literal_eval(cell)
            if isinstance(value, list):
                return value
    return cell


def _options(row: Row) -> tuple[str, ...]:
    options = _as_list(row.take("choices")) or []
    kind = row.values.get("question_type")
    if kind == "open" or (kind is None and not options):
        return ()
    if not isinstance(options, list) or not 2 <= len(options) <= len(_LETTERS):
        row.refuse("choices", "a list of 2 to 26 options, as in \"['red', 'blue']\"")
    return tuple(map(str, options))


def _answers(row: Row) -> tuple[str, ...]:
    cell = row.take("answer")
    items = listed(_as_list(cell))
    # A list of texts holds alternatives, while "[0, 1]" is one answer.
    if not all(isinstance(item, str) for item in items):
        items = listed(cell)
    answers = tuple(str(item) for item in items)
    if not answers or any(answer.strip() in ("", "?") for answer in answers):
        row.refuse("answer", "the right answer, so choose a --split that has answers")
    return answers


def _pictures(row: Row, text: str) -> list[Any]:
    """Returns a picture for each placeholder. One may be shown several times."""
    cells: dict[int, Any] = dict(enumerate(row.media_sources("image"), 1))
    if not cells:
        cells = {number: row.values.get(f"image_{number}") for number in range(1, 8)}
    pictures = {number: cell for number, cell in cells.items() if not is_empty(cell)}
    shown = [int(number) for number in _PLACEHOLDER.findall(text)]
    if absent := sorted(set(shown) - pictures.keys()):
        row.fail(f"it has <image {absent[0]}>, and no picture in `image_{absent[0]}`. Add one, or remove the tag")
    if pictures.keys() - set(shown):
        row.notes.add("A picture that neither the question nor an option names is not shown, as in the harness.")
    return [row.located("image", unwrapped(pictures[number])) for number in shown]


def _judged(reply: str, question: Any) -> dict[str, Any]:
    if not question.options:
        return {
            "correct": states_answer(without_markup(reply), question.answers),
            "correct_by_authors_rule": states_answer(reply, question.answers),
        }
    chosen = named_option(reply, question.options)
    authors_choice = chosen_option(reply, question.options)
    # The guess depends only on the question, so that it adds no noise to the difference between two models.
    guess = _LETTERS[question.seed % len(question.options)]
    return {
        "chosen": chosen,
        "correct": chosen in question.answers,
        "guessed": not authors_choice,
        "correct_by_authors_rule": (authors_choice or guess) in question.answers,
    }


def chosen_option(reply: str, options: Sequence[str]) -> str | None:
    """The authors' rule: the last letter in brackets, or else the last on its own, or else the last option quoted."""
    for mark in ",.!?;:'":
        reply = reply.strip(mark)
    reply = f" {reply} "
    letters = _LETTERS[: len(options)]
    searches = [
        [reply.rfind(f"({letter})") for letter in letters],
        [reply.rfind(f" {letter} ") for letter in letters],
    ]
    if len(reply.split()) > 5:
        searches.append([reply.lower().rfind(option.lower()) for option in options])
    for positions in searches:
        if max(positions) >= 0:
            return letters[positions.index(max(positions))]
    return None


def states_answer(reply: str, answers: Sequence[str]) -> bool:
    """Tells whether a conclusion of the reply holds an answer's text, or its number to two decimal places."""
    conclusions = _conclusions(reply.strip().strip(".").lower())
    numbers = [match[0] for text in conclusions for pattern in _NUMBERS for match in re.finditer(pattern, text)]
    stated_forms = [form for text in (*conclusions, *numbers) for form in _forms(text)]
    answer_forms = [form for text in answers for form in _forms(text)]
    return any(_holds(stated, answer) for stated in stated_forms for answer in answer_forms)


def _holds(stated: str | float, answer: str | float) -> bool:
    if isinstance(stated, str) and isinstance(answer, str):
        return answer in stated
    return answer == stated


def _conclusions(reply: str) -> list[str]:
    """Returns the shortest ending of each line that follows a lead, or the whole reply if no line has one."""
    lines = reply.split("\n")
    conclusions = []
    for number, line in enumerate(lines, 1):
        shortest = ""
        leads = (*_LEADS, "=") if number == len(lines) else _LEADS
        for lead in leads:
            ending = line.split(lead)[-1].strip()
            if lead in line and (not shortest or len(ending) < len(shortest)):
                shortest = ending
        if shortest not in ("", *":,.!?;'"):
            conclusions.append(shortest)
    return conclusions or [reply]


def _forms(text: str) -> list[str] | list[float]:
    try:
        return [round(float(text.replace(",", "")), 2)]
    except ValueError:
        text = text.strip().lower()
    # One letter alone would be found inside almost any word.
    return [f" {text}", f"{text} "] if len(text) == 1 else [text]
