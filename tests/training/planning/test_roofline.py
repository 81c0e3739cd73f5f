"""Prices programs that XLA's GPU compiler has made, whose work is known."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.experts import make_experts, run_experts
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.training.planning.gpu_node import GpuNode
from jaxmodels.training.planning.roofline import estimate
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
def test_a_librarys_solve_is_not_free():
    found = priced(lambda a, b: jax.lax.linalg.triangular_solve(a, b, left_side=True), *[square(2048, "f")] * 2)
    assert found.flops == 2048**3
