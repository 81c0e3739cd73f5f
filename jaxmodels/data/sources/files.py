"""Reads files and folders into records: JSON, plain text and folders of pictures.

JSON goes through Python's own `json`, and not through `datasets`, whose Arrow tables need one type for each column.
That would refuse messages whose content is sometimes a list.
"""

import itertools
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.columns import MAP_FOLDERS
from jaxmodels.data.sources import coco
from jaxmodels.errors import InputError, first_few
from jaxmodels.files import parse_json, read_lines, read_text
from jaxmodels.inputs.pictures.image import picture_files
from jaxmodels.progress import log

Record = tuple[str, str]
"""What follows the file's name in a row's place, and the row as JSON text."""

_LONGEST_WORD = 40


def json_records(path: Path, name: str, *, whole_body: bool = True) -> Iterator[Record]:
    """Reads JSON Lines, whose rows are parsed only when they are needed, one JSON array or object, or a COCO file."""
    lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if not line.isspace())
    for index, (number, line) in enumerate(lines):
        is_first = index == 0
        if is_first and (line.lstrip().startswith("[") or line.strip() == "{" or _is_coco(line, path)):
            yield from _document_records(path, name, whole_body)
            return
        if is_first and not line.lstrip().startswith("{"):
            raise InputError(
                f"{name}, line {number}: expected a JSON object. For plain text or a table, name the file .txt or .csv."
            )
        yield f", line {number}", line.rstrip("\n")


def _document_records(path: Path, name: str, whole_body: bool) -> Iterator[Record]:
    """Reads a file that is one JSON value."""
    content = parse_json(read_text(path), name)
    if coco.is_coco(content):
        rows = coco.people(content, path, name, whole_body)
    else:
        rows = ((f", row {number}", value) for number, value in enumerate(listed(content), 1))
    for place, value in rows:
        yield place, json.dumps(value)


def _is_coco(line: str, path: Path) -> bool:
    return path.suffix.lower() == ".json" and all(f'"{key}"' in line for key in (*coco.KEYS, "image_id"))


def text_records(path: Path, block: int | None, part: tuple[float, float] = (0, 1)) -> Iterator[Record]:
    """Reads one row of text, or one for each `block` characters. `part` has its start and end as shares of the file."""
    lines: list[str] = []
    size = 0
    for line in itertools.chain(_lines_within(path, part), [""]):
        lines.append(line)
        size += len(line)
        is_last = not line
        is_full = block and size >= block
        text = "".join(lines) if is_last or is_full else ""
        if text.strip():
            yield "", json.dumps({"text": text})
            lines = []
            size = 0


def _lines_within(path: Path, part: tuple[float, float]) -> Iterator[str]:
    if part == (0, 1):
        yield from read_lines(path)
        return
    total = sum(map(len, read_lines(path)))
    start, stop = (math.floor(share * total) for share in part)
    for line in read_lines(path):
        if piece := line[_between_words(line, start) : _between_words(line, stop)]:
            yield piece
        start -= len(line)
        stop -= len(line)


def _between_words(line: str, place: int) -> int:
    """Moves a cut back to the space before its word. A script that has no spaces is cut where it is."""
    if not 0 < place < len(line):
        return max(place, 0)
    before = line[max(place - _LONGEST_WORD, 0) : place]
    word = re.search(r"\s\S*\Z" if place > _LONGEST_WORD else r"\s?\S*\Z", before)
    return place - len(word[0]) if word else place


def picture_records(folder: Path, only: Collection[Path] | None = None) -> Iterator[Record]:
    """Reads a row for each picture, with its .txt as caption, its folder as label, and maps such as `masks/`."""
    files = [file.relative_to(folder) for file in picture_files(folder)]
    arrays = [file.relative_to(folder) for name in MAP_FOLDERS.values() for file in (folder / name).rglob("*.npy")]
    # A class folder may be called `normals` too, and only `masks/` is known without an `images/` beside it.
    has_images = (folder / "images").is_dir()
    fields = {name: field for field, name in MAP_FOLDERS.items() if field == "mask" or has_images}
    maps: dict[Path, dict[str, str]] = {}
    for file in files + arrays:
        if field := fields.get(file.parts[0]):
            inner = Path(*file.with_suffix("").parts[1:])
            maps.setdefault(inner, {})[field] = file.as_posix()
    pictures = {file: _inner(file) for file in files if file.parts[0] not in fields}
    _note_unpaired(folder, pictures, maps)
    for file, inner in pictures.items():
        if only is not None and file not in only:
            continue
        row = {"image": file.as_posix()} | maps.get(inner, {})
        if inner.parent.name:
            row["label"] = inner.parent.name.replace("_", " ")
        caption = folder / file.with_suffix(".txt")
        if caption.is_file():
            row["caption"] = read_text(caption).strip()
        yield f"/{file.as_posix()}", json.dumps(row)


def _inner(picture: Path) -> Path:
    """Returns the name that a picture shares with its maps."""
    stem = picture.with_suffix("")
    return stem.relative_to("images") if picture.parts[0] == "images" else stem


def _note_unpaired(folder: Path, pictures: dict[Path, Path], maps: dict[Path, dict[str, str]]) -> None:
    named = set(pictures.values())
    if stray := [file for inner, files in maps.items() if inner not in named for file in files.values()]:
        log.warning("%s: no picture has the name of %s, which is not used.", folder, first_few(stray))
    # Normals and points need no mask, so nothing else would tell of a lost one.
    bare = [str(file) for file, inner in pictures.items() if "mask" not in maps.get(inner, ())]
    if 0 < len(bare) < len(pictures):
        log.warning("%s: masks/ has no file for %s.", folder, first_few(bare))
