"""Reads a row's answer as JSON. To other tasks a list is several answers, and an empty one is none."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.row import Row
from jaxmodels.evaluation.tasks.json_values import fields_of, is_object_or_array

_KEYS_OF_A_MESSAGE = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})


def json_answers(row: Row, answers: Sequence[str], needed_by: str) -> list[str]:
    """Returns the right replies as JSON texts, given those that `question_and_answers` has found."""
    whole = _whole_answer(row)
    texts = list(whole.values() or answers)
    if not texts:
        row.refuse("answer", f"the right JSON, which {needed_by} needs")
    for text in texts:
        if fields_of(text) is None:
            row.fail(
                f"its answer {text!r:.80} is no valid JSON, which {needed_by} needs. Give an object, an array or "
                "the text of one, with no NaN and no key twice"
            )
    return texts


def spell_answer(row: Row) -> None:
    """Turns an answer that is an object or an array into text, so that a key such as `from` makes no message of it."""
    row.as_written = row.written
    row.values = {**row.values, **_whole_answer(row)}


def _whole_answer(row: Row) -> dict[str, str]:
    """Returns the answer's column with its text, if the cell is one object or array. Otherwise it returns nothing."""
    columns = row.columns.match(tuple(row.values))["answer"]
    empty_columns = (column for column in columns if isinstance(row.values[column], list | dict))
    column = row.column_of("answer") or next(empty_columns, None)
    if column is None:
        return {}
    cell = row.written.get(column, row.values[column])
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # Reading the answer as usual reports these.
        value = json.loads(cell) if isinstance(cell, str) else cell
        if isinstance(value, Mapping | list) and not _holds_replies(value):
            return {column: cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)}
    return {}


def _holds_replies(value: Any) -> bool:
    """Tells messages, and a list of JSON texts of which any is right."""
    items = listed(value)
    are_messages = all(
        isinstance(item, Mapping) and any(keys <= item.keys() for keys in _KEYS_OF_A_MESSAGE) for item in items
    )
    are_json_texts = all(isinstance(item, str) and is_object_or_array(item) for item in items)
    return bool(items) and (are_messages or are_json_texts)
