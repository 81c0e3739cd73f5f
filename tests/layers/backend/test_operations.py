"""The CPU's spellings against plain ones, and the accelerators' as far as they go without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmodels.layers import backend
from tests.support import FAMILIES, error, tiny

rng = np.random.default_rng(0)


@pytest.mark.parametrize("rows", [1, 3, 40])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(("inputs", "weights"), [("D", "DF"), ("D", "GFD"), ("D", "CKDH"), ("NH", "NHD")])
def test_project(inputs, weights, dtype, rows):
    sizes = {letter: 2 + index for index, letter in enumerate(weights)}
    w = rng.normal(size=list(sizes.values())).astype(dtype)
    x = rng.normal(size=[rows, *(sizes[letter] for letter in inputs)]).astype(dtype)
    want = np.einsum(f"r{inputs},{weights}->r{weights.replace(inputs, '')}", x.astype(float), w.astype(float))
    assert error(jax.jit(backend.project, static_argnums=(2, 3))(x, w, inputs, weights), want) < 1e-6


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int8])
@pytest.mark.parametrize(("weights", "shape"), [("GFD", (2, 60, 1184)), ("DF", (1004, 70)), ("NDH", (3, 328, 72))])
def test_one_row_with_a_large_weight(weights, shape, dtype):
    w, x = (30 * rng.normal(size=shape)).astype(dtype), rng.normal(size=(1, shape[weights.index("D")])).astype("f")
    if dtype == jnp.int8:
        scales = rng.random([size for size, axis in zip(shape, weights, strict=True) if axis != "D"], np.float32)
        got, tolerance = jax.jit(backend.project_scaled, static_argnums=(3, 4))(x, w, scales, "D", weights), 1e-4
    else:
        x, scales, tolerance = x.astype(dtype), 1, 1e-6
        got = jax.jit(backend.project, static_argnums=(2, 3))(x, w, "D", weights)
    want = np.einsum(f"rD,{weights}->r{weights.replace('D', '')}", x.astype(float), w.astype(float)) * scales
    assert error(got, want) < tolerance


@pytest.mark.parametrize(("inputs", "weights", "shape"), [("D", "FD", (512, 512)), ("D", "NDH", (4, 512, 128))])
def test_one_bfloat16_row_copies_no_weights(inputs, weights, shape):
    x, w = jnp.ones((1, 512), jnp.bfloat16), jnp.ones(shape, jnp.bfloat16)
    compiled = jax.jit(backend.project, static_argnums=(2, 3)).lower(x, w, inputs, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 2  # Partial sums take a quarter.


@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_convolution(stride):
    x, kernel = (rng.normal(size=shape).astype("f") for shape in ((2, 9, 8, 3), (5, 3, 1, 3)))
    padding = ((1, 2), (0, 1))
    want = backend.convolve(x, kernel, stride, padding, groups=3)
    assert error(backend.convolve_depthwise(x, kernel, stride, padding), want) < 1e-6


@pytest.mark.parametrize("family", FAMILIES)
def test_decoder_lowers_for_accelerators(family):
    forward = jax.jit(lambda module, ids: module(ids))
    leaves, structure = jax.tree.flatten(tiny(family).module)
    flat = jax.jit(lambda leaves, ids: forward(jax.tree.unflatten(structure, leaves), ids))
    exported = jax.export.export(flat, platforms=["tpu", "cuda"])(leaves, np.zeros((2, 8), np.int32))
    assert exported.out_avals[0].shape == (2, 8, tiny(family).module.config.decoder.vocab_size)
