import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.weight_types import Int8Weight
from jaxmodels.layers.specs import CLIP_BOUNDS
from tests.support import error

EQUATIONS = [("D,DF", (24, 10)), ("D,GFD", (2, 10, 24)), ("D,NDH", (3, 24, 5)), ("NH,NHD", (4, 6, 10))]
SYMMETRIC, LOPSIDED, POSITIVE = (-2, 2, -1.5, 1.5), (-0.4, 3, -2.5, 0.7), (0.3, 2, 0.1, 1.2)


def projection(equation, shape, bounds=None, quant="clamp", weights="float"):
    """`weights` is "float", "int8", or "rounded" for floats of int8's values."""
    einsum = Einsum(equation, shape, (), clipped=bool(bounds), rngs=nnx.Rngs(0))
    for name, bound in zip(CLIP_BOUNDS, bounds or (), strict=False):
        getattr(einsum, f"clip_{name}").set_value(jnp.float32(bound))
    int8 = Int8Weight.quantize(einsum.w[...], einsum.input_axes()["w"])
    if weights == "int8":
        einsum.set_quantized("w", int8)
    elif weights == "rounded":
        einsum.w.set_value(int8.dequantize())
    einsum.range_mode = quant
    return einsum


def inputs(equation):
    return np.random.default_rng(0).normal(size=(50, 4, 6) if equation.startswith("NH") else (50, 24)).astype("f")


def test_an_adapters_change_below_the_step_of_bfloat16_is_kept():
    x, plain = jax.random.normal(jax.random.key(0), (512, 64), jnp.bfloat16), projection("D,DF", (64, 64))
    plain.w.set_value(plain.w[...].astype(jnp.bfloat16))
    adapted = nnx.clone(plain)
    adapted.add_lora(64)
    for name, value in (("a", jnp.eye(64)), ("b", plain.w[...].astype(jnp.float32)), ("gain", jnp.float32(1e-3))):
        getattr(adapted, f"lora_{name}").set_value(value)
    before, after = (np.asarray(each(x), np.float32) for each in (plain, adapted))
    assert ((after - before) * before).sum() / np.square(before).sum() == pytest.approx(1e-3, rel=0.1)


def test_clamp_limits_and_never_rounds():
    einsum, x = projection(*EQUATIONS[0], LOPSIDED), inputs("D")
    np.testing.assert_allclose(einsum(x), np.clip(np.clip(x, -0.4, 3) @ einsum.w[...], -2.5, 0.7), atol=1e-6)
    assert einsum(jnp.asarray(x, jnp.bfloat16)).dtype == jnp.bfloat16


def test_fake_quantisation_has_256_levels_and_the_clamps_gradient():
    limits, x = projection(*EQUATIONS[0], LOPSIDED).range("input"), jnp.linspace(-1, 4, 5000)
    np.testing.assert_allclose(np.unique(limits.fake_quantize(x)), np.linspace(-0.4, 3, 256), atol=1e-6)
    np.testing.assert_array_equal(jax.grad(lambda x: limits.fake_quantize(x).sum())(x), (x > -0.4) & (x < 3))


@pytest.mark.parametrize("bounds", [SYMMETRIC, LOPSIDED, POSITIVE])
@pytest.mark.parametrize(("equation", "shape"), EQUATIONS)
def test_true_int8_equals_fake_quantisation_on_the_same_rounded_weights(equation, shape, bounds):
    x, true = inputs(equation), projection(equation, shape, bounds, "int8", "int8")
    fake = projection(equation, shape, bounds, "fake", "rounded")
    assert error(true.before_output_range(x), fake.before_output_range(x)) < 1e-6
    # A result on the very edge between two levels may fall either way.
    assert np.mean(np.asarray(true(x)) == np.asarray(fake(x))) > 0.995
    assert error(true(x), projection(equation, shape, bounds, "clamp", "rounded")(x)) > 1e-4


@pytest.mark.parametrize(("equation", "shape"), EQUATIONS)
def test_an_imitated_int8_weight_has_the_values_and_gradients_of_a_rounded_one(equation, shape):
    imitated, rounded = (projection(equation, shape, weights=weights) for weights in ("float", "rounded"))
    imitated.imitates_int8_weight = True
    x = inputs(equation)
    # Under jit, where XLA may drop the rounding of the scales.
    run = jax.jit(jax.value_and_grad(lambda einsum, x: jnp.sin(einsum(x)).sum(), argnums=(0, 1)))
    for ours, expected in zip(*(jax.tree.leaves(run(each, x)) for each in (imitated, rounded)), strict=True):
        assert error(ours, expected) < 1e-5


@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda"])
def test_true_int8_multiplies_in_int8_and_adds_in_int32(platform):
    einsum = projection(*EQUATIONS[0], LOPSIDED, "int8", "int8")
    program = jax.jit(lambda x: einsum(x)).trace(inputs("D")).lower(lowering_platforms=(platform,)).as_text()
    assert "(tensor<50x24xi8>, tensor<24x10xi8>) -> tensor<50x10xi32>" in program


def test_true_int8_compiles_to_no_float_product():
    einsum = projection(*EQUATIONS[0], LOPSIDED, "int8", "int8")
    program = jax.jit(lambda einsum, x: einsum(x)).lower(einsum, inputs("D")).compile().as_text()
    assert re.findall(r"= (\w+)\[\S+ dot\(", program) == ["s32"]


@pytest.mark.parametrize(("equation", "shape"), EQUATIONS)
def test_int8_weights_without_ranges_keep_values_beside_an_outlier_and_pass_gradients(equation, shape):
    int8, rounded = (projection(equation, shape, weights=weights) for weights in ("int8", "rounded"))
    x = inputs(equation)
    assert error(int8(x), rounded(x)) < 5e-5
    assert error(*(jax.grad(lambda x, each=each: jnp.sin(each(x)).sum())(x) for each in (int8, rounded))) < 1e-4
    spike = np.zeros_like(x)
    spike[..., 0] = 1000
    assert error(int8(x + spike) - rounded(spike), rounded(x)) < 0.02


def test_each_output_channel_uses_the_whole_of_int8():
    weights = np.random.default_rng(0).normal(size=(3, 50, 4)).astype("f") * np.float32([1e-3, 1, 50, 0])
    int8 = Int8Weight.quantize(weights, (-2,))
    assert set(np.abs(int8.values).max(axis=1)[:, :3].flat) <= {126, 127}
    assert np.all(np.abs(int8.dequantize() - weights) <= int8.scale / 2 * 1.001)
