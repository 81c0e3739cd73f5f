"""What every format gives: named tensors whose values are read only on demand."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from jaxmodels.errors import InputError

Shape = tuple[int, ...]
RowReader = Callable[[int, int], np.ndarray]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
# This bounds the memory that reading takes beside the result. One of Gemma's embedding matrices is half of the model.
VALUES_PER_READ = 1 << 23
_NEAR_ROWS = 1024


def row_blocks(rows: range, shape: Shape, multiple: int = 1) -> list[slice]:
    """Splits rows of an array of this shape into blocks that are small enough to read at once."""
    step = max(VALUES_PER_READ // math.prod(shape[1:]) // multiple, 1) * multiple
    return [slice(start, min(start + step, rows.stop)) for start in rows[::step]]


def is_float(dtype: np.dtype) -> bool:
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == BFLOAT16


def compute_dtype(dtype: Any) -> np.dtype:
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in ("float32", "bfloat16"):
        reason = " (the towers' activations overflow it)" if name == "float16" else ""
        raise InputError(f"Cannot compute in {name}{reason}. Use bfloat16 or float32.")
    return np.dtype(name)


@dataclass(frozen=True)
class LazyTensor:
    shape: Shape
    dtype: np.dtype
    file: str
    read_rows: RowReader
    """Reads a range of the leading axis. A scalar counts as one row."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> np.ndarray:
        return np.ascontiguousarray(self.read_flat(0, self.size)).reshape(self.shape)

    def read_flat(self, start: int, stop: int) -> np.ndarray:
        """Reads a range of the values in row-major order."""
        row_size = math.prod(self.shape[1:])
        first_row = start // row_size
        stop_row = (stop + row_size - 1) // row_size
        skipped = first_row * row_size
        return self.read_rows(first_row, stop_row).reshape(-1)[start - skipped : stop - skipped]

    def reshaped(self, shape: Shape) -> "LazyTensor":
        return FlatTensor.of(shape, self.dtype, self.file, self.read_flat)

    def with_rows(self, rows: np.ndarray) -> "LazyTensor":
        """Returns a tensor of these rows. It is quick if most of them are near their neighbours."""

        def read_rows(start: int, stop: int) -> np.ndarray:
            wanted = rows[start:stop]
            runs = np.split(wanted, np.flatnonzero(abs(np.diff(wanted)) > _NEAR_ROWS) + 1)
            return np.concatenate([self.read_rows(run.min(), run.max() + 1)[run - run.min()] for run in runs])

        return LazyTensor((len(rows), *self.shape[1:]), self.dtype, self.file, read_rows)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> "LazyTensor":
        """Returns a tensor of the same shape, whose values `change` makes from a matrix of some of these rows."""

        def read_rows(start: int, stop: int) -> np.ndarray:
            rows = self.read_rows(start, stop).reshape(stop - start, -1).astype(dtype)
            return change(rows).reshape(stop - start, -1).astype(dtype)

        return LazyTensor(self.shape, dtype, self.file, read_rows)


@dataclass(frozen=True)
class FlatTensor(LazyTensor):
    """A tensor that reads any range of its values without the rest of their rows, which may be megabytes."""

    read_values: RowReader

    @classmethod
    def of(cls, shape: Shape, dtype: np.dtype, file: str, read_values: RowReader) -> "FlatTensor":
        row = math.prod(shape[1:])

        def read_rows(start: int, stop: int) -> np.ndarray:
            return read_values(start * row, stop * row).reshape(-1, row)

        return cls(shape, dtype, file, read_rows, read_values)

    def read_flat(self, start: int, stop: int) -> np.ndarray:
        return self.read_values(start, stop)


class Groups(NamedTuple):
    """Integer levels, whose float value is `level * scale + offset`. Each group has one scale and one offset."""

    levels: LazyTensor
    scale: LazyTensor
    offset: LazyTensor

    @property
    def size(self) -> int:
        """How many levels share a scale and an offset."""
        return self.levels.size // self.scale.size


@dataclass(frozen=True)
class QuantizedTensor(LazyTensor):
    """A tensor that reads as floats, but is stored in fewer bits."""

    groups: Groups | None
    """What the floats are made of, if they have that form."""
    fits_four_bits: bool

    def reshaped(self, shape: Shape) -> LazyTensor:
        groups = None
        if self.groups and shape and shape[-1] % self.groups.size == 0:
            levels, scale, offset = self.groups
            groups_shape = (*shape[:-1], shape[-1] // self.groups.size)
            groups = Groups(levels.reshaped(shape), scale.reshaped(groups_shape), offset.reshaped(groups_shape))
        return self._with(super().reshaped(shape), groups)

    def with_rows(self, rows: np.ndarray) -> LazyTensor:
        groups = None
        if self.groups and len(self.shape) > 1:
            levels, scale, offset = self.groups
            groups = Groups(levels.with_rows(rows), scale.with_rows(rows), offset.with_rows(rows))
        return self._with(super().with_rows(rows), groups)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray], dtype: np.dtype) -> LazyTensor:
        """The groups no longer give these values, so it loads as floats, with a notice."""
        return self._with(super().mapped(change, dtype), None)

    def _with(self, floats: LazyTensor, groups: Groups | None) -> "QuantizedTensor":
        return QuantizedTensor(floats.shape, floats.dtype, self.file, floats.read_rows, groups, self.fits_four_bits)


@dataclass(frozen=True)
class TensorSet:
    format: str
    tensors: dict[str, LazyTensor]
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """What a GGUF file says of the model and its tokenizer."""
    is_expanded: bool = False
    """Whether some of the tensors stand for the quantised ones that the files hold."""
    step: int | None = None
    """The step of the run whose trained weights these are."""


def mapped_rows(path: Path, offset: int, row_length: int, dtype: np.dtype) -> RowReader:
    """Maps each range afresh, so that its pages leave the process's memory when the caller is done with them."""

    def read(start: int, stop: int) -> np.ndarray:
        first_byte = offset + start * row_length * dtype.itemsize
        return np.asarray(np.memmap(path, dtype, "r", first_byte, (stop - start, row_length)))

    return read


def header_only(shape: Shape, dtype: np.dtype, file: str) -> LazyTensor:
    def refuse(start: int, stop: int) -> np.ndarray:
        raise InputError(f"{file} lists tensors but holds no values. Only `inspect` takes it; give the checkpoint.")

    return LazyTensor(shape, dtype, file, refuse)
