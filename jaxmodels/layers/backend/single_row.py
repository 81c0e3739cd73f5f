"""One token's product with a weight, on a CPU. Axes: G groups, I inputs, O outputs.

Such a product only has to read the weight once, but XLA's library first packs it, which halves the speed. Here a few
multiply-adds are written out, so that XLA makes one vectorised loop of them, and only their short sums are reduced.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.projection.weight_types import GroupedWeight

_SMALLEST_WEIGHT = 1 << 16
LANES = 16
_MAX_TERMS, _MAX_PACKED_TERMS = 36, 18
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
    count, groups, outputs = weight.scale.shape
    runs = lax.optimization_barrier(x.astype(jnp.float32)).reshape(groups, -1, LANES)
    values = weight.values.reshape(count, groups, -1, LANES, outputs)
    scale, offset = weight.scale.astype(jnp.float32), weight.offset.astype(jnp.float32)

    def with_levels(runs: Array, values: Array) -> Array:
        """Multiplies and adds a group's runs of inputs, on axis 2 of both arrays."""
        levels = [each for run in jnp.unstack(values, axis=2) for each in weight.levels_in(run)]
        return sum(run * each.astype(jnp.float32) for run, each in zip(jnp.unstack(runs, axis=2), levels, strict=True))

    if outputs > 1:
        # A vector holds neighbouring outputs, and a group's bytes are written out.
        levels = sum(with_levels(runs[None, :, :, i, None], values[:, :, :, i]) for i in range(LANES))
        sums = lax.optimization_barrier(
            levels * scale + offset * lax.optimization_barrier(runs.sum(axis=(1, 2)))[:, None]
        )
        return jnp.einsum("GI,GIO->GO", _ones(sums.shape[:2]), sums)
    # A vector holds 16 bytes of a group, and several groups are written out.
    terms = largest_divisor(groups, _MAX_PACKED_TERMS)
    pieces = (runs[None], values[..., 0], scale, offset)
    by_term = zip(
        *(jnp.unstack(each.reshape(len(each), -1, terms, *each.shape[2:]), axis=2) for each in pieces), strict=True
    )
    total = sum(
        with_levels(own, packed) * step + sum(jnp.unstack(own, axis=2)) * low for own, packed, step, low in by_term
    )
    sums = lax.optimization_barrier(total).reshape(count, -1)
    return (sums @ _ones(sums.shape[1:]))[:, None]


def _ones(shape: tuple[int, ...]) -> Array:
    """Returns ones to sum with. A product is compiled in line, while a reduction would wake a thread pool."""
    return lax.optimization_barrier(jnp.ones(shape))


def _summed(x: Array, w: Array, axis: int) -> Array:
    pairs = zip(
        jnp.unstack(lax.optimization_barrier(x.astype(jnp.float32)), axis=axis), jnp.unstack(w, axis=axis), strict=True
    )
    first, *others = (values * weights.astype(jnp.float32) for values, weights in pairs)
    return lax.optimization_barrier(sum(others, first))
