"""The user's data files: a text, or rows of JSON."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.files import parse_json, read_text
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Message, content_parts, user_turn
from jaxmodels.settings import Settings


@dataclass(frozen=True)
class Row:
    fields: Settings
    folder: Path
    """What the row's paths are relative to."""

    @property
    def place(self) -> str:
        return self.fields.source

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the row's place to an error."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from error

    def messages(self, default_prompt: str | None = None) -> list[Message]:
        """The row's `messages`, or one user turn of its `prompt` and media."""
        if "messages" in self.fields:
            messages = list(self.fields.several("messages", dict)) or self.fields.refuse("messages", "not empty")
        else:
            sources = {kind: self.fields.several(kind, str, []) for kind in TOWER_OF}
            messages = [user_turn(self.fields.text("prompt", default_prompt), **sources)]
        with self.blamed():
            return [{**each, "content": [self._located(part) for part in content_parts(each)]} for each in messages]

    def text_turn(self) -> list[Message]:
        return [user_turn(self.fields.text("text"))]

    def _located(self, part: Any) -> Any:
        kind = part["type"]
        if kind == "text":
            return part
        path = self.folder / str(part[kind])
        if not path.is_file():
            raise InputError(f"the {kind} {path} does not exist. Paths are relative to the data file.")
        return {**part, kind: path}


def read_rows(path: Path) -> list[Row]:
    """A `.txt` file is one row `{"text": ...}`. Any other holds JSON Lines, or one JSON array."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Give a file with some data.")
    values: list[tuple[str, Any]]
    if path.suffix.lower() == ".txt":
        values = [(str(path), {"text": text})]
    elif text.lstrip().startswith("[") and not text.rstrip().endswith("}"):
        values = [(f"{path}, row {number}", value) for number, value in enumerate(parse_json(text, path), 1)]
    else:
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        if not lines[0][1].lstrip().startswith(("{", "[")):
            raise InputError(f"{path}, line {lines[0][0]}: expected a JSON object. For plain text, name the file .txt.")
        values = [(f"{path}, line {number}", parse_json(line, path, number)) for number, line in lines]
    if not values:
        raise InputError(f"{path} has no rows. Give a file with some data.")
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{place}: each row must be a JSON object, in braces.")
    return [Row(Settings(value, place), path.parent) for place, value in values]
