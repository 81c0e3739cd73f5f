"""GGUF, as llama.cpp and Ollama write it.

The header is parsed here because the library's reader trusts every count, and needs many seconds for a vocabulary.
"""

import math
import mmap
import re
import statistics
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmodels import limits
from jaxmodels.errors import InputError
from jaxmodels.formats import gguf_blocks
from jaxmodels.formats.tensor import (
    BFLOAT16,
    Groups,
    LazyTensor,
    QuantizedTensor,
    RowReader,
    Shape,
    TensorSet,
    mapped_rows,
    row_blocks,
)

ARCHITECTURE = "general.architecture"
TYPE = "general.type"
TOWERS_ARCHITECTURE = "clip"

_PLAIN = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}
BLOCK_TYPES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
"""The quantised types that the gguf library can make. Each takes the last axis 32 values at a time."""
BLOCK_SIZE = 32
EXPORT_TYPES = ("F16", *BLOCK_TYPES)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9

Quantizer = Callable[[np.ndarray, slice], np.ndarray]
"""Takes some rows of a tensor as floats, and which rows they are. It returns the bytes of their blocks."""


def recognises(head: bytes) -> bool:
    return head.startswith(b"GGUF")


class _TensorInfo(NamedTuple):
    shape: Shape
    type_number: int
    offset: int
    """Where its bytes begin, counted from the start of the file's data."""


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._values = 0
        self.offset = 4

    def take(self, size: int) -> bytes:
        start = self.offset
        self.offset += size
        if self.offset > len(self._data):
            raise ValueError("its header runs past its end")
        limits.require_within(limits.HEADER_BYTES, self.offset, "bytes of header", self._path)
        return self._data[start : self.offset]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self) -> int:
        count = self.number("Q")
        self._values += count
        limits.require_within(limits.HEADER_VALUES, self._values, "values in its header", self._path)
        return count

    def text(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.number(_NUMBERS[kind])
        limits.require_within(limits.NESTING, depth + 1, "levels of nesting", self._path)
        kind = self.number("I")
        count = self.count()
        if kind in _NUMBERS:
            dtype = np.dtype(f"<{_NUMBERS[kind]}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        return [self.value(kind, depth + 1) for _ in range(count)]

    def tensor(self) -> _TensorInfo:
        rank = self.number("I")
        limits.require_within(limits.AXES, rank, "axes in a tensor", self._path)
        sizes = [self.number("Q") for _ in range(rank)]  # GGUF lists the last axis first.
        type_number = self.number("I")
        offset = self.number("Q")
        return _TensorInfo(tuple(reversed(sizes)), type_number, offset)


def read_file(path: Path) -> TensorSet:
    """Reads a file's header. The first file of a series, as `llama-gguf-split` names them, brings the others."""
    first = _read_one(path)
    if series := re.fullmatch(r"(?P<stem>.*-)00001(?P<end>-of-(?P<count>\d{5})\.gguf)", path.name, re.IGNORECASE):
        for number in range(2, int(series["count"]) + 1):
            sibling = path.with_name(f"{series['stem']}{number:05}{series['end']}")
            first.tensors.update(_read_one(sibling).tensors)
    return first


def _read_one(path: Path) -> TensorSet:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Header(path, data)
            size = len(data)
            if not recognises(data[:4]) or header.number("I") not in (2, 3):
                raise ValueError("only little-endian GGUF of versions 2 and 3 is read")
            tensor_count = header.number("Q")
            limits.require_within(limits.TENSORS, tensor_count, "tensors", path)
            metadata = {}
            for _ in range(header.count()):
                key = header.text()
                metadata[key] = header.value(header.number("I"))
            infos = {}
            for _ in range(tensor_count):
                name = header.text()
                infos[name] = header.tensor()
        padding = -header.offset % int(metadata.get("general.alignment", 32))
        data_start = header.offset + padding
        tensors = {
            name: _lazy(path, name, info.shape, info.type_number, data_start + info.offset, size)
            for name, info in infos.items()
        }
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, ArithmeticError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    return TensorSet("gguf", tensors, metadata)


def _lazy(path: Path, name: str, shape: Shape, type_number: int, offset: int, file_size: int) -> LazyTensor:
    import gguf  # Slow to import, and most checkpoints are not GGUF.

    kind = gguf.GGMLQuantizationType(type_number)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    size = math.prod(shape) // block_values * block_bytes
    if not shape or not size or shape[-1] % block_values or offset + size > file_size:
        raise ValueError(f"tensor {name} does not lie within the file")
    if dtype := _PLAIN.get(kind.name):
        return LazyTensor(shape, dtype, str(path), mapped_rows(path, offset, math.prod(shape[1:]), dtype))
    # Quantised blocks run along the last axis, so a vector can only be decoded whole.
    rows = shape[0] if len(shape) > 1 else 1
    read_blocks = mapped_rows(path, offset, size // rows, np.dtype(np.uint8))

    def read(start: int, stop: int) -> np.ndarray:
        try:
            if len(shape) > 1:
                return gguf.dequantize(read_blocks(start, stop), kind)
            return gguf.dequantize(read_blocks(0, 1), kind)[0, start:stop]
        except NotImplementedError as error:
            raise InputError(f"{path}: tensor {name} is {kind.name}. Use an F16, Q8_0 or Q4_K_M file.") from error

    block_type = gguf_blocks.DECODERS.get(kind.name)
    groups = None
    if block_type and len(shape) > 1:
        blocks = mapped_rows(path, offset, math.prod(shape[1:]) // block_values, block_type.fields)
        blank = np.zeros(1, block_type.fields)
        blocks_shape = (*shape[:-1], shape[-1] // block_values)
        groups = Groups(
            _decoded(block_type.levels, blank, blocks, blocks_shape, path),
            _decoded(block_type.scale, blank, blocks, blocks_shape, path),
            _decoded(block_type.offset, blank, blocks, blocks_shape, path),
        )
    return QuantizedTensor(shape, np.dtype(np.float32), str(path), read, groups, kind.name in gguf_blocks.FOUR_BIT)


def _decoded(decode: gguf_blocks.Decoder, blank: np.ndarray, blocks: RowReader, shape: Shape, path: Path) -> LazyTensor:
    """Returns a tensor of what `decode` takes out of blocks of this shape. A `blank` block shows how much that is."""
    sample = decode(blank)

    def read_rows(start: int, stop: int) -> np.ndarray:
        return decode(blocks(start, stop).ravel()).reshape(stop - start, -1)

    return LazyTensor((*shape[:-1], shape[-1] * sample.size), sample.dtype, str(path), read_rows)


def write_file(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, LazyTensor],
    block_types: Mapping[str, str] | None = None,
    quantizers: Mapping[str, Quantizer] | None = None,
) -> None:
    """Writes float tensors, holding one in memory at a time.

    `block_types` has the type of each to quantise, by plain rounding unless it has one of the `quantizers`.
    """
    import gguf

    names = {dtype: name for name, dtype in _PLAIN.items()}
    types = {name: names[tensor.dtype] for name, tensor in tensors.items()} | dict(block_types or {})
    writer = gguf.GGUFWriter(path, metadata[ARCHITECTURE])
    value_types = gguf.GGUFValueType
    if block_types:
        main_type = statistics.mode(block_types.values())
    else:
        largest = max(tensors, key=lambda name: tensors[name].size)
        main_type = types[largest]
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if main_type == "F32" else f"MOSTLY_{main_type}"])
    if block_types:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        if key != ARCHITECTURE:
            writer.add_key_value(key, value, value_types.UINT32 if type(value) is int else value_types.get_type(value))
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[types[name]]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.size // block_values * block_bytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in tensors.items():
            if types[name] in _PLAIN:
                writer.write_tensor_data(tensor.read())
            else:
                writer.write_tensor_data(_quantized(tensor, types[name], (quantizers or {}).get(name)))
    finally:
        writer.close()


def _quantized(tensor: LazyTensor, block_type: str, quantizer: Quantizer | None) -> np.ndarray:
    pieces = []
    for rows in row_blocks(range(tensor.shape[0]), tensor.shape):
        floats = tensor.read_rows(rows.start, rows.stop).astype(np.float32)
        encoded = quantizer(floats, rows) if quantizer else gguf_blocks.quantize(floats, block_type)
        pieces.append(encoded.ravel())
    return np.concatenate(pieces)
