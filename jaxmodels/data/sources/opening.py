"""Opens whatever `--data` names, as one series of rows: files, folders, globs, buckets, the hub or Python objects."""

import bisect
import contextlib
import glob
import hashlib
import itertools
import mimetypes
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from jaxmodels.checkpoint.sources.locate import HUB_ID
from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.dialects import in_standard_form
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources import files, folders, spreadsheets, version2
from jaxmodels.data.sources.base import DataOptions, DataSource, ListSource, SpooledSource
from jaxmodels.data.sources.folders import ARROW_SUFFIXES, DATA_SUFFIXES, METADATA_FILES, PACKED_SUFFIXES
from jaxmodels.data.sources.split_column import rows_of_split
from jaxmodels.data.sources.splits import TRAIN, splits_of
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import without_file_scheme
from jaxmodels.inputs.embedded import name_of
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.progress import log
from jaxmodels.remote import RemotePath, child_url, is_url
from jaxmodels.results import holds_replies, holds_scores

Data = Any
"""A path, a glob, a URL or a hub id, a `datasets.Dataset`, a list of rows, or a list of any of these."""

_ROWS_SEARCHED_FOR_COLUMNS = 1000
_TABLE_SUFFIXES = (".csv", ".tsv")


class Rows:
    """The rows of some tables, one table after another."""

    def __init__(self, tables: Sequence[DataSource], options: DataOptions) -> None:
        self.tables = tables
        self.options = options
        self.name = first_few((table.name for table in tables), 2)
        self._starts = [0, *itertools.accumulate(map(len, tables))]

    def __len__(self) -> int:
        return self._starts[-1]

    def as_written(self, number: int) -> Mapping[str, Any]:
        """Raises `InputError` for a row that is not an object."""
        return self._read(number)[1]

    def _read(self, number: int) -> tuple[str, Mapping[str, Any]]:
        table, index = self._locate(number)
        place, values = table.read(index)
        if not isinstance(values, Mapping):
            raise InputError(f"{place}: each row must be a JSON object.")
        return place, _with_media_column(values) if PurePath(table.name).name in METADATA_FILES else values

    def __getitem__(self, number: int) -> Row:
        """Raises `InputError` for a row that is not an object, or that can be read in two ways."""
        table, index = self._locate(number)
        place, values = self._read(number)
        suffix = PurePath(table.name).suffix.lower()
        continues = suffix == ".txt" and (index + 1 < len(table) or self.options.text_part[1] < 1)
        row = Row(values, place, table.folder, self.options.columns, continues, as_version2=self.options.as_version2)
        if row.as_version2:
            return row
        is_table = suffix in _TABLE_SUFFIXES or getattr(table, "is_from_csv", False)
        return in_standard_form(
            row,
            is_table=is_table,
            is_json=not is_table and suffix not in ARROW_SUFFIXES and not hasattr(table, "is_from_csv"),
        )

    @property
    def are_text_files(self) -> bool:
        return all(table.name.lower().endswith(".txt") for table in self.tables)

    def folder(self, number: int) -> str:
        return self._locate(number)[0].folder

    @cached_property
    def digest(self) -> str:
        """A hash of the rows and of how their columns are read."""
        digests = b"".join(table.digest for table in self.tables)
        return hashlib.sha256(digests + repr(self.options.columns.pairs).encode()).hexdigest()

    def _locate(self, number: int) -> tuple[DataSource, int]:
        if not 0 <= number < len(self):
            raise IndexError(number)
        index = bisect.bisect_right(self._starts, number) - 1
        return self.tables[index], number - self._starts[index]


def open_rows(data: Data, options: DataOptions | None = None) -> Rows:
    options = options or DataOptions()
    rows = Rows(list(_tables(data, options)), options)
    for table in rows.tables:
        if not len(table):
            raise InputError(f"{table.name} is empty. Give some data.")
    found: dict[str, None] = {}
    if options.columns.pairs:
        for number in range(0, len(rows), -(-len(rows) // _ROWS_SEARCHED_FOR_COLUMNS)):
            with contextlib.suppress(InputError):  # The check of the rows reports it.
                found |= dict.fromkeys(rows.as_written(number))
    if absent := options.columns.absent_from(found):
        raise InputError(f"{rows.name} has no column `{absent[0]}`. Its columns are {first_few(found, 20)}.")
    return rows


def _tables(data: Data, options: DataOptions) -> Iterator[DataSource]:
    if isinstance(data, str | os.PathLike):
        yield from _named_tables(os.fspath(data), options)
    elif isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        for each in data:
            yield from _tables(each, options)
    elif isinstance(data, list | tuple):
        options.refuse_split("The list of rows")
        yield ListSource(data)
    elif type(data).__module__.startswith("datasets."):
        from jaxmodels.data.sources import arrow  # Slow to import.

        yield arrow.ArrowSource(arrow.chosen_split(data, "the data", options), "the data", ".")
    else:
        raise InputError(f"The data is a {type(data).__name__}. Give a path, a list of rows or a datasets.Dataset.")


def _named_tables(name: str, options: DataOptions) -> Iterator[DataSource]:
    path = Path(without_file_scheme(name)).expanduser()
    if is_url(without_file_scheme(name)):
        yield from _bucket_tables(name, options)
    elif path.is_dir():
        yield from _folder_tables(path, name, options)
    elif path.exists():
        yield _file_table(path, name, str(path.parent), options)
    elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207  The pattern may be absolute.
        yield from _matched_tables(matches, name, options)
    elif is_hub_dataset(name):
        from jaxmodels.data.sources import arrow

        yield arrow.ArrowSource(arrow.open_dataset(name, name, options), name, ".")
    else:
        raise InputError(f"The data {name_of(name)} does not exist. Give a file, a folder, a glob or a hub id.")


def _matched_tables(matches: Sequence[str], pattern: str, options: DataOptions) -> Iterator[DataSource]:
    """A glob that matches a held-out split beside other files is read as their folder would be."""
    if options.as_version2:
        return _tables(list(matches), options)
    matches = [each for each in matches if not (holds_scores(Path(each)) or holds_replies(Path(each)))] or matches
    if not mixes_splits(matches, pattern):
        return _tables(list(matches), options)
    inner = _by_inner_path(matches)
    splits = splits_of(list(inner), pattern)
    if unplaced := [str(path) for path, split in splits.items() if not split]:
        log.warning("%s: these files belong to no split, and are not read: %s.", pattern, first_few(unplaced))
    chosen = [inner[path] for path in folders.of_split(splits, pattern, options)]
    return _tables(chosen, replace(options, split=None))


def mixes_splits(matches: Sequence[str], pattern: str) -> bool:
    found = set(splits_of(list(_by_inner_path(matches)), pattern).values()) if len(matches) > 1 else set()
    return len(found) > 1 and bool(found - {TRAIN, None})


def _by_inner_path(matches: Sequence[str]) -> dict[PurePath, str]:
    """The folders that all the matches share say nothing about any one's split."""
    top = os.path.commonpath([PurePath(match).parent for match in matches])
    return {PurePath(match).relative_to(top): match for match in matches}


def is_hub_dataset(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) and PurePath(name).suffix.lower() not in (
        *DATA_SUFFIXES,
        *PACKED_SUFFIXES,
        ".txt",
    )


def _file_table(path: Path, name: str, folder: str, options: DataOptions) -> DataSource:
    whole = _whole_file(path, name, folder, options)
    if part := rows_of_split(whole, options):
        replace(options, split=None).refuse_split(name)
        return part
    options.refuse_split(name)
    return whole


def _whole_file(path: Path, name: str, folder: str, options: DataOptions) -> DataSource:
    suffix = path.suffix.lower()
    if suffix in ARROW_SUFFIXES:
        from jaxmodels.data.sources import arrow

        return arrow.ArrowSource(arrow.open_dataset(path, name, options), name, folder)
    if suffix in PACKED_SUFFIXES:
        raise InputError(f"{name} is an archive or a workbook. Unpack it, or save it as CSV.")
    if suffix == ".txt":
        records = files.text_records(path, options.text_block, options.text_part)
    elif suffix not in _TABLE_SUFFIXES:
        records = files.json_records(path, name, whole_body=not options.as_version2)
    elif options.as_version2:
        records = spreadsheets.records_under(version2.find_header(path, options.columns), path, name)
    else:
        records = spreadsheets.table_records(path, name, options.columns)
    return SpooledSource(records, name, folder)


def _folder_tables(folder: Path, name: str, options: DataOptions) -> Iterator[DataSource]:
    if folders.is_for_datasets(folder):
        from jaxmodels.data.sources import arrow

        yield arrow.ArrowSource(arrow.open_dataset(folder, name, options), name, str(folder))
        return
    sources_in = version2.sources_in if options.as_version2 else folders.sources_in
    for path, only in sources_in(folder, name, options):
        inner = "/".join([name.rstrip("/"), *path.relative_to(folder).parts])
        if path.is_dir():
            yield SpooledSource(files.picture_records(path, only), inner, str(path))
        else:
            yield _file_table(path, inner, str(path.parent), replace(options, split=None, subset=None))


def _bucket_tables(url: str, options: DataOptions) -> Iterator[DataSource]:
    """Data files are copied into the cache. The media that they name are fetched as they are needed."""
    remote = RemotePath(url)
    if glob.has_magic(url) and (matches := remote.glob()):
        yield from _matched_tables(matches, url, options)
    elif remote.is_file:
        yield _file_table(remote.local_copy(), url, url.rpartition("/")[0], options)
    elif own := [child_url(remote.url, each) for each in METADATA_FILES if each in remote.names]:
        yield from _tables(own, options)
    elif remote.names:
        yield from _folder_tables(remote.copy_tree(), url, options)
    else:
        raise InputError(f"There is nothing at {url}. Check the URL.")


def _with_media_column(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Renames a metadata file's `file_name` to the kind of medium that it names."""
    renamed = {}
    for column, value in values.items():
        name = re.fullmatch(r"(?:(.+)_)?file_names?", column.strip().lower())
        if name and not name[1]:
            kind = str(mimetypes.guess_type(str(next(iter(listed(value)), "")))[0]).partition("/")[0]
            column = kind if kind in TOWER_OF else "image"
        renamed[name[1] if name and name[1] else column] = value
    return renamed
