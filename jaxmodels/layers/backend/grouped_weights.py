"""Matmuls with a weight that is quantised in groups, and is dequantised only for as long as one matmul needs it.

Axes: R rows of tokens, M the weight's matrices, I inputs, O outputs.
"""

import functools
import math
import operator
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend import single_row
from jaxmodels.layers.backend.compiler import by_platform, materialized
from jaxmodels.layers.backend.matmul import FEW_ROWS, contract, input_gradient, project

_BLOCK_VALUES = 1 << 17
# XLA takes memory in the square of a loop's operations to fuse them, which for a whole decoder can be gigabytes.
_MAX_UNROLLED_GROUPS = 12
_MAX_UNROLLED_BYTES = 8


class GroupedArrays(Protocol):
    """What these matmuls need of a weight type: a pytree of three arrays, which stand for `level * scale + offset`."""

    @property
    def values(self) -> Array:
        """The bytes that hold the levels."""

    @property
    def scale(self) -> Array:
        """One entry for each group of inputs."""

    @property
    def offset(self) -> Array:
        """One entry for each group of inputs."""

    def dequantize(self) -> Array: ...

    def levels_in(self, values: Array) -> list[Array]:
        """Unpacks some of the `values`, into one array for each level that a byte holds."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def project_grouped(x: Array, weight: GroupedArrays, input_letters: str, weight_letters: str) -> Array:
    """Projects as `project` does. The weight gets no gradient."""
    batch_shape = x.shape[: -len(input_letters)]
    rows = math.prod(batch_shape)

    def dequantizing_whole(x: Array, weight: GroupedArrays) -> Array:
        w, x = _dequantized(weight, x)
        return project(x, w, input_letters, weight_letters)

    def streaming(x: Array, weight: GroupedArrays) -> Array:
        start = weight_letters.index(input_letters)
        before = weight.values.shape[:start]
        after = weight.values.shape[start + len(input_letters) :]
        matrices = jax.tree.map(lambda array: array.reshape(math.prod(before), -1, math.prod(after)), weight)
        if single_row.suits(rows, weight.values):
            y = _one_row(x.ravel(), matrices)
        else:
            y = _in_blocks(x.reshape(rows, -1), matrices)
        return lax.optimization_barrier(y).reshape(*batch_shape, *before, *after)

    if rows <= FEW_ROWS and single_row.is_large(weight.values):
        return by_platform(x, weight, cpu=streaming, default=dequantizing_whole)
    return dequantizing_whole(x, weight)


def _forward(
    x: Array, weight: GroupedArrays, input_letters: str, weight_letters: str
) -> tuple[Array, tuple[GroupedArrays, Array]]:
    y = project_grouped(x, weight, input_letters, weight_letters)
    like_x = jnp.zeros((), x.dtype)
    return y, (weight, like_x)


def _backward(
    input_letters: str, weight_letters: str, saved: tuple[GroupedArrays, Array], gradient: Array
) -> tuple[Array, None]:
    weight, like_x = saved
    w, gradient = _dequantized(weight, gradient.astype(like_x.dtype))
    return input_gradient(gradient, w, input_letters, weight_letters), None


project_grouped.defvjp(_forward, _backward)


def _dequantized(weight: GroupedArrays, x: Array) -> tuple[Array, Array]:
    """Returns the float weight and `x`. Without the barrier, XLA could dequantise every layer's weight at the start."""
    weight, x = lax.optimization_barrier((weight, x))
    return materialized(weight.dequantize().astype(x.dtype)), x


def _in_blocks(x: Array, weight: GroupedArrays) -> Array:
    """Multiplies x [R, I] by a weight [M, I, O] to give [R, M, O], and dequantises only what a CPU's cache holds.

    For a few rows, writing the whole float weight to memory would take several times as long as the matmul.
    """
    matrices, groups, outputs = weight.scale.shape
    group_size = x.shape[1] // groups
    # A block is some whole rows of the weight if the inputs come last, and otherwise some groups of one matrix.
    if outputs == 1:
        block_matrices = single_row.largest_divisor(matrices, _BLOCK_VALUES // x.shape[1])
        block_groups = groups
    else:
        block_matrices = 1
        block_groups = single_row.largest_divisor(groups, _BLOCK_VALUES // (group_size * outputs))
    grid = (matrices // block_matrices, groups // block_groups)
    blocks = [
        array.reshape(*grid, block_matrices, block_groups, -1, outputs)
        for array in (weight.values, weight.scale, weight.offset)
    ]
    # A run is one SIMD vector's worth of inputs from each of a block's groups.
    runs = x.astype(jnp.float32).reshape(len(x), groups // block_groups, block_groups, -1, single_row.LANES)
    runs = runs.transpose(1, 3, 0, 2, 4)
    runs = lax.optimization_barrier(runs.reshape(*runs.shape[:3], -1))

    def add_block(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        block_runs, values, scale, offset = block
        byte_runs = jnp.unstack(values.reshape(block_matrices, block_groups, -1, single_row.LANES, outputs), axis=2)
        level_runs = (levels for byte_run in byte_runs for levels in weight.levels_in(byte_run))
        for run, levels in zip(block_runs, level_runs, strict=True):
            w = levels.astype(jnp.float32) * scale.astype(jnp.float32) + offset.astype(jnp.float32)
            if outputs == 1:
                total += contract("OI,RI->OR", lax.optimization_barrier(w[..., 0]).reshape(block_matrices, -1), run).T
            else:
                total += contract("RI,IO->RO", run, lax.optimization_barrier(w[0]).reshape(-1, outputs))
        return total, None

    zeros = jnp.zeros((len(x), block_matrices * outputs), jnp.float32)

    def sum_over_inputs(row_of_blocks: list[Array]) -> Array:
        total, _ = lax.scan(add_block, zeros, (runs, *row_of_blocks))
        return total

    return lax.map(sum_over_inputs, blocks).swapaxes(0, 1).reshape(len(x), matrices, -1)


def _one_row(x: Array, weight: GroupedArrays) -> Array:
    """Multiplies x [I] by a weight [M, I, O] to give [M, O], with unrolled multiply-adds as in `single_row`."""
    groups, outputs = weight.scale.shape[1:]
    bytes_per_group = weight.values.shape[1] // groups
    # The axes of x become the group, the level within a byte, and the byte.
    x = lax.optimization_barrier(x.astype(jnp.float32)).reshape(groups, -1, bytes_per_group)
    if outputs > 1:
        return _one_row_outputs_last(x, weight)
    return _one_row_inputs_last(x, weight)[:, None]


def _one_row_outputs_last(x: Array, weight: GroupedArrays) -> Array:
    """A SIMD vector holds neighbouring outputs, and some of a group's bytes are unrolled."""
    matrices, groups, outputs = weight.scale.shape
    pieces = x.shape[-1] // _MAX_UNROLLED_BYTES
    x = x.reshape(groups, -1, pieces, _MAX_UNROLLED_BYTES).transpose(3, 1, 0, 2)
    inputs, input_sums = lax.optimization_barrier((x.reshape(-1, pieces), x.sum(axis=(0, 1))))
    values = weight.values.reshape(matrices, groups, pieces, -1)
    level_inputs = jnp.split(inputs, len(inputs) // groups)
    unscaled = sum(_unrolled_terms(weight, values, level_inputs, _MAX_UNROLLED_BYTES))
    scale = weight.scale.astype(jnp.float32)[:, :, None]
    offset = weight.offset.astype(jnp.float32)[:, :, None]
    sums = lax.optimization_barrier(unscaled * scale + offset * input_sums[..., None]).reshape(matrices, -1, outputs)
    return jnp.einsum("GI,GIO->GO", single_row.summing_ones(sums.shape[:2]), sums)


def _one_row_inputs_last(x: Array, weight: GroupedArrays) -> Array:
    """A SIMD vector holds a group's bytes, and several groups are unrolled. The offsets take a matmul of their own."""
    matrices = len(weight.values)
    unrolled_groups = single_row.largest_divisor(len(x), _MAX_UNROLLED_GROUPS)
    steps = len(x) // unrolled_groups
    level_inputs = jnp.split(x.reshape(steps, -1), unrolled_groups * x.shape[1], axis=-1)
    values = weight.values.reshape(matrices, steps, -1)
    scale = weight.scale.reshape(matrices, steps, -1)
    terms = _unrolled_terms(weight, values, level_inputs, unrolled_groups)
    group_scales = jnp.split(scale, unrolled_groups, axis=-1)
    total = sum(term * group_scale.astype(jnp.float32) for term, group_scale in zip(terms, group_scales, strict=True))
    sums = lax.optimization_barrier(total).reshape(matrices, -1)
    from_levels = sums @ single_row.summing_ones(sums.shape[1:])
    from_offsets = single_row.inputs_last(x.sum(axis=(1, 2)), weight.offset[..., 0])
    return from_levels + from_offsets


def _unrolled_terms(weight: GroupedArrays, values: Array, level_inputs: list[Array], count: int) -> list[Array]:
    """Cuts the last axis of `values` into `count` terms, and multiplies their levels in turn by `level_inputs`.

    An input has the axes 1 and 2 of its levels.
    """
    remaining_inputs = iter(level_inputs)

    def times_next_input(levels: Array) -> Array:
        return levels.astype(jnp.float32) * lax.broadcast_in_dim(next(remaining_inputs), levels.shape, (1, 2))

    terms = []
    for term_values in jnp.split(values, count, axis=-1):
        weighted_levels = (times_next_input(levels) for levels in weight.levels_in(term_values))
        terms.append(functools.reduce(operator.add, weighted_levels))
    return terms
