"""Opens whatever `--data` names, as one series of rows: files, folders, globs, buckets, the hub or Python objects."""

import bisect
import contextlib
import glob
import hashlib
import itertools
import math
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
from jaxmodels.data.sources.base import DataSource, ListSource, SpooledSource
from jaxmodels.data.sources.folders import ARROW_SUFFIXES, COMPRESSED_SUFFIXES, DATA_SUFFIXES, METADATA_FILES
from jaxmodels.data.sources.options import DataOptions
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
_SPREADSHEET_SUFFIXES = (".csv", ".tsv")


class Rows:
    """The rows of some data sources, one source after another."""

    def __init__(self, sources: Sequence[DataSource], options: DataOptions) -> None:
        self.sources = sources
        self.options = options
        self.name = first_few((source.name for source in sources), 2)
        self._starts = [0, *itertools.accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def as_written(self, number: int) -> Mapping[str, Any]:
        """Raises `InputError` for a row that is not an object."""
        return self._read(number)[1]

    def _read(self, number: int) -> tuple[str, Mapping[str, Any]]:
        source, index = self._locate(number)
        place, values = source.read(index)
        if not isinstance(values, Mapping):
            raise InputError(f"{place}: each row must be a JSON object.")
        if PurePath(source.name).name in METADATA_FILES:
            values = _with_media_column(values)
        return place, values

    def __getitem__(self, number: int) -> Row:
        """Raises `InputError` for a row that is not an object, or that can be read in two ways."""
        source, index = self._locate(number)
        place, values = self._read(number)
        suffix = PurePath(source.name).suffix.lower()
        continues = suffix == ".txt" and (index + 1 < len(source) or self.options.text_part[1] < 1)
        row = Row(values, place, source.folder, self.options.columns, continues, as_version2=self.options.as_version2)
        if row.as_version2:
            return row
        is_spreadsheet = suffix in _SPREADSHEET_SUFFIXES or getattr(source, "is_from_csv", False)
        # Only an `ArrowSource` has this attribute, and its module is slow to import.
        is_arrow = suffix in ARROW_SUFFIXES or hasattr(source, "is_from_csv")
        return in_standard_form(row, is_spreadsheet=is_spreadsheet, is_json=not is_spreadsheet and not is_arrow)

    @property
    def are_text_files(self) -> bool:
        return all(source.name.lower().endswith(".txt") for source in self.sources)

    def folder(self, number: int) -> str:
        return self._locate(number)[0].folder

    @cached_property
    def digest(self) -> str:
        """A hash of the rows and of how their columns are read."""
        digests = b"".join(source.digest for source in self.sources)
        return hashlib.sha256(digests + repr(self.options.columns.pairs).encode()).hexdigest()

    def _locate(self, number: int) -> tuple[DataSource, int]:
        if not 0 <= number < len(self):
            raise IndexError(number)
        index = bisect.bisect_right(self._starts, number) - 1
        return self.sources[index], number - self._starts[index]


def open_rows(data: Data, options: DataOptions | None = None) -> Rows:
    options = options or DataOptions()
    rows = Rows(list(_sources(data, options)), options)
    for source in rows.sources:
        if not len(source):
            raise InputError(f"{source.name} is empty. Give some data.")
    if options.columns.pairs:
        _require_named_columns(rows)
    return rows


def _require_named_columns(rows: Rows) -> None:
    columns: dict[str, None] = {}
    stride = math.ceil(len(rows) / _ROWS_SEARCHED_FOR_COLUMNS)
    for number in range(0, len(rows), stride):
        with contextlib.suppress(InputError):  # The check of the rows reports it.
            columns |= dict.fromkeys(rows.as_written(number))
    if absent := rows.options.columns.absent_from(columns):
        raise InputError(f"{rows.name} has no column `{absent[0]}`. Its columns are {first_few(columns, 20)}.")


def _sources(data: Data, options: DataOptions) -> Iterator[DataSource]:
    if isinstance(data, str | os.PathLike):
        yield from _named_sources(os.fspath(data), options)
    elif isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping):
        for item in data:
            yield from _sources(item, options)
    elif isinstance(data, list | tuple):
        options.refuse_split("The list of rows")
        yield ListSource(data)
    elif type(data).__module__.startswith("datasets."):
        from jaxmodels.data.sources import arrow  # Slow to import.

        yield arrow.ArrowSource(arrow.chosen_split(data, "the data", options), "the data", ".")
    else:
        raise InputError(f"The data is a {type(data).__name__}. Give a path, a list of rows or a datasets.Dataset.")


def _named_sources(name: str, options: DataOptions) -> Iterator[DataSource]:
    path = Path(without_file_scheme(name)).expanduser()
    if is_url(without_file_scheme(name)):
        yield from _bucket_sources(name, options)
    elif path.is_dir():
        yield from _folder_sources(path, name, options)
    elif path.exists():
        yield _file_source(path, name, str(path.parent), options)
    elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207  The pattern may be absolute.
        yield from _matched_sources(matches, name, options)
    elif is_hub_dataset(name):
        from jaxmodels.data.sources import arrow  # Slow to import.

        yield arrow.ArrowSource(arrow.open_dataset(name, name, options), name, ".")
    else:
        raise InputError(f"The data {name_of(name)} does not exist. Give a file, a folder, a glob or a hub id.")


def _matched_sources(matches: Sequence[str], pattern: str, options: DataOptions) -> Iterator[DataSource]:
    """A glob that matches a held-out split beside other files is read as their folder would be."""
    if options.as_version2:
        return _sources(list(matches), options)
    without_results = [match for match in matches if not (holds_scores(Path(match)) or holds_replies(Path(match)))]
    matches = without_results or matches
    if not mixes_splits(matches, pattern):
        return _sources(list(matches), options)
    inner = _by_inner_path(matches)
    splits = splits_of(list(inner), pattern)
    if unplaced := [str(path) for path, split in splits.items() if not split]:
        log.warning("%s: these files belong to no split, and are not read: %s.", pattern, first_few(unplaced))
    chosen = [inner[path] for path in folders.of_split(splits, pattern, options)]
    return _sources(chosen, replace(options, split=None))


def mixes_splits(matches: Sequence[str], pattern: str) -> bool:
    if len(matches) < 2:
        return False
    splits = set(splits_of(list(_by_inner_path(matches)), pattern).values())
    return len(splits) > 1 and bool(splits - {TRAIN, None})


def _by_inner_path(matches: Sequence[str]) -> dict[PurePath, str]:
    """The folders that all the matches share say nothing about any one's split."""
    top = os.path.commonpath([PurePath(match).parent for match in matches])
    return {PurePath(match).relative_to(top): match for match in matches}


def is_hub_dataset(name: str) -> bool:
    is_named_like_a_file = PurePath(name).suffix.lower() in (*DATA_SUFFIXES, *COMPRESSED_SUFFIXES, ".txt")
    return bool(HUB_ID.fullmatch(name)) and not is_named_like_a_file


def _file_source(path: Path, name: str, folder: str, options: DataOptions) -> DataSource:
    whole = _whole_file(path, name, folder, options)
    if part := rows_of_split(whole, options):
        replace(options, split=None).refuse_split(name)
        return part
    options.refuse_split(name)
    return whole


def _whole_file(path: Path, name: str, folder: str, options: DataOptions) -> DataSource:
    suffix = path.suffix.lower()
    if suffix in ARROW_SUFFIXES:
        from jaxmodels.data.sources import arrow  # Slow to import.

        return arrow.ArrowSource(arrow.open_dataset(path, name, options), name, folder)
    if suffix in COMPRESSED_SUFFIXES:
        raise InputError(f"{name} is an archive or a workbook. Unpack it, or save it as CSV.")
    if suffix == ".txt":
        records = files.text_records(path, options.text_block, options.text_part)
    elif suffix not in _SPREADSHEET_SUFFIXES:
        records = files.json_records(path, name, whole_body=not options.as_version2)
    elif options.as_version2:
        records = spreadsheets.records_under(version2.find_header(path, options.columns), path, name)
    else:
        records = spreadsheets.spreadsheet_records(path, name, options.columns)
    return SpooledSource(records, name, folder)


def _folder_sources(folder: Path, name: str, options: DataOptions) -> Iterator[DataSource]:
    if folders.is_for_datasets(folder):
        from jaxmodels.data.sources import arrow  # Slow to import.

        yield arrow.ArrowSource(arrow.open_dataset(folder, name, options), name, str(folder))
        return
    sources_in = version2.sources_in if options.as_version2 else folders.sources_in
    for path, only in sources_in(folder, name, options):
        inner = "/".join([name.rstrip("/"), *path.relative_to(folder).parts])
        if path.is_dir():
            yield SpooledSource(files.picture_records(path, only), inner, str(path))
        else:
            yield _file_source(path, inner, str(path.parent), replace(options, split=None, subset=None))


def _bucket_sources(url: str, options: DataOptions) -> Iterator[DataSource]:
    """Data files are copied into the cache. The media that they name are fetched as they are needed."""
    remote = RemotePath(url)
    matches = remote.glob() if glob.has_magic(url) else []
    if matches:
        yield from _matched_sources(matches, url, options)
    elif remote.is_file:
        yield _file_source(remote.local_copy(), url, url.rpartition("/")[0], options)
    elif metadata := [child_url(remote.url, name) for name in METADATA_FILES if name in remote.names]:
        yield from _sources(metadata, options)
    elif remote.names:
        yield from _folder_sources(remote.copy_tree(), url, options)
    else:
        raise InputError(f"There is nothing at {url}. Check the URL.")


def _with_media_column(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Renames a metadata file's `file_name` to the kind of medium that it names."""
    renamed = {}
    for column, value in values.items():
        match = re.fullmatch(r"(?:(.+)_)?file_names?", column.strip().lower())
        if match and match[1]:  # Such as `mask_file_name`.
            column = match[1]
        elif match:
            first_file = next(iter(listed(value)), "")
            kind = folders.kind_of_file(str(first_file))
            column = kind if kind in TOWER_OF else "image"
        renamed[column] = value
    return renamed
