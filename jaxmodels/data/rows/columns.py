"""The names that data sets give their columns, and the user's own mapping from `--columns`."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from jaxmodels.errors import InputError
from jaxmodels.settings import split_names

WHOLE_BODY = ("foot_kpts", "face_kpts", "lefthand_kpts", "righthand_kpts")
"""The keypoints that COCO-WholeBody adds to COCO's."""

# Each field, with its columns in order of preference.
_NAMES = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "prompt": ("prompt", "question", "instruction", "query"),
    "input": ("input", "context"),
    "history": ("history",),
    "answer": ("answer", "answers", "completion", "response", "output", "answerkey"),
    "reasoning": ("reasoning", "reasoning_content"),
    "system": ("system", "system_prompt"),
    "text": ("text",),
    "caption": ("caption", "captions", "transcription", "transcript", "sentence"),
    "image": ("image", "images"),
    "audio": ("audio", "audios"),
    "video": ("video", "videos"),
    "tools": ("tools", "functions"),
    "normal": ("normal", "normals", "normal_map"),
    "alpha": ("alpha", "matte"),
    "bbox": ("bbox", "box"),
    **{name: (name,) for name in ("pointmap", "keypoints", "keypoint_names", "area", "labelled_size")},
    **{name: (name,) for name in ("chat_template_kwargs", "choices", "mask", "label", *WHOLE_BODY)},
    "chosen": ("chosen", "chosen_response", "chosen_messages", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "rejected_messages", "non_preferred_output"),
}
MAP_FOLDERS = {"mask": "masks", "normal": "normals", "pointmap": "pointmaps", "alpha": "alphas"}
"""The fields that label each pixel of a picture, with the folder that holds each beside `images/`."""
_FIELD_OF = {column: name for name, columns in _NAMES.items() for column in columns}

ColumnMapping = str | Mapping[str, str | Sequence[str]] | None


def _folded(column: object) -> str:
    return str(column).strip().casefold()


@dataclass(frozen=True)
class Columns:
    pairs: tuple[tuple[str, str], ...] = ()
    """Each is a field, or "ignore", and the column that the user named for it."""

    @classmethod
    def parse(cls, mapping: ColumnMapping) -> Self:
        pairs = []
        if isinstance(mapping, str):
            for pair in split_names(mapping):
                name, _, column = pair.partition("=")
                pairs.append((name, column))
        elif mapping:
            for name, columns in mapping.items():
                pairs += [(name, column) for column in ([columns] if isinstance(columns, str) else columns)]
        for name, column in pairs:
            if not column or _folded(name) not in (*_FIELD_OF, "ignore"):
                raise InputError(
                    f"--columns has '{name}={column}'. Give FIELD=COLUMN, as in prompt=question, where the field is "
                    f"one of {', '.join(_NAMES)} or ignore."
                )
        return cls(tuple((_FIELD_OF.get(_folded(name), "ignore"), _folded(column)) for name, column in pairs))

    def names(self, field: str) -> bool:
        return any(name == field for name, _ in self.pairs)

    def ignores(self, column: str) -> bool:
        return ("ignore", _folded(column)) in self.pairs

    def absent_from(self, columns: Iterable[str]) -> list[str]:
        present = {_folded(column) for column in columns}
        return [column for name, column in self.pairs if name != "ignore" and column not in present]

    @functools.lru_cache(maxsize=256)  # noqa: B019  Rows have few different sets of columns.
    def match(self, columns: tuple[str, ...]) -> dict[str, list[str]]:
        """Returns the columns that may hold each field. One that the user has named serves for nothing else."""
        mapped = {column for _, column in self.pairs}
        spellings = collections.defaultdict(list)
        for column in columns:
            spellings[_folded(column)].append(column)
        matches = {}
        for field, known in _NAMES.items():
            named = [column for name, column in self.pairs if name == field]
            wanted = named or [column for column in known if column not in mapped]
            matches[field] = [column for folded in wanted for column in spellings.get(folded, ())]
        return matches

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def unclaimed(self, columns: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the columns that hold no field, and that the user has not left out."""
        claimed = {column for matches in self.match(columns).values() for column in matches}
        return tuple(column for column in columns if column not in claimed and not self.ignores(column))
