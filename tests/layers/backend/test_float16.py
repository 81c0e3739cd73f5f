"""A T4's matmuls, run on the CPU, on values that float16 cannot hold."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource
from jaxmodels.layers import backend
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.projection.weight_types import FloatWeight, Int4Weight, Int8Weight
from jaxmodels.parallel.sharding import Devices
from tests.support import error, tiny
from tests.training.rig import TEXT_ROWS, Rig, loss_and_gradients

ONE = Devices.choose("data=1", False, 1)
# Half a step of bfloat16, which gradients are rounded to.
ROUNDING = 2**-8
# Routers and parts of the delta rule are float32 on any chip.
WITH_FLOAT32_PARTS = ["gemma4_moe", "qwen3_5_moe"]


@pytest.fixture(autouse=True)
def on_a_t4(monkeypatch):
    monkeypatch.setattr(ExecutionOptions, "platform", "cuda")
    with executing(float16_products=True):
        yield


def normal(shape, size=1.0, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * size).astype(jnp.bfloat16)


def worst_row_error(got, want):
    got = np.asarray(got, np.float64).reshape(len(want), -1)
    want = np.asarray(want, np.float64).reshape(len(want), -1)
    return (np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)).max()


def with_gradients(function):
    def result_and_gradients(cotangent, *operands):
        result, pull_back = jax.vjp(function, *operands)
        return result, *pull_back(cotangent.astype(result.dtype))

    return jax.jit(result_and_gradients)


def matmul_types(traced, platform="cuda"):
    """The dtypes of both operands and of the result, for each kind of matmul in the program."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    signatures = re.findall(r"stablehlo\.dot_general .* : (.*)", text)
    return {tuple(re.findall(r"(b?f\d+)>", signature)) for signature in signatures}


def test_the_cpu_does_round_to_float16():
    """Were XLA to skip the rounding, the other tests would pass with no scaling at all."""
    rows = jnp.array([[1, 2.0**-31 * (1 + 2**-7)], [1, 2.0**-45]], jnp.bfloat16)
    second = jax.jit(functools.partial(backend.contract, "RI,IO->RO"))(rows, jnp.eye(2, dtype=jnp.bfloat16))[:, 1]
    assert second.tolist() == [float(rows[0, 1]), 0]


@pytest.mark.parametrize("weight_size", [1e-9, 1, 1e9])
def test_huge_and_tiny_rows_keep_their_digits_forwards_and_backwards(weight_size):
    x = normal((5, 64), np.array([[1e-20], [1e-6], [1], [1e5], [1e20]]))
    w = normal((64, 24), weight_size, seed=1)
    cotangent = normal((5, 24), np.array([[1e12], [1e6], [1e-3], [1e-10], [1e-25]]), seed=2)
    y, x_gradient, w_gradient = with_gradients(functools.partial(backend.contract, "RI,IO->RO"))(cotangent, x, w)
    x, w, cotangent = (array.astype(np.float64) for array in (x, w, cotangent))
    assert worst_row_error(y, x @ w) < 1e-6
    assert worst_row_error(x_gradient, cotangent @ w.T) < ROUNDING
    assert worst_row_error(w_gradient, x.T @ cotangent) < ROUNDING


def test_the_ends_of_the_range_and_a_bad_row_beside_good_ones():
    largest = float(jnp.finfo(jnp.bfloat16).max)
    x = jnp.array([[largest] * 2, [2.0**-126] * 2, [0, 0], [np.inf, 1], [np.nan, 1]], jnp.bfloat16)
    w = jnp.array([[2.0**-126, 0.25]] * 2, jnp.bfloat16)
    y = np.asarray(jax.jit(functools.partial(backend.contract, "RI,IO->RO"))(x, w))
    assert y[0].tolist() == [largest * 2.0**-125, largest / 2]
    assert y[2].tolist() == [0, 0]
    assert np.isfinite(y).all(axis=1).tolist() == [True, True, True, False, False]
    assert jax.jit(functools.partial(backend.contract, "RI,OI->RO"))(x[:2], x[:2])[1, 0] == largest * 2.0**-125


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("weight_type", [FloatWeight, Int8Weight, Int4Weight])
def test_each_weight_type_projects_huge_activations_and_tiny_cotangents(weight_type, rows):
    floats = normal((2, 64, 8), 1e6)
    weight = FloatWeight(floats) if weight_type is FloatWeight else weight_type.quantize(floats.astype("f"), (-2,))
    x = normal((rows, 64), 1e7, seed=1)
    cotangent = normal((rows, 2, 8), 1e-25, seed=2)
    project = with_gradients(lambda x: jax.tree.map(jnp.asarray, weight).project(x, "D", "NDH"))
    y, gradient = project(cotangent, x)
    w = weight.dequantize().astype(np.float64)
    assert worst_row_error(y, np.einsum("RD,NDH->RNH", x.astype(np.float64), w)) < ROUNDING
    assert worst_row_error(gradient, np.einsum("RNH,NDH->RD", cotangent.astype(np.float64), w)) < 2 * ROUNDING
    assert matmul_types(project.trace(cotangent, x)) == {("f16", "f16", "f32") if rows > 1 else ("f32",) * 3}


def test_attention_with_huge_keys_and_values_and_tiny_queries_and_cotangents():
    operands = normal((2, 16, 4, 8), 1e-9), normal((2, 2, 16, 8), 1e9, seed=1), normal((2, 2, 16, 8), 1e7, seed=2)
    cotangent = normal((2, 16, 4, 8), 1e-20, seed=3)
    attend = with_gradients(functools.partial(backend.attend, mask=backend.AttentionMask(causal=True), scale=0.3))
    exact = attend(cotangent, *(operand.astype("f") for operand in operands))
    for got, want in zip(attend(cotangent, *operands), exact, strict=True):
        assert worst_row_error(got, want) < 2 * ROUNDING
    assert matmul_types(attend.trace(cotangent, *operands), "tpu") == {("f16", "f16", "f32")}


def test_it_can_be_mapped_and_differentiated_forwards():
    x = normal((4, 3, 8), 1e9)
    w = normal((3, 8, 5), seed=1)
    mapped = jax.vmap(functools.partial(backend.contract, "...I,IO->...O"), in_axes=(1, 0))
    y, tangent = jax.jit(lambda *operands: jax.jvp(mapped, operands, operands))(x, w)
    want = np.einsum("RNI,NIO->NRO", x.astype(np.float64), w.astype(np.float64))
    assert worst_row_error(y, want) < 1e-6
    assert worst_row_error(tangent, 2 * want) < 1e-6


def test_devices_that_share_a_sum_agree_on_its_scale():
    x = normal((4, 64), np.logspace(3, 12, 64))
    w = normal((64, 6), seed=1)
    mesh = Devices.choose("data=2,tensor=2", False, 4).mesh
    x_sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data", "tensor")))
    w_sharded = jax.device_put(w, jax.NamedSharding(mesh, jax.P("tensor")))
    y = jax.jit(functools.partial(backend.contract, "RI,IO->RO"))(x_sharded, w_sharded)
    assert worst_row_error(y, x.astype(np.float64) @ w.astype(np.float64)) < 1e-6


@pytest.mark.parametrize("family", ["gemma4", "gemma3n", "llama", *WITH_FLOAT32_PARTS])
def test_a_decoder_reads_a_float32_stream_with_float16_matmuls(family):
    module = tiny(family, "bfloat16").module
    tokens = jnp.zeros((1, 8), jnp.int32)

    def prefill(cache):
        trunk = module.run_trunk(tokens, jnp.arange(8)[None], None, cache)
        return trunk.x, module.logits(module.run_tail(trunk, None)), trunk.cache

    cache = jax.eval_shape(lambda: module.empty_cache(1, 16))
    traced = jax.jit(prefill).trace(cache)
    stream, _, new_cache = traced.out_info
    assert stream.dtype == jnp.float32
    assert [array.dtype for array in jax.tree.leaves(new_cache)] == [array.dtype for array in jax.tree.leaves(cache)]
    others = {("f32",) * 3} if family in WITH_FLOAT32_PARTS else set()
    assert matmul_types(traced) - others == {("f16", "f16", "f32")}


def test_float32_stays_float32():
    module = tiny("llama").module
    traced = jax.jit(lambda tokens: module(tokens)).trace(jnp.zeros((1, 8), jnp.int32))
    assert matmul_types(traced) == {("f32",) * 3}
    assert "f16" not in traced.lower().as_text()


@pytest.mark.slow
def test_a_step_whose_mlps_pass_65504_is_as_near_to_float32_as_bfloat16_is():
    def step(dtype, devices, float16_products=True):
        rig = Rig("gemma4", TEXT_ROWS, batch_size=2, lora_rank=4, train="decoder", dtype=dtype)
        compiled = rig.compiled(devices)
        sources = compiled.model.sources
        for name in sources:
            if name.startswith("layer_") and name.endswith("pre_ffw_norm.scale"):
                # The norm after the MLP undoes this, and so makes the cotangents inside it tiny.
                sources[name] = ArraySource(sources[name].read(FLOAT32) * 2**20)
        options = replace(compiled.train_step.options, float16_products=float16_products, loss_tokens=8)
        compiled.train_step = replace(compiled.train_step, options=options)
        loss, gradients = loss_and_gradients(compiled, rig.batch)
        return loss.total, np.concatenate([gradient.ravel() for gradient in jax.tree.leaves(gradients)])

    exact_loss, exact_gradients = step("float32", ONE)
    _, plain_gradients = step("bfloat16", ONE, float16_products=False)
    # This model of random weights magnifies any rounding, and a gradient that had vanished would be off by 1.
    plain_error = error(plain_gradients, exact_gradients)
    for devices in (ONE, Devices.choose("fsdp=2,tensor=2", False, 2)):
        loss, gradients = step("bfloat16", devices)
        assert loss == pytest.approx(exact_loss, rel=2 * ROUNDING)
        assert error(gradients, exact_gradients) < plain_error < 0.5
