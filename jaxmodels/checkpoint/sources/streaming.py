"""Decides whether remote weights are stored on this host, and reads those that are not by byte ranges."""

import functools
import os
import sys
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.formats import safetensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.progress import log
from jaxmodels.remote import RemoteFile, free_bytes, require_room

_LARGE_BYTES = 20e9
_PART_BYTES = 1 << 22
_PARTS_KEPT = 128
_CONNECTIONS = 8


def should_stream(absent: Sequence[RemoteFile], cache: Path, source: str) -> bool:
    """Decides whether to read these weight files in place, or to copy them into `cache`."""
    size = sum(file.size for file in absent)
    if not absent or not all(file.name.endswith(".safetensors") for file in absent):
        require_room(size, cache, source)
        return False
    jax = sys.modules.get("jax")  # Without it there is no cluster, and importing it is slow.
    if os.environ.get("JAXMODELS_STREAM") == "1":
        reason = "JAXMODELS_STREAM is set"
    elif size > _LARGE_BYTES and jax and jax.distributed.is_initialized():
        reason = "each host needs only its share"
    elif size > free_bytes(cache):
        reason = f"{cache} has no room for it"
    else:
        return False
    log.info("%s (%.1f GB) is streamed and not stored, since %s.", source, size / 1e9, reason)
    return True


def streamed_tensors(files: Sequence[RemoteFile]) -> TensorSet:
    """Reads the headers of safetensors files. Values are fetched only when they are asked for."""

    def open_file(file: RemoteFile) -> TensorSet:
        return safetensors.read_ranges(file.name, file.size, functools.partial(_read, file))

    with ThreadPool(_CONNECTIONS) as pool:
        return safetensors.joined(pool.map(open_file, files))


def _read(file: RemoteFile, start: int, stop: int) -> bytes:
    parts = [(file, first, min(first + _PART_BYTES, stop)) for first in range(start, stop, _PART_BYTES)]
    if len(parts) == 1:
        return _part(*parts[0])
    with ThreadPool(_CONNECTIONS) as pool:
        return b"".join(pool.starmap(_part, parts))


# Devices over which a matrix's columns are sharded all read the same rows, one device after the other.
@functools.lru_cache(maxsize=_PARTS_KEPT)
def _part(file: RemoteFile, start: int, stop: int) -> bytes:
    data = file.read(start, stop)
    if len(data) != stop - start:
        raise InputError(f"{file.name} was changed or cut short while it was being read. Run the command again.")
    return data
