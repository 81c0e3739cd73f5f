"""Products with a weight in packed groups, which is expanded only for as long as one product needs it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend import single_row
from jaxmodels.layers.backend.compiler import by_platform, materialized
from jaxmodels.layers.backend.products import FEW_ROWS, contract, input_gradient, project
from jaxmodels.layers.projection.weight_types import GroupedWeight

_BLOCK_VALUES = 1 << 17


def _expanded(weight: GroupedWeight, x: Array) -> tuple[Array, Array]:
    """The barrier makes the expansion wait for `x`. Otherwise XLA could expand every layer's weight at the start."""
    weight, x = lax.optimization_barrier((weight, x))
    return materialized(weight.dequantize().astype(x.dtype)), x


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def project_grouped(x: Array, weight: GroupedWeight, inputs: str, weights: str) -> Array:
    """Projects as `project` does. The weight gets no gradient."""

    def expanding(x: Array, weight: GroupedWeight) -> Array:
        w, x = _expanded(weight, x)
        return project(x, w, inputs, weights)

    def streaming(x: Array, weight: GroupedWeight) -> Array:
        start = weights.index(inputs)
        shape = weight.values.shape
        before = shape[:start]
        after = shape[start + len(inputs) :]
        matrices = type(weight)(*(each.reshape(math.prod(before), -1, math.prod(after)) for each in weight))
        if single_row.suits(rows, weight.values):
            y = single_row.with_packed(x.ravel(), matrices)
        else:
            y = _in_blocks(x.reshape(rows, -1), matrices)
        return lax.optimization_barrier(y).reshape(*x.shape[: -len(inputs)], *before, *after)

    rows = math.prod(x.shape[: -len(inputs)])
    if rows <= FEW_ROWS and single_row.is_large(weight.values):
        return by_platform(x, weight, cpu=streaming, default=expanding)
    return expanding(x, weight)


def _in_blocks(x: Array, weight: GroupedWeight) -> Array:
    """Multiplies x [R, I] by a weight [G, I, O] to give [R, G, O], and expands only what a CPU's cache holds at once.

    For a few rows, writing the whole expanded weight to memory would take several times as long as the product.
    """
    count, groups, outputs = weight.scale.shape
    size = x.shape[1] // weight.scale.shape[1]
    # A block is some whole rows if the inputs come last, and otherwise some groups of one matrix.
    if outputs == 1:
        height = single_row.largest_divisor(count, _BLOCK_VALUES // x.shape[1])
        width = groups
    else:
        height = 1
        width = single_row.largest_divisor(groups, _BLOCK_VALUES // (size * outputs))
    blocks = [each.reshape(count // height, groups // width, height, width, -1, outputs) for each in weight]
    runs = x.astype(jnp.float32).reshape(len(x), groups // width, width, -1, single_row.LANES).transpose(1, 3, 0, 2, 4)
    runs = lax.optimization_barrier(runs.reshape(*runs.shape[:3], -1))

    def add(total: Array, block: tuple[Array, ...]) -> tuple[Array, None]:
        own_runs, values, scale, offset = block
        stored = jnp.unstack(values.reshape(height, width, -1, single_row.LANES, outputs), axis=2)
        for run, levels in zip(own_runs, (each for part in stored for each in weight.levels_in(part)), strict=True):
            w = levels.astype(jnp.float32) * scale.astype(jnp.float32) + offset.astype(jnp.float32)
            if outputs == 1:
                total += contract("OI,RI->OR", lax.optimization_barrier(w[..., 0]).reshape(height, -1), run).T
            else:
                total += contract("RI,IO->RO", run, lax.optimization_barrier(w[0]).reshape(-1, outputs))
        return total, None

    zeros = jnp.zeros((len(x), height * outputs), jnp.float32)
    return lax.map(lambda row: lax.scan(add, zeros, (runs, *row))[0], blocks).swapaxes(0, 1).reshape(len(x), count, -1)


def _forward(x: Array, weight: GroupedWeight, inputs: str, weights: str) -> tuple[Array, tuple[GroupedWeight, Array]]:
    return project_grouped(x, weight, inputs, weights), (weight, jnp.zeros((), x.dtype))


def _backward(inputs: str, weights: str, saved: tuple[GroupedWeight, Array], gradient: Array) -> tuple[Array, None]:
    weight, like_x = saved
    w, gradient = _expanded(weight, gradient.astype(like_x.dtype))
    return input_gradient(gradient, w, inputs, weights), None


project_grouped.defvjp(_forward, _backward)
