"""The user's data files: a text, or rows of JSON."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError
from jaxmodels.files import folder_of, parse_json, read_lines, read_text
from jaxmodels.inputs.image import picture_files
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Message, content_parts, user_turn
from jaxmodels.settings import Settings

# Templates print any role as it is, so a reply under another name would be misspelt and go unscored.
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Row:
    fields: Settings
    fetch: Callable[[str], Path]
    """Finds a file that the row names, relative to the data file."""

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
            turns: list[Message] = [
                {**each, "content": [self._located(part) for part in content_parts(each)]} for each in messages
            ]
            if unknown := [turn["role"] for turn in turns if turn["role"] not in _ROLES]:
                raise InputError(f"a message has the role {unknown[0]!r}. Use one of {', '.join(_ROLES)}.")
        return turns

    def file(self, key: str) -> Path:
        name = self.fields.text(key)
        with self.blamed():
            return self._existing(key, name)

    def mask(self) -> Path:
        if "mask" not in self.fields:
            raise InputError(
                f"{self.place} has no mask. In a folder, put it under masks/ with the name that the picture has under "
                "images/. In a file of rows, give its path as `mask`."
            )
        return self.file("mask")

    def text_turn(self) -> list[Message]:
        return [user_turn(self.fields.text("text"))]

    def _located(self, part: Any) -> Any:
        kind = part["type"]
        return part if kind == "text" else {**part, kind: self._existing(kind, str(part[kind]))}

    def _existing(self, kind: str, name: str) -> Path:
        path = self.fetch(name)
        if not path.is_file():
            raise InputError(f"the {kind} {path} does not exist. Paths are relative to the data file.")
        return path


def read_rows(path: Path) -> list[Row]:
    rows = []
    for row in stream_rows(path, str(path), folder_of(path).joinpath):
        if isinstance(row, InputError):
            raise row
        rows.append(row)
    return rows


def stream_rows(
    path: Path, name: str, fetch: Callable[[str], Path], text_block: int | None = None
) -> Iterator[Row | InputError]:
    """A `.txt` file is a row `{"text": ...}`, or one for each `text_block` characters. Any other holds JSON Lines, or
    one JSON array. A folder has a row for each picture. A bad row is yielded as its error, so that a caller can
    report them all.
    """
    if path.is_dir():
        values = _folder_values(path)
    else:
        values = _text_values(path, name, text_block) if path.suffix.lower() == ".txt" else _json_values(path, name)
    place = None
    for place, value in values:
        if isinstance(value, dict):
            yield Row(Settings(value, place), fetch)
        else:
            yield value if isinstance(value, InputError) else InputError(f"{place}: each row must be a JSON object.")
    if place is None:
        raise InputError(f"{name} is empty. Give a file with some data.")


def _folder_values(folder: Path) -> Iterator[tuple[str, Any]]:
    """A picture's mask has its name under `masks/`, its caption is a .txt beside it, and its label is its folder."""
    files = [file.relative_to(folder) for file in picture_files(folder)]
    masks = {Path(*file.with_suffix("").parts[1:]): file for file in files if file.parts[0] == "masks"}
    for file in (file for file in files if file.parts[0] != "masks"):
        inner = Path(*file.with_suffix("").parts[file.parts[0] == "images" :])
        row = {"image": file.as_posix()}
        if inner in masks:
            row["mask"] = masks[inner].as_posix()
        if inner.parent.name:
            row["label"] = inner.parent.name.replace("_", " ")
        if (caption := folder / file.with_suffix(".txt")).is_file():
            row["caption"] = read_text(caption).strip()
        yield str(folder / file), row


def _text_values(path: Path, name: str, block: int | None) -> Iterator[tuple[str, Any]]:
    lines: list[str] = []
    size = 0
    for line in itertools.chain(read_lines(path), [""]):
        lines.append(line)
        size += len(line)
        if (not line or (block and size >= block)) and (text := "".join(lines)).strip():
            yield name, {"text": text}
            lines, size = [], 0


def _json_values(path: Path, name: str) -> Iterator[tuple[str, Any]]:
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
    for index, (number, line) in enumerate(lines):
        if not index and line.lstrip().startswith("["):
            array = parse_json("".join(read_lines(path)), name)
            yield from ((f"{name}, row {number}", value) for number, value in enumerate(array, 1))
            return
        if not index and not line.lstrip().startswith("{"):
            raise InputError(f"{name}, line {number}: expected a JSON object. For plain text, name the file .txt.")
        try:
            yield f"{name}, line {number}", parse_json(line.rstrip("\n"), name, number)
        except InputError as error:
            yield name, error
