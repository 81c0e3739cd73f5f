"""Checkpoint formats, told apart by their content. Nothing here imports JAX."""

import re
from pathlib import Path

from jaxmodels.errors import InputError, first_few
from jaxmodels.files import PARTIAL_PREFIX
from jaxmodels.formats import gguf, listing, pytorch, safetensors
from jaxmodels.formats.tensor import TensorSet

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
# Any one of these marks an Orbax folder, so that a half-written one is reported as such.
ORBAX_MARKERS = ("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "ocdbt.process_0")
WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".pth")
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
"""An adapter's weights: PEFT's two names, and mlx-lm's."""
_COMPANION = re.compile(r"(mmproj.*|-(?!00001)\d{5}-of-\d{5})\.gguf$", re.IGNORECASE)


def read_tensors(path: Path, only: str = "", *, step: int | None = None) -> TensorSet:
    """Reads the headers of a checkpoint file or folder.

    Shards in which no name matches `only` stay unopened. `step` picks among a run's checkpoints.
    """
    try:
        return _read_folder(path, only, step) if path.is_dir() else _read_file(path)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}. Check it.") from error


def _read_file(path: Path) -> TensorSet:
    with path.open("rb") as file:
        head = file.read(256)
    for reader in (gguf, listing, safetensors, pytorch):
        if reader.recognises(head):
            return reader.read_file(path)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    raise InputError(
        f"{path} is not a safetensors or GGUF file, nor PyTorch's. Give such a file, or the folder of the model."
    )


def _read_folder(folder: Path, only: str, step: int | None) -> TensorSet:
    if folder.name.startswith(PARTIAL_PREFIX):
        raise InputError(f"{folder} was left half-written by an interrupted command. Delete it, and run that again.")
    if any((folder / marker).exists() for marker in (*ORBAX_MARKERS, RUN_FILE)):
        from jaxmodels.formats import orbax  # TensorStore is slow to import.

        return orbax.read_folder(folder, run=(folder / RUN_FILE).exists(), step=step)
    index = folder / safetensors.INDEX
    if index.is_file():
        names = safetensors.shards_to_read(index, [path.name for path in folder.iterdir()], only)
        return safetensors.read_shards([folder / name for name in names])
    files = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in PEFT_WEIGHTS)
    shards = safetensors.whole_series([path for path in files if path.suffix.lower() == ".safetensors"])
    if len(shards) > 1:
        return safetensors.read_shards(shards)
    candidates = shards or [path for path in files if path.suffix.lower() in WEIGHT_SUFFIXES]
    # An mmproj, and the later files of a series, come with the file that they belong to.
    candidates = [path for path in candidates if not _COMPANION.search(path.name)] or candidates
    if len(candidates) > 1:
        raise InputError(f"{folder} holds {first_few(path.name for path in candidates)}. Give one of these files.")
    if not candidates:
        raise InputError(
            f"{folder} holds no Orbax, safetensors or GGUF checkpoint. Give the folder that holds the weights."
        )
    return _read_file(candidates[0])
