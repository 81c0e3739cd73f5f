"""Finds the media that rows name, and notices when one has changed."""

import functools
import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.files import atomic_write, cache_folder, without_file_scheme
from jaxmodels.inputs.embedded import name_of
from jaxmodels.progress import progress
from jaxmodels.remote import RemotePath, child_url, is_url

_SAMPLE_BYTES = 4096
_WEB = ("http://", "https://")
_TIMEOUT_SECONDS = 60


def location(folder: str, name: str) -> str:
    """Returns the path or URL of a file that a data file in `folder` names."""
    if is_url(name) or name.startswith(_WEB):
        return name
    return child_url(folder, name) if is_url(folder) and not name.startswith("/") else str(Path(folder, name))


def fetch(location: str) -> Path:
    """Returns a local file. One that is behind a URL is copied into the cache, once."""
    if location.startswith(_WEB):
        return _download(location)
    name = without_file_scheme(location)
    return RemotePath(location).local_copy() if is_url(name) else Path(name)


def stamps(locations: Sequence[str]) -> np.ndarray:
    """Returns checksums that need no decoding, and that are the same for copies on another host.

    Those of files in a bucket are the bucket's own, from one listing of each folder.
    """
    listing = functools.cache(lambda folder: RemotePath(folder).checksums())

    def stamp(location: str) -> int:
        if location.startswith(_WEB):
            return 0
        name = without_file_scheme(location)
        if not is_url(name):
            return _local_stamp(Path(name))
        folder, _, name = name.rpartition("/")
        return zlib.crc32(listing(folder).get(name, "").encode())

    checksums = np.zeros(len(locations), np.int64)
    with progress("Noting the media files", len(locations), "file") as bar:
        for index, location in enumerate(locations):
            checksums[index] = stamp(location)
            bar.update()
    return checksums


def _local_stamp(path: Path) -> int:
    """Covers the file's size and four samples of its bytes. To read every photo whole would take minutes."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = (0, size // 3, 2 * size // 3, max(size - _SAMPLE_BYTES, 0))
            return zlib.crc32(b"".join(os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts), size)
    except OSError:
        return -1


def _download(url: str) -> Path:
    import httpx2  # Slow to import.

    file = cache_folder() / "media" / hashlib.sha256(url.encode()).hexdigest()[:32]
    if not file.is_file():
        try:
            content = httpx2.get(url, follow_redirects=True, timeout=_TIMEOUT_SECONDS).raise_for_status().content
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise InputError(f"cannot download {name_of(url)} ({error!s:.100}). Give a local copy.") from error
        with atomic_write(file) as scratch:
            scratch.write_bytes(content)
    return file
