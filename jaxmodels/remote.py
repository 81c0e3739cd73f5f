"""Files and folders behind a URL. fsspec reads gs:// and file:// alike, with Google's usual credentials."""

import contextlib
import hashlib
import posixpath
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from jaxmodels.errors import InputError, tensorstore_message
from jaxmodels.files import atomic_write, cache_folder
from jaxmodels.progress import progress

URL_PREFIXES = ("gs://", "file://")
_BLOCK_BYTES = 1 << 24
_USABLE_SHARE_OF_DISK = 0.9


def is_url(name: str) -> bool:
    return name.startswith(URL_PREFIXES)


def child_url(folder: str, name: str) -> str:
    """Joins a name to a URL. A file:// URL is percent-encoded, and a bucket's is not, as in `gcloud storage`."""
    return f"{folder}/{quote(name) if folder.startswith('file://') else name}"


class RemoteFile(NamedTuple):
    name: str
    size: int
    read: Callable[[int, int], bytes]
    """Fetches the bytes from a start to an exclusive stop."""


def require_room(size: int, cache: Path, source: str) -> None:
    if not size:
        return
    room = free_bytes(cache)
    if size > room:
        raise InputError(
            f"{source} takes {size / 1e9:.2f} GB, and {cache} has room for {room / 1e9:.2f}. Free some space, or set "
            "HF_HOME (for the hub) or JAXMODELS_CACHE (for a bucket) to a larger disk."
        )


def free_bytes(cache: Path) -> float:
    existing = next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    return _USABLE_SHARE_OF_DISK * shutil.disk_usage(existing).free


def _file_system(scheme: str) -> Any:
    # Both are slow to import.
    if scheme == "file":
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem(auto_mkdir=True)
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(use_listings_cache=False)


class RemotePath:
    """A remote file or folder, with a local cache of the files that have been copied from it."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._scheme, _, path = self.url.partition("://")
        self._path = posixpath.normpath(unquote(path) if self._scheme == "file" else path)  # A bucket knows no "..".
        self.cache = cache_folder() / "remote" / hashlib.sha256(self.url.encode()).hexdigest()[:16]
        self._uploaded: dict[Path, int] = {}
        with self.explained_errors():
            self._files = _file_system(self._scheme)

    @cached_property
    def _info(self) -> dict[str, Any] | None:
        with self.explained_errors(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self._files.info(self._path)
        return None

    @property
    def exists(self) -> bool:
        return self._info is not None

    @property
    def is_file(self) -> bool:
        return self._info is not None and self._info["type"] == "file"

    @cached_property
    def _entries(self) -> dict[str, dict[str, Any]]:
        """The file itself, or what lies directly in the folder, by name."""
        if self._info is None or self.is_file:
            return {posixpath.basename(self._path): self._info} if self._info else {}
        with self.explained_errors():
            listed = {entry["name"].rstrip("/"): entry for entry in self._files.ls(self._path, detail=True)}
        # Consoles make a folder as an empty object, which is listed under the folder's own name.
        return {posixpath.basename(path): entry for path, entry in listed.items() if path != self._path}

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def fetch(self, name: str) -> Path:
        """Copies one of this folder's files into the cache, and returns the copy."""
        return self.copy([name]) / name

    def local_copy(self) -> Path:
        """Copies this file into the cache, and returns the copy."""
        if not self.is_file:
            raise InputError(f"There is no file at {self.url}. Check the URL.")
        return self.fetch(posixpath.basename(self._path))

    def glob(self, pattern: str = "") -> list[str]:
        """Returns the URLs of the files that this URL matches, or that `pattern` matches in this folder."""
        with self.explained_errors():
            entries = self._files.glob(f"{self._path}/{pattern}" if pattern else self._path, detail=True)
        paths = sorted(path for path, entry in entries.items() if entry["type"] == "file" and not path.endswith("/"))
        return [f"{self._scheme}://{quote(path) if self._scheme == 'file' else path}" for path in paths]

    def copy_tree(self) -> Path:
        """Copies all that is in this folder and below it into the cache, and returns the copy."""
        folders = {url.rpartition("/")[0] for url in self.glob("**")}
        for url in sorted(folders):
            inner = RemotePath(url)
            inner.cache = self.cache / posixpath.relpath(inner._path, self._path)
            inner.copy([name for name, entry in inner._entries.items() if entry["type"] == "file"])
            for file in inner.cache.glob("[!.]*"):
                if file.is_file() and file.name not in inner.names:  # It has been deleted since it was copied.
                    file.unlink()
        return self.cache

    def checksums(self) -> dict[str, str]:
        """Returns what the bucket says of the content of each file in this folder, which needs no download."""
        entries = self._entries.items()
        return {name: f"{entry['size']} {entry.get('crc32c') or entry.get('generation')}" for name, entry in entries}

    @property
    def orbax_path(self) -> str:
        return self._path if self._scheme == "file" else f"{self._scheme}://{self._path}"

    @property
    def tensorstore_url(self) -> str:
        return f"{self._scheme}://{quote(self._path)}/"

    def mirror(self, names: Collection[str]) -> Path:
        """Returns a local folder with those of the named files that exist, to write in and then `upload`."""
        self.cache = Path(tempfile.mkdtemp(prefix="jaxmodels-"))
        weakref.finalize(self, shutil.rmtree, self.cache, ignore_errors=True)
        self.copy(set(self.names) & set(names))
        self._uploaded = {file: file.stat().st_mtime_ns for file in self.cache.iterdir()}
        return self.cache

    def upload(self, first: str | None = None) -> None:
        """Copies what has changed in the mirror since the last time."""
        files = [file for file in self.cache.rglob("[!.]*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name != first):
            changed = file.stat().st_mtime_ns
            if self._uploaded.get(file) != changed:
                self.write(file.relative_to(self.cache).as_posix(), file.read_bytes())
                self._uploaded[file] = changed

    def read(self, name: str) -> bytes | None:
        """Reads a small file of this folder, bypassing the cache. Returns None if it is not there."""
        with self.explained_errors(), contextlib.suppress(FileNotFoundError):
            return self._files.cat_file(f"{self._path}/{name}")
        return None

    def write(self, name: str, content: bytes, *, replace: bool = True) -> bool:
        """Writes a file. Without `replace`, one that exists is left alone, and the result is False."""
        with self.explained_errors("write to"), contextlib.suppress(FileExistsError):
            self._files.pipe_file(f"{self._path}/{name}", content, mode="overwrite" if replace else "create")
            return True
        return False

    def delete(self, name: str) -> None:
        with self.explained_errors("write to"), contextlib.suppress(FileNotFoundError):
            self._files.rm_file(f"{self._path}/{name}")

    def file(self, name: str) -> RemoteFile:
        entry = self._entries[name]

        def read(start: int, stop: int) -> bytes:
            with self.explained_errors():
                return self._files.cat_file(entry["name"], start, stop)

        with self.explained_errors():  # A listing gives a link's own size.
            size = self._files.size(entry["name"]) if entry.get("islink") else entry["size"]
        return RemoteFile(self.url if self.is_file else f"{self.url}/{name}", size, read)

    def _version(self, name: str) -> str:
        return str([self._entries[name].get(key) for key in ("generation", "mtime", "size")])

    def is_cached(self, name: str) -> bool:
        stamp = self.cache / f".{name}.version"
        return (self.cache / name).exists() and stamp.exists() and stamp.read_text() == self._version(name)

    def copy(self, names: Collection[str]) -> Path:
        """Copies files into the cache in blocks, so that memory stays small and a failure repeats only one block."""
        files = {name: self.file(name) for name in sorted(names) if not self.is_cached(name)}
        size = sum(file.size for file in files.values())
        require_room(size, self.cache, self.url)
        with progress("Copying", size, "B") as bar:
            for name, file in files.items():
                with atomic_write(self.cache / name) as scratch, scratch.open("wb") as copy:
                    for start in range(0, file.size, _BLOCK_BYTES):
                        block = file.read(start, min(start + _BLOCK_BYTES, file.size))
                        bar.update(copy.write(block))
                with atomic_write(self.cache / f".{name}.version") as scratch:
                    scratch.write_text(self._version(name))
        return self.cache

    @contextlib.contextmanager
    def explained_errors(self, action: str = "read") -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # gcsfs, its HTTP client and Google's authentication share no base class.
            reason = tensorstore_message(error)[:300] or type(error).__name__
            raise InputError(
                f"Cannot {action} {self.url} ({reason}). Check "
                "the URL and your access to it; for a private bucket, run `gcloud auth application-default login`."
            ) from error
