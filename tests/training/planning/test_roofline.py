"""Prices programs that XLA's GPU compiler has made, whose work is known."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxmodels.layers.backend import AttentionMask, attend
from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.experts import make_experts, run_experts
from jaxmodels.layers.offload import with_input_on_host
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.training.planning.gpu_node import GpuNode
from jaxmodels.training.planning.roofline import estimate
from jaxmodels.training.step.fitting import host_bytes
from tests.support import needs_gpu_compiler


def priced(function, *shapes, name="h100"):
    node = GpuNode(name, 1)
    on_gpu = jax.sharding.make_single_device_sharding(node.devices()[0])
    return estimate(jax.jit(function, in_shardings=on_gpu).lower(*shapes).compile().as_text(), node.gpu, 1)


def square(side, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct((side, side), dtype)


@needs_gpu_compiler
@pytest.mark.parametrize(("name", "rate"), [("h100", 989e12), ("a100", 312e12), ("l4", 121e12), ("t4", 8.14e12)])
def test_a_large_matmul_runs_at_the_chips_peak(name, rate):
    found = priced(jnp.dot, square(8192), square(8192), name=name)
    assert found.flops == 2 * 8192**3
    assert found.by_bound["matmuls"] == pytest.approx(found.flops / rate, rel=0.01)


@needs_gpu_compiler
def test_elementwise_work_runs_at_the_bandwidth():
    found = priced(jnp.add, square(8192), square(8192))
    assert (found.kernels, found.bytes) == (1, 3 * 2 * 8192**2)
    assert found.seconds == pytest.approx(found.bytes / 3.35e12 + 2e-6)


@needs_gpu_compiler
def test_a_scan_counts_each_trip():
    found = priced(lambda x: jax.lax.fori_loop(0, 7, lambda _, y: y @ x, x), square(1024))
    assert found.flops == 7 * 2 * 1024**3


@needs_gpu_compiler
def test_the_experts_loop_of_traced_length_is_not_free_in_either_pass():
    spec = ExpertsSpec(count=16, top_k=4, intermediate_size=256)
    experts = nnx.eval_shape(lambda: make_experts(512, spec, jax.nn.silu, nnx.Rngs(0)))

    def total(x, experts, routing):
        return jnp.square(run_experts(experts, spec, x, routing)).sum()

    shapes = jax.ShapeDtypeStruct((1, 2048, 512), jnp.bfloat16), experts, jax.ShapeDtypeStruct((1, 2048, 16), "f")
    # The backward pass runs each block's MLP again.
    routed = 3 * 2 * 2048 * 4 * 3 * 512 * 256
    assert 1 <= priced(jax.grad(total), *shapes).flops / routed <= 1.5


@needs_gpu_compiler
def test_the_experts_padded_blocks_are_priced_with_their_padding():
    spec = ExpertsSpec(count=16, top_k=4, intermediate_size=256)
    experts = nnx.eval_shape(lambda: make_experts(512, spec, jax.nn.silu, nnx.Rngs(0)))

    def total(x, experts, routing):
        with executing(ExecutionOptions()):
            return jnp.square(run_experts(experts, spec, x, routing)).sum()

    shapes = jax.ShapeDtypeStruct((1, 2048, 512), jnp.bfloat16), experts, jax.ShapeDtypeStruct((1, 2048, 16), "f")
    found = priced(jax.grad(total), *shapes)
    # There are as many spare blocks as first ones, and the backward pass repeats no matmul.
    routed = 2 * 2 * 2048 * 4 * 3 * 512 * 256
    assert found.flops / routed == pytest.approx(2, rel=0.01)
    assert found.kernels < 100


@needs_gpu_compiler
def test_tiles_of_attention_cost_the_visible_half_of_the_scores():
    def total(queries, keys, values):
        return jnp.square(attend(queries, keys, values, AttentionMask(causal=True), 1.0)).sum()

    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1, 32_768, 8, 64), *[(1, 1, 32_768, 64)] * 2]]
    with executing(ExecutionOptions(kernels=False)):
        found = priced(jax.grad(total, (0, 1, 2)), *shapes)
    # There are two matmuls in the forward pass, and five in the backward pass.
    assert 1 <= found.flops / (7 * 2 * 8 * 64 * 32_768**2 / 2) <= 1.25


@needs_gpu_compiler
def test_inputs_that_wait_on_the_host_leave_the_chip_and_cost_their_transfers():
    layer = with_input_on_host(lambda weight, x: jnp.tanh(x @ weight))

    def total(weight, x):
        for _ in range(12):
            x = layer(weight, x)
        return jnp.square(x).sum()

    node = GpuNode("l4", 1)
    on_gpu = jax.sharding.make_single_device_sharding(node.devices()[0])
    x, input_bytes = jax.ShapeDtypeStruct((1 << 16, 256), jnp.bfloat16), 2 << 24
    compiled = jax.jit(jax.grad(total), in_shardings=on_gpu).lower(square(256), x).compile()
    # The first layer's input has no gradient, and stays where it is.
    assert host_bytes(compiled) == 11 * input_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * input_bytes
    transfers = estimate(compiled.as_text(), node.gpu, 1).by_bound["host transfers"]
    assert transfers == pytest.approx(3 * 11 * input_bytes / 32e9)


@needs_gpu_compiler
def test_a_librarys_solve_is_not_free():
    found = priced(lambda a, b: jax.lax.linalg.triangular_solve(a, b, left_side=True), *[square(2048, "f")] * 2)
    assert found.flops == 2048**3
