"""Works out what a folder of data holds, and which of its files make the split that is wanted."""

import mimetypes
import re
from dataclasses import replace
from pathlib import Path

from jaxmodels.data.columns import MAP_FOLDERS
from jaxmodels.data.tables import DataOptions
from jaxmodels.errors import InputError, first_few
from jaxmodels.progress import log

ARROW_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*ARROW_SUFFIXES, ".jsonl", ".json", ".csv", ".tsv")
PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".xlsx", ".xls", ".ods")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

_SPLIT = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev)(ing)?(?![a-z])")


def is_for_datasets(folder: Path) -> bool:
    """Tells whether `datasets` has saved it, or it is a copy from the hub, whose card lists its files."""
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")) or has_card(folder)


def has_card(folder: Path) -> bool:
    return (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes()


def sources_in(folder: Path, name: str, options: DataOptions) -> list[Path]:
    """Returns the data files to read, or else the one folder of pictures."""
    if options.subset and not (folder / options.subset).is_dir():
        raise InputError(f"{name} has no subset {options.subset}. Name one of its folders, or leave out --subset.")
    root = folder / (options.subset or "")
    found = (file.relative_to(root) for file in root.rglob("*") if file.is_file())
    every = sorted(file for file in found if not any(part[0] == "." for part in file.parts))
    data = [file for file in every if file.suffix.lower() in (*DATA_SUFFIXES, *PACKED_SUFFIXES)]
    kinds = {file: str(mimetypes.guess_type(file)[0]).partition("/")[0] for file in every}
    pictures = [file for file, kind in kinds.items() if kind == "image"]

    wanted = [file for file in data if file.name in METADATA_FILES]
    if pictures and not wanted:
        # Beside pictures, a data file is taken for notes or results, unless its name or its type says otherwise.
        has_maps = any({*MAP_FOLDERS.values()} & {*file.parts} for file in every)
        wanted = [] if has_maps else [file for file in data if _is_named_as_rows(file)]
    elif not wanted:
        wanted = [file for file in data if file.suffix.lower() in DATA_SUFFIXES] or data
    if not wanted and not pictures:
        if {"audio", "video"} & {*kinds.values()}:
            raise InputError(
                f"{name} has clips and no rows. Add a metadata.csv with a `file_name` and a `text` for each."
            )
        wanted = [file for file in every if file.suffix.lower() == ".txt"]

    if wanted:
        chosen = _of_split(wanted, name, options)
    else:
        tops = sorted({Path(file.parts[0]) for file in pictures})
        are_splits = bool(tops) and all(_SPLIT.fullmatch(top.name.lower()) for top in tops)
        chosen = _of_split(tops if are_splits else [Path()], name, options)
    if unread := [str(file) for file in data if file not in chosen and (file not in wanted or not _split_of(file))]:
        log.warning("%s: these files are not read: %s. To read one, give it as --data.", name, first_few(unread))
    return [root / each for each in chosen]


def _is_named_as_rows(file: Path) -> bool:
    is_at_top = len(file.parts) == 1 and file.suffix.lower() in DATA_SUFFIXES
    return file.suffix.lower() in ARROW_SUFFIXES or (is_at_top and bool(_split_of(file) or file.stem == "data"))


def _split_of(path: Path) -> str | None:
    return found[1] if (found := _SPLIT.search(path.as_posix().lower())) else None


def _of_split(paths: list[Path], name: str, options: DataOptions) -> list[Path]:
    """Returns the paths whose names have the wanted split, or all of them if none has any."""
    if not (splits := sorted({*filter(None, map(_split_of, paths))})):
        replace(options, subset=None).refuse_split(name)
        return paths
    if (split := options.choose_split(splits, name)) not in splits:
        raise InputError(f"--split {split} takes part of a split, which {name} does not allow. Give a whole one.")
    return [path for path in paths if _split_of(path) == split]
