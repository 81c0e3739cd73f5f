"""Reads streams without end, in windows: as many rows as can be held in memory and checked in some seconds."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from jaxmodels.data.rows.row import MEDIA_NAME, Row
from jaxmodels.data.sources.base import ListSource, digest_of
from jaxmodels.data.sources.opening import Rows, cells_of, name_of_all, row_of
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.streams import StreamedSource, Unparsed, parsed
from jaxmodels.errors import InputError

# A run that has begun depends on these numbers for its rows.
WINDOW_ROWS = 10_000
WINDOW_CHARACTERS = 8_000_000
_CHARACTERS_OF_A_FILE = 16_000
_MEDIA_BYTES_PER_CHARACTER = 16
_LONGEST_FILE_NAME = 500
_STREAM_ID = 3


class Cursor(NamedTuple):
    """Where a row is in an endless stream."""

    epoch: int = 0
    file: int = 0
    """Its file's place in that epoch's order."""
    row: int = 0


class StreamedRow(NamedTuple):
    source: StreamedSource
    place: str
    values: Any
    key: tuple[int, int]
    """The numbers of its source and of the row there, which are the same in each epoch."""
    is_last: bool

    @property
    def characters(self) -> int:
        """Its length, where a medium counts as much as a text that takes as long to check."""
        if not isinstance(self.values, Unparsed):
            return _characters_of(self.values)
        text = self.values.text
        return len(text) + sum(map(_characters_of_named_file, text.split('"')))


def _characters_of(value: Any) -> int:
    if isinstance(value, str):
        return len(value) + _characters_of_named_file(value)
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_characters_of, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, Image.Image):
        size = value.width * value.height * len(value.getbands())
    elif isinstance(value, bytes | np.ndarray):
        size = len(value) if isinstance(value, bytes) else value.nbytes
    else:
        return 1
    return max(size // _MEDIA_BYTES_PER_CHARACTER, _CHARACTERS_OF_A_FILE)


def _characters_of_named_file(text: str) -> int:
    is_name = len(text) <= _LONGEST_FILE_NAME and "." in text and MEDIA_NAME.fullmatch(text)
    return _CHARACTERS_OF_A_FILE if is_name else 0


class RowStream:
    """The rows of some sources, over and over. Each epoch takes the sources in a new order, one after another."""

    def __init__(self, sources: Sequence[StreamedSource], seed: int) -> None:
        self.name = name_of_all(sources)
        self._sources = sources
        self._seed = seed
        self._left_out: set[tuple[int, int]] = set()
        self.seek(Cursor())

    def seek(self, cursor: Cursor) -> None:
        self._rows = self._rows_from(cursor)
        self.cursor, self._next_row = next(self._rows)

    def take(self) -> StreamedRow:
        row = self._next_row
        self.cursor, self._next_row = next(self._rows)
        return row

    def restart_without(self, rows: Sequence[StreamedRow]) -> None:
        self._left_out = {row.key for row in rows}
        self.seek(Cursor())

    def _rows_from(self, start: Cursor) -> Iterator[tuple[Cursor, StreamedRow]]:
        epoch, file, first_row = start
        while True:
            order = np.random.default_rng([self._seed, epoch, _STREAM_ID]).permutation(len(self._sources)).tolist()
            for place_in_order in range(file, len(order)):
                for row in self._rows_of(order[place_in_order], first_row):
                    if row.key not in self._left_out:
                        yield Cursor(epoch, place_in_order, row.key[1]), row
                first_row = 0
            epoch += 1
            file = 0

    def _rows_of(self, source_number: int, start: int) -> Iterator[StreamedRow]:
        source = self._sources[source_number]
        records = source.records(start)
        record = next(records, None)
        if record is None and start:
            raise InputError(f"{source.name} no longer has the row {start + 1}, where the run is. Restore it.")
        if record is None:
            raise InputError(f"{source.name} is empty. Give some data.")
        for number in itertools.count(start):
            following = next(records, None)
            yield StreamedRow(source, *record, (source_number, number), is_last=following is None)
            if following is None:
                return
            record = following


def take_window(turns: Iterator[RowStream]) -> list[StreamedRow]:
    """Takes a row from each stream that has a turn, until the window is full."""
    rows = []
    characters = 0
    for stream in itertools.islice(turns, WINDOW_ROWS):
        rows.append(stream.take())
        characters += rows[-1].characters
        if characters >= WINDOW_CHARACTERS:
            break
    return rows


def to_the_end_of_its_epoch(stream: RowStream) -> Iterator[RowStream]:
    """Gives one stream every turn, so that a window holds no row twice."""
    epoch = stream.cursor.epoch
    while stream.cursor.epoch == epoch:
        yield stream


class WindowRows(Rows):
    """Rows that have been taken from streams."""

    def __init__(self, rows: list[StreamedRow], name: str, options: DataOptions) -> None:
        super().__init__([ListSource(rows, name)], options)
        self._rows = rows

    def as_written(self, number: int) -> Mapping[str, Any]:
        source, place, values, _, _ = self._rows[number]
        return cells_of(source, place, parsed(source, place, values))

    def __getitem__(self, number: int) -> Row:
        source, place, values, _, is_last = self._rows[number]
        return row_of(source, place, parsed(source, place, values), self.options, is_last=is_last)

    def folder(self, number: int) -> str:
        return self._rows[number].source.folder

    @cached_property
    def digest(self) -> str:
        digest = digest_of(row.values for row in self._rows)
        return hashlib.sha256(digest + repr(self.options.columns.pairs).encode()).hexdigest()

    def close(self) -> None:
        self._rows.clear()
        self._starts = [0]
