"""Checkpoints on the Hugging Face hub, kept in its usual cache or streamed."""

import contextlib
import glob
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
import huggingface_hub as hub
import tenacity
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

from jaxmodels.checkpoint.sidecars import FETCHED_FIRST
from jaxmodels.checkpoint.sources.catalogue import BUNDLED_MODEL, OPEN_MODELS, terms
from jaxmodels.checkpoint.sources.streaming import should_stream, streamed_tensors
from jaxmodels.errors import InputError, first_few, first_line
from jaxmodels.formats import PEFT_WEIGHTS, WEIGHT_SUFFIXES, read_tensors, safetensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.progress import DownloadBar, log
from jaxmodels.remote import RemoteFile

Result = TypeVar("Result")

_PATIENCE_SECONDS = 6
_READ_SECONDS = 60
_FILES_AT_ONCE = 4
# A rate limit lasts five minutes, which these many tries outlast. A machine that is offline should hear so at once.
_TRIES = 12
_FIRST_TRIES_WITHOUT_AN_ANSWER = 2
_LOCAL_COPY = "give a local copy with --ckpt FOLDER"


class _UnreachableError(InputError):
    """A failure that may pass, and is worth retrying."""

    def __init__(self, message: str, response: httpx2.Response | None = None) -> None:
        super().__init__(message)
        self.response = response


class Repository:
    """A hub model, named as "owner/name" or "owner/name@revision"."""

    def __init__(self, name: str) -> None:
        self.id, _, revision = name.partition("@")
        self.revision = revision or "main"
        self.cache = Path(constants.HF_HUB_CACHE, f"models--{self.id.replace('/', '--')}")
        self._reference = self.cache / "refs" / self.revision
        self._commit: str | None = None
        self._files: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        ask = partial(hub.model_info, self.id, revision=self.revision, timeout=_PATIENCE_SECONDS)
        try:
            info = self._explained(ask) if self.is_cached() else self._retried(ask)
        except _UnreachableError:
            if not (cached := self._last_snapshot()).is_dir():
                raise
            log.warning("The hub cannot be reached, so the cached copy of %s is used.", self.id)
            return cached
        self._commit = str(info.sha)
        self._files = [sibling.rfilename for sibling in info.siblings or ()]
        self._download(name for name in FETCHED_FIRST if name in self._files)
        return self.cache / "snapshots" / self._commit

    def _last_snapshot(self) -> Path:
        """Returns the cached snapshot. Its reference is written only once the files that a command needs are here."""
        return self.cache / "snapshots" / (self._reference.read_text() if self._reference.is_file() else self.revision)

    def is_cached(self) -> bool:
        """Tells whether all the weights are in the cache, without asking the hub."""
        try:
            return self._last_snapshot().is_dir() and bool(read_tensors(self._last_snapshot()).tensors)
        except InputError:
            return False

    def small_files(self) -> Path:
        """Returns the local folder, with the sidecars in it."""
        return self._folder

    @property
    def names(self) -> list[str]:
        """The names of its files, or of the cached ones if the hub cannot be reached."""
        cached = [file.name for file in self._folder.iterdir()] if self._folder.is_dir() else []
        return self._files or cached

    def file(self, name: str) -> Path:
        """Returns one of its files, and downloads it if need be."""
        if not (file := self._folder / name).is_file() and name in self._files:
            self._download([name])
        if not file.is_file():
            raise InputError(f"{self.id} has no {name}.")
        self._remember()
        return file

    def tensors(self, only: str = "", *, weights: bool) -> TensorSet:
        """Opens the tensors. Without `weights`, only the headers of safetensors files are fetched."""
        folder = self._folder
        if self._commit is None:
            return read_tensors(folder, only)
        shards = self._weight_files(only)
        if absent := [name for name in shards if not (folder / name).exists()]:
            with ThreadPool(_FILES_AT_ONCE) as pool:
                files = pool.map(self._remote_file, absent)
            if weights and (notice := terms(self.id)):
                log.warning(notice)
            headers_will_do = not weights and shards[0].endswith(".safetensors")
            if headers_will_do or should_stream(files, self.cache, self.id):
                here = (read_tensors(folder / name) for name in shards if name not in absent)
                return safetensors.joined([*here, streamed_tensors(files)])
            self._download(absent)
        self._remember()
        return read_tensors(folder if safetensors.INDEX in self._files else folder / shards[0], only)

    def _remember(self) -> None:
        """Lets a later run find these files without the hub."""
        if self._commit not in (None, self.revision):
            with contextlib.suppress(OSError):  # A shared cache may be read-only.
                self._reference.parent.mkdir(parents=True, exist_ok=True)
                self._reference.write_text(str(self._commit))

    def _weight_files(self, only: str) -> list[str]:
        if safetensors.INDEX in self._files:
            return safetensors.shards_to_read(self._folder / safetensors.INDEX, self._files, only)
        if safetensors.SINGLE_FILE in self._files:
            return [safetensors.SINGLE_FILE]
        top_level = [name for name in self._files if "/" not in name and name not in PEFT_WEIGHTS]
        by_suffix = ([name for name in top_level if name.endswith(suffix)] for suffix in WEIGHT_SUFFIXES)
        candidates: list[str] = next(filter(None, by_suffix), [])
        if len(candidates) != 1:
            found = first_few(candidates) or "no safetensors or GGUF file"
            raise InputError(f"{self.id} holds {found}. Download the file you want, and give its path to --ckpt.")
        return candidates

    def _download(self, names: Iterable[str]) -> None:
        snapshot = self.cache / "snapshots" / str(self._commit)
        absent = [name for name in names if not (snapshot / name).is_file()]

        def download() -> None:
            patterns = [*map(glob.escape, absent)]
            hub.snapshot_download(self.id, revision=self._commit, allow_patterns=patterns, tqdm_class=DownloadBar)
            # If the hub does not list its files, the library gives what the cache has, with no error.
            if missing := [name for name in absent if not (snapshot / name).is_file()]:
                raise _UnreachableError(f"The hub did not send {first_few(missing)} of {self.id}. Try again later.")

        if absent:
            self._retried(download)

    def _remote_file(self, name: str) -> RemoteFile:
        """Opens a file for reading by ranges, from the hub's storage host, which spares the hub's rate limit."""
        url = hub.hf_hub_url(self.id, name, revision=self._commit)
        resolve = partial(hub.get_hf_file_metadata, url, timeout=_READ_SECONDS)
        found = self._retried(resolve)
        location = found.location

        def read(start: int, stop: int) -> bytes:
            nonlocal location
            try:
                content, location = _read_range(location, url, start, stop)
            except HfHubHTTPError as error:
                if error.response.status_code not in (401, 403):
                    raise
                # The storage host's signed address has expired.
                content, location = _read_range(resolve().location, url, start, stop)
            return content

        return RemoteFile(f"{self.id}/{name}", found.size or 0, lambda *span: self._retried(partial(read, *span)))

    def _retried(self, call: Callable[[], Result]) -> Result:
        def gives_up(state: tenacity.RetryCallState) -> bool:
            offline = self._commit is None and _failure(state).response is None
            return state.attempt_number >= (_FIRST_TRIES_WITHOUT_AN_ANSWER if offline else _TRIES)

        def announce(state: tenacity.RetryCallState) -> None:
            if (response := _failure(state).response) is not None or self._commit:
                cause = "did not answer" if response is None else f"answered HTTP {response.status_code}"
                log.warning("The hub %s for %s. Trying again in %.0f s.", cause, self.id, state.upcoming_sleep)

        retry = tenacity.retry_if_exception_type(_UnreachableError)
        retrying = tenacity.Retrying(retry=retry, stop=gives_up, wait=_pause, before_sleep=announce, reraise=True)
        return retrying(self._explained, call)

    def _explained(self, call: Callable[[], Result]) -> Result:
        try:
            return call()
        except (
            httpx2.HTTPError,
            OSError,
            RuntimeError,
        ) as error:  # hf_xet raises the last once its retries have failed.
            # A download reports any failure to ask the hub as a file that the cache lacks.
            cause = error.__cause__ or error if isinstance(error, LocalEntryNotFoundError) else error
            raise self._explanation(cause) from error

    def _explanation(self, error: BaseException) -> InputError:
        again = f"Run the command again, which keeps the files that have arrived, or {_LOCAL_COPY}."
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            if status in (401, 403, 404):
                return InputError(
                    f"The hub refused {self.id} (HTTP {status}): it is gated, private or misspelt, and no local path "
                    f"has that name.\n  - Accept its terms at https://huggingface.co/{self.id} and log in with "
                    f"`hf auth login`,\n  - or {_LOCAL_COPY},\n  - or try {OPEN_MODELS}, which need neither terms nor "
                    "a login."
                )
            message = f"The hub answered HTTP {status} for {self.id}. {again}"
            return (
                _UnreachableError(message, error.response)
                if status in (408, 429) or status >= 500
                else InputError(message)
            )
        if isinstance(error, httpx2.HTTPError | OfflineModeIsEnabled):
            cause = f"{type(error).__name__}: {error}"
            return _UnreachableError(
                f"Cannot reach the hub for {self.id} ({cause}). {again} {BUNDLED_MODEL} needs no network."
            )
        return InputError(f"Cannot download {self.id} into {self.cache}: {first_line(error)}. {again}")


def _failure(state: tenacity.RetryCallState) -> _UnreachableError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, _UnreachableError)
    return error


def _pause(state: tenacity.RetryCallState) -> float:
    """Waits as long as the hub asks, or backs off exponentially. Jitter keeps hosts from retrying all at once."""
    response = _failure(state).response
    asked = "" if response is None else response.headers.get("Retry-After", "")
    return int(asked) if asked.isdigit() else tenacity.wait_exponential_jitter(max=60)(state)


def _read_range(location: str, hub_url: str, start: int, stop: int) -> tuple[bytes, str]:
    """Also returns where the bytes came from. A Xet file's `location` is the hub itself, which redirects to storage."""
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    # The token is for the hub, not for its storage hosts.
    if urlsplit(location).netloc == urlsplit(hub_url).netloc and (token := hub.get_token()):
        headers["Authorization"] = f"Bearer {token}"
    with hub.get_session().stream("GET", location, headers=headers, timeout=_READ_SECONDS) as response:
        if response.is_error:
            raise HfHubHTTPError(f"HTTP {response.status_code}", response=response)
        if response.status_code != httpx2.codes.PARTIAL_CONTENT:
            raise InputError(f"{hub_url} cannot be read in parts. Check HF_ENDPOINT, or {_LOCAL_COPY}.")
        return response.read(), str(response.url)
