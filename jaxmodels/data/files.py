"""Reads files and folders that are text into records: JSON, CSV, plain text and folders of pictures.

These go through Python's own `json` and `csv`, and not through `datasets`, whose Arrow tables need one type for each
column. That would turn the answer "007" into 7, and refuse messages whose content is sometimes a list.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmodels import limits
from jaxmodels.data import coco
from jaxmodels.data.cells import listed
from jaxmodels.data.columns import MAP_FOLDERS, Columns
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import parse_json, read_lines, read_text
from jaxmodels.inputs.image import picture_files
from jaxmodels.progress import log

Record = tuple[str, str]
"""What follows the file's name in a row's place, and the row as JSON text."""

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 10


def json_records(path: Path, name: str) -> Iterator[Record]:
    """Reads JSON Lines, whose rows are parsed only when they are needed, one JSON array or object, or a COCO file."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if not line.isspace())
    for index, (number, line) in enumerate(lines):
        if not index and (line.lstrip().startswith("[") or line.strip() == "{" or _is_coco(line, path)):
            content = parse_json(read_text(path), name)
            numbered = ((f", row {number}", value) for number, value in enumerate(listed(content), 1))
            rows = coco.people(content, path, name) if coco.is_coco(content) else numbered
            yield from ((place, json.dumps(value)) for place, value in rows)
            return
        if not index and not line.lstrip().startswith("{"):
            raise InputError(
                f"{name}, line {number}: expected a JSON object. For plain text or a table, name the file .txt or .csv."
            )
        yield f", line {number}", line.rstrip("\n")


def _is_coco(line: str, path: Path) -> bool:
    return path.suffix.lower() == ".json" and all(f'"{key}"' in line for key in (*coco.KEYS, "image_id"))


def text_records(path: Path, block: int | None) -> Iterator[Record]:
    """Reads one row of text, or one for each `block` characters."""
    lines: list[str] = []
    size = 0
    for line in itertools.chain(read_lines(path), [""]):
        lines.append(line)
        size += len(line)
        if (not line or (block and size >= block)) and (text := "".join(lines)).strip():
            yield "", json.dumps({"text": text})
            lines, size = [], 0


def csv_records(path: Path, name: str, columns: Columns) -> Iterator[Record]:
    """Reads a table whose cells all stay text. Empty cells and empty rows hold nothing."""
    above, delimiter = _find_header(path, columns)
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
        header = [cell.strip() or f"column {number}" for number, cell in enumerate(next(reader, []), 1)]
        if twice := [column for column in header if header.count(column) > 1]:
            raise InputError(f"{name} has two columns named `{twice[0]}`. Rename one.")
        line = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
            if [cell.strip() for cell in cells] == header:
                log.info("%s, line %d: this repeats the header, and is not used.", name, line)
            elif any(cell.strip() for cell in cells):
                yield (
                    f", line {line}",
                    json.dumps({key: cell or None for key, cell in zip(header, cells, strict=False)}),
                )
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {above + reader.line_num}: this is not a row of the table ({error}). Put each cell that "
            f"holds a {delimiter!r}, a quote or a line break in double quotes, and double its own quotes."
        ) from error


def _is_unquoted(lines: Iterable[str], tabs: int) -> bool:
    """Tells a file whose quotes are text, such as Common Voice's: each line is a row, and some quote is left open."""
    has_open_quote = False
    for cells in (line.rstrip("\n").split("\t") for line in lines if line.strip()):
        if len(cells) != tabs + 1:
            return False
        has_open_quote |= any(cell.startswith('"') and not re.fullmatch('"([^"]|"")*"', cell) for cell in cells)
    return has_open_quote


def _find_header(path: Path, columns: Columns) -> tuple[int, str]:
    """Returns the line and the delimiter that give the most known columns. Spreadsheets differ in both."""

    def merit(above: int, line: str, delimiter: str) -> tuple[int, int, int]:
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
        known = sum(map(len, columns.match(tuple(cells)).values()))
        return known, -above, len(cells)

    lines = enumerate(itertools.islice(read_lines(path), _MAX_LINES_ABOVE_HEADER))
    merits = {(above, each): merit(above, line, each) for above, line in lines for each in _DELIMITERS}
    return max(merits, key=merits.__getitem__, default=(0, ","))


def picture_records(folder: Path) -> Iterator[Record]:
    """Reads a row for each picture, with its .txt as caption, its folder as label, and maps such as `masks/`."""
    files = [file.relative_to(folder) for file in picture_files(folder)]
    arrays = [file.relative_to(folder) for each in MAP_FOLDERS.values() for file in (folder / each).rglob("*.npy")]
    # A class folder may be called `normals` too, and only `masks/` is known without an `images/` beside it.
    fields = {each: name for name, each in MAP_FOLDERS.items() if name == "mask" or (folder / "images").is_dir()}
    maps: dict[Path, dict[str, str]] = {}
    for file in (file for file in (*files, *arrays) if file.parts[0] in fields):
        maps.setdefault(Path(*file.with_suffix("").parts[1:]), {})[fields[file.parts[0]]] = file.as_posix()
    pictures = {file: _inner(file) for file in files if file.parts[0] not in fields}
    _note_unpaired(folder, pictures, maps)
    for file, inner in pictures.items():
        row = {"image": file.as_posix()} | maps.get(inner, {})
        if inner.parent.name:
            row["label"] = inner.parent.name.replace("_", " ")
        if (caption := folder / file.with_suffix(".txt")).is_file():
            row["caption"] = read_text(caption).strip()
        yield f"/{file.as_posix()}", json.dumps(row)


def _inner(picture: Path) -> Path:
    """Returns the name that a picture shares with its maps."""
    return Path(*picture.with_suffix("").parts[picture.parts[0] == "images" :])


def _note_unpaired(folder: Path, pictures: dict[Path, Path], maps: dict[Path, dict[str, str]]) -> None:
    named = {*pictures.values()}
    if stray := [file for inner, own in maps.items() if inner not in named for file in own.values()]:
        log.warning("%s: no picture has the name of %s, which is not used.", folder, first_few(stray))
    # Normals and points need no mask, so nothing else would tell of a lost one.
    bare = [str(file) for file, inner in pictures.items() if "mask" not in maps.get(inner, ())]
    if 0 < len(bare) < len(pictures):
        log.warning("%s: masks/ has no file for %s.", folder, first_few(bare))
