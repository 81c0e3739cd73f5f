"""Palettes, which say what class each colour of a mask stands for: JSON, a spreadsheet, or CVAT's label map."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmodels.data.rows.columns import Columns
from jaxmodels.data.sources.spreadsheets import spreadsheet_records
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import local_path, parse_json, read_lines, read_text
from jaxmodels.inputs.pictures.masks import UNLABELLED, Colours, class_number
from jaxmodels.progress import log

PaletteSource = str | os.PathLike[str] | Mapping[str, Any]

_IGNORED = ("void", "ignore", "unlabelled", "unlabeled")
_HEADER = Columns(tuple(("label", column) for column in ("name", "r", "g", "b", "color", "colour")))
"""The columns by which a spreadsheet's header is found."""


class _Entry(NamedTuple):
    """A class's name and colour, as the user wrote them."""

    place: str
    """What follows the file's name in a message."""
    name: Any
    colour: Any


@dataclass(frozen=True)
class Palette:
    source: str
    names: dict[str, str]
    """The class of each colour, which is spelt `#rrggbb`. Several colours may share one."""

    @classmethod
    def read(cls, palette: PaletteSource) -> Self:
        if not isinstance(palette, str | os.PathLike | Mapping):
            raise InputError(f"`palette` is {palette!r:.80}. Give a file's path, or a dict of names and colours.")
        source = "The palette" if isinstance(palette, Mapping) else os.fspath(palette)
        entries, form = _entries(palette if isinstance(palette, Mapping) else local_path(palette))
        names: dict[str, str] = {}
        for place, name, written in entries:
            name = name.strip() if isinstance(name, str) else ""
            if not name:
                raise InputError(f"{source}{place}: the class has no name. Give {form}.")
            if not (colour := _hexadecimal(written)):
                raise InputError(
                    f"{source}{place}: the colour of {name!r:.80} is {written!r:.80}, which is neither #rrggbb nor "
                    f"three whole numbers from 0 to 255. Give {form}."
                )
            if names.setdefault(colour, name) != name:
                raise InputError(f"{source}{place}: {name} has the colour of {names[colour]}. Give each its own.")
        if not names:
            raise InputError(f"{source} names no colours. Give {form}.")
        return cls(source, names)

    def numbered(self, classes: Sequence[str]) -> Colours:
        """Matches the names with a model's classes. One such as `void` is unlabelled, unless it is a class."""
        numbers = {name: class_number(name, classes) for name in self.names.values()}
        ignored = [name for name, number in numbers.items() if number is None and name.casefold() in _IGNORED]
        wanted = [name for name in numbers if name not in ignored]
        if unknown := [name for name in wanted if numbers[name] is None]:
            raise InputError(
                f"{self.source} names classes that the model lacks: {first_few(unknown)}. Rename each to `void` or to "
                f"one of the model's: {first_few(classes, 32)}. Or train these with "
                f"`finetune --classes '{','.join(wanted)}'`."
            )
        if ignored:
            log.info("%s: the pixels of %s count as unlabelled.", self.source, " and ".join(ignored))
        pairs = ((colour, numbers[name]) for colour, name in sorted(self.names.items()))
        return tuple((colour, UNLABELLED if number is None else number) for colour, number in pairs)


def _entries(palette: Path | Mapping[str, Any]) -> tuple[Iterator[_Entry], str]:
    """Also returns how such a palette is written, for an error's message."""
    if isinstance(palette, Mapping) or palette.suffix.lower() == ".json":
        value = palette if isinstance(palette, Mapping) else parse_json(read_text(palette), palette)
        return _json_entries(value), '{"cat": [255, 0, 0], "dog": "#00ff00"}, or a list of objects with name and color'
    if palette.suffix.lower() in (".csv", ".tsv"):
        form = "the header name,r,g,b or name,color, and a row for each colour"
        if not re.search(r"\bname\b", read_text(palette), re.IGNORECASE):
            raise InputError(f"{palette} has no column `name`. Give {form}.")
        records = spreadsheet_records(palette, str(palette), _HEADER)
        return (_entry_of(place, json.loads(row)) for place, row in records), form
    return _label_map_entries(palette), "lines such as cat:255,0,0, or name the file .json or .csv if it is one"


def _json_entries(value: Any) -> Iterator[_Entry]:
    if isinstance(value, Mapping):
        yield from (_Entry(f", `{name}`", name, colour) for name, colour in value.items())
    elif isinstance(value, list):
        for number, record in enumerate(value, 1):
            yield _entry_of(f", entry {number}", record if isinstance(record, Mapping) else {})


def _label_map_entries(path: Path) -> Iterator[_Entry]:
    """Reads `name:r,g,b:parts:actions`, of which a mask has no use for the last two."""
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            name, _, rest = line.partition(":")
            colour, _, _ = rest.partition(":")
            yield _Entry(f", line {number}", name, colour)


def _entry_of(place: str, record: Mapping[str, Any]) -> _Entry:
    cells = {key.casefold(): value for key, value in record.items()}
    colour = cells.get("color") or cells.get("colour") or [cells.get(key) for key in "rgb"]
    return _Entry(place, cells.get("name"), colour)


def _hexadecimal(colour: Any) -> str | None:
    """Takes `#rrggbb`, or three whole numbers in a list or between commas."""
    text = ",".join(map(str, colour)) if isinstance(colour, list | tuple | np.ndarray) else str(colour)
    text = text.strip().lower()
    if re.fullmatch("#[0-9a-f]{6}", text):
        return text
    if not re.fullmatch(r"\d{1,3}(\s*,\s*\d{1,3}){2}", text):
        return None
    channels = [int(channel) for channel in text.split(",")]
    return f"#{bytes(channels).hex()}" if max(channels) < 256 else None
