"""Sources that keep the quantised weights of a GGUF or MLX file grouped, with exactly the values that it holds."""

import math

import numpy as np

from jaxmodels.checkpoint.read.variables import FLOAT32, StoredVariable, VariableSource
from jaxmodels.formats.tensor import FlatTensor, Groups, LazyTensor, QuantizedTensor
from jaxmodels.layers.projection.weight_types import GROUP_SIZE, GroupedInt8Weight, GroupedWeight, Int4Weight
from jaxmodels.models.tables.links import Link

# In smaller groups, the scales and offsets would take all the memory that the levels save.
_SMALLEST_GROUP = 16


def grouped_weight(floats: VariableSource, axis: int) -> GroupedWeight | None:
    """Returns a weight of sources for a variable, if all its tensors are quantised in groups along this axis.

    The tensors may be of different types, such as a key and a value projection. They then take one that holds both.
    """
    if not isinstance(floats, StoredVariable):
        return None
    axis = axis % len(floats.shape)
    groups: dict[str, Groups] = {}
    four_bits = True
    for link in floats.links:
        tensor = floats.tensors.get(link.name)
        if not (isinstance(tensor, QuantizedTensor) and tensor.groups and _is_stored_along(link, axis)):
            return None
        groups[link.name] = tensor.groups
        four_bits = four_bits and tensor.fits_four_bits
    group_size = math.gcd(GROUP_SIZE, floats.shape[axis], *(group.size for group in groups.values()))
    if group_size < _SMALLEST_GROUP:
        return None

    def source(tensors: dict[str, LazyTensor], shrink: int) -> StoredVariable:
        shape = (*floats.shape[:axis], floats.shape[axis] // shrink, *floats.shape[axis + 1 :])
        links = [link.replace(shape=shape, offset=link.offset // shrink) for link in floats.links]
        return StoredVariable(links, tensors)

    levels = {name: group.levels for name, group in groups.items()}
    scales = {name: group.scale for name, group in groups.items()}
    offsets = {name: group.offset for name, group in groups.items()}
    scale_source = source(_regrouped(scales, groups, group_size), group_size)
    offset_source = source(_regrouped(offsets, groups, group_size), group_size)
    if four_bits and group_size == GROUP_SIZE:
        nibbles = {name: _two_to_a_byte(tensor) for name, tensor in levels.items()}
        return Int4Weight(source(nibbles, 2), scale_source, offset_source)
    return GroupedInt8Weight(source(levels, 1), scale_source, offset_source)


def _is_stored_along(link: Link, axis: int) -> bool:
    return len(link.index) + link.layout.order[-1] == axis and not (link.shift or link.limit)


def _regrouped(tensors: dict[str, LazyTensor], groups: dict[str, Groups], size: int) -> dict[str, LazyTensor]:
    """Gives scales or offsets one dtype, and an entry for each group of `size`, which may be smaller than theirs."""
    dtypes = {tensor.dtype for tensor in tensors.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32

    def repeated(tensor: LazyTensor, times: int) -> LazyTensor:
        def read_rows(start: int, stop: int) -> np.ndarray:
            return tensor.read_rows(start, stop).astype(dtype).repeat(times, axis=-1)

        return LazyTensor((*tensor.shape[:-1], tensor.shape[-1] * times), dtype, tensor.file, read_rows)

    return {name: repeated(tensor, groups[name].size // size) for name, tensor in tensors.items()}


def _two_to_a_byte(levels: LazyTensor) -> LazyTensor:
    def read_values(start: int, stop: int) -> np.ndarray:
        return Int4Weight.pack(levels.read_flat(2 * start, 2 * stop), 0)

    return FlatTensor.of((*levels.shape[:-1], levels.shape[-1] // 2), np.dtype(np.uint8), levels.file, read_values)
