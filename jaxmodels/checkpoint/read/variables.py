"""Assembles any region of a model's variable from the stored tensors that hold it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxmodels.checkpoint.read.rounding import is_narrow, rounded
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import LazyTensor, Shape, is_float, row_blocks
from jaxmodels.models.tables.links import Link

Region = tuple[slice, ...]
FLOAT32 = np.dtype(np.float32)

# JAX on a CPU adopts a buffer with this alignment, and copies any other.
_ALIGNMENT = 64


class VariableSource(Protocol):
    """Where a variable's values come from."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        """Reads a region of the variable. Axes that `region` leaves out are read whole."""


class ArraySource:
    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        return np.asarray(self._array[region], dtype)


@dataclass(frozen=True)
class StoredVariable:
    links: list[Link]
    tensors: Mapping[str, LazyTensor]
    is_finely_tuned: bool = False
    """Whether it holds changes that rounding to the nearest bfloat16 would undo."""

    @property
    def shape(self) -> Shape:
        return self.links[0].shape

    @property
    def dtype(self) -> np.dtype:
        stored = {self.tensors[link.name].dtype for link in self.links if link.name in self.tensors}
        return stored.pop() if len(stored) == 1 else FLOAT32

    def read(self, dtype: np.dtype, region: Region = ()) -> np.ndarray:
        spans = spans_of(self.shape, region)
        if self.is_finely_tuned and is_narrow(dtype) and spans:
            return self._read_rounded_stochastically(dtype, region)
        result = aligned_zeros(tuple(map(len, spans)), dtype)
        if self.links[0].default:
            result[...] = np.broadcast_to(self.links[0].default, self.shape)[region]
        first_links: dict[Shape, Link] = {}
        for link in self.links:
            leading = list(zip(link.index, spans, strict=False))
            if link.name not in self.tensors or not all(row in span for row, span in leading):
                continue
            place: Any = (*(span.index(row) for row, span in leading), ...)
            # Two links may fill one piece, as the clip ranges of fused projections do. Their tensors must then agree.
            first_link = first_links.setdefault(link.index, link)
            earlier = None if first_link is link else result[place].copy()
            _fill(result[place], link, self.tensors[link.name], spans[len(leading) :])
            if earlier is not None and not np.array_equal(earlier, result[place], equal_nan=True):
                raise InputError(
                    f"{self.tensors[link.name].file}: {first_link.name} and {link.name} differ, but their projections "
                    "are one tensor with one range. Set both to the same value."
                )
        return result

    def _read_rounded_stochastically(self, dtype: np.dtype, region: Region) -> np.ndarray:
        spans = spans_of(self.shape, region)
        result = aligned_zeros(tuple(map(len, spans)), dtype)
        first_row = spans[0].start
        for rows in row_blocks(spans[0], self.shape):
            block = [range(rows.start, rows.stop), *spans[1:]]
            floats = self.read(FLOAT32, (rows, *region[1:]))
            values = rounded(floats, dtype, self.links[0].variable, self.shape, block)
            result[rows.start - first_row : rows.stop - first_row] = values
        return result


def spans_of(shape: Shape, region: Region) -> list[range]:
    return [range(size)[region[axis]] if axis < len(region) else range(size) for axis, size in enumerate(shape)]


def stored_variables(
    links: Iterable[Link], tensors: Mapping[str, LazyTensor], finely_tuned: Collection[str] = ()
) -> dict[str, StoredVariable]:
    grouped = defaultdict(list)
    for link in links:
        grouped[link.variable].append(link)
    return {name: StoredVariable(group, tensors, name in finely_tuned) for name, group in grouped.items()}


def _fill(target: np.ndarray, link: Link, tensor: LazyTensor, spans: list[range]) -> None:
    if is_float(tensor.dtype) != is_float(target.dtype):
        raise InputError(
            f"{tensor.file}: tensor {link.name} is {tensor.dtype}, not {target.dtype}. Use a plain export."
        )
    if not spans:
        target[...] = tensor.read_flat(link.offset, link.offset + 1)[0]
        return
    # With the target's axes in the stored order, a range of its first axis is a contiguous range of the file.
    order = link.layout.order
    target = target.transpose(order)
    rows = spans[order[0]]
    columns = tuple(slice(spans[axis].start, spans[axis].stop) for axis in order[1:])
    row_shape = [link.piece_shape[axis] for axis in order[1:]]
    row_size = math.prod(row_shape)
    for place in row_blocks(range(len(rows)), (len(rows), row_size)):
        block = rows[place]
        values = tensor.read_flat(link.offset + block.start * row_size, link.offset + block.stop * row_size)
        if link.shift:
            values = values.astype(FLOAT32) + link.shift
        target[place] = values.reshape(-1, *row_shape)[:, *columns]
    if link.limit:
        target[...] = target.clip(-link.limit, link.limit)


def aligned_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    buffer = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    return buffer[start : start + size].view(dtype).reshape(shape)
