"""Writes results with a mark of their origin, by which a later command tells its own from any other file.

An origin is such as "segment --overlay". Every mark lies where readers of the format allow it, and ignore it.
"""

import contextlib
import json
import struct
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from jaxmodels import limits
from jaxmodels.files import atomic_write

_PLY_START = b"ply\n"
_PLY_END = b"end_header\n"
_JSON_END = b"]\t\n"
# An origin's index here is its mark, so add to the end only.
_ORIGINS_OF_ARRAYS = (
    "embed --out",
    "encode --out",
    "decode --out",
    "predict --out",
    "predict --out, a frame",
    "segment --logits",
    "segment --logits, a frame",
)


def write_result(out: Path, content: np.ndarray | Image.Image | bytes, origin: str) -> None:
    """Bytes are a PLY file or a JSON list."""
    with atomic_write(out) as scratch, scratch.open("wb") as stream:
        if isinstance(content, np.ndarray):
            _write_array(stream, np.asarray(content, order="C"), origin)
        elif isinstance(content, Image.Image):
            image_format = Image.registered_extensions()[out.suffix.lower()]
            exif = Image.Exif()
            exif[ExifTags.Base.Software] = _picture_mark(content, image_format, origin)
            content.save(stream, image_format, exif=exif)
        elif content.startswith(_PLY_START):
            stream.write(content.replace(_PLY_END, _ply_comment(origin) + _PLY_END, 1))
        else:
            stream.write(content.removesuffix(b"]") + _JSON_END)


def is_result(file: Path, origin: str) -> bool:
    """Tells whether `write_result` has written this file with this origin."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        with file.open("rb") as stream:
            start = stream.read(1024)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return origin in _ORIGINS_OF_ARRAYS and start.startswith(_npy_start(origin))
        if start.startswith(_PLY_START):
            return _ply_comment(origin) in start
        if start.startswith(b"["):
            return file.read_bytes().endswith(_JSON_END)
        with Image.open(file) as picture:
            return picture.getexif().get(ExifTags.Base.Software) == _picture_mark(picture, picture.format, origin)
    return False


def holds_scores(file: Path) -> bool:
    """Tells a file from `eval --out`, for one of our tasks or of the harness's."""
    keys = [key for key in _first_keys(file) if key != "ckpt"]
    return keys[:2] in (["data", "row"], ["data", "doc_id"])


def holds_replies(file: Path) -> bool:
    """Tells a file from `generate --data`."""
    return _first_keys(file)[-2:] == ["digest", "format_version"]


def _first_keys(file: Path) -> list[str]:
    with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError), file.open("rb") as stream:
        if stream.peek(2).startswith(b'{"'):
            return list(json.loads(stream.readline(limits.HEADER_BYTES)).keys())
    return []


def _picture_mark(picture: Image.Image, image_format: str | None, origin: str) -> str:
    """People correct masks by hand, and editors may keep the metadata. So a PNG's mark covers its pixels too."""
    checksum = f" {zlib.crc32(picture.tobytes()):08x}" if image_format == "PNG" else ""
    return f"jaxmodels {origin}{checksum}"


def _ply_comment(origin: str) -> bytes:
    return f"comment jaxmodels {origin}\n".encode()


def _npy_start(origin: str) -> bytes:
    """The format has no place for a note, but allows any padding. So the mark is the header's length."""
    magic = np.lib.format.magic(1, 0)
    size = 512 + 64 * _ORIGINS_OF_ARRAYS.index(origin)
    return magic + struct.pack("<H", size - len(magic) - 2)


def _write_array(stream: IO[bytes], array: np.ndarray, origin: str) -> None:
    start = _npy_start(origin)
    (length,) = struct.unpack("<H", start[-2:])
    header = repr(np.lib.format.header_data_from_array_1_0(array))
    stream.write(start + header.ljust(length - 1).encode() + b"\n")
    stream.write(array.tobytes())
