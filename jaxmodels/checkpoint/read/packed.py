"""Sources that keep the quantised weights of a GGUF or MLX file packed, with exactly the values that it holds."""

import math

import numpy as np

from jaxmodels.checkpoint.read.variables import FLOAT32, StoredVariable, VariableSource
from jaxmodels.formats.tensor import FlatTensor, Groups, LazyTensor, QuantizedTensor
from jaxmodels.layers.projection.weight_types import GROUP_SIZE, GroupedInt8Weight, GroupedWeight, Int4Weight
from jaxmodels.models.tables.links import Link

# In smaller groups, the scales and offsets would take all the memory that the levels save.
_SMALLEST_GROUP = 16


def packed_weight(floats: VariableSource, axis: int) -> GroupedWeight | None:
    """Returns a weight of sources for a variable, if all its tensors are quantised in groups along this axis.

    The tensors may be of different types, such as a key and a value projection. They then take one that holds both.
    """
    if not isinstance(floats, StoredVariable):
        return None
    axis = axis % len(floats.shape)
    groups = dict[str, Groups]()
    four_bits = True
    for link in floats.links:
        tensor = floats.tensors.get(link.name)
        if not (isinstance(tensor, QuantizedTensor) and tensor.groups and _is_stored_along(link, axis)):
            return None
        groups[link.name] = tensor.groups
        four_bits = four_bits and tensor.fits_four_bits
    size = math.gcd(GROUP_SIZE, floats.shape[axis], *(each.size for each in groups.values()))
    if size < _SMALLEST_GROUP:
        return None

    def source(tensors: dict[str, LazyTensor], shrink: int) -> StoredVariable:
        shape = (*floats.shape[:axis], floats.shape[axis] // shrink, *floats.shape[axis + 1 :])
        return StoredVariable(
            [each.replace(shape=shape, offset=each.offset // shrink) for each in floats.links], tensors
        )

    levels, scales, offsets = (dict(zip(groups, each, strict=True)) for each in zip(*groups.values(), strict=True))
    ranges = [source(_regrouped(each, groups, size), size) for each in (scales, offsets)]
    if four_bits and size == GROUP_SIZE:
        return Int4Weight(source({name: _two_to_a_byte(each) for name, each in levels.items()}, 2), *ranges)
    return GroupedInt8Weight(source(levels, 1), *ranges)


def _is_stored_along(link: Link, axis: int) -> bool:
    return len(link.index) + link.layout.order[-1] == axis and not (link.shift or link.limit)


def _regrouped(tensors: dict[str, LazyTensor], groups: dict[str, Groups], size: int) -> dict[str, LazyTensor]:
    """Gives scales or offsets one dtype, and an entry for each group of `size`, which may be smaller than theirs."""
    dtypes = {each.dtype for each in tensors.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32

    def repeated(tensor: LazyTensor, times: int) -> LazyTensor:
        def read_rows(start: int, stop: int) -> np.ndarray:
            return tensor.read_rows(start, stop).astype(dtype).repeat(times, axis=-1)

        return LazyTensor((*tensor.shape[:-1], tensor.shape[-1] * times), dtype, tensor.file, read_rows)

    return {name: repeated(each, groups[name].size // size) for name, each in tensors.items()}


def _two_to_a_byte(levels: LazyTensor) -> LazyTensor:
    def read_values(start: int, stop: int) -> np.ndarray:
        return Int4Weight.pack(levels.read_flat(2 * start, 2 * stop), 0)

    return FlatTensor.of((*levels.shape[:-1], levels.shape[-1] // 2), np.dtype(np.uint8), levels.file, read_values)
