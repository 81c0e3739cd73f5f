"""Reading Orbax trees. TensorStore slices their arrays directly, so neither Orbax nor JAX is imported."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts

from jaxmodels import limits
from jaxmodels.errors import InputError, tensorstore_message
from jaxmodels.formats.tensor import LazyTensor, TensorSet

METADATA = "_METADATA"

_LARGEST_BAND_BYTES = 1 << 30


def read_folder(folder: Path, *, run: bool = False, step: int | None = None) -> TensorSet:
    store = ts.KvStore.open({"driver": "file", "path": f"{folder.resolve()}/"}).result()
    return read_run(store, str(folder), step) if run else read_tree(store, str(folder))


def read_run(store: ts.KvStore, label: str, step: int | None = None) -> TensorSet:
    """Reads the trained weights in one of a run's whole checkpoints, by default the last."""
    commits = (re.fullmatch(rb"checkpoints/(\d+)/commit_success\.txt", key) for key in store.list().result())
    steps = sorted(int(match[1]) for match in commits if match)
    if not steps:
        raise InputError(f"The run in {label} has saved nothing yet. Run its `finetune` command again.")
    if step is not None and step not in steps:
        raise InputError(f"The run in {label} has no whole step {step}. Give {' or '.join(map(str, steps))}.")
    step = step or steps[-1]
    return replace(read_tree(store / f"checkpoints/{step}/weights/", label), step=step)


def read_tree(store: ts.KvStore, label: str) -> TensorSet:
    """Opens a tree, naming each tensor by its keys joined with dots. `label` is the folder as the user knows it."""
    try:
        return TensorSet("orbax", _open_arrays(store, label))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(label, error) from error


def _damaged(label: str, cause: Exception | str) -> InputError:
    reason = tensorstore_message(cause)[:300]
    return InputError(f"{label} is a half-written or damaged Orbax checkpoint ({reason}). Save or copy it again.")


def _json(store: ts.KvStore, key: str, label: str) -> Any:
    result = store.read(key).result()
    if result.state == "missing":
        return None
    limits.require_within(limits.HEADER_BYTES, len(result.value), "bytes", f"{label}/{key}")
    return json.loads(result.value)


def _open_arrays(store: ts.KvStore, label: str) -> dict[str, LazyTensor]:
    record = _json(store, "_CHECKPOINT_METADATA", label)
    if ".orbax-checkpoint-tmp" in label or (record and not record.get("commit_timestamp_nsecs")):
        raise _damaged(label, "it was never committed")
    # Orbax's v1 API puts the tree in a subfolder.
    for folder in ("", "state/", "pytree/"):
        if metadata := _json(store, folder + METADATA, label):
            store = store / folder
            break
    else:
        if _json(store, f"weights/{METADATA}", label):
            raise InputError(f"{label} is one step of a run, without the run's other files. Give the run's folder.")
        raise _damaged(label, f"it has no {METADATA}")
    if metadata.get("use_ocdbt", True):
        store = ts.KvStore.open(
            {"driver": "ocdbt", "base": store.spec(), "cache_pool": {"total_bytes_limit": 1 << 25}}
        ).result()
    leaves = [leaf for leaf in metadata["tree_metadata"].values() if not leaf["value_metadata"].get("skip_deserialize")]
    limits.require_within(limits.TENSORS, len(leaves), "tensors", label)
    names = [".".join(str(key["key"]) for key in leaf["key_metadata"]) for leaf in leaves]
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        # Older writers leave out chunks of zeros. Where every chunk was stored, an absent one has been lost.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value", False),
    }
    opening = {name: ts.open(spec, kvstore=store / f"{name}/", read=True) for name in names}
    bands = _Bands(label)
    return {name: bands.lazy(name, future.result()) for name, future in opening.items()}


class _Band(NamedTuple):
    name: str
    start: int
    values: np.ndarray

    @property
    def stop(self) -> int:
        return self.start + len(self.values)


class _Bands:
    """Reads rows through the band of whole chunks that holds them, since a chunk can only be decoded whole."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._kept: _Band | None = None

    def lazy(self, name: str, array: ts.TensorStore) -> LazyTensor:
        def read_rows(start: int, stop: int) -> np.ndarray:
            try:
                return self._read(name, array, start, stop) if array.rank else array.read().result()
            except ValueError as error:
                raise _damaged(self._label, error) from error

        return LazyTensor(array.shape, array.dtype.numpy_dtype, self._label, read_rows)

    def _read(self, name: str, array: Any, start: int, stop: int) -> np.ndarray:
        band = self._kept
        self._kept = None
        if not (band and band.name == name and band.start <= start and stop <= band.stop):
            band = None  # Frees the last band before the next is read.
            rows = array.shape[0]
            chunk_rows = array.chunk_layout.read_chunk.shape[0]
            chunk_end = stop + -stop % chunk_rows
            most_rows = _LARGEST_BAND_BYTES * rows // (array.size * array.dtype.numpy_dtype.itemsize)
            end = max(stop, min(chunk_end, start + most_rows, rows))
            band = _Band(name, start, array[start:end].read().result())
        if stop < band.stop:
            self._kept = band
        return band.values[start - band.start : stop - band.start]
