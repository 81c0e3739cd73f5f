"""Turns an adapter's tensors into whole variables of the model, whose values are worked out as they are read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.peft.contents import Factors, Whole
from jaxmodels.checkpoint.read.variables import FLOAT32, StoredVariable, VariableSource
from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.specs import LORA_MASK, LORA_NAMES


def lora_variables(group: Sequence[Factors]) -> dict[str, LazyTensor]:
    """Joins the adapters of one `Einsum`'s layers and fused halves into its variables.

    Fused halves take their ranks one after another, and B is zero where a rank meets the other half. A layer that
    needs fewer ranks than another is padded with zeros. The mask keeps those zeros through any training.
    """
    link = group[0].link
    stack = link.shape[: link.stacks]
    fused = link.shape[link.stacks : len(link.index)]
    outputs, inputs = (tuple(link.piece_shape[axis] for axis in axes) for axes in link.layout.groups[:2])
    used = np.zeros(stack, int)
    gains = np.zeros(stack, FLOAT32)
    places = []
    for each in sorted(group, key=lambda each: each.link.index):
        layer = each.link.index[: link.stacks]
        half = each.link.index[link.stacks :]
        places.append((each, layer, slice(used[layer], used[layer] + each.rank), half))
        used[layer] += each.rank
        gains[layer] = gains[layer] or each.gain
    rank = int(used.max())
    mask = np.zeros((*stack, rank, *fused, *[1] * len(outputs)), FLOAT32)
    for _, layer, ranks, half in places:
        _block(mask, layer, ranks, half)[:] = 1

    def fill_a(values: np.ndarray) -> None:
        for each, layer, ranks, _ in places:
            values[layer][..., ranks] = _matrix(each.a).T.reshape(*inputs, -1)

    def fill_b(values: np.ndarray) -> None:
        for each, layer, ranks, half in places:
            # Both halves have the layer's one gain, so B makes up any difference.
            scale = each.gain / (gains[layer] or 1)
            _block(values, layer, ranks, half)[:] = _matrix(each.b).T.reshape(-1, *outputs) * scale

    shapes = (*stack, *inputs, rank), (*stack, rank, *fused, *outputs), stack
    fills: list[Callable[[np.ndarray], None]] = [fill_a, fill_b, partial(np.copyto, src=gains)]
    module = link.variable.rpartition(".")[0]
    file = group[0].a.file
    pieces = [*zip(LORA_NAMES, shapes, fills, strict=True)]
    if not mask.all():
        pieces.append((LORA_MASK, mask.shape, partial(np.copyto, src=mask)))
    return {f"{module}.{name}": _filled(shape, file, fill) for name, shape, fill in pieces}


def changed_variable(base: VariableSource | None, wholes: Sequence[Whole], merged: Sequence[Factors]) -> LazyTensor:
    """Returns the variable with these tensors in place of the base's, and these factors merged into it.

    There is no `base` if the tensors cover all of the variable.
    """
    saved = StoredVariable([each.link for each in wholes], {each.link.name: each.tensor for each in wholes})
    changes = StoredVariable([each.link for each in merged], {each.link.name: _product(each) for each in merged})
    shape = (saved if wholes else changes).shape
    dtype = FLOAT32 if base or merged else saved.dtype

    def read_rows(start: int, stop: int) -> np.ndarray:
        region = (slice(start, stop),) if shape else ()
        values = (base or saved).read(dtype, region)
        if base and wholes:
            replacing = saved.read(dtype, region)
            for row, *rest in (each.link.index for each in wholes):
                if start <= row < stop:
                    values[row - start, *rest] = replacing[row - start, *rest]
        return values + changes.read(dtype, region) if merged else values

    return LazyTensor(shape, dtype, wholes[0].tensor.file if wholes else merged[0].a.file, read_rows)


def _product(factors: Factors) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        a = _matrix(factors.a)
        b = _matrix(factors.b)
        return factors.gain * (a.T[start:stop] @ b.T if factors.of_embedding else b[start:stop] @ a)

    return LazyTensor(factors.link.stored_shape, FLOAT32, factors.a.file, read_rows)


def _block(values: np.ndarray, layer: Shape, ranks: slice, half: Shape) -> np.ndarray:
    index: Any = (*layer, ranks, *half)
    return values[index]


def _matrix(tensor: LazyTensor) -> np.ndarray:
    return tensor.read().astype(FLOAT32).reshape(tensor.shape[0], -1)


def _filled(shape: Shape, file: str, fill: Callable[[np.ndarray], None]) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        fill(values := np.zeros(shape, FLOAT32))
        return np.atleast_1d(values)[start:stop]

    return LazyTensor(shape, FLOAT32, file, read_rows)
