"""GGUF, as llama.cpp and Ollama write it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import BFLOAT16, LazyTensor, TensorSet, mapped_rows

if TYPE_CHECKING:
    from gguf import ReaderTensor

_PLAIN = {"F32": np.dtype(np.float32), "F16": np.dtype(np.float16), "BF16": BFLOAT16}


def recognises(head: bytes) -> bool:
    return head.startswith(b"GGUF")


def read_file(path: Path) -> TensorSet:
    from gguf import GGUFReader  # Slow to import, and most checkpoints are not GGUF.

    try:
        entries = GGUFReader(path).tensors
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error
    return TensorSet("gguf", {entry.name: _lazy(path, entry) for entry in entries})


def _lazy(path: Path, entry: "ReaderTensor") -> LazyTensor:
    from gguf.quants import dequantize

    shape = tuple(int(size) for size in reversed(entry.shape))
    kind, offset = entry.tensor_type, int(entry.data_offset)
    if dtype := _PLAIN.get(kind.name):
        return LazyTensor(shape, dtype, str(path), mapped_rows(path, offset, entry.n_elements // shape[0], dtype))
    # Quantised blocks run along the last axis, so a vector can only be decoded whole.
    rows = shape[0] if len(shape) > 1 else 1
    read_blocks = mapped_rows(path, offset, entry.n_bytes // rows, np.dtype(np.uint8))

    def read(start: int, stop: int) -> np.ndarray:
        try:
            if len(shape) > 1:
                return dequantize(read_blocks(start, stop), kind)
            return dequantize(read_blocks(0, 1), kind)[0, start:stop]
        except NotImplementedError as error:
            raise InputError(f"{path}: tensor {entry.name} is {kind.name}. Use an F16 or Q8_0 file.") from error

    return LazyTensor(shape, np.dtype(np.float32), str(path), read)
