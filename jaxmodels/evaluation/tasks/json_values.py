"""Compares JSON by its values, and not by its spelling."""

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

Fields = dict[tuple[str | int, ...], tuple[type, Any]]
"""Each innermost value under its keys and indexes. Its type goes with it, since to Python true equals 1."""

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class JsonScore(NamedTuple):
    exact_match: bool
    valid: bool
    field_accuracy: float


def score_json(reply: str, answers: Iterable[str]) -> JsonScore:
    """Scores a reply against the nearest of the answers, all of which must be JSON."""
    given = fields_of(reply)
    if given is None:
        return JsonScore(exact_match=False, valid=False, field_accuracy=0.0)
    accuracy = max(_share_alike(given, fields_of(answer) or {}) for answer in answers)
    return JsonScore(exact_match=accuracy == 1, valid=True, field_accuracy=accuracy)


def _share_alike(given: Fields, expected: Fields) -> float:
    """A missing field and an extra one each count as wrong, so only equal values get 1."""
    return len(given.items() & expected.items()) / len(given.keys() | expected.keys())


def is_object_or_array(text: str) -> bool:
    return _without_fence(text).startswith(("{", "[")) and fields_of(text) is not None


def fields_of(text: str) -> Fields | None:
    """Returns None unless the text is one JSON value, alone or in a Markdown fence."""
    try:
        document = json.loads(
            _without_fence(text),
            parse_int=Decimal,
            parse_float=_number,
            parse_constant=_refuse_constant,
            object_pairs_hook=_object,
        )
    except (ValueError, ArithmeticError, RecursionError):
        return None
    fields: Fields = {}
    pending: list[tuple[tuple[str | int, ...], Any]] = [((), document)]
    while pending:
        path, value = pending.pop()
        if not isinstance(value, dict | list):
            fields[path] = (type(value), value)
        elif not value:
            fields[path] = (type(value), None)
        else:
            children = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [((*path, key), child) for key, child in children]
    return fields


def _without_fence(text: str) -> str:
    text = text.strip()
    fenced = _FENCE.fullmatch(text)
    return fenced[1].strip() if fenced else text


def _number(text: str) -> Decimal | float:
    """A whole number keeps every digit. A fraction is a double, since the fractions in rows are read as doubles."""
    number = Decimal(text)
    return number if number == number.to_integral_value() else float(number)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("Parsers differ on the value of a key that comes twice.")
    return members
