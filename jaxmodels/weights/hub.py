"""Checkpoints on the Hugging Face hub, kept in its usual cache."""

import contextlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers

from jaxmodels.errors import InputError, first_few
from jaxmodels.formats import WEIGHT_SUFFIXES, read_tensors, safetensors
from jaxmodels.formats.tensor import TensorSet, header_only
from jaxmodels.progress import log
from jaxmodels.weights.catalogue import BUNDLED_MODEL, OPEN_MODELS, terms
from jaxmodels.weights.sidecars import SIDECAR_FILES

_PATIENCE_SECONDS = 6
_LOCAL_COPY = "give a local copy with --ckpt FOLDER"


class _UnreachableError(InputError):
    pass


class Repository:
    """A hub model, named as "owner/name" or "owner/name@revision"."""

    def __init__(self, name: str) -> None:
        self.id, _, revision = name.partition("@")
        self.revision = revision or "main"
        self.cache = Path(hub.constants.HF_HUB_CACHE) / repo_folder_name(repo_id=self.id, repo_type="model")
        self._reference = self.cache / "refs" / self.revision
        self._commit: str | None = None
        self._files: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        try:
            with self._explained_errors():
                info = hub.model_info(self.id, revision=self.revision, timeout=_PATIENCE_SECONDS)
        except _UnreachableError:
            if not (cached := self._last_snapshot()).is_dir():
                raise
            log.warning("The hub cannot be reached, so the cached copy of %s is used.", self.id)
            return cached
        self._commit, self._files = str(info.sha), [sibling.rfilename for sibling in info.siblings or ()]
        with self._explained_errors():
            for name in (*SIDECAR_FILES, safetensors.INDEX):
                if name in self._files:
                    self._fetch(name, self._commit)
        return self.cache / "snapshots" / self._commit

    def _last_snapshot(self) -> Path:
        """The reference is written only once the files that a command needs have arrived."""
        return self.cache / "snapshots" / (self._reference.read_text() if self._reference.is_file() else self.revision)

    def is_cached(self) -> bool:
        """Whether all its weights are here. It does not ask the hub."""
        try:
            return self._last_snapshot().is_dir() and bool(read_tensors(self._last_snapshot()).tensors)
        except InputError:
            return False

    def small_files(self) -> Path:
        """The local folder, with the sidecars in it."""
        return self._folder

    def file(self, name: str) -> Path:
        """One of the sidecars."""
        if not (file := self._folder / name).is_file():
            raise InputError(f"{self.id} has no {name}.")
        self._remember()
        return file

    def tensors(self, only: str = "", *, weights: bool) -> TensorSet:
        """Without `weights`, safetensors files that are not yet here give only their headers."""
        folder, commit = self._folder, self._commit
        if commit is None:
            return read_tensors(folder, only)
        shards = self._weight_files(folder, self._files, only)
        absent = [name for name in shards if not (folder / name).exists()]
        with self._explained_errors():
            if absent and not weights and shards[0].endswith(".safetensors"):
                return self._headers(shards, commit)
            if absent and (notice := terms(self.id)):
                log.warning(notice)
            for name in absent:
                self._fetch(name, commit)
        self._remember()
        return read_tensors(folder if safetensors.INDEX in self._files else folder / shards[0], only)

    def _remember(self) -> None:
        """Lets a later run find these files without the hub."""
        if self._commit not in (None, self.revision):
            with contextlib.suppress(OSError):  # A shared cache may be read-only.
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                self._reference.write_text(str(self._commit))

    def _weight_files(self, folder: Path, files: list[str], only: str) -> list[str]:
        if safetensors.INDEX in files:
            return safetensors.shard_names(folder / safetensors.INDEX, only)
        if "model.safetensors" in files:
            return ["model.safetensors"]
        by_suffix = ([name for name in files if "/" not in name and name.endswith(each)] for each in WEIGHT_SUFFIXES)
        candidates: list[str] = next(filter(None, by_suffix), [])
        if len(candidates) != 1:
            found = first_few(candidates) or "no safetensors or GGUF file"
            raise InputError(f"{self.id} holds {found}. Download the file you want, and give its path to --ckpt.")
        return candidates

    def _headers(self, shards: list[str], commit: str) -> TensorSet:
        tensors = {}
        for shard in shards:
            for name, info in hub.parse_safetensors_file_metadata(self.id, shard, revision=commit).tensors.items():
                tensors[name] = header_only(tuple(info.shape), safetensors.numpy_dtype(info.dtype, name, shard), shard)
        return TensorSet("safetensors", tensors)

    def _fetch(self, name: str, commit: str) -> None:
        """The library starts a file afresh in every process, so the bytes are fetched here and it only links them."""
        if (self.cache / "snapshots" / commit / name).exists():
            return
        url = hub.hf_hub_url(self.id, name, revision=commit)
        remote = hub.get_hf_file_metadata(url, timeout=_PATIENCE_SECONDS)
        if not re.fullmatch(r"[\w-]+", remote.etag or ""):
            raise InputError(f"The hub gave no usable checksum for {url}. Check HF_ENDPOINT, or {_LOCAL_COPY}.")
        blob = self.cache / "blobs" / str(remote.etag)
        partial, lock = (
            blob.with_suffix(".resumable"),
            self.cache.parent / ".locks" / self.cache.name / f"{blob.name}.lock",
        )
        for folder in (blob.parent, lock.parent):
            folder.mkdir(parents=True, exist_ok=True)
        headers = build_hf_headers()
        if urlsplit(remote.location).netloc != urlsplit(url).netloc:
            headers.pop("authorization", None)  # The token is for the hub, not for its storage hosts.
        with WeakFileLock(lock):
            if not blob.exists():
                with partial.open("ab") as file:
                    done = file.tell()
                    http_get(
                        remote.location,
                        file,
                        resume_size=done,
                        headers=headers,
                        expected_size=remote.size,
                        displayed_filename=name,
                    )
                partial.replace(blob)
        hub.hf_hub_download(self.id, name, revision=commit)

    @contextlib.contextmanager
    def _explained_errors(self) -> Iterator[None]:
        again = f"Run the command again to resume, or {_LOCAL_COPY}."
        try:
            yield
        except HfHubHTTPError as error:
            status = error.response.status_code
            if status not in (401, 403, 404):
                raise _UnreachableError(f"The hub answered HTTP {status} for {self.id}. {again}") from error
            raise InputError(
                f"The hub refused {self.id} (HTTP {status}): it is gated, private or misspelt, and no local path has "
                f"that name.\n  - Accept its terms at https://huggingface.co/{self.id} and log in with `hf auth login`,"
                f"\n  - or {_LOCAL_COPY},\n  - or try {OPEN_MODELS}, which need neither terms nor a login."
            ) from error
        except (httpx2.TransportError, OfflineModeIsEnabled) as error:
            cause = f"{type(error).__name__}: {error}"
            raise _UnreachableError(
                f"Cannot reach the hub for {self.id} ({cause}). {again} {BUNDLED_MODEL} needs no network."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot download {self.id} into {self.cache}: {error}. {again}") from error
