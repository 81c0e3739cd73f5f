"""One token's product with a weight, on a CPU. Axes: G groups, I inputs, O outputs.

Such a product only has to read the weight once, but XLA's library first packs it, which halves the speed. Here a few
multiply-adds are written out, so that XLA makes one vectorised loop of them, and only their short sums are reduced.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.projection.weight_types import GroupedWeight

_SMALLEST_WEIGHT = 1 << 16
LANES = 16
_MAX_TERMS = 36
# XLA takes memory in the square of a loop's operations to fuse them, which for a whole decoder can be gigabytes.
_MAX_GROUPS = 12
_MAX_BYTES = 8
# More distant streams than this would evict each other from the first-level cache.
_STREAMS = 8


def suits(rows: int, w: Array) -> bool:
    """Tells whether to use these products. Small weights gain too little, and jax before 0.12 copies the weight."""
    return rows == 1 and is_large(w) and jax.__version_info__ >= (0, 12)


def is_large(w: Array) -> bool:
    return w.size >= _SMALLEST_WEIGHT


def largest_divisor(number: int, limit: int) -> int:
    return max(each for each in range(1, max(limit, 1) + 1) if number % each == 0)


def inputs_last(x: Array, w: Array) -> Array:
    """Multiplies x [I] by w [O, I] to give [O]. The weight is read strictly in order."""
    lanes = math.gcd(len(x), LANES)
    terms = largest_divisor(len(x) // lanes, _MAX_TERMS)
    sums = _summed(x.reshape(-1, terms, lanes), w.reshape(len(w), -1, terms, lanes), -2).reshape(len(w), -1)
    return sums @ _ones(sums.shape[1:])


def outputs_last(x: Array, w: Array) -> Array:
    """Multiplies x [I] by w [G, I, O] to give [G, O]."""
    streams = math.gcd(len(x), _STREAMS)
    sums = _summed(x.reshape(streams, -1, 1), w.reshape(len(w), streams, -1, w.shape[-1]), -3)
    return jnp.einsum("GI,GIO->GO", _ones(sums.shape[:2]), sums)


def with_packed(x: Array, weight: GroupedWeight) -> Array:
    """Multiplies x [I] by a weight [G, I, O] in packed groups to give [G, O]."""
    groups, outputs = weight.scale.shape[1:]
    # Its axes are the group, the level within a byte, and the byte.
    x = lax.optimization_barrier(x.astype(jnp.float32)).reshape(groups, -1, weight.values.shape[1] // groups)
    return _packed_outputs_last(x, weight) if outputs > 1 else _packed_inputs_last(x, weight)[:, None]


def _packed_outputs_last(x: Array, weight: GroupedWeight) -> Array:
    """A vector holds neighbouring outputs, and some of a group's bytes are written out."""
    count, groups, outputs = weight.scale.shape
    pieces = x.shape[-1] // _MAX_BYTES
    x = x.reshape(groups, -1, pieces, _MAX_BYTES).transpose(3, 1, 0, 2)
    inputs, input_sums = lax.optimization_barrier((x.reshape(-1, pieces), x.sum(axis=(0, 1))))
    values = weight.values.reshape(count, groups, pieces, -1)
    levels = sum(_written_out(weight, values, jnp.split(inputs, len(inputs) // groups), _MAX_BYTES))
    scale, offset = (each.astype(jnp.float32)[:, :, None] for each in (weight.scale, weight.offset))
    sums = lax.optimization_barrier(levels * scale + offset * input_sums[..., None]).reshape(count, -1, outputs)
    return jnp.einsum("GI,GIO->GO", _ones(sums.shape[:2]), sums)


def _packed_inputs_last(x: Array, weight: GroupedWeight) -> Array:
    """A vector holds a group's bytes, and several groups are written out. The offsets take a product of their own."""
    count = len(weight.values)
    terms = largest_divisor(len(x), _MAX_GROUPS)
    inputs = jnp.split(x.reshape(len(x) // terms, -1), terms * x.shape[1], axis=-1)
    values, scale = (each.reshape(count, len(x) // terms, -1) for each in (weight.values, weight.scale))
    by_group = zip(_written_out(weight, values, inputs, terms), jnp.split(scale, terms, axis=-1), strict=True)
    total = sum(levels * step.astype(jnp.float32) for levels, step in by_group)
    sums = lax.optimization_barrier(total).reshape(count, -1)
    return sums @ _ones(sums.shape[1:]) + inputs_last(x.sum(axis=(1, 2)), weight.offset[..., 0])


def _written_out(weight: GroupedWeight, values: Array, inputs: list[Array], terms: int) -> list[Array]:
    """Cuts the last axis of `values` into terms, and multiplies their levels in turn by `inputs`, on axes 1 and 2."""
    factors = iter(inputs)

    def times_next(levels: Array) -> Array:
        return levels.astype(jnp.float32) * lax.broadcast_in_dim(next(factors), levels.shape, (1, 2))

    by_term = (map(times_next, weight.levels_in(term)) for term in jnp.split(values, terms, axis=-1))
    return [functools.reduce(operator.add, products) for products in by_term]


def _ones(shape: tuple[int, ...]) -> Array:
    """Returns ones to sum with. A product is compiled in line, while a reduction would wake a thread pool."""
    return lax.optimization_barrier(jnp.ones(shape))


def _summed(x: Array, w: Array, axis: int) -> Array:
    pairs = zip(
        jnp.unstack(lax.optimization_barrier(x.astype(jnp.float32)), axis=axis), jnp.unstack(w, axis=axis), strict=True
    )
    first, *others = (values * weights.astype(jnp.float32) for values, weights in pairs)
    return lax.optimization_barrier(sum(others, first))
