"""Data sources, whose rows can be read in any order and from any thread, and the options for opening them."""

import hashlib
import json
import os
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
from PIL import Image

from jaxmodels.data.rows.columns import Columns, ColumnsGiven
from jaxmodels.data.sources.splits import TRAIN, VALIDATION_SPLITS
from jaxmodels.data.workers import DEFAULT_WORKERS
from jaxmodels.errors import InputError
from jaxmodels.files import parse_json
from jaxmodels.progress import log

TRAINING_TEXT_BLOCK = 1 << 16
"""A text file is trained on in rows of this many characters, so that memory never holds all its tokens."""


@dataclass(frozen=True)
class DataOptions:
    """How to read the sources that `--data` names."""

    split: str | None = None
    subset: str | None = None
    columns: Columns = field(default_factory=Columns)
    skip_bad_rows: bool = False
    workers: int = DEFAULT_WORKERS
    default_splits: tuple[str, ...] = (TRAIN,)
    """The splits to take if the user names none, in order of preference."""
    quiet: bool = False
    """Whether to keep notices back, as for the bundled data."""
    text_block: int | None = None
    """How many characters of a text file make a row. By default the whole file does."""
    text_part: tuple[float, float] = (0, 1)
    """Where to start and to stop reading a text file, as shares of its length."""
    as_version2: bool = False
    """Whether to read as a run folder of version 1 or 2 did, which must resume with the rows that it began with."""

    @classmethod
    def of(
        cls,
        *,
        split: str | None = None,
        subset: str | None = None,
        columns: ColumnsGiven = None,
        skip_bad_rows: bool | None = None,
        workers: int | None = None,
    ) -> Self:
        """Takes the flags of every command that reads data. None stands for the default."""
        workers = DEFAULT_WORKERS if workers is None else workers
        return cls(split, subset, Columns.parse(columns), bool(skip_bad_rows), workers)

    @classmethod
    def from_flags(cls, flags: dict[str, Any], **others: Any) -> Self:
        """Takes the user's options out of a command's flags or a function's keywords."""
        given = {name: flags.pop(name, None) for name in ("split", "subset", "skip_bad_rows", "workers")}
        given = {name: value for name, value in given.items() if value is not None}
        return cls(columns=Columns.parse(flags.pop("columns", None)), **given, **others)

    @property
    def given_flags(self) -> list[str]:
        flags = {
            "split": self.split,
            "subset": self.subset,
            "columns": self.columns.pairs,
            "skip-bad-rows": self.skip_bad_rows,
        }
        return [f"--{name}" for name, value in flags.items() if value]

    def refuse_without_data(self, *other_flags: str) -> None:
        if idle := [*self.given_flags, *other_flags]:
            raise InputError(f"{idle[0]} goes with --data. Give that too, or leave it out.")

    def choose_split(self, splits: Sequence[str], name: str) -> str:
        sole_split = splits[0] if len(splits) == 1 else ""
        split = self.split or next((default for default in self.default_splits if default in splits), sole_split)
        if not self.split and split in VALIDATION_SPLITS and self.default_splits == (TRAIN,) and not self.as_version2:
            raise InputError(f"{name} has only a {split} split. To use it all the same, give --split {split}.")
        if split.partition("[")[0] not in splits:
            raise InputError(f"{name} has the splits {', '.join(splits)}. Choose one with --split.")
        if not self.split:
            log.info("Reading the %s split of %s.", split, name)
        return split

    def refuse_split(self, name: str) -> None:
        if self.subset or self.split not in (None, TRAIN):
            raise InputError(f"{name} has no splits or subsets. Leave out --split and --subset.")


class DataSource(Protocol):
    name: str
    folder: str
    """The folder or URL that the names of its media are relative to."""

    def __len__(self) -> int: ...

    def read(self, number: int) -> tuple[str, Any]:
        """Returns a row's place and its values."""

    @property
    def digest(self) -> bytes:
        """A hash of the rows, which does not depend on where they are."""


class SpooledSource:
    """Records that are copied to a temporary file, in one encoding and with known offsets."""

    def __init__(self, records: Iterable[tuple[str, str]], name: str, folder: str) -> None:
        self.name = name
        self.folder = folder
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array("q", [0])
        digest = hashlib.sha256()
        weakref.finalize(self, self._file.close)
        try:
            for place, text in records:
                content = text.encode()
                digest.update(content)
                size = self._file.write(os.fsencode(place) + b"\0" + content)
                self._offsets.append(self._offsets[-1] + size)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"Cannot copy {name} to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a roomier disk."
            ) from error
        self.digest = digest.digest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, number: int) -> tuple[str, Any]:
        start, end = self._offsets[number : number + 2]
        place, _, text = os.pread(self._file.fileno(), end - start, start).partition(b"\0")
        line = int(place.removeprefix(b", line ")) if place.startswith(b", line ") else 1
        return self.name + os.fsdecode(place), parse_json(text.decode(), self.name, line)


@dataclass
class ListSource:
    """Rows that a Python program holds."""

    rows: Sequence[Any]
    name: str = "the data"
    folder: str = "."

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, number: int) -> tuple[str, Any]:
        row = self.rows[number]
        if isinstance(row, Mapping):
            row = {str(column): _without_numpy(value) for column, value in row.items()}
        return f"{self.name}, row {number + 1}", row

    @property
    def digest(self) -> bytes:
        return digest_of(self.rows)


def _without_numpy(value: Any) -> Any:
    """Converts the scalars and lists that pandas gives. Arrays of numbers are media, and stay."""
    is_list = isinstance(value, np.ndarray) and value.dtype.kind in "OU"
    return value.tolist() if is_list or isinstance(value, np.generic) else value


def digest_of(values: Iterable[Any]) -> bytes:
    """Hashes JSON values, which may hold media as bytes, arrays or PIL images."""

    def checksum(value: Any) -> Any:
        if isinstance(value, Image.Image | np.ndarray):
            value = value.tobytes()
        return zlib.crc32(value) if isinstance(value, bytes) else str(value)

    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value, default=checksum).encode())
    return digest.digest()
