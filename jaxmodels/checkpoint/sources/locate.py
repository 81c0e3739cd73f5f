"""Finds the sidecars and the tensors of whatever the user gives as `--ckpt`."""

import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from jaxmodels.checkpoint.sources import bucket
from jaxmodels.checkpoint.sources.catalogue import refuse_unsupported, releases
from jaxmodels.errors import InputError
from jaxmodels.files import folder_of
from jaxmodels.formats import RUN_FILE, WEIGHT_SUFFIXES, read_tensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.remote import RemotePath, is_url

PathLike = str | os.PathLike[str]

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")
STEP_OF_A_RUN = re.compile(r"(?P<run>.+)/checkpoints(/(?P<step>\d+|best)(/weights)?)?/?")


@dataclass(frozen=True)
class Location:
    folder: Path
    """The local folder of sidecars, which lets a config be refused before gigabytes are downloaded."""
    tensors: Callable[[str], TensorSet]
    """Opens the tensors. Its argument is the `only` of `read_tensors`."""
    origin: str
    """A name that finds these very files again, from any folder."""
    names: Collection[str]
    """The names of the files that are there, fetched or not."""
    fetch: Callable[[str], Path]
    """Returns a local copy of one of them."""
    is_file: bool = False


def locate(checkpoint: PathLike, *, weights: bool) -> Location:
    """Tries a local path, a URL, a short name and then a hub id. Without `weights`, headers are enough."""
    name = os.fspath(checkpoint)
    path = Path(checkpoint).expanduser()
    if step_of_a_run := _step_of_a_run(name if is_url(name) else path.absolute().as_posix()):
        return step_of_a_run
    if name and path.exists():
        return _local(path, str(path.absolute()))
    refuse_unsupported(name)
    if is_url(name):
        return _remote(RemotePath(name), name, weights=weights)
    if name in releases():
        if bundled := releases()[name].folder:
            return _local(bundled, name)
        name = releases()[name].repository
    elif not _could_be_on_hub(checkpoint, path):
        raise InputError(
            f"The checkpoint '{name}' does not exist. Give a local file or folder, a gs:// URL, a hub id such as "
            f"owner/name, or a short name: {', '.join(releases())}."
        )
    from jaxmodels.checkpoint.sources.hub import Repository  # Slow to import.

    repository = Repository(name)
    folder = repository.small_files()
    tensors = partial(repository.tensors, weights=weights)
    origin = f"{repository.id}@{folder.name}"
    return Location(folder, tensors, origin, repository.names, repository.file)


def _local(path: Path, origin: str, step: int | None = None) -> Location:
    folder = folder_of(path)
    names = [file.name for file in (path.glob("*") if path.is_dir() else [path])]
    return Location(folder, partial(read_tensors, path, step=step), origin, names, folder.joinpath, path.is_file())


def _remote(remote: RemotePath, origin: str, *, weights: bool = True, step: int | None = None) -> Location:
    tensors = partial(bucket.open_tensors, remote, weights=weights, step=step)
    return Location(bucket.fetch_sidecars(remote), tensors, origin, remote.names, remote.fetch, remote.is_file)


def _step_of_a_run(name: str) -> Location | None:
    """Locates RUN/checkpoints/STEP, which holds only trained weights and needs RUN for the rest. STEP may be "best"."""
    if not (match := STEP_OF_A_RUN.fullmatch(name)):
        return None
    run = match["run"]
    remote = RemotePath(run) if is_url(run) else None
    if not (remote.read(RUN_FILE) if remote else Path(run, RUN_FILE).is_file()):
        return None
    step = int(match["step"]) if match["step"] and match["step"] != "best" else None
    if match["step"] == "best":
        step = _best_step(remote or RemotePath(Path(run).as_uri()), run)
        name = f"{run}/checkpoints/{step}"
    return _remote(remote, name, step=step) if remote else _local(Path(run), name, step)


def _best_step(run: RemotePath, label: str) -> int:
    """Asks the last whole checkpoint, whose position names the best step up to its own."""
    folders = (url.split("/")[-2] for url in run.glob("checkpoints/*/commit_success.txt"))
    last = max((int(folder) for folder in folders if folder.isdecimal()), default=None)
    position = json.loads(run.read(f"checkpoints/{last}/position/metadata") or "{}")
    if not position.get("best"):
        raise InputError(
            f"{label} has no best step, since it has saved no validation. Give {label} itself, for its last step."
        )
    return position["best"]["step"]


def local_copy(source: PathLike) -> Path:
    """Returns the local path of a file or of a folder of sidecars, and fetches it first if it is behind a URL."""
    name = os.fspath(source)
    if not is_url(name):
        return Path(name).expanduser()
    remote = RemotePath(name)
    return remote.local_copy() if remote.is_file else bucket.fetch_sidecars(remote)


def tokenizer_of_bucket(checkpoint: PathLike, family: str) -> Path | None:
    """Finds `tokenizers/tokenizer_FAMILY.model`, which DeepMind's bucket keeps beside `checkpoints/NAME`."""
    name = os.fspath(checkpoint)
    path = name if is_url(name) else Path(name).resolve().as_posix()
    if not (match := re.fullmatch(r"(?P<root>.*)/checkpoints/[^/]+/*", path)):
        return None
    file = f"{match['root']}/tokenizers/tokenizer_{family}.model"
    if not is_url(file):
        return Path(file) if Path(file).is_file() else None
    remote = RemotePath(file)
    return remote.local_copy() if remote.is_file else None


def tokenizer_of_hub(repository: str) -> Path:
    from jaxmodels.checkpoint.sources.hub import Repository  # Slow to import.

    try:
        return Repository(repository).file("tokenizer.json")
    except InputError as error:
        raise InputError(
            f"This model's tokenizer comes from {repository}, which cannot be fetched. "
            "Try again with a connection, or give a copy of its tokenizer.json with --tokenizer."
        ) from error


def _could_be_on_hub(checkpoint: PathLike, path: Path) -> bool:
    is_file_name = path.suffix.lower() in (*WEIGHT_SUFFIXES, ".tsv")
    return isinstance(checkpoint, str) and bool(HUB_ID.fullmatch(checkpoint)) and not is_file_name
