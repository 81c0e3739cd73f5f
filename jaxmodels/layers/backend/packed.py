"""Products with a weight in packed groups, which is expanded only for as long as one product needs it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.backend import single_row
from jaxmodels.layers.backend.compiler import by_platform, materialized
from jaxmodels.layers.backend.products import input_gradient, project
from jaxmodels.layers.projection.weight_types import GroupedWeight


def _expanded(weight: GroupedWeight, x: Array) -> tuple[Array, Array]:
    """The barrier makes the expansion wait for `x`. Otherwise XLA could expand every layer's weight at the start."""
    weight, x = lax.optimization_barrier((weight, x))
    return materialized(weight.dequantize().astype(x.dtype)), x


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def project_packed(x: Array, weight: GroupedWeight, inputs: str, weights: str) -> Array:
    """Projects as `project` does. The weight gets no gradient."""

    def expanding(x: Array, weight: GroupedWeight) -> Array:
        w, x = _expanded(weight, x)
        return project(x, w, inputs, weights)

    def streaming(x: Array, weight: GroupedWeight) -> Array:
        start, shape = weights.index(inputs), weight.values.shape
        before, after = shape[:start], shape[start + len(inputs) :]
        matrices = type(weight)(*(each.reshape(math.prod(before), -1, math.prod(after)) for each in weight))
        y = single_row.with_packed(x.ravel(), matrices)
        return lax.optimization_barrier(y).reshape(*x.shape[: -len(inputs)], *before, *after)

    if single_row.suits(math.prod(x.shape[: -len(inputs)]), weight.values):
        return by_platform(x, weight, cpu=streaming, default=expanding)
    return expanding(x, weight)


def _forward(x: Array, weight: GroupedWeight, inputs: str, weights: str) -> tuple[Array, tuple[GroupedWeight, Array]]:
    return project_packed(x, weight, inputs, weights), (weight, jnp.zeros((), x.dtype))


def _backward(inputs: str, weights: str, saved: tuple[GroupedWeight, Array], gradient: Array) -> tuple[Array, None]:
    weight, like_x = saved
    w, gradient = _expanded(weight, gradient.astype(like_x.dtype))
    return input_gradient(gradient, w, inputs, weights), None


project_packed.defvjp(_forward, _backward)
