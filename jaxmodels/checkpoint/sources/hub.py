"""Checkpoints on the Hugging Face hub, kept in its usual cache or streamed."""

import contextlib
import glob
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
import huggingface_hub as hub
import tenacity
from huggingface_hub import constants
from huggingface_hub.errors import (
    HfHubHTTPError,
    IncompleteSnapshotError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionResolutionError,
)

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
        self._commit: str | None = None
        """What the hub has resolved the revision to. It stays None if the hub cannot be reached."""
        self._files: list[str] = []

    @cached_property
    def _folder(self) -> Path:
        fetch_info = partial(hub.model_info, self.id, revision=self.revision, timeout=_PATIENCE_SECONDS)
        try:
            info = self._explained(fetch_info) if self.is_cached() else self._retried(fetch_info)
        except _UnreachableError:
            if not (snapshot := self._cached_snapshot()):
                raise
            log.warning("The hub cannot be reached, so the cached copy of %s is used.", self.id)
            return snapshot
        self._commit = str(info.sha)
        self._files = [sibling.rfilename for sibling in info.siblings or ()]
        sidecars = [name for name in FETCHED_FIRST if name in self._files]
        # huggingface_hub warns of a download that matches no file, and a GGUF repository may have no sidecars.
        return self._download(sidecars or [name for name in self._files if name == ".gitattributes"])

    def _cached_snapshot(self) -> Path | None:
        """Returns the folder that the cache has for the revision, without asking the hub."""
        try:
            return Path(hub.snapshot_download(self.id, revision=self.revision, local_files_only=True))
        except IncompleteSnapshotError as error:  # That is usual, since only the files that are needed are downloaded.
            return Path(error.snapshot_path)
        except LocalEntryNotFoundError:
            return None

    def is_cached(self) -> bool:
        """Tells whether all the weights are in the cache, without asking the hub."""
        snapshot = self._cached_snapshot()
        try:
            return snapshot is not None and bool(read_tensors(snapshot).tensors)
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
        file = self._folder / name
        if not file.is_file() and name in self._files:
            self._download([name])
        if not file.is_file():
            raise InputError(f"{self.id} has no {name}.")
        self._record_revision()
        return file

    def tensors(self, only: str = "", *, weights: bool) -> TensorSet:
        """Opens the tensors. Without `weights`, only the headers of safetensors files are fetched."""
        folder = self._folder
        if self._commit is None:
            return read_tensors(folder, only)
        shards = self._weight_files(only)
        if absent := [name for name in shards if not (folder / name).exists()]:
            files = self._remote_files(absent)
            notice = terms(self.id)
            if weights and notice:
                log.warning(notice)
            headers_will_do = not weights and shards[0].endswith(".safetensors")
            if headers_will_do or should_stream(files, Path(constants.HF_HUB_CACHE), self.id):
                cached = [read_tensors(folder / name) for name in shards if name not in absent]
                return safetensors.joined([*cached, streamed_tensors(files)])
            self._download(absent)
        self._record_revision()
        return read_tensors(folder if safetensors.INDEX in self._files else folder / shards[0], only)

    def _record_revision(self) -> None:
        """Has huggingface_hub point the cached revision at this commit, so that a later run finds it without the hub.

        This waits until the files that a command needs are here, so that `inspect` or a killed download never hides an
        older snapshot that is whole.
        """
        if self._commit and self._cached_snapshot() != self._folder:
            with contextlib.suppress(httpx2.HTTPError, RevisionResolutionError):  # The next run tries again.
                hub.resolve_revision(self.id, revision=self.revision)

    def _weight_files(self, only: str) -> list[str]:
        if safetensors.INDEX in self._files:
            return safetensors.shards_to_read(self._folder / safetensors.INDEX, self._files, only)
        if safetensors.SINGLE_FILE in self._files:
            return [safetensors.SINGLE_FILE]
        top_level = [name for name in self._files if "/" not in name and name not in PEFT_WEIGHTS]
        candidates: list[str] = []
        for suffix in WEIGHT_SUFFIXES:
            if candidates := [name for name in top_level if name.endswith(suffix)]:
                break
        if len(candidates) != 1:
            contents = first_few(candidates) or "no safetensors or GGUF file"
            raise InputError(f"{self.id} holds {contents}. Download the file you want, and give its path to --ckpt.")
        return candidates

    def _download(self, names: Sequence[str]) -> Path:
        """Returns the commit's folder with these files in it. huggingface_hub skips cached files, and retries."""
        patterns = [glob.escape(name) for name in names]
        download = partial(
            hub.snapshot_download, self.id, revision=self._commit, allow_patterns=patterns, tqdm_class=DownloadBar
        )
        snapshot = Path(self._explained(download))
        # If the hub does not list its files, huggingface_hub returns what the cache has, with no error.
        if missing := [name for name in names if not (snapshot / name).is_file()]:
            raise InputError(f"The hub did not send {first_few(missing)} of {self.id}. Try again later.")
        return snapshot

    def _remote_files(self, names: Sequence[str]) -> list[RemoteFile]:
        entries = self._explained(lambda: list(hub.list_repo_tree(self.id, revision=self._commit)))
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        safetensors.require_shards(self.id, names, sizes)
        return [self._remote_file(name, sizes[name]) for name in names]

    def _remote_file(self, name: str, size: int) -> RemoteFile:
        reader = _RangeReader(hub.hf_hub_url(self.id, name, revision=self._commit))

        def read(start: int, stop: int) -> bytes:
            return self._retried(partial(reader.read, start, stop))

        return RemoteFile(f"{self.id}/{name}", size, read)

    def _retried(self, call: Callable[[], Result]) -> Result:
        """Retries a request that huggingface_hub does not: `model_info`, or a range of a streamed file."""

        def gives_up(state: tenacity.RetryCallState) -> bool:
            offline = self._commit is None and _failure(state).response is None
            return state.attempt_number >= (_FIRST_TRIES_WITHOUT_AN_ANSWER if offline else _TRIES)

        def announce(state: tenacity.RetryCallState) -> None:
            response = _failure(state).response
            if response is not None or self._commit:
                cause = "did not answer" if response is None else f"answered HTTP {response.status_code}"
                log.warning("The hub %s for %s. Trying again in %.0f s.", cause, self.id, state.upcoming_sleep)

        retry = tenacity.retry_if_exception_type(_UnreachableError)
        retrying = tenacity.Retrying(retry=retry, stop=gives_up, wait=_pause, before_sleep=announce, reraise=True)
        return retrying(self._explained, call)

    def _explained(self, call: Callable[[], Result]) -> Result:
        """Makes the call, and turns its failure into a message for the user."""
        try:
            return call()
        except LocalEntryNotFoundError as error:
            # A download reports any failure to ask the hub as a file that the cache lacks.
            raise self._explanation(error.__cause__ or error) from error
        except (httpx2.HTTPError, OSError, RuntimeError) as error:  # hf_xet raises RuntimeError after its retries.
            raise self._explanation(error) from error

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
            if status in (408, 429) or status >= 500:
                return _UnreachableError(message, error.response)
            return InputError(message)
        if isinstance(error, httpx2.HTTPError | OfflineModeIsEnabled):
            cause = f"{type(error).__name__}: {error}"
            return _UnreachableError(
                f"Cannot reach the hub for {self.id} ({cause}). {again} {BUNDLED_MODEL} needs no network."
            )
        return InputError(f"Cannot download {self.id} into {constants.HF_HUB_CACHE}: {first_line(error)}. {again}")


def _failure(state: tenacity.RetryCallState) -> _UnreachableError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, _UnreachableError)
    return error


def _pause(state: tenacity.RetryCallState) -> float:
    """Waits as long as the hub asks, or backs off exponentially. Jitter keeps hosts from retrying all at once."""
    response = _failure(state).response
    retry_after = "" if response is None else response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdigit() else tenacity.wait_exponential_jitter(max=60)(state)


class _RangeReader:
    """Reads ranges of a file from the storage host to which the hub redirects the first request.

    `HfFileSystem` would ask the hub for every range, and the hosts of a pod would soon meet its rate limit.
    """

    def __init__(self, hub_url: str) -> None:
        self._hub_url = hub_url
        self._location = hub_url

    def read(self, start: int, stop: int) -> bytes:
        try:
            return self._read_from(self._location, start, stop)
        except HfHubHTTPError as error:
            if error.response.status_code not in (401, 403):
                raise
            # The storage host's signed address has expired.
            return self._read_from(self._hub_url, start, stop)

    def _read_from(self, url: str, start: int, stop: int) -> bytes:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The token is for the hub, not for its storage hosts.
        is_hub = urlsplit(url).netloc == urlsplit(self._hub_url).netloc
        token = hub.get_token() if is_hub else None
        if token:
            headers["Authorization"] = f"Bearer {token}"
        with hub.get_session().stream("GET", url, headers=headers, timeout=_READ_SECONDS) as response:
            if response.is_error:
                raise HfHubHTTPError(f"HTTP {response.status_code}", response=response)
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:
                raise InputError(f"{self._hub_url} cannot be read in parts. Check HF_ENDPOINT, or {_LOCAL_COPY}.")
            content = response.read()
        self._location = str(response.url)
        return content
