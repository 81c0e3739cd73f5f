"""The exception for bad input."""

import re
from collections.abc import Iterable


class InputError(ValueError):
    """A file, flag or argument cannot be used. The message names the cause and the cure."""


def first_few(names: Iterable[str], shown: int = 4) -> str:
    """Lists the first few names, for a message that must stay short."""
    names = list(names)
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest


def first_line(error: object) -> str:
    """Shortens another library's message. A compiler's can run to pages."""
    return str(error).strip().partition("\n")[0][:300]


def tensorstore_message(error: object) -> str:
    """Returns an error's text without the notes that TensorStore appends, such as `[source locations='...']`."""
    return re.split(r" \[[\w ]+=['\"]", str(error), maxsplit=1)[0]
