"""Checkpoints behind a URL. TensorStore reads gs:// and file:// alike, with Google's usual credentials."""

import contextlib
import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import tensorstore as ts

from jaxmodels.errors import InputError
from jaxmodels.files import cache_folder, written_whole
from jaxmodels.formats import ORBAX_MARKERS, RUN_FILE, WEIGHT_SUFFIXES, orbax, read_tensors, safetensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.progress import progress
from jaxmodels.weights.sidecars import SIDECAR_FILES

# The default of 32 retries would keep an unreachable bucket silent for a quarter of an hour.
_CONTEXT = {"gcs_request_retries": {"max_retries": 5, "max_delay": "4s"}}


def _keys(store: ts.KvStore) -> set[str]:
    try:
        return {key.decode() for key in store.list().result()}
    except ValueError as error:
        if "Cannot list non-directory" not in str(error):  # A bucket lists nothing there instead.
            raise
        return set()


class Remote:
    """A remote file or folder. An Orbax tree is read in place; other files are copied into the cache."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._uploaded: dict[Path, int] = {}
        parent, self._name = self.url.rsplit("/", 1)
        self._local = cache_folder() / "remote" / hashlib.sha256(self.url.encode()).hexdigest()[:16]
        with self._explained_errors():
            self._store = ts.KvStore.open(f"{self.url}/", context=ts.Context(_CONTEXT)).result()
            self._keys = _keys(self._store)
            self._is_file = not self._keys
            if self._is_file and parent.endswith(":/"):
                raise self._absent()
            if self._is_file:
                self._store = ts.KvStore.open(f"{parent}/", context=ts.Context(_CONTEXT)).result()

    def exists(self) -> bool:
        with self._explained_errors():
            return not self._is_file or self._store.read(self._name).result().state == "value"

    def small_files(self) -> Path:
        """The local copy of the file, or of the folder's sidecars."""
        if self._is_file:
            return self._copy([self._name]) / self._name
        for stale in set(SIDECAR_FILES) - self._keys:
            (self._local / stale).unlink(missing_ok=True)
        return self._copy(self._keys & {*SIDECAR_FILES, safetensors.INDEX})

    def tensors(self, only: str = "") -> TensorSet:
        if self._is_file:
            return read_tensors(self._local / self._name)
        if RUN_FILE in self._keys:
            return orbax.read_run(self._store, self.url)
        if self._keys & set(ORBAX_MARKERS):
            return orbax.read_tree(self._store, self.url)
        weights = [key for key in self._keys if "/" not in key and key.endswith(WEIGHT_SUFFIXES)]
        if not weights:
            raise InputError(f"{self.url} holds no Orbax, safetensors or GGUF checkpoint. Check the URL.")
        if safetensors.INDEX in self._keys:
            weights = sorted({*weights} & {*safetensors.shard_names(self._local / safetensors.INDEX, only)})
        return read_tensors(self._copy(weights), only)

    @property
    def names(self) -> set[str]:
        return {key.partition("/")[0] for key in self._keys}

    @property
    def orbax_path(self) -> str:
        return unquote(self.url.removeprefix("file://")) if self.url.startswith("file://") else self.url

    def mirror(self, *names: str) -> Path:
        """Starts writing to this folder: gives a local one that holds its sidecars and these files, for `upload`."""
        self._local = Path(tempfile.mkdtemp(prefix="jaxmodels-"))
        weakref.finalize(self, shutil.rmtree, self._local, ignore_errors=True)
        with self._explained_errors():
            self._store = ts.KvStore.open(f"{self.url}/", context=ts.Context(_CONTEXT)).result()
        return self._copy(self._keys & {*SIDECAR_FILES, *names})

    def upload(self, first: str | None = None) -> None:
        """Copies what has changed in the mirror since the last time."""
        files = [file for file in self._local.rglob("[!.]*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name != first):
            if self._uploaded.get(file) != (changed := file.stat().st_mtime_ns):
                self._store.write(file.relative_to(self._local).as_posix(), file.read_bytes()).result()
                self._uploaded[file] = changed

    def _copy(self, keys: Iterable[str]) -> Path:
        self._local.mkdir(parents=True, exist_ok=True)
        keys = sorted(keys)
        with self._explained_errors(), progress("Copying", len(keys), "file") as bar:
            for key in keys:
                file, stamp = self._local / key, self._local / f".{key}.generation"
                known = stamp.read_bytes() if stamp.exists() and file.exists() else None
                found = self._store.read(key, if_not_equal=known).result()
                if found.state == "missing":
                    raise self._absent()
                if found.state == "value":
                    with written_whole(file) as scratch:
                        scratch.write_bytes(found.value)
                    stamp.write_bytes(found.stamp.generation)
                bar.update()
        return self._local

    def _absent(self) -> InputError:
        return InputError(f"There is nothing at {self.url}. Check the URL.")

    @contextlib.contextmanager
    def _explained_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except ValueError as error:
            raise InputError(
                f"Cannot read {self.url} ({str(error).split(' [')[0]}). Check the URL, and for a private bucket run "
                "`gcloud auth application-default login`."
            ) from error
