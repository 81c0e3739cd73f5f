"""The forms that a row's answer may take: a text, a number, an object, several of them, or one of some choices."""

import json
import string
from collections.abc import Mapping
from typing import Any

from jaxmodels.data.rows.cells import ClassName, listed, parsed
from jaxmodels.data.rows.row import Row

CHOICES_NOT_SHOWN = "The prompt does not list the `choices`. The reply is the text of the right one."


def answers_of(row: Row) -> list[str]:
    """Returns every answer that counts as right. Training takes the first. What is not text is spelt as JSON."""
    cell = row.take("answer")
    if "choices" in row and cell is not None:
        choices, index = choices_of(row)
        row.notes.add(CHOICES_NOT_SHOWN)
        return [choices[index]]
    try:
        return [_as_text(answer) for answer in _answers_in(cell)]
    except TypeError:
        row.refuse("answer", "a text, a number or a list of them")


def _answers_in(cell: Any) -> list[Any]:
    if isinstance(cell, Mapping) and "answer_start" in cell:  # SQuAD's form.
        return listed(cell.get("text"))
    if isinstance(cell, list) and any(isinstance(item, Mapping | list) for item in cell):
        is_vqa = all(isinstance(item, Mapping) and {"answer", "answer_id"} <= item.keys() for item in cell)
        return [item["answer"] for item in cell] if is_vqa else [cell]
    return listed(cell)


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def choices_of(row: Row) -> tuple[list[str], int]:
    """Returns the choices, and the index of the right one."""
    with row.blamed():
        cell = row.take("choices")
        choices = parsed(cell, "choices")
        answer = row.take("answer")
    labels = choices.get("label") if isinstance(choices, Mapping) else None  # ARC's form.
    if labels:
        choices = choices.get("text")
    are_texts = isinstance(choices, list) and all(isinstance(choice, str) and choice.strip() for choice in choices)
    if not are_texts or len(choices) < 2:
        row.refuse("choices", "a list of two or more texts, none of them empty")
    if isinstance(answer, ClassName) and (len(answer) == 1 or answer not in choices):
        answer = answer.number
    spellings = [labels] if labels else _usual_spellings(choices, answer)
    indexes = [names.index(str(answer)) for names in spellings if str(answer) in names[: len(choices)]]
    if not indexes:
        row.refuse("answer", "one of the choices, its index from 0, or its letter")
    # A spreadsheet cannot tell an index from a choice's text, and no format can tell a letter from one.
    if len(set(indexes)) > 1 and (isinstance(cell, str) or (answer.isalpha() and not row.as_version2)):
        row.fail(
            f"the answer {answer} is both the text of one choice and the index or letter of another. Give its index "
            "from 0, as a number in JSON Lines"
        )
    return choices, indexes[0]


def _usual_spellings(choices: list[str], answer: Any) -> list[list[str]]:
    """Returns the ways in which an answer may name the choices: by their text, their index or their letter."""
    indexes = [str(index) for index in range(len(choices))]
    letters = list(string.ascii_uppercase[: len(choices)])
    return [choices, indexes, letters] if isinstance(answer, str) else [indexes, letters]
