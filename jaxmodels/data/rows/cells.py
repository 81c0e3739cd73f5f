"""Values as spreadsheets and Parquet files hold them."""

import ast
import contextlib
import math
import re
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.files import parse_json

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def parsed(value: Any, name: str) -> Any:
    """Returns a list or an object that a cell stores as text: as JSON, or as pandas spells it."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, f"`{name}`")
    except InputError:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _as_pandas_spells_it(value)
        raise


def _as_pandas_spells_it(text: str) -> Any:
    """Reads Python's spelling of a list or an object, or NumPy's of an array of those, which has no commas."""
    if re.fullmatch(rf"\[(?:{_QUOTED})(?:\s+(?:{_QUOTED}))+\]", text):
        return [ast.literal_eval(quoted) for quoted in re.findall(_QUOTED, text)]
    # A line break inside a text is escaped, so a real one can only part two items.
    text = text.replace("}\n {", "}, {")
    if not text.startswith(("[", "{")):
        raise ValueError(text)
    literal = ast.literal_eval(text)
    if repr(literal) != text:
        raise ValueError(text)
    return literal


def as_boolean(value: Any) -> bool | None:
    """Reads true and false, also as numbers or as text. Anything else gives None."""
    spelt = str(value).strip().casefold().removesuffix(".0")
    return {"true": True, "1": True, "false": False, "0": False}.get(spelt)


def listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


class ClassName(str):
    """The name of a class label, which remembers the number that the data set stores for it."""

    number: int


def is_empty(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | dict) and not value)
