"""Rewrites a row as other trainers and spreadsheets spell it into the columns that `forms.py` reads."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from jaxmodels.data.rows.cells import as_boolean, is_empty, parsed
from jaxmodels.data.rows.message_dialects import holds_messages, standard_messages
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF

_HOLDERS_OF_MESSAGES = ("messages", "prompt", "answer", "chosen", "rejected")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
_STARTS_AS_TEXTS = re.compile(r"""\s*\[\s*["']""")
_WHOLE_REPLIES = ("completion", "response", "output")

# ms-swift's and axolotl's further names. Data sets also use them for notes, so they count only for an absent field.
_FURTHER_NAMES = {
    "prompt": ("problem", "message_1"),
    "input": ("article",),
    "answer": ("targets", "target", "answer_key", "solution", "generation", "message_2", "revision", "summary"),
}


def in_standard_form(row: Row, *, is_spreadsheet: bool, is_json: bool) -> Row:
    """A spreadsheet has only text in its cells. Parquet has lists, but people store them as text there too."""
    with row.blamed():
        row = _changed(row, _messages_in_json_texts(row) if is_json else _parsed_messages(row))
        if is_spreadsheet:
            row = _changed(row, _parsed_answers(row))
        for rewrite in (_nested_input, _further_names, _ranked_answers, _label, _messages, _lone_reply):
            row = _changed(row, rewrite(row))
        _refuse_grounding(row)
        _refuse_uncorrected(row)
    return row


def _changed(row: Row, cells: Mapping[str, Any]) -> Row:
    """Returns the row with these cells in place of its own. None removes one."""
    if not cells:
        return row
    values = {key: value for key, value in {**row.values, **cells}.items() if value is not None or key not in cells}
    return replace(row, values=values, as_written=row.written)


def _messages_in_json_texts(row: Row) -> dict[str, Any]:
    """JSON has lists, so one cell that spells messages is meant as text. Two such have come from a spreadsheet."""
    with contextlib.suppress(InputError):
        cells = {} if "messages" in row else _parsed_messages(row)
        if len(cells) > 1:
            return cells
    return {}


def _filled_columns(row: Row, fields: Iterable[str]) -> list[str]:
    return [column for field in fields if (column := row.column_of(field))]


def _parsed_messages(row: Row) -> dict[str, Any]:
    cells = {}
    for column in _filled_columns(row, _HOLDERS_OF_MESSAGES):
        text = row.values[column]
        if column == row.column_of("messages") and isinstance(text, str):
            cells[column] = parsed(text, column)
        elif isinstance(text, str) and _STARTS_AS_MESSAGES.match(text) and re.search("role|from", text):
            value = parsed(text, column)
            is_a_side = column in (row.column_of("chosen"), row.column_of("rejected"))
            if holds_messages(value) and (isinstance(value, list) or is_a_side):
                cells[column] = value
    nested = row.column_of("input")
    if nested and re.match(r"""\s*\{\s*["']messages["']""", str(row.values[nested])) and "chosen" in row:
        cells[nested] = parsed(row.values[nested], nested)
    return cells


def _parsed_answers(row: Row) -> dict[str, Any]:
    """A list under a plural name holds several answers, and one under a name such as `output` is the reply's text."""
    cells = {}
    for column in _filled_columns(row, ("answer", "caption")):
        text = row.values[column]
        name = column.strip().casefold()
        if not isinstance(text, str) or name in _WHOLE_REPLIES:
            continue
        if name.endswith("s") and re.fullmatch(r"\s*(\[.*\]|\{.*answer_start.*\})\s*", text, re.DOTALL):
            cells[column] = parsed(text, column)
        elif _STARTS_AS_TEXTS.match(text) and text.rstrip().endswith("]") and "options" not in row.values:
            row.fail(
                f"`{column}` is {text:.60}, which may be several answers or one. Name the column `answers` if any of "
                "them is right, or `completion` if the list itself is the reply"
            )
    return cells


def _nested_input(row: Row) -> dict[str, Any]:
    """OpenAI's preferences keep the messages and the tools inside `input`."""
    column = row.column_of("input")
    inner = row.peek("input")
    return {column: None, **inner} if column and isinstance(inner, Mapping) and "messages" in inner else {}


def _further_names(row: Row) -> dict[str, Any]:
    if "text" in row or "messages" in row:
        return {}
    cells: dict[str, Any] = {}
    for field, names in _FURTHER_NAMES.items():
        if field in row or row.columns.names(field) or (field == "answer" and "chosen" in row):
            continue
        filled = {column.strip().casefold(): column for column in row.unclaimed if not is_empty(row.values[column])}
        if source := next((filled[name] for name in names if name in filled), None):
            cells |= {source: None, field: row.values[source]}
    has_prompt = any(field in cells or field in row for field in ("prompt", "input"))
    return cells if has_prompt else {}


def _ranked_answers(row: Row) -> dict[str, Any]:
    """Of Nectar's ranked answers, the best is the reply, and the next is the one that it is preferred to."""
    column = row.column_of("answer")
    answers = row.peek("answer")
    if not column or not isinstance(answers, list) or len(answers) < 2:
        return {}
    if not all(isinstance(answer, Mapping) and isinstance(answer.get("rank"), int | float) for answer in answers):
        return {}
    best, second, *_ = sorted(answers, key=lambda answer: answer["rank"])
    return {column: best.get("answer"), "rejected": second.get("answer")} if "answer" in best else {}


def _label(row: Row) -> dict[str, Any]:
    """A label of false marks a bad reply. A spreadsheet spells it as text, and LLaMA-Factory calls it `kto_tag`."""
    if "answer" not in row and "messages" not in row:
        return {}
    tag = next((column for column in row.unclaimed if column.strip().casefold() == "kto_tag"), None)
    if tag and as_boolean(row.values[tag]) is False:
        raise InputError(
            f"its `{tag}` of false marks its answer as a bad one. Remove such rows, or give --columns ignore={tag}."
        )
    column = row.column_of("label")
    label = row.peek("label")
    # Beside TRL's `completion`, 0 is false too. Elsewhere it is more often a class.
    is_class = str(row.column_of("answer")).casefold() != "completion" and str(label).strip().casefold() != "false"
    return {column: False} if column and not is_class and as_boolean(label) is False else {}


def _messages(row: Row) -> dict[str, Any]:
    cells = {}
    for column in _filled_columns(row, _HOLDERS_OF_MESSAGES):
        cell = row.values[column]
        if column == row.column_of("messages"):
            cell = parsed(cell, column)
        elif not holds_messages(cell):
            continue
        messages = [cell] if isinstance(cell, Mapping) else cell
        if isinstance(messages, list):
            standard = standard_messages(messages, row.columns.ignores)
            if standard != messages:
                cells[column] = standard
    return cells


def _lone_reply(row: Row) -> dict[str, Any]:
    """ms-swift writes plain text as a conversation that has only the assistant's turn."""
    column = row.column_of("messages")
    messages = row.peek("messages")
    if not column or not isinstance(messages, list) or len(messages) != 1 or not holds_messages(messages):
        return {}
    (message,) = messages
    is_bare = message.keys() == {"role", "content"} and message["role"] == "assistant"
    has_more = any(name in row for name in ("text", "prompt", "system", "tools", *TOWER_OF))
    is_text = is_bare and not has_more and isinstance(message["content"], str)
    return {column: None, "text": message["content"]} if is_text and not row.columns.names("messages") else {}


def _refuse_grounding(row: Row) -> None:
    """ms-swift fills these tags in a spelling of its own for each model, which no chat template knows."""
    if "objects" in row.unclaimed and re.search("<bbox>|<ref-object>", str(row.peek("messages"))):
        raise InputError(
            "its <bbox> and <ref-object> tags would be learnt as they are. Write the `objects` into the text, as the "
            "model should say them."
        )


def _refuse_uncorrected(row: Row) -> None:
    """In axolotl's reflection form, `output` is a first try that the row goes on to correct."""
    if {"reflection", "corrected"} <= set(row.unclaimed) and not row.columns.names("answer"):
        row.fail("its `corrected` takes the place of its answer. Give --columns answer=corrected,ignore=output")
