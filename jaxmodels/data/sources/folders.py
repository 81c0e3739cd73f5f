"""Works out what a folder of data holds, and which of its files make the split that is wanted."""

import mimetypes
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

from jaxmodels.data.rows.columns import MAP_FOLDERS
from jaxmodels.data.sources.options import DataOptions
from jaxmodels.data.sources.splits import TRAIN, AnyPath, first_split_named_by, splits_of
from jaxmodels.errors import InputError, first_few
from jaxmodels.progress import log
from jaxmodels.results import holds_replies, holds_scores

ARROW_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*ARROW_SUFFIXES, ".jsonl", ".ndjson", ".jsonlines", ".json", ".csv", ".tsv")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".xlsx", ".xls", ".ods")
METADATA_FILES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

# These describe a data set, and are none of its rows.
_NOTES = ("readme", "license", "licence", "notice", "citation", "changelog", "requirements", "dataset_info")
_LOG = re.compile(r"(?<![a-z])(logs?|notes)(?![a-z])", re.IGNORECASE)
_MEDIA = ("image", "audio", "video")
_PICTURES_AND_MAPS = ("images", *MAP_FOLDERS.values())


class Source(NamedTuple):
    """A data file, or a folder of pictures."""

    path: Path
    only: frozenset[Path] | None = None
    """The folder's pictures to read, where it holds those of other splits too."""


def is_for_datasets(folder: Path) -> bool:
    """Tells whether `datasets` has saved it, or it is a copy from the hub, whose card lists its files."""
    return any((folder / name).is_file() for name in ("state.json", "dataset_dict.json")) or has_card(folder)


def has_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def listing(folder: Path, name: str, options: DataOptions) -> tuple[Path, dict[Path, str]]:
    """Returns the subset's folder, and each of its files that is not hidden, with its kind, such as "image"."""
    if options.subset and not (folder / options.subset).is_dir():
        raise InputError(f"{name} has no subset {options.subset}. Name one of its folders, or leave out --subset.")
    root = folder / (options.subset or "")
    files = (file.relative_to(root) for file in root.rglob("*") if file.is_file())
    visible = sorted(file for file in files if not any(part[0] == "." for part in file.parts))
    return root, {file: kind_of_file(file) for file in visible}


def kind_of_file(file: Path | str) -> str:
    """Returns the first half of the MIME type that a file's name suggests, such as "image"."""
    mime_type, _ = mimetypes.guess_type(file)
    return str(mime_type).partition("/")[0]


def sources_in(folder: Path, name: str, options: DataOptions) -> list[Source]:
    """Returns the data files to read, or else the folders of pictures. It names every other file that is no medium."""
    root, kinds = listing(folder, name, options)
    media = {file.with_suffix("") for file, kind in kinds.items() if kind in _MEDIA}
    non_media = [file for file in kinds if kinds[file] not in _MEDIA and not _is_side_file(file, media)]
    candidates = [file for file in non_media if not holds_scores(root / file) and not holds_replies(root / file)]
    wanted = _files_of_rows(candidates, kinds)
    if wanted:
        splits = splits_of(wanted, name)
        chosen = of_split(splits, name, options)
        _refuse_copies(chosen, name)
        if len(chosen) > 1 and not options.quiet:
            log.info("%s: reading %s.", name, first_few(map(str, chosen), 8))
        sources = [Source(root / file) for file in chosen]
        unread = [file for file in non_media if file not in splits or (any(splits.values()) and not splits[file])]
    elif _has_clips(kinds) and "image" not in kinds.values():
        raise InputError(f"{name} has clips and no rows. Add a metadata.csv with a `file_name` and a `text` for each.")
    else:
        sources = _picture_sources(root, [file for file, kind in kinds.items() if kind == "image"], name, options)
        unread = non_media
    if unread:
        names = first_few(map(str, unread))
        log.warning("%s: these files are not read: %s. To read one, give it as --data.", name, names)
    return sources


def of_split(splits: Mapping[AnyPath, str | None], name: str, options: DataOptions) -> list[AnyPath]:
    """Returns the paths of the wanted split, or all of them if none has any."""
    names = sorted({split for split in splits.values() if split})
    if not names:
        replace(options, subset=None).refuse_split(name)
        return list(splits)
    unplaced = [str(path) for path, split in splits.items() if not split]
    is_plain = TRAIN in names or all(_plain_split(path) for path, split in splits.items() if split)
    if unplaced and not options.split and not (is_plain and set(names) & set(options.default_splits)):
        placed = next(path for path, split in splits.items() if split)
        raise InputError(
            f"{name}: {placed} is named like the {splits[placed]} split, and {first_few(unplaced)} like none, so it is "
            "not clear what to read. Give each file to read as --data, or put `train` into their names."
        )
    wanted = options.choose_split(names, name)
    if wanted not in names:
        raise InputError(f"--split {wanted} takes part of a split, which {name} does not allow. Give a whole one.")
    return [path for path, split in splits.items() if split == wanted]


def _refuse_copies(files: Sequence[Path], name: str) -> None:
    by_stem: dict[Path, Path] = {}
    for file in files:
        first = by_stem.setdefault(file.with_suffix(""), file)
        if first != file:
            raise InputError(
                f"{name}: {first} and {file} may be the same rows in two formats, which would be read twice. Give each "
                "file to read as --data."
            )


def _is_side_file(file: Path, media: set[Path]) -> bool:
    """Tells a note on the data set, a picture's caption or a map of labels."""
    is_caption = file.suffix.lower() == ".txt" and file.with_suffix("") in media
    is_note = file.stem.lower().removesuffix("s") in [note.removesuffix("s") for note in _NOTES]
    return is_note or is_caption or file.suffix.lower() == ".npy"


def _has_clips(kinds: Mapping[Path, str]) -> bool:
    return any(kind in ("audio", "video") for kind in kinds.values())


def _files_of_rows(files: Sequence[Path], kinds: Mapping[Path, str]) -> list[Path]:
    if metadata := [file for file in files if file.name in METADATA_FILES]:
        return metadata
    data = [file for file in files if file.suffix.lower() in DATA_SUFFIXES]
    if "image" in kinds.values():
        # Beside pictures, a data file is taken for notes or results, unless its name or its type says otherwise.
        has_maps = any(part in MAP_FOLDERS.values() for file in kinds for part in file.parts)
        return [] if has_maps else [file for file in data if _is_named_as_rows(file)]
    texts = [] if _has_clips(kinds) else [file for file in files if file.suffix.lower() == ".txt"]
    texts = [file for file in texts if not (data and _LOG.search(file.stem))]
    compressed = [file for file in files if file.suffix.lower() in COMPRESSED_SUFFIXES]
    # Opening one of these says how to unpack it, which is better than to go on without its rows.
    compressed_data = [file for file in compressed if Path(file.stem).suffix in DATA_SUFFIXES]
    only_compressed = [file for file in compressed_data if file.with_suffix("") not in kinds]
    return sorted([*data, *texts, *only_compressed]) or compressed


def _is_named_as_rows(file: Path) -> bool:
    words = [Path(word) for word in file.stem.split("_") if word]
    is_named = file.stem == "data" or any(splits_of(words, "").values())
    return file.suffix.lower() in ARROW_SUFFIXES or (len(file.parts) == 1 and is_named)


def _plain_split(path: PurePath) -> str | None:
    return first_split_named_by([*path.parent.parts, path.stem])


def _picture_sources(root: Path, files: Sequence[Path], name: str, options: DataOptions) -> list[Source]:
    pictures = [file for file in files if file.parts[0] not in MAP_FOLDERS.values()]
    splits = _splits_of_pictures(pictures, name)
    chosen = of_split(splits, name, options)
    if not any(splits.values()):
        return [Source(root)]
    if unplaced := [str(file) for file, split in splits.items() if not split]:
        log.warning("%s: these pictures belong to no split, and are not read: %s.", name, first_few(unplaced))
    tops = sorted({file.parts[0] for file in chosen})
    tops_of_other_splits = {file.parts[0] for file in pictures if splits[file] != splits[chosen[0]]}
    if all((root / top).is_dir() and top not in (*tops_of_other_splits, *_PICTURES_AND_MAPS) for top in tops):
        return [Source(root / top) for top in tops]
    return [Source(root, frozenset(chosen))]


def _splits_of_pictures(pictures: Sequence[Path], name: str) -> dict[Path, str | None]:
    """A class may be called `train` or `test_tube`, so names count as splits only where they make a set of them."""
    plain = {file: first_split_named_by(file.parent.parts) for file in pictures}
    splits = set(plain.values())
    if None not in splits or (TRAIN in splits and len(splits) > 2):
        return plain
    try:
        loose = splits_of(pictures, name)
    except InputError:
        return dict.fromkeys(pictures)
    splits = set(loose.values())
    is_a_set = TRAIN in splits and len(splits) > 1 and None not in splits
    return {file: loose[file] if is_a_set else None for file in pictures}
