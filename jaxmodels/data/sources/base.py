"""Data sources, whose rows can be read in any order and from any thread."""

import hashlib
import json
import os
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from jaxmodels.errors import InputError
from jaxmodels.files import parse_json


class Located(Protocol):
    name: str
    folder: str
    """The folder or URL that the names of its media are relative to."""


class DataSource(Located, Protocol):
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
        return parsed_record(self.name, os.fsdecode(place), text.decode())


def parsed_record(name: str, place: str, text: str) -> tuple[str, Any]:
    """Returns the whole place and the values of a record of the file `name`."""
    line = int(place.removeprefix(", line ")) if place.startswith(", line ") else 1
    return name + place, parse_json(text, name, line)


@dataclass
class ListSource:
    """Rows that a Python program holds."""

    rows: Sequence[Any]
    name: str = "the data"
    folder: str = "."

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, number: int) -> tuple[str, Any]:
        return f"{self.name}, row {number + 1}", plain_row(self.rows[number])

    @property
    def digest(self) -> bytes:
        return digest_of(self.rows)


def plain_row(row: Any) -> Any:
    return {str(column): _without_numpy(value) for column, value in row.items()} if isinstance(row, Mapping) else row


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
