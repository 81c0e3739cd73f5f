"""A file that holds several splits, and names each row's in a column."""

import contextlib
from collections.abc import Mapping
from typing import Any

from jaxmodels.data.sources.base import DataSource
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.splits import split_named_by
from jaxmodels.errors import InputError


class _OneSplit:
    def __init__(self, source: DataSource, column: str, split: str, numbers: list[int]) -> None:
        self.name = source.name
        self.folder = source.folder
        self._source = source
        self._column = column
        self._split = split
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def read(self, number: int) -> tuple[str, Any]:
        place, values = self._source.read(self._numbers[number])
        return place, {key: value for key, value in values.items() if key != self._column}

    @property
    def digest(self) -> bytes:
        return self._source.digest + self._split.encode()


def split_column(first_row: Mapping[str, Any], options: DataOptions) -> str | None:
    column = next((key for key in first_row if key.strip().casefold() == "split"), None)
    return None if not column or options.as_version2 or options.columns.ignores(column) else column


def rows_of_split(source: DataSource, options: DataOptions) -> DataSource | None:
    """Returns the rows of the wanted split, or None if the source does not sort its rows into several."""
    column = split_column(_cells(source, 0), options)
    if not column:
        return None
    splits = [split_named_by(str(_cells(source, number).get(column))) for number in range(len(source))]
    names = sorted({split for split in splits if split})
    if not names or len(set(splits)) == 1:
        return None
    if None in splits:
        place, _ = source.read(splits.index(None))
        raise InputError(
            f"{place}: its `{column}` names no split, as those of other rows do. Give it one, such as train, or read "
            f"all the rows with --columns ignore={column}."
        )
    wanted = options.choose_split(names, source.name)
    if wanted not in names:
        raise InputError(
            f"--split {wanted} takes part of a split, which {source.name} does not allow. Give a whole one."
        )
    return _OneSplit(source, column, wanted, [number for number, split in enumerate(splits) if split == wanted])


def _cells(source: DataSource, number: int) -> Mapping[str, Any]:
    with contextlib.suppress(InputError):  # The check of the rows reports it.
        values = source.read(number)[1] if number < len(source) else None
        if isinstance(values, Mapping):
            return values
    return {}
