"""Opens whatever `--data` names, as one series of rows: files, folders, globs, buckets, the hub or Python objects."""

import bisect
import contextlib
import glob
import hashlib
import itertools
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Protocol, TypeVar

from jaxmodels.checkpoint.sources.locate import HUB_ID
from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.dialects import in_standard_form
from jaxmodels.data.rows.row import Row
from jaxmodels.data.sources import files, folders, spreadsheets, version2
from jaxmodels.data.sources.base import DataSource, ListSource, Located, SpooledSource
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

Opened = TypeVar("Opened")
Opened_co = TypeVar("Opened_co", covariant=True)

_ROWS_SEARCHED_FOR_COLUMNS = 1000
_SPREADSHEET_SUFFIXES = (".csv", ".tsv")


class Origin(NamedTuple):
    """One `--data`, which may be several files."""

    name: str
    rows: int


class Rows:
    """The rows of some data sources, one source after another."""

    def __init__(self, sources: Sequence[DataSource], options: DataOptions, origins: Sequence[Origin] = ()) -> None:
        self.sources = sources
        self.options = options
        self.origins = origins
        self.name = name_of_all(sources)
        self._starts = [0, *itertools.accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def as_written(self, number: int) -> Mapping[str, Any]:
        """Raises `InputError` for a row that is not an object."""
        source, index = self._locate(number)
        return cells_of(source, *source.read(index))

    def __getitem__(self, number: int) -> Row:
        """Raises `InputError` for a row that is not an object, or that can be read in two ways."""
        source, index = self._locate(number)
        place, values = source.read(index)
        is_last = index + 1 == len(source) and self.options.text_part[1] == 1
        return row_of(source, place, values, self.options, is_last=is_last)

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


class SelectedRows(Rows):
    """Some of the rows, numbered from 0."""

    def __init__(self, rows: Rows, numbers: Sequence[int]) -> None:
        super().__init__(rows.sources, rows.options)
        self._rows = rows
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def as_written(self, number: int) -> Mapping[str, Any]:
        return self._rows.as_written(self._numbers[number])

    def __getitem__(self, number: int) -> Row:
        return self._rows[self._numbers[number]]

    def folder(self, number: int) -> str:
        return self._rows.folder(self._numbers[number])


def cells_of(source: Located, place: str, values: Any) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise InputError(f"{place}: each row must be a JSON object.")
    return _with_media_column(values) if PurePath(source.name).name in METADATA_FILES else values


def row_of(source: Located, place: str, values: Any, options: DataOptions, *, is_last: bool) -> Row:
    suffix = PurePath(source.name).suffix.lower()
    continues = suffix == ".txt" and not is_last
    cells = cells_of(source, place, values)
    row = Row(cells, place, source.folder, options.columns, continues, as_version2=options.as_version2)
    if row.as_version2:
        return row
    is_spreadsheet = suffix in _SPREADSHEET_SUFFIXES or getattr(source, "is_from_csv", False)
    # Only the sources of `arrow.py` have this attribute, and that module is slow to import.
    is_arrow = suffix in ARROW_SUFFIXES or hasattr(source, "is_from_csv")
    return in_standard_form(row, is_spreadsheet=is_spreadsheet, is_json=not is_spreadsheet and not is_arrow)


class Opener(Protocol[Opened_co]):
    """Opens each thing that `find_sources` has found. Its media are relative to `folder`."""

    def file(self, path: Path, name: str, folder: str, options: DataOptions) -> Opened_co: ...

    def pictures(self, folder: Path, only: Collection[Path] | None, name: str) -> Opened_co: ...

    def stored_dataset(self, source: Path | str, name: str, folder: str, options: DataOptions) -> Opened_co:
        """Takes a hub id, or a folder that `datasets` reads."""

    def dataset(self, data: Any, options: DataOptions) -> Opened_co:
        """Takes an object of `datasets`."""

    def listed(self, rows: Sequence[Any]) -> Opened_co: ...


class _WholeOpener:
    """Opens sources whose rows can be read in any order."""

    def file(self, path: Path, name: str, folder: str, options: DataOptions) -> DataSource:
        whole: DataSource
        if path.suffix.lower() in ARROW_SUFFIXES:
            whole = self.stored_dataset(path, name, folder, options)
        else:
            whole = SpooledSource(records_of(path, name, options), name, folder)
        if part := rows_of_split(whole, options):
            replace(options, split=None).refuse_split(name)
            return part
        options.refuse_split(name)
        return whole

    def pictures(self, folder: Path, only: Collection[Path] | None, name: str) -> DataSource:
        return SpooledSource(files.picture_records(folder, only), name, str(folder))

    def stored_dataset(self, source: Path | str, name: str, folder: str, options: DataOptions) -> DataSource:
        from jaxmodels.data.sources import arrow  # Slow to import.

        return arrow.ArrowSource(arrow.open_dataset(source, name, options), name, folder)

    def dataset(self, data: Any, options: DataOptions) -> DataSource:
        from jaxmodels.data.sources import arrow  # Slow to import.

        return arrow.ArrowSource(arrow.chosen_split(data, "the data", options), "the data", ".")

    def listed(self, rows: Sequence[Any]) -> DataSource:
        return ListSource(rows)


def open_rows(data: Data, options: DataOptions | None = None) -> Rows:
    options = options or DataOptions()
    by_origin = [list(find_sources(given, options, _WholeOpener())) for given in separate_sources(data)]
    origins = [Origin(name_of_all(sources), sum(map(len, sources))) for sources in by_origin]
    rows = Rows(list(itertools.chain.from_iterable(by_origin)), options, origins)
    for source in rows.sources:
        if not len(source):
            raise InputError(f"{source.name} is empty. Give some data.")
    require_named_columns(rows)
    return rows


def name_of_all(sources: Iterable[Located]) -> str:
    return first_few((source.name for source in sources), 2)


def separate_sources(data: Data) -> list[Data]:
    """Returns each `--data` on its own. A list of rows is one source."""
    return list(data) if _lists_sources(data) else [data]


def _lists_sources(data: Data) -> bool:
    if not (isinstance(data, list | tuple) and data):
        return False
    return is_from_datasets(data[0]) or not isinstance(data[0], Mapping)


def is_from_datasets(data: Data) -> bool:
    """Tells without importing that library, which is slow."""
    return type(data).__module__.startswith("datasets.")


def require_named_columns(rows: Rows) -> None:
    if not rows.options.columns.pairs:
        return
    columns: dict[str, None] = {}
    stride = math.ceil(len(rows) / _ROWS_SEARCHED_FOR_COLUMNS)
    for number in range(0, len(rows), stride):
        with contextlib.suppress(InputError):  # The check of the rows reports it.
            columns |= dict.fromkeys(rows.as_written(number))
    if absent := rows.options.columns.absent_from(columns):
        raise InputError(f"{rows.name} has no column `{absent[0]}`. Its columns are {first_few(columns, 20)}.")


def find_sources(data: Data, options: DataOptions, opener: Opener[Opened]) -> Iterator[Opened]:
    if isinstance(data, str | os.PathLike):
        yield from _named_sources(os.fspath(data), options, opener)
    elif _lists_sources(data):
        for item in data:
            yield from find_sources(item, options, opener)
    elif isinstance(data, list | tuple):
        options.refuse_split("The list of rows")
        yield opener.listed(data)
    elif is_from_datasets(data):
        yield opener.dataset(data, options)
    else:
        raise InputError(f"The data is a {type(data).__name__}. Give a path, a list of rows or a datasets.Dataset.")


def _named_sources(name: str, options: DataOptions, opener: Opener[Opened]) -> Iterator[Opened]:
    path = Path(without_file_scheme(name)).expanduser()
    if is_url(without_file_scheme(name)):
        yield from _bucket_sources(name, options, opener)
    elif path.is_dir():
        yield from _folder_sources(path, name, options, opener)
    elif path.exists():
        yield opener.file(path, name, str(path.parent), options)
    elif matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207  The pattern may be absolute.
        yield from _matched_sources(matches, name, options, opener)
    elif is_hub_dataset(name):
        yield opener.stored_dataset(name, name, ".", options)
    else:
        raise InputError(f"The data {name_of(name)} does not exist. Give a file, a folder, a glob or a hub id.")


def _matched_sources(
    matches: Sequence[str], pattern: str, options: DataOptions, opener: Opener[Opened]
) -> Iterator[Opened]:
    """A glob that matches a held-out split beside other files is read as their folder would be."""
    if options.as_version2:
        return find_sources(list(matches), options, opener)
    without_results = [match for match in matches if not (holds_scores(Path(match)) or holds_replies(Path(match)))]
    matches = without_results or matches
    if not mixes_splits(matches, pattern):
        return find_sources(list(matches), options, opener)
    inner = _by_inner_path(matches)
    splits = splits_of(list(inner), pattern)
    if unplaced := [str(path) for path, split in splits.items() if not split]:
        log.warning("%s: these files belong to no split, and are not read: %s.", pattern, first_few(unplaced))
    chosen = [inner[path] for path in folders.of_split(splits, pattern, options)]
    return find_sources(chosen, replace(options, split=None), opener)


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


def records_of(path: Path, name: str, options: DataOptions) -> Iterator[files.Record]:
    """Reads a file of text, by its suffix."""
    suffix = path.suffix.lower()
    if suffix in COMPRESSED_SUFFIXES:
        raise InputError(f"{name} is an archive or a workbook. Unpack it, or save it as CSV.")
    if suffix == ".txt":
        return files.text_records(path, options.text_block, options.text_part)
    if suffix not in _SPREADSHEET_SUFFIXES:
        return files.json_records(path, name, whole_body=not options.as_version2)
    if options.as_version2:
        return spreadsheets.records_under(version2.find_header(path, options.columns), path, name)
    return spreadsheets.spreadsheet_records(path, name, options.columns)


def _folder_sources(folder: Path, name: str, options: DataOptions, opener: Opener[Opened]) -> Iterator[Opened]:
    if folders.is_for_datasets(folder):
        yield opener.stored_dataset(folder, name, str(folder), options)
        return
    sources_in = version2.sources_in if options.as_version2 else folders.sources_in
    for path, only in sources_in(folder, name, options):
        inner = "/".join([name.rstrip("/"), *path.relative_to(folder).parts])
        if path.is_dir():
            yield opener.pictures(path, only, inner)
        else:
            yield opener.file(path, inner, str(path.parent), replace(options, split=None, subset=None))


def _bucket_sources(url: str, options: DataOptions, opener: Opener[Opened]) -> Iterator[Opened]:
    """Data files are copied into the cache. The media that they name are fetched as they are needed."""
    remote = RemotePath(url)
    matches = remote.glob() if glob.has_magic(url) else []
    if matches:
        yield from _matched_sources(matches, url, options, opener)
    elif remote.is_file:
        yield opener.file(remote.local_copy(), url, url.rpartition("/")[0], options)
    elif metadata := [child_url(remote.url, name) for name in METADATA_FILES if name in remote.names]:
        yield from find_sources(metadata, options, opener)
    elif remote.names:
        yield from _folder_sources(remote.copy_tree(), url, options, opener)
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
