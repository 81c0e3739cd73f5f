import jax
import numpy as np
import pytest

from jaxmodels.layers.attention.triangular import invert_lower
from tests.support import error


@pytest.mark.parametrize(("size", "mean", "spread"), [(1, 0, 1), (4, 0, 1), (128, 0, 0.3), (128, 1, 0.01)])
def test_matrices_are_inverted_without_lapack(size, mean, spread):
    rng = np.random.default_rng(0)
    matrices = rng.normal(mean, spread, (3, size, size)).astype("f")
    inverse_diagonals = rng.uniform(0.5, 1, (3, size)).astype("f")
    want = np.linalg.inv(np.tril(matrices, -1) + np.eye(size) / inverse_diagonals[..., None])
    invert = jax.jit(invert_lower)
    assert error(invert(matrices, inverse_diagonals), want) < 1e-5
    assert "lapack" not in invert.lower(matrices, inverse_diagonals).as_text()
