"""Reads CSV and TSV files, whose cells all stay text.

They go through Python's own `csv`, and not through `datasets`, which would turn the answer "007" into 7.
"""

import collections
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxmodels import limits
from jaxmodels.data.rows.columns import Columns
from jaxmodels.data.sources.files import Record
from jaxmodels.errors import InputError
from jaxmodels.files import read_lines
from jaxmodels.progress import log

DELIMITERS = ",;\t|"
MAX_LINES_ABOVE_HEADER = 10

_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d%?")


class Header(NamedTuple):
    lines_above: int
    delimiter: str


class _Merit(NamedTuple):
    """How likely a row is to be the header. An earlier field outweighs a later one."""

    evidence: int
    """Whether it names no known column, one, or several."""
    earliness: int
    known_columns: int
    cells: int


def spreadsheet_records(path: Path, name: str, columns: Columns) -> Iterator[Record]:
    """Reads the rows under the header, without a last row of totals or the end of a Markdown block."""
    last = None
    for record in records_under(find_header(path, columns), path, name):
        if last:
            yield last
        last = record
    if not last:
        return
    place, row = last
    cells = [cell for cell in json.loads(row).values() if cell]
    if _holds_totals(cells):
        log.info("%s%s: this row holds the totals, and is not used.", name, place)
    elif cells != ["```"]:
        yield last


def records_under(header: Header, path: Path, name: str) -> Iterator[Record]:
    """Reads the rows under a header. An empty cell is null, and an empty row is left out."""
    above, delimiter = header
    if above:
        log.info("%s: the table starts on line %d, and the lines above it are not used.", name, above + 1)
    csv.field_size_limit(limits.HEADER_BYTES)
    lines = itertools.islice(read_lines(path), above, None)
    first = next(lines, "")
    # A space that starts a cell is part of its text, unless the header shows that one follows every delimiter.
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced, "strict": True}
    if delimiter == "\t" and _is_unquoted(itertools.islice(read_lines(path), above, None), first.count("\t")):
        dialect["quoting"] = csv.QUOTE_NONE
    reader = csv.reader(itertools.chain([first], lines), **dialect)
    try:
        names = [cell.strip() or f"column {number}" for number, cell in enumerate(next(reader, []), 1)]
        if twice := [column for column, count in collections.Counter(names).items() if count > 1]:
            raise InputError(f"{name} has two columns named `{twice[0]}`. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(f"{len(cells)} cells under {len(names)} columns")
            if [cell.strip() for cell in cells] == names:
                log.info("%s, line %d: this repeats the header, and is not used.", name, line)
            elif any(cell.strip() for cell in cells):
                values = {key: cell or None for key, cell in zip(names, cells, strict=False)}
                yield f", line {line}", json.dumps(values)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {above + reader.line_num}: this is not a row of the table ({error}). Put each cell that "
            f"holds a {delimiter!r}, a quote or a line break in double quotes, and double its own quotes."
        ) from error


def find_header(path: Path, columns: Columns) -> Header:
    """Finds the first row that names known columns, and its delimiter. Spreadsheets differ in both."""
    csv.field_size_limit(limits.HEADER_BYTES)
    lines = list(itertools.islice(read_lines(path), MAX_LINES_ABOVE_HEADER))
    rows = {delimiter: _rows_by_first_line(lines, delimiter) for delimiter in DELIMITERS}
    merits: dict[Header, _Merit] = {}
    # A line that any delimiter puts inside a quoted cell is that cell's text.
    row_starts = set.intersection(*(set(by_line) for by_line in rows.values()))
    for above in sorted(row_starts):
        for delimiter in DELIMITERS:
            cells = rows[delimiter][above]
            known = count_known(cells, columns)
            widest_above = max((_filled(row) for line, row in rows[delimiter].items() if line < above), default=0)
            # One known word under a row that is as wide is a value, and no column's name.
            is_a_value = known == 1 and widest_above >= max(_filled(cells), 2)
            evidence = 0 if is_a_value else min(known, 2)
            merits[Header(above, delimiter)] = _Merit(evidence, -above, known, len(cells))
    return max(merits, key=merits.__getitem__, default=Header(0, ","))


def count_known(cells: Sequence[str], columns: Columns) -> int:
    return sum(map(len, columns.match(tuple(cells)).values()))


def _rows_by_first_line(lines: Sequence[str], delimiter: str) -> dict[int, list[str]]:
    reader = csv.reader(lines, delimiter=delimiter)
    rows = {}
    first_line = 0
    with contextlib.suppress(csv.Error):  # Reading the rows reports it.
        for cells in reader:
            rows[first_line] = cells
            first_line = reader.line_num
    return rows


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _holds_totals(cells: Iterable[str]) -> bool:
    texts = [cell.strip() for cell in cells if cell.strip()]
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    return len(words) == 1 and bool(_TOTAL.fullmatch(words[0]))


def _is_unquoted(lines: Iterable[str], tabs: int) -> bool:
    """Tells a file whose quotes are text, such as Common Voice's: each line is a row, and some quote is left open."""
    has_open_quote = False
    for line in lines:
        if not line.strip():
            continue
        cells = line.rstrip("\n").split("\t")
        if len(cells) != tabs + 1:
            return False
        has_open_quote |= any(cell.startswith('"') and not re.fullmatch('"([^"]|"")*"', cell) for cell in cells)
    return has_open_quote
