"""How a run folder of version 1 or 2 found its files and a spreadsheet's header, so that it resumes with the same rows.

New runs never come here. Nothing in this file may change what it returns, even where that is known to be wrong: a
path's first word such as `train` decides its split, and a line inside a quoted cell may become the header.
"""

import csv
import itertools
import re
from dataclasses import replace
from pathlib import Path

from jaxmodels.data.rows.columns import MAP_FOLDERS, Columns
from jaxmodels.data.sources.folders import ARROW_SUFFIXES, COMPRESSED_SUFFIXES, METADATA_FILES, Source, listing
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.spreadsheets import DELIMITERS, MAX_LINES_ABOVE_HEADER, Header, count_known
from jaxmodels.files import read_lines

_DATA_SUFFIXES = (*ARROW_SUFFIXES, ".jsonl", ".json", ".csv", ".tsv")
_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(ing)?(?![a-z])")


def sources_in(folder: Path, name: str, options: DataOptions) -> list[Source]:
    root, kinds = listing(folder, name, options)
    data = [file for file in kinds if file.suffix.lower() in (*_DATA_SUFFIXES, *COMPRESSED_SUFFIXES)]
    pictures = [file for file, kind in kinds.items() if kind == "image"]
    wanted = [file for file in data if file.name in METADATA_FILES]
    if pictures and not wanted:
        has_maps = any(part in MAP_FOLDERS.values() for file in kinds for part in file.parts)
        wanted = [] if has_maps else [file for file in data if _is_named_as_rows(file)]
    elif not wanted:
        wanted = [file for file in data if file.suffix.lower() in _DATA_SUFFIXES] or data
    if not wanted and not pictures:
        wanted = [file for file in kinds if file.suffix.lower() == ".txt"]
    if not wanted:
        tops = sorted({Path(file.parts[0]) for file in pictures})
        are_splits = bool(tops) and all(_SPLIT.fullmatch(top.name.lower()) for top in tops)
        wanted = tops if are_splits else [Path()]
    if splits := sorted({split for path in wanted if (split := _split_of(path))}):
        split = options.choose_split(splits, name)
        return [Source(root / path) for path in wanted if _split_of(path) == split]
    replace(options, subset=None).refuse_split(name)
    return [Source(root / path) for path in wanted]


def find_header(path: Path, columns: Columns) -> Header:
    def merit(above: int, line: str, delimiter: str) -> tuple[int, int, int]:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
        return count_known(cells, columns), -above, len(cells)

    lines = enumerate(itertools.islice(read_lines(path), MAX_LINES_ABOVE_HEADER))
    merits = {
        Header(above, delimiter): merit(above, line, delimiter) for above, line in lines for delimiter in DELIMITERS
    }
    return max(merits, key=merits.__getitem__, default=Header(0, ","))


def _is_named_as_rows(file: Path) -> bool:
    is_at_top = len(file.parts) == 1 and file.suffix.lower() in _DATA_SUFFIXES
    return file.suffix.lower() in ARROW_SUFFIXES or (is_at_top and bool(_split_of(file) or file.stem == "data"))


def _split_of(path: Path) -> str | None:
    match = _SPLIT.search(path.as_posix().lower())
    return match[1] if match else None
