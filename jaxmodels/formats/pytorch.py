"""What `torch.save` writes: a pickle and the raw storages. Nothing that the pickle names is ever run."""

import collections
import math
import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor, Shape, TensorSet

_STORAGES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}
# Training checkpoints keep these beside the weights, among their options.
_SKIPPED = {f"torch.{dtype}" for dtype in _STORAGES.values()} | {
    "torch.Size",
    "torch.device",
    "builtins.set",
    "builtins.frozenset",
    "__builtin__.set",
    "__builtin__.frozenset",
}
_PLACES_OF_WEIGHTS = (("trainer", "unitok"), ("state_dict",), ("model",), ())
_ZIP = b"PK\x03\x04"
_UNZIPPED = b"\x80\x02\x8a\x0a"

_Extents = dict[str, range]
"""The bytes of the file that hold each storage, by its key."""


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

    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file, encoding="utf-8")  # For the strings of Python 2.
        self.path = path
        self.dtypes: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return collections.OrderedDict
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                return lambda *arguments: _Tensor(*arguments[:4])
            case "torch._utils._rebuild_parameter":
                return lambda tensor, *_: tensor
            case qualified_name if qualified_name in _SKIPPED:
                return lambda *_: None
            case _ if module == "torch" and name.removesuffix("Storage") in _STORAGES:
                return _STORAGES[name.removesuffix("Storage")]
        raise InputError(
            f"{self.path} names {module}.{name}, which is not a plain tensor or container. Nothing in it was run. "
            "If you trust the file, load it in PyTorch and save its state dict as safetensors."
        )

    def persistent_load(self, reference: Any) -> _Storage:
        _, dtype, key, _, _, *view = reference
        if any(view) or dtype not in _STORAGES.values():
            raise ValueError(f"storage {key} is not a plain array")
        self.dtypes[key] = dtype
        return _Storage(key, dtype)


def recognises(head: bytes) -> bool:
    return head.startswith((_ZIP, _UNZIPPED))


def read_file(path: Path) -> TensorSet:
    try:
        with path.open("rb") as file:
            is_zip = file.read(len(_ZIP)) == _ZIP
            saved, extents = _read_zip(file, path) if is_zip else _read_unzipped(file, path)
        weights = _weights(saved)
        limits.require_within(limits.TENSORS, len(weights), "tensors", path)
        return TensorSet("pytorch", {name: _lazy(path, extents, tensor) for name, tensor in weights.items()})
    except InputError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way.
        raise InputError(
            f"{path} is damaged, or is no checkpoint of PyTorch's ({type(error).__name__}: {error}). "
            "Download or copy it again."
        ) from error


def _read_zip(file: BinaryIO, path: Path) -> tuple[Any, _Extents]:
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        limits.require_within(limits.HEADER_BYTES, entries["data.pkl"].file_size, "bytes of header", path)
        with archive.open(entries["data.pkl"]) as header:
            unpickler = _Unpickler(header, path)
            saved = unpickler.load()
    extents = {}
    for key in unpickler.dtypes:
        entry = entries[f"data/{key}"]
        if entry.compress_type == zipfile.ZIP_STORED:
            # The entry's local header has 30 bytes, which end with the lengths of the two fields that follow it.
            file.seek(entry.header_offset + 26)
            name_length, padding_length = struct.unpack("<HH", file.read(4))
            start = entry.header_offset + 30 + name_length + padding_length
            extents[key] = range(start, start + entry.file_size)
    return saved, extents


def _read_unzipped(file: BinaryIO, path: Path) -> tuple[Any, _Extents]:
    """Reads the format before PyTorch 1.6: five pickles, and then each storage after its count of values."""
    with mmap.mmap(file.fileno(), min(path.stat().st_size, limits.HEADER_BYTES), access=mmap.ACCESS_READ) as header:
        for _ in range(3):  # A magic number, the format's version and a description of the machine.
            _Unpickler(header, path).load()
        unpickler = _Unpickler(header, path)
        saved = unpickler.load()
        keys = _Unpickler(header, path).load()
        end = header.tell()
    extents = {}
    for key in keys:
        file.seek(end)
        (count,) = struct.unpack("<Q", file.read(8))
        start = end + 8
        end = start + count * np.dtype(unpickler.dtypes[key]).itemsize
        extents[key] = range(start, end)
    return saved, extents


def _weights(saved: Any) -> dict[str, _Tensor]:
    for keys in _PLACES_OF_WEIGHTS:
        node = saved
        for key in keys:
            node = node.get(key) if isinstance(node, dict) else None
        if node and isinstance(node, dict) and all(isinstance(value, _Tensor) for value in node.values()):
            return {str(name): tensor for name, tensor in node.items()}
    raise ValueError("it holds no state dict")


def _lazy(path: Path, extents: _Extents, tensor: _Tensor) -> LazyTensor:
    extent = extents.get(tensor.storage.key, range(0))
    dtype = np.dtype(tensor.storage.dtype)
    shape = tuple(map(int, tensor.shape or (1,)))
    strides = tuple(map(int, tensor.strides or (1,)))
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    start = extent.start + tensor.offset * dtype.itemsize
    is_negative = min(tensor.offset, *strides, *(size - 1 for size in shape)) < 0
    if is_negative or start + span * dtype.itemsize > min(extent.stop, path.stat().st_size):
        raise ValueError(f"a tensor does not lie within storage {tensor.storage.key}")

    def read_rows(first: int, stop: int) -> np.ndarray:
        values = np.memmap(path, dtype, "r", start, (span,))
        whole = np.ndarray(shape, dtype, values, strides=[stride * dtype.itemsize for stride in strides])
        return whole[first:stop].reshape(-1, math.prod(shape[1:]))

    return LazyTensor(shape if tensor.shape else (), dtype, str(path), read_rows)
