"""Opens what `--data` names without reading it, for a corpus whose rows are taken from start to end."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jaxmodels.data.sources import files
from jaxmodels.data.sources.base import ListSource, Located, parsed_record
from jaxmodels.data.sources.folders import ARROW_SUFFIXES
from jaxmodels.data.sources.opening import Data, find_sources, records_of
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.split_column import split_column
from jaxmodels.data.sources.splits import TRAIN, split_named_by
from jaxmodels.errors import InputError


class Unparsed(NamedTuple):
    """A row that is still JSON text, so that a bad one is found by the check, and a skipped one costs little."""

    text: str


class StreamedSource(Located, Protocol):
    def records(self, start: int) -> Iterator[tuple[str, Any]]:
        """Yields the place and the values of each row, from the one with this number."""


def parsed(source: Located, place: str, values: Any) -> Any:
    if isinstance(values, Unparsed):
        _, values = parsed_record(source.name, place.removeprefix(source.name), values.text)
    return values


@dataclass
class _FileStream:
    read: Callable[[], Iterator[files.Record]]
    name: str
    folder: str

    def records(self, start: int) -> Iterator[tuple[str, Any]]:
        for place, text in itertools.islice(self.read(), start, None):
            yield self.name + place, Unparsed(text)


class _ListStream(ListSource):
    def records(self, start: int) -> Iterator[tuple[str, Any]]:
        return map(self.read, range(start, len(self)))


class _OneSplit:
    """A file's rows of the wanted split, if its first row has a column that names one, and else all of them."""

    def __init__(self, source: StreamedSource, options: DataOptions) -> None:
        self.name = source.name
        self.folder = source.folder
        self._source = source
        self._options = options

    def records(self, start: int) -> Iterator[tuple[str, Any]]:
        first_row = next(itertools.starmap(self._cells, self._source.records(0)), {})
        column = split_column(first_row, self._options)
        if not column or not split_named_by(str(first_row[column])):
            self._options.refuse_split(self.name)
            return self._source.records(start)
        replace(self._options, split=None).refuse_split(self.name)
        return itertools.islice(self._records_of_split(column), start, None)

    def _records_of_split(self, column: str) -> Iterator[tuple[str, Any]]:
        wanted = self._options.split or TRAIN
        has_found = False
        for place, values in self._source.records(0):
            cells = self._cells(place, values)
            split = split_named_by(str(cells.get(column)))
            if not cells:
                yield place, values
            elif not split:
                raise InputError(
                    f"{place}: its `{column}` names no split, as that of the first row does. Give it one, such as "
                    f"train, or read all the rows with --columns ignore={column}."
                )
            elif split == wanted:
                has_found = True
                yield place, {key: value for key, value in cells.items() if key != column}
        if not has_found:
            raise InputError(f"No row of {self.name} has {wanted} as its `{column}`. Choose another with --split.")

    def _cells(self, place: str, values: Any) -> Mapping[str, Any]:
        with contextlib.suppress(InputError):  # The check of the rows reports it.
            if isinstance(cells := parsed(self._source, place, values), Mapping):
                return cells
        return {}


class _StreamOpener:
    def file(self, path: Path, name: str, folder: str, options: DataOptions) -> StreamedSource:
        if path.suffix.lower() in ARROW_SUFFIXES:
            return _OneSplit(self.stored_dataset(path, name, folder, options), options)
        return _OneSplit(_FileStream(functools.partial(records_of, path, name, options), name, folder), options)

    def pictures(self, folder: Path, only: Collection[Path] | None, name: str) -> StreamedSource:
        return _FileStream(functools.partial(files.picture_records, folder, only), name, str(folder))

    def stored_dataset(self, source: Path | str, name: str, folder: str, options: DataOptions) -> StreamedSource:
        from jaxmodels.data.sources import arrow  # Slow to import.

        return arrow.ArrowStream(arrow.open_dataset(source, name, options, streaming=True), name, folder)

    def dataset(self, data: Any, options: DataOptions) -> StreamedSource:
        from jaxmodels.data.sources import arrow  # Slow to import.

        return arrow.ArrowStream(arrow.chosen_split(data, "the data", options, streaming=True), "the data", ".")

    def listed(self, rows: Sequence[Any]) -> StreamedSource:
        return _ListStream(rows)


def open_streams(data: Data, options: DataOptions) -> list[StreamedSource]:
    return list(find_sources(data, options, _StreamOpener()))
