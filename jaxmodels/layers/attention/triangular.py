"""Inverts triangular matrices by matmuls.

Substitution takes a step for each row on an accelerator. On a CPU it is LAPACK's, which waits for the thread pool, and
hangs once each thread is running one of several devices.
"""

import jax.numpy as jnp
from jax import Array

from jaxmodels.layers.backend import contract

# A matrix unit would be nearly empty with blocks of this size.
_SMALL_BLOCK = 4


def invert_lower(matrices: Array, inverse_diagonals: Array) -> Array:
    """Inverts float32 matrices [M, ..., n, n], given the reciprocals [M, ..., n] of their diagonals.

    Only what is below the diagonal is read, and n is a power of two. The inverses of the diagonal blocks are merged in
    pairs, which is as stable as substitution. A sum of the matrix's powers is not, since they can grow as binomials do.
    """
    half = matrices.shape[-1] // 2
    if not half:
        return inverse_diagonals[..., None]
    diagonal_blocks = jnp.concatenate([matrices[..., :half, :half], matrices[..., half:, half:]])
    block_diagonals = jnp.concatenate(jnp.split(inverse_diagonals, 2, axis=-1))
    first, second = jnp.split(invert_lower(diagonal_blocks, block_diagonals), 2)
    corner = -_matmul(second, _matmul(matrices[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _matmul(a: Array, b: Array) -> Array:
    size = a.shape[-1]
    if size > _SMALL_BLOCK:
        return contract("...ij,...jk->...ik", a, b)
    terms = [a[..., :, index, None] * b[..., None, index, :] for index in range(size)]
    return sum(terms[1:], terms[0])
