"""The forms that a row's answer may take: a text, a number, an object, several of them, or one of some choices."""

import json
import string
from collections.abc import Mapping

from jaxmodels.data.rows.cells import ClassName, listed, parsed
from jaxmodels.data.rows.row import Row

CHOICES_NOT_SHOWN = "The prompt does not list the `choices`. The reply is the text of the right one."


def answers_of(row: Row) -> list[str]:
    """Returns every answer that counts as right. Training takes the first. What is not text is spelt as JSON."""
    given = row.take("answer")
    if "choices" in row and given is not None:
        choices, index = choices_of(row)
        row.notes.add(CHOICES_NOT_SHOWN)
        return [choices[index]]
    if isinstance(given, Mapping) and "answer_start" in given:  # SQuAD's form.
        given = given.get("text")
    elif isinstance(given, list) and any(isinstance(each, Mapping | list) for each in given):
        is_vqa = all(isinstance(each, Mapping) and {"answer", "answer_id"} <= each.keys() for each in given)
        given = [each["answer"] for each in given] if is_vqa else [given]
    try:
        return [each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in listed(given)]
    except TypeError:
        row.refuse("answer", "a text, a number or a list of them")


def choices_of(row: Row) -> tuple[list[str], int]:
    """Returns the choices, and the index of the right one."""
    with row.blamed():
        choices = parsed(cell := row.take("choices"), "choices")
        answer = row.take("answer")
    labels = choices.get("label") if isinstance(choices, Mapping) else None  # ARC's form.
    choices = choices.get("text") if labels else choices
    if not isinstance(choices, list) or len(choices) < 2 or not all(isinstance(x, str) and x.strip() for x in choices):
        row.refuse("choices", "a list of two or more texts, none of them empty")
    if isinstance(answer, ClassName) and (len(answer) == 1 or answer not in choices):
        answer = answer.number
    spellings = [labels] if labels else [choices] * isinstance(answer, str)
    spellings += [] if labels else [[*map(str, range(len(choices)))], [*string.ascii_uppercase[: len(choices)]]]
    indexes = [each.index(str(answer)) for each in spellings if str(answer) in each[: len(choices)]]
    if not indexes:
        row.refuse("answer", "one of the choices, its index from 0, or its letter")
    # In a CSV file nothing tells a number from a text, and nowhere a letter.
    if len({*indexes}) > 1 and (isinstance(cell, str) or (answer.isalpha() and not row.as_version2)):
        row.fail(
            f"the answer {answer} is both the text of one choice and the index or letter of another. Give its index "
            "from 0, as a number in JSON Lines"
        )
    return choices, indexes[0]
