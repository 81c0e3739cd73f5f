"""Checkpoints behind a URL. Orbax trees and large safetensors are read in place, and other files are cached."""

from pathlib import Path

from jaxmodels.checkpoint.sidecars import FETCHED_FIRST
from jaxmodels.checkpoint.sources.streaming import should_stream, streamed_tensors
from jaxmodels.errors import InputError
from jaxmodels.formats import ORBAX_MARKERS, PEFT_WEIGHTS, RUN_FILE, WEIGHT_SUFFIXES, read_tensors, safetensors
from jaxmodels.formats.tensor import TensorSet
from jaxmodels.remote import RemotePath

# TensorStore's default of 32 retries would keep an unreachable bucket silent for a quarter of an hour.
_TENSORSTORE_CONTEXT = {"gcs_request_retries": {"max_retries": 8, "max_delay": "16s"}}


def fetch_sidecars(remote: RemotePath) -> Path:
    """Returns a local folder with a remote folder's sidecars."""
    if not remote.exists:
        raise InputError(f"There is nothing at {remote.url}. Check the URL.")
    for stale in set(FETCHED_FIRST) - set(remote.names):
        (remote.cache / stale).unlink(missing_ok=True)
    return remote.copy(set(remote.names) & set(FETCHED_FIRST))


def open_tensors(remote: RemotePath, only: str = "", *, weights: bool = True, step: int | None = None) -> TensorSet:
    """Opens the tensors. Without `weights`, safetensors are not copied. `step` picks among a run's checkpoints."""
    if not remote.is_file and set(remote.names) & {RUN_FILE, *ORBAX_MARKERS}:
        return _orbax_tensors(remote, step)
    names = [name for name in remote.names if remote.is_file or name.endswith(WEIGHT_SUFFIXES)]
    names = [name for name in names if name not in PEFT_WEIGHTS]
    if not names:
        raise InputError(f"{remote.url} holds no Orbax, safetensors or GGUF checkpoint. Check the URL.")
    if safetensors.INDEX in remote.names:
        names = safetensors.shards_to_read(remote.cache / safetensors.INDEX, remote.names, only)
        safetensors.require_shards(remote.url, names, remote.names)
    absent = [remote.file(name) for name in names if not remote.is_cached(name)]
    headers_will_do = not weights and all(name.endswith(".safetensors") for name in names)
    if absent and (headers_will_do or should_stream(absent, remote.cache, remote.url)):
        return streamed_tensors([remote.file(name) for name in names])
    for file in remote.cache.glob("[!.]*"):
        if file.name not in remote.names:  # It has been deleted since it was copied.
            file.unlink()
    folder = remote.copy(names)
    return read_tensors(folder / names[0] if remote.is_file else folder, only)


def _orbax_tensors(remote: RemotePath, step: int | None) -> TensorSet:
    import tensorstore as ts  # Slow to import.

    from jaxmodels.formats import orbax

    with remote.explained_errors():
        store = ts.KvStore.open(remote.tensorstore_url, context=ts.Context(_TENSORSTORE_CONTEXT)).result()
        if RUN_FILE in remote.names:
            return orbax.read_run(store, remote.url, step)
        return orbax.read_tree(store, remote.url)
