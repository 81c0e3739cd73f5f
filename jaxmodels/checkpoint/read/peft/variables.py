"""Turns an adapter's tensors into whole variables of the model, whose values are worked out as they are read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.checkpoint.read.peft.contents import Factors, Whole
from jaxmodels.checkpoint.read.variables import FLOAT32, StoredVariable, VariableSource
from jaxmodels.formats.tensor import LazyTensor, Shape
from jaxmodels.layers.specs import LORA_A, LORA_B, LORA_MASK, LORA_SCALING


class _Placement(NamedTuple):
    """Where one of transformers' modules has its factors within an `Einsum`'s adapter."""

    factors: Factors
    layer: Shape
    ranks: slice
    half: Shape

    def block_of(self, values: np.ndarray) -> np.ndarray:
        """Returns a view of this module's share of B or of the mask."""
        index: Any = (*self.layer, self.ranks, *self.half)
        return values[index]


def lora_variables(group: Sequence[Factors]) -> dict[str, LazyTensor]:
    """Joins the adapters of one `Einsum`'s layers and fused halves into its variables.

    Fused halves take their ranks one after another, and B is zero where a rank meets the other half. A layer that
    needs fewer ranks than another is padded with zeros. The mask keeps those zeros through any training.
    """
    link = group[0].link
    stack = link.shape[: link.stacks]
    fused = link.shape[link.stacks : len(link.index)]
    output_axes, input_axes = link.layout.groups[:2]
    outputs = tuple(link.piece_shape[axis] for axis in output_axes)
    inputs = tuple(link.piece_shape[axis] for axis in input_axes)
    ranks_used = np.zeros(stack, int)
    scalings = np.zeros(stack, FLOAT32)
    placements = []
    for factors in sorted(group, key=lambda factors: factors.link.index):
        layer = factors.link.index[: link.stacks]
        half = factors.link.index[link.stacks :]
        ranks = slice(ranks_used[layer], ranks_used[layer] + factors.rank)
        placements.append(_Placement(factors, layer, ranks, half))
        ranks_used[layer] += factors.rank
        scalings[layer] = scalings[layer] or factors.scaling
    rank = int(ranks_used.max())
    a_shape = (*stack, *inputs, rank)
    b_shape = (*stack, rank, *fused, *outputs)
    mask = np.zeros((*stack, rank, *fused) + (1,) * len(outputs), FLOAT32)
    for placement in placements:
        placement.block_of(mask)[:] = 1

    def make_a() -> np.ndarray:
        a = np.zeros(a_shape, FLOAT32)
        for placement in placements:
            a[placement.layer][..., placement.ranks] = _matrix(placement.factors.a).T.reshape(*inputs, -1)
        return a

    def make_b() -> np.ndarray:
        b = np.zeros(b_shape, FLOAT32)
        for placement in placements:
            # Both halves have the layer's one scaling, so B makes up any difference.
            scale = placement.factors.scaling / (scalings[placement.layer] or 1)
            placement.block_of(b)[:] = _matrix(placement.factors.b).T.reshape(-1, *outputs) * scale
        return b

    module = link.variable.rpartition(".")[0]
    file = group[0].a.file
    variables = {
        f"{module}.{LORA_A}": _made_on_demand(a_shape, file, make_a),
        f"{module}.{LORA_B}": _made_on_demand(b_shape, file, make_b),
        f"{module}.{LORA_SCALING}": _made_on_demand(stack, file, scalings.copy),
    }
    if not mask.all():
        variables[f"{module}.{LORA_MASK}"] = _made_on_demand(mask.shape, file, mask.copy)
    return variables


def changed_variable(base: VariableSource | None, wholes: Sequence[Whole], merged: Sequence[Factors]) -> LazyTensor:
    """Returns the variable with these tensors in place of the base's, and these factors merged into it.

    There is no `base` if the tensors cover all of the variable.
    """
    saved_tensors = {whole.link.name: whole.tensor for whole in wholes}
    saved = StoredVariable([whole.link for whole in wholes], saved_tensors)
    updates = {factors.link.name: _weight_update(factors) for factors in merged}
    changes = StoredVariable([factors.link for factors in merged], updates)
    shape = saved.shape if wholes else changes.shape
    dtype = FLOAT32 if base or merged else saved.dtype

    def read_rows(start: int, stop: int) -> np.ndarray:
        region = (slice(start, stop),) if shape else ()
        values = (base or saved).read(dtype, region)
        if base and wholes:
            replacing = saved.read(dtype, region)
            for whole in wholes:
                row, *rest = whole.link.index
                if start <= row < stop:
                    values[row - start, *rest] = replacing[row - start, *rest]
        return values + changes.read(dtype, region) if merged else values

    return LazyTensor(shape, dtype, wholes[0].tensor.file if wholes else merged[0].a.file, read_rows)


def _weight_update(factors: Factors) -> LazyTensor:
    def read_rows(start: int, stop: int) -> np.ndarray:
        a = _matrix(factors.a)
        b = _matrix(factors.b)
        return factors.scaling * (a.T[start:stop] @ b.T if factors.of_embedding else b[start:stop] @ a)

    return LazyTensor(factors.link.stored_shape, FLOAT32, factors.a.file, read_rows)


def _matrix(tensor: LazyTensor) -> np.ndarray:
    return tensor.read().astype(FLOAT32).reshape(tensor.shape[0], -1)


def _made_on_demand(shape: Shape, file: str, make: Callable[[], np.ndarray]) -> LazyTensor:
    return LazyTensor(shape, FLOAT32, file, lambda start, stop: np.atleast_1d(make())[start:stop])
