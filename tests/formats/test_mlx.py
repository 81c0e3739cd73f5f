import numpy as np
import pytest

from jaxmodels.formats import mlx
from jaxmodels.formats.tensor import LazyTensor
from tests.support import error, recorded


def lazy(array):
    return LazyTensor(array.shape, array.dtype, "memory", lambda start, stop: array[start:stop])


@pytest.mark.parametrize("bits", mlx.BITS)
def test_packing_and_unpacking_are_mlxs_own(bits):
    expected = recorded("mlx_packing")
    pieces = [expected[f"{bits}.{name}"] for name in ("weight", "scales", "biases")]
    assert error(mlx.unpacked("x.weight", *map(lazy, pieces), 128).read(), expected[f"{bits}.plain"]) < 1e-6
    words, *floats = (each.read() for each in mlx.packed("x.weight", lazy(expected["weight"]), bits, 32).values())
    np.testing.assert_equal(words, pieces[0])
    np.testing.assert_allclose(floats, pieces[1:], rtol=1e-6)
