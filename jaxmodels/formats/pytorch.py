"""What `torch.save` writes: a zip of one pickle and the raw storages. Nothing that the pickle names is ever run."""

import collections
import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor, Shape, TensorSet

_STORAGES = {
    **{"Float": "float32", "Double": "float64", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"},
}
# Training checkpoints keep these beside the weights, among their options.
_SKIPPED = {
    *(f"torch.{name}" for name in (*_STORAGES.values(), "Size", "device")),
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "frozenset")),
}
_PLACES_OF_WEIGHTS = (("trainer", "unitok"), ("state_dict",), ("model",), ())


class _Storage(NamedTuple):
    key: str
    dtype: str


class _Tensor(NamedTuple):
    storage: _Storage
    offset: int
    shape: Shape
    strides: Shape


class _Unpickler(pickle.Unpickler):
    """Answers each name with a stand-in of its own, so that a pickle can import nothing."""

    path: Path

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case whole if whole in _SKIPPED:
                return lambda *_: None
            case _ if module == "torch" and name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
        raise InputError(
            f"{self.path} names {module}.{name}, which is not a plain tensor or container. Nothing in it was run. "
            "If you trust the file, load it in PyTorch and save its state dict as safetensors."
        )

    def persistent_load(self, reference: Any) -> _Storage:
        return _Storage(reference[2], reference[1])


def recognises(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"\x80\x02\x8a\x0a"))


def read_file(path: Path) -> TensorSet:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
            limits.require_within(limits.HEADER_BYTES, entries["data.pkl"].file_size, "bytes of header", path)
            with archive.open(entries["data.pkl"]) as file:
                unpickler = _Unpickler(file)
                unpickler.path = path
                weights = _weights(unpickler.load())
        limits.require_within(limits.TENSORS, len(weights), "tensors", path)
        return TensorSet("pytorch", {name: _lazy(path, entries, tensor) for name, tensor in weights.items()})
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is damaged, or is no checkpoint of PyTorch 1.6 or later ({type(error).__name__}: {error}). "
            "Download or copy it again."
        ) from error


def _weights(saved: Any) -> dict[str, _Tensor]:
    for keys in _PLACES_OF_WEIGHTS:
        found = saved
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        if found and isinstance(found, dict) and all(isinstance(each, _Tensor) for each in found.values()):
            return {str(name): tensor for name, tensor in found.items()}
    raise ValueError("it holds no state dict")


def _lazy(path: Path, entries: dict[str, zipfile.ZipInfo], tensor: _Tensor) -> LazyTensor:
    entry, dtype = entries[f"data/{tensor.storage.key}"], np.dtype(tensor.storage.dtype)
    shape, strides = tuple(map(int, tensor.shape or (1,))), tuple(map(int, tensor.strides or (1,)))
    with path.open("rb") as file:
        file.seek(entry.header_offset + 26)  # The entry's own header ends with its name and a padding field.
        start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (
        entry.compress_type != zipfile.ZIP_STORED
        or tensor.storage.dtype not in _STORAGES.values()
        or min(tensor.offset, *strides, *(size - 1 for size in shape)) < 0
        or (tensor.offset + span) * dtype.itemsize > min(entry.file_size, path.stat().st_size - start)
    ):
        raise ValueError(f"a tensor does not lie within {entry.filename}")

    def read_rows(first: int, stop: int) -> np.ndarray:
        values = np.memmap(path, dtype, "r", start + tensor.offset * dtype.itemsize, (span,))
        whole = np.ndarray(shape, dtype, values, strides=[stride * dtype.itemsize for stride in strides])
        return whole[first:stop].reshape(-1, math.prod(shape[1:]))

    return LazyTensor(shape if tensor.shape else (), dtype, str(path), read_rows)
