"""Which split a file belongs to, to judge by its path."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TypeVar

from jaxmodels.errors import InputError

TRAIN = "train"
VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "holdout", "test")

_SPELLINGS = {
    **dict.fromkeys(("training", "trn"), TRAIN),
    **dict.fromkeys(("testing", "tests", "tst", "testmini", "minitest", "devtest"), "test"),
    **dict.fromkeys(("evaluation", "evals"), "eval"),
    "validate": "validation",
    "minival": "val",
    "heldout": "holdout",
}
_WORD = re.compile(rf"(?<![a-z])({'|'.join([TRAIN, *VALIDATION_SPLITS, *_SPELLINGS])})(?:set|data|split)?(?![a-z])")
# What may stand beside a split's name and say nothing else, as in `train_set` or `test-00001-of-00004`.
_FILLER = re.compile(r"[\W\d_]|of|set|data|split|part")


AnyPath = TypeVar("AnyPath", bound=PurePath)


def splits_of(paths: Sequence[AnyPath], source: str) -> dict[AnyPath, str | None]:
    """Returns each file's split, which its own name gives, or else the nearest folder that names one."""
    spaced = _with_joined_words_apart(paths)
    words_by_file = [_words(path.name.partition(".json")[0]) for path in spaced]
    shared = set.intersection(*map(set, words_by_file)) if words_by_file else set()
    splits = {}
    for path, spaced_path, words in zip(paths, spaced, words_by_file, strict=True):
        # In `training_data_test` beside `training_data_train`, the first word names the whole set.
        common_word = words[0] if words and words[0] in shared else None
        splits[path] = _split_of(spaced_path, common_word, source)
    return splits


def first_split_named_by(names: Iterable[str]) -> str | None:
    return next((split for name in names if (split := split_named_by(name))), None)


def split_named_by(name: str) -> str | None:
    """Returns the split that a name stands for, if it says nothing else: `train`, but not `unit_test`."""
    words = _words(name)
    if len(words) != 1:
        return None
    rest = _WORD.sub("", _spaced(name))
    return None if _FILLER.sub("", rest) else words[0]


def _with_joined_words_apart(paths: Sequence[PurePath]) -> list[PurePath]:
    """`mytest` names a split only beside `mytrain`, since `latest` does not."""
    stems = {path.stem.lower() for path in paths}
    starts = [stem.removesuffix(TRAIN) for stem in stems if re.search(f"[a-z]{TRAIN}$", stem)]
    apart = {
        start + split: f"{start}_{split}"
        for start in starts
        if any(start + split in stems for split in VALIDATION_SPLITS)
        for split in (TRAIN, *VALIDATION_SPLITS)
    }
    return [path.with_stem(apart[path.stem.lower()]) if path.stem.lower() in apart else path for path in paths]


def _split_of(path: PurePath, common_word: str | None, source: str) -> str | None:
    in_name = _words(path.stem)
    if len(set(in_name)) > 1 and in_name[0] == common_word:
        in_name = in_name[1:]
    folders = path.parent.parts[::-1]
    of_folder = first_split_named_by(folders)
    if in_name:
        candidates = set(in_name)
    elif of_folder:
        candidates = {of_folder}
    else:
        candidates = next((set(words) for folder in folders if (words := _words(folder))), set())
    # A folder called `train` often holds a whole set, with a `val.jsonl` in it.
    if of_folder and not (of_folder == TRAIN and split_named_by(path.stem)):
        candidates.add(of_folder)
    if len(candidates) > 1:
        raise InputError(
            f"{source}: the path {path} names the splits {' and '.join(sorted(candidates))}, so it is not clear which "
            "it holds. Rename it, or give each file to read as --data."
        )
    return next(iter(candidates), None)


def _words(name: str) -> list[str]:
    return [_SPELLINGS.get(word, word) for word in _WORD.findall(_spaced(name))]


def _spaced(name: str) -> str:
    """Returns the name in lower case, with the words of `TestRows` apart and those of `held_out` joined."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.sub(r"(?<=h[eo]ld)[ _-](?=out)", "", apart)
