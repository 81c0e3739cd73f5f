"""The step's rounding and merging against the host's, bit for bit."""

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.projection.shipping import Rounding, exact_change, shipped_weight

TYPES = ["Q4_0", "Q4_1", "Q8_0"]


def awkward_rows():
    """Values of bfloat16 often lie halfway between two levels, or tie for a block's largest."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=(2048, 64)).astype(np.float32)
    of_every_size = normal * np.exp2(rng.integers(-34, 10, (2048, 1))).astype(np.float32)
    few_values = rng.integers(-16, 17, (2048, 64)).astype(np.float32) * abs(normal[:, :1])
    constant = np.repeat(np.array([[0], [0.3], [-2]], np.float32), 64, axis=1)
    return np.concatenate([of_every_size, normal.astype(BFLOAT16).astype(np.float32), few_values, constant])


@pytest.mark.parametrize("block_type", TYPES)
def test_the_rounding_is_the_gguf_packages(block_type):
    rows, kind = awkward_rows(), gguf.GGMLQuantizationType[block_type]
    want = gguf.dequantize(gguf.quantize(rows, kind), kind)
    np.testing.assert_array_equal(shipped_weight(rows, None, Rounding(block_type, (-1,)), np.float32), want)
    np.testing.assert_array_equal(shipped_weight(rows.T, None, Rounding(block_type, (-2,)), np.float32), want.T)


@pytest.mark.parametrize("rank", [3, 512])
def test_an_adapters_change_has_the_same_bits_in_any_order_of_summing(rank):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 1, (2, 40, rank)).astype("f"), rng.uniform(0, 1e-3, (2, rank, 24)).astype("f")
    scaling = np.array([0.7, 3], "f")
    on_host = exact_change(a, b, scaling, (-1,))
    backwards = jax.jit(exact_change, static_argnums=3)(a[..., ::-1], b[:, ::-1], scaling, (-1,))
    np.testing.assert_array_equal(backwards, on_host)
    plain = np.einsum("sik,sko,s->soi", a, b, scaling)
    assert abs(on_host - plain).max() < 0.01 * plain.max()


@pytest.mark.parametrize("block_type", ["Q4_0", "Q4_1"])
def test_on_fitted_levels_the_value_that_sets_a_scale_has_its_true_gradient(block_type):
    rng = np.random.default_rng(0)
    weight = rng.integers(-7, 7, (4, 32)).astype("f")
    weight[:, 5], weight[:, 9] = -8, 7
    weight[::2] *= -1
    direction = rng.normal(size=weight.shape).astype("f")

    def total(weight):
        return jnp.sum(shipped_weight(weight, None, Rounding(block_type, (-1,), is_fitted=True), "f") * direction, -1)

    gradient = jax.grad(lambda weight: total(weight).sum())(weight)
    for column in range(32):
        nudge = 15 / 128 * (np.arange(32) == column)  # The scales stay exact in float16.
        sets_scale = column == 5 or (column == 9 and block_type == "Q4_1")
        slope = (
            (total(weight + nudge) - total(weight - nudge)) / (2 * nudge.max()) if sets_scale else direction[:, column]
        )
        np.testing.assert_allclose(gradient[:, column], slope, atol=1e-3)
