"""Media that are given as their bytes, in base64 or as a data URL, and not as a path."""

import base64
import binascii
import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmodels.errors import InputError

# No path is this long without a dot, a dash or a space in it, and no picture or clip is shorter.
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{64,}={0,2}\s*")
_DATA_URL = re.compile(r"data:[^,]*;base64,")


def unwrapped(source: Any) -> Any:
    """Returns the bytes that a data URL or base64 spells, and what a `datasets` feature holds. Others pass through."""
    if isinstance(source, Mapping):
        if source.get("array") is not None:
            return np.asarray(source["array"]), source.get("sampling_rate")
        return unwrapped(source.get("bytes") or source.get("data") or source.get("url") or source.get("path") or None)
    if not isinstance(source, str):
        return source
    header = _DATA_URL.match(source)
    if not header and (not _BASE64.fullmatch(source) or os.path.exists(source)):  # noqa: PTH110
        return source
    try:
        return base64.b64decode(source[header.end() if header else 0 :])
    except binascii.Error as error:
        if not header:
            return source
        raise InputError(f"The data URL {source[:40]}... is not valid base64. Encode the file again.") from error


@contextlib.contextmanager
def as_path(source: str | os.PathLike[str] | bytes) -> Iterator[Path]:
    """Puts bytes into a temporary file, for the decoders that need one."""
    if not isinstance(source, bytes):
        yield Path(source)
        return
    with tempfile.NamedTemporaryFile(prefix="embedded-") as file:
        file.write(source)
        file.flush()
        yield Path(file.name)


def name_of(source: object) -> str:
    """Names a medium for a message, which must stay short."""
    return f"of {len(source):,} bytes" if isinstance(source, bytes) else f"{source!s:.300}"
