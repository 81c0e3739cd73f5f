"""A row of the user's data, which finds its fields among its columns and accounts for every column."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from PIL import Image

from jaxmodels.data.rows import media_files
from jaxmodels.data.rows.cells import is_empty, listed, parsed
from jaxmodels.data.rows.columns import MAP_FOLDERS, Columns
from jaxmodels.errors import InputError, first_few
from jaxmodels.inputs.embedded import name_of, unwrapped
from jaxmodels.inputs.media import TOWER_OF

MEDIA_NAME = re.compile(r"(?i).*\.(png|jpe?g|webp|bmp|gif|tiff?|avif|wav|flac|mp3|m4a|ogg|opus|mp4|webm)(\?\S*)?")
_LIST = re.compile(r"""\[\s*["'{\]]""")
_NUMBERED_MEDIUM = re.compile(r"(?i)(image|img|audio|video)\D?\d+")


@dataclass
class Row:
    """It keeps track of the columns that are read, so that `finish` can account for the others."""

    values: Mapping[str, Any]
    place: str
    """Where the row is, for messages."""
    folder: str = "."
    """The folder or URL that the names of its media are relative to."""
    columns: Columns = field(default_factory=Columns)
    continues: bool = False
    """Whether it is a block of a text file that goes on in the next row."""
    fetch: Callable[[str, str], Path] = lambda folder, name: media_files.fetch(media_files.location(folder, name))
    as_written: Mapping[str, Any] | None = None
    """The cells in the file, where `values` has them in another spelling."""
    as_version2: bool = False
    """See `DataOptions`."""

    def __post_init__(self) -> None:
        self.files: list[str] = []
        """The names of the media files that have been read."""
        self.notes: set[str] = set()
        """What the user should hear, once for all the rows that it holds for."""
        self._matches = self.columns.match(tuple(self.values))
        self._used = set[str]()
        self.replies = ""
        """The text of the replies that have been read."""
        self._media_count = 0

    def __contains__(self, name: str) -> bool:
        return self.column_of(name) is not None

    @property
    def written(self) -> Mapping[str, Any]:
        return self.values if self.as_written is None else self.as_written

    @property
    def unclaimed(self) -> tuple[str, ...]:
        return self.columns.unclaimed(tuple(self.values))

    @property
    def is_empty_text(self) -> bool:
        has_text_column = any(self.values[column] == "" for column in self._matches["text"])
        return has_text_column and not any(name in self for name in self._matches)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Adds the row's place to an error."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place}: {str(error).removeprefix(f'{self.place}: ')}") from error

    def fail(self, reason: str) -> NoReturn:
        raise InputError(f"{self.place}: {reason}. Its columns are {first_few(map(str, self.written), 20) or 'none'}.")

    def refuse(self, name: str, wanted: str) -> NoReturn:
        column = self.column_of(name)
        shown = "absent" if column is None else json.dumps(self.values[column], default=repr)[:80]
        self.fail(f"`{column or name}` is {shown}, but must be {wanted}")

    def column_of(self, name: str) -> str | None:
        """Returns the first of a field's columns that is filled. An empty prompt or answer still counts as given."""
        columns = self._matches[name]
        for column in columns:
            if not is_empty(self.values[column]):
                return column
        if name in ("answer", "prompt"):
            return next((column for column in columns if self.values[column] == ""), None)
        return None

    def peek(self, name: str) -> Any:
        """Returns a field's value, or None, without using it."""
        column = self.column_of(name)
        return None if column is None else self.values[column]

    def take(self, name: str) -> Any:
        """Returns a field's value, or None, and counts its column as used."""
        column = self.column_of(name)
        if column is None:
            return None
        self._used.add(column)
        return self.values[column]

    def text(self, name: str, default: str | None = None) -> str:
        """Returns a field as text. A number is spelt as JSON spells it."""
        value = self.take(name)
        value = default if value is None else value
        if isinstance(value, str | int | float):
            return value if isinstance(value, str) else json.dumps(value)
        self.refuse(name, "a text")

    def required_text(self, name: str, wanted: str) -> str:
        text = self.text(name, "")
        if not text.strip():
            self.refuse(name, wanted)
        return text

    def first_text(self, name: str) -> str:
        """Returns a field as text, or the first of several, as sets of captions have them."""
        several = self.peek(name)
        if not isinstance(several, list) or not isinstance(several[0], str):
            return self.text(name, "")
        if len(several) > 1:
            self.notes.add(f"Of several in `{self.column_of(name)}`, only the first is used.")
        return self.take(name)[0]

    def media_sources(self, name: str) -> list[Any]:
        """Returns the media of a field's column, or of all the columns that the user has named for it."""
        if self.columns.names(name):
            columns = self._matches[name]
        else:
            column = self.column_of(name)
            columns = [column] if column else []
        self._used.update(columns)
        sources = []
        for column in columns:
            cell = self.values[column]
            if isinstance(cell, str) and _LIST.match(cell):
                cell = parsed(cell, name)
            sources += [source for source in listed(cell) if not is_empty(source)]
        return sources

    def located(self, kind: str, source: Any) -> Any:
        """Returns the local file that a source names, or the source itself if it is embedded."""
        self._media_count += 1
        if not isinstance(source, str | os.PathLike):
            return source
        name = os.fspath(source)
        path = self.fetch(self.folder, name)
        if not os.path.isfile(path):  # noqa: PTH113  Unlike pathlib, it takes a name that is too long.
            raise InputError(f"the {kind} {name_of(path)} does not exist. Paths are relative to the data file.")
        self.files.append(name)
        return path

    def medium(self, name: str) -> Any:
        """Returns the row's one picture, mask or clip, as a local file or as it is embedded."""
        if name in MAP_FOLDERS and name not in self:
            raise InputError(
                f"{self.place} has no {name}. In a folder, put it under {MAP_FOLDERS[name]}/ with the name that the "
                f"picture has under images/. In a file of rows, give its path as `{name}`."
            )
        sources = self.media_sources(name)
        if len(sources) != 1:
            self.refuse(name, "one clip" if name == "audio" else "one picture")
        with self.blamed():
            return self.located(name, unwrapped(sources[0]))

    def finish(self, *, learns_replies: bool = False, hands_on_columns: bool = False) -> None:
        """Adds a note for each unused column, and refuses a row whose medium, tool or reply is unused.

        With `hands_on_columns`, the user's own function gets the other columns, so they need no note.
        """
        for column, value in self.values.items():
            if column in self._used or is_empty(value) or self.columns.ignores(column):
                continue
            if what := self._lost(column, value, learns_replies):
                self.fail(
                    f"`{column}` holds {what} that would not reach the model. Name its field as in --columns "
                    f"FIELD={column}, or leave it out with --columns ignore={column}"
                )
            if not hands_on_columns:
                self.notes.add(f"The column `{column}` is not used.")

    def _lost(self, column: str, value: Any, learns_replies: bool) -> str | None:
        """Names what an unused column holds, if the model should have got it."""
        name = next((name for name, columns in self._matches.items() if column in columns), None)
        first = listed(value)[0]
        if name == "mask" or (name in MAP_FOLDERS and self._media_count):
            return None
        # A path or URL beside a medium that is used is most often only that medium's origin.
        is_origin = self._media_count and not _NUMBERED_MEDIUM.fullmatch(column)
        if name in TOWER_OF or _is_embedded(column, first) or (_names_medium(first) and not is_origin):
            return "a medium"
        if name == "tools":
            return "tools"
        # A data set may repeat a reply, or its last words, in a column of their own.
        is_repeated = isinstance(first, str | int | float) and str(first).strip() in self.replies
        return "a reply" if learns_replies and name in ("answer", "reasoning", "messages") and not is_repeated else None


def _names_medium(value: Any) -> bool:
    name = (value.get("path") or value.get("url")) if isinstance(value, Mapping) else value
    return isinstance(name, str | os.PathLike) and bool(MEDIA_NAME.fullmatch(os.fspath(name)))


def _is_embedded(column: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return bool(value.keys() & {"bytes", "array"})
    if isinstance(value, str):  # A hash looks like base64 too, so the column's name must say so.
        return value.startswith(("data:image/", "data:audio/")) or bool(re.search("b(ase)?64", column, re.IGNORECASE))
    return isinstance(value, bytes | Image.Image)
