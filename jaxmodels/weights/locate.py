"""From what the user calls a checkpoint to its tensors and the folder of its other files."""

import os
import re
from pathlib import Path

from jaxmodels.errors import InputError
from jaxmodels.formats import read_tensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.weights.catalogue import releases

PathLike = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?")


def locate(checkpoint: PathLike, *, weights: bool) -> tuple[TensorSet, Path]:
    """A local path wins over a short name, and that over a hub id. Without `weights`, headers are enough."""
    name, path = os.fspath(checkpoint), Path(checkpoint).expanduser()
    if name and path.exists():
        return read_tensors(path), path if path.is_dir() else path.parent
    if name in releases():
        name = releases()[name].repository
    elif not _could_be_on_hub(checkpoint, path):
        raise InputError(
            f"The checkpoint '{name}' does not exist. Give a local file or folder, a hub id such as owner/name, "
            f"or a short name: {', '.join(releases())}."
        )
    from jaxmodels.weights.hub import Repository  # Slow to import.

    folder, headers = Repository(name).download(weights=weights)
    return headers or read_tensors(folder), folder


def _could_be_on_hub(checkpoint: PathLike, path: Path) -> bool:
    is_file_name = path.suffix.lower() in (".safetensors", ".gguf", ".tsv")
    return isinstance(checkpoint, str) and bool(_HUB_ID.fullmatch(checkpoint)) and not is_file_name
