"""The grouped weight types alone. Only jax 0.12 has their product for a single row."""

import jax
import numpy as np
import pytest

from jaxmodels.checkpoint.read.quantized import dequantized_source, quantizing_sources
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource
from jaxmodels.layers import backend
from jaxmodels.layers.backend import single_row
from jaxmodels.layers.projection.weight_types import GroupedInt8Weight, Int4Weight
from tests.support import error

PROJECTIONS = [
    ("D", "NDH", (3, 96, 10)),
    ("NH", "NHD", (3, 64, 10)),
    ("D", "GFD", (2, 7, 640)),
    ("F", "FD", (128, 7)),
]


def random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def axes_of(inputs, letters):
    return tuple(letters.index(axis) - len(letters) for axis in inputs)


def test_the_stored_layout():
    levels = np.array([*range(16), *range(15, -1, -1)])
    weight = Int4Weight((levels[:16] + 16 * levels[16:]).astype(np.uint8)[None], np.array([[0.5]]), np.array([[-3.0]]))
    np.testing.assert_array_equal(weight.dequantize(), [levels * 0.5 - 3])


@pytest.mark.parametrize("value", [0, 0.375])
def test_a_group_of_equal_values_is_exact(value):
    floats = np.full((2, 32), value, np.float32)
    np.testing.assert_allclose(Int4Weight.quantize(floats, (-1,)).dequantize(), floats, atol=1e-20)


@pytest.mark.parametrize(("inputs", "letters", "shape"), PROJECTIONS)
@pytest.mark.parametrize(("rows", "byte_groups"), [(1, None), (1, 16), (1, 32), (5, None), (5, 32), (40, None)])
def test_products_and_gradients_are_the_expanded_weights(monkeypatch, inputs, letters, shape, rows, byte_groups):
    monkeypatch.setattr(single_row, "_SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(backend.grouped_weights, "_BLOCK_VALUES", 1300 if letters == "GFD" else 500)
    floats, axes = random(*shape), axes_of(inputs, letters)
    weight, x = Int4Weight.quantize(floats, axes), random(rows, *(shape[axis] for axis in axes))
    assert 0.06 < error(weight.dequantize(), floats) < 0.08
    if byte_groups:
        ranges = (each.repeat(32 // byte_groups, axes[-1]) for each in weight[1:])
        weight = GroupedInt8Weight((20 * floats).astype(np.int8), *ranges)

    def with_gradient(project):
        y, pull_back = jax.vjp(project, x)
        return y, *pull_back(y)

    got = jax.jit(lambda weight: with_gradient(lambda x: weight.project(x, inputs, letters)))(weight)
    want = jax.jit(lambda w: with_gradient(lambda x: backend.project(x, w, inputs, letters)))(weight.dequantize())
    assert max(map(error, got, want)) < 1e-5


@pytest.mark.parametrize(("inputs", "letters", "shape"), PROJECTIONS)
def test_any_region_can_be_read_alone(monkeypatch, inputs, letters, shape):
    monkeypatch.setattr("jaxmodels.formats.tensor.VALUES_PER_READ", 250)
    floats, axes = random(*shape), axes_of(inputs, letters)
    whole, sources = (
        Int4Weight.quantize(floats, axes),
        [*quantizing_sources(Int4Weight, "w", ArraySource(floats), axes).values()],
    )
    pairs = [*zip(sources, whole, strict=True), (dequantized_source(Int4Weight, sources, FLOAT32), whole.dequantize())]
    for source, want in pairs:
        region = tuple(slice(size // 3, size - size // 5) for size in source.shape)
        np.testing.assert_array_equal(source.read(want.dtype), want)
        np.testing.assert_array_equal(source.read(want.dtype, region), want[region])


def test_importance_spares_the_weights_that_meet_a_large_input():
    floats, x = random(200, 64), random(50, 64) * np.where(np.arange(64) % 32, 1, 100).astype(np.float32)
    plain, weighed = (Int4Weight.quantize(floats, (-1,), each).dequantize() for each in (1.0, (x**2).mean(axis=0)))
    assert error(x @ weighed.T, x @ floats.T) < error(x @ plain.T, x @ floats.T) / 4
