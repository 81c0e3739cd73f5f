"""One token's matmul with a weight, on a CPU. Axes: G the weight's matrices, I inputs, O outputs.

Such a matmul only has to read the weight once, but XLA's matmul library first repacks the weight, which halves the
speed. Here a few multiply-adds are unrolled, so that XLA makes one vectorised loop of them, and only their short sums
are reduced.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

_SMALLEST_WEIGHT = 1 << 16
LANES = 16
_MAX_TERMS = 36
# More distant streams than this would evict each other from the first-level cache.
_STREAMS = 8


def suits(rows: int, w: Array) -> bool:
    """Tells whether to use these matmuls. Small weights gain too little, and jax before 0.12 copies the weight."""
    return rows == 1 and is_large(w) and jax.__version_info__ >= (0, 12)


def is_large(w: Array) -> bool:
    return w.size >= _SMALLEST_WEIGHT


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, max(limit, 1) + 1) if number % divisor == 0)


def inputs_last(x: Array, w: Array) -> Array:
    """Multiplies x [I] by w [O, I] to give [O]. The weight is read strictly in order."""
    lanes = math.gcd(len(x), LANES)
    terms = largest_divisor(len(x) // lanes, _MAX_TERMS)
    sums = _unrolled_dot(x.reshape(-1, terms, lanes), w.reshape(len(w), -1, terms, lanes), -2).reshape(len(w), -1)
    return sums @ summing_ones(sums.shape[1:])


def outputs_last(x: Array, w: Array) -> Array:
    """Multiplies x [I] by w [G, I, O] to give [G, O]."""
    streams = math.gcd(len(x), _STREAMS)
    sums = _unrolled_dot(x.reshape(streams, -1, 1), w.reshape(len(w), streams, -1, w.shape[-1]), -3)
    return jnp.einsum("GI,GIO->GO", summing_ones(sums.shape[:2]), sums)


def summing_ones(shape: tuple[int, ...]) -> Array:
    """Returns ones to sum with. XLA compiles that matmul in line, while a reduction would wake a thread pool."""
    return lax.optimization_barrier(jnp.ones(shape))


def _unrolled_dot(x: Array, w: Array, axis: int) -> Array:
    """Sums `x * w` over an axis, with one unrolled multiply-add for each index."""
    x_terms = jnp.unstack(lax.optimization_barrier(x.astype(jnp.float32)), axis=axis)
    w_terms = jnp.unstack(w, axis=axis)
    terms = [x_term * w_term.astype(jnp.float32) for x_term, w_term in zip(x_terms, w_terms, strict=True)]
    return lax.optimization_barrier(sum(terms[1:], terms[0]))
