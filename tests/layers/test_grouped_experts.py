"""The accelerators' ways to run experts, on a CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.experts import make_experts, run_experts
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.parallel.sharding import Devices
from jaxmodels.quantization.importance import importance_observer
from tests.support import error

SPEC = ExpertsSpec(count=8, top_k=2, intermediate_size=32)
HIDDEN_SIZE = 64
ROWS = 4
LENGTH = 511
TOKENS = ROWS * LENGTH
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, LENGTH, HIDDEN_SIZE)).astype("f")
FLOAT_EXPERTS = make_experts(HIDDEN_SIZE, SPEC, jax.nn.silu, nnx.Rngs(0))


def routing_to(chosen):
    """Takes each token's experts [tokens, 2], with -1 for none."""
    is_chosen = (chosen[..., None] == np.arange(SPEC.count)).any(axis=1)
    return (is_chosen * RANDOM.uniform(0.1, 1, is_chosen.shape)).astype("f").reshape(ROWS, LENGTH, -1)


AT_RANDOM = RANDOM.random((TOKENS, SPEC.count)).argsort()[:, :2]
ROUTINGS = {
    "at random, with padding": routing_to(np.where(RANDOM.random((TOKENS, 1)) < 0.9, AT_RANDOM, -1)),
    "all to one device": routing_to(np.tile([2, 3], (TOKENS, 1))),
    # On one device, a block holds 512 tokens.
    "one token past each block": routing_to((np.arange(2 * TOKENS) // 513).reshape(2, -1).T),
}


@functools.cache
def experts_with(quant=None, lora=False, clipped=False):
    experts = nnx.clone(FLOAT_EXPERTS)
    for einsum in (experts.gating_einsum, experts.linear):
        if quant:
            weight = QUANTIZED_TYPES[quant].quantize(np.array(einsum.w), einsum.input_axes()["w"])
            einsum.set_quantized("w", jax.tree.map(jnp.asarray, weight))
        if lora:
            einsum.add_lora(2, (SPEC.count, 2, *einsum.output_shape))
            for variable in (einsum.lora_a, einsum.lora_b, einsum.lora_gain):
                variable.set_value(RANDOM.normal(0, 0.3, variable.shape).astype("f"))
            einsum.lora_mask.set_value(RANDOM.integers(2, size=einsum.lora_mask.shape).astype("f"))
        if clipped:
            einsum.add_ranges()
            einsum.clip_output_max.set_value(RANDOM.uniform(0.5, 1, SPEC.count).astype("f"))
    return jax.tree.map(jnp.asarray, experts)


def by_every_expert(experts, x, routing_weights):
    results = jax.vmap(lambda expert: expert(x), out_axes=2)(experts)
    return jnp.where(routing_weights[..., None] != 0, results * routing_weights[..., None], 0).sum(axis=2)


def by_routing(experts, x, routing_weights, **options):
    with executing(ExecutionOptions(**options)):
        return run_experts(experts, SPEC, x, routing_weights)


def with_gradients(function, experts, trained=nnx.Param):
    graph, weights, frozen = nnx.split(experts, trained, ...)

    def run(x, routing_weights):
        def call(weights, x, routing_weights):
            return function(nnx.merge(graph, weights, frozen), x, routing_weights)

        y, pull_back = jax.vjp(call, weights, x, routing_weights)
        return jax.tree.leaves((y, pull_back(y)))

    return jax.jit(run)


@functools.cache
def plain_results(**kind):
    run = with_gradients(by_every_expert, experts_with(**kind))
    return {name: run(X, routing_weights) for name, routing_weights in ROUTINGS.items()}


@pytest.fixture(params=["cuda", "tpu"])
def platform(request, monkeypatch):
    monkeypatch.setattr(ExecutionOptions, "platform", request.param)
    jax.clear_caches()  # Traces are cached by the options' fields, and the platform is not one.
    yield request.param
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kind", "mesh", "options"),
    [
        pytest.param({}, None, {}, id="all weights"),
        pytest.param({}, None, {"expert_bytes": 2 << 20}, id="in chunks", marks=pytest.mark.slow),
        pytest.param({}, "data=2,fsdp=2,tensor=2", {}, id="all weights on a mesh", marks=pytest.mark.slow),
        pytest.param({"quant": "int4", "lora": True}, "fsdp=4", {}, id="int4 lora on a mesh"),
        pytest.param({"quant": "int8", "lora": True}, None, {}, id="int8 lora", marks=pytest.mark.slow),
        pytest.param({}, "fsdp=4", {"expert_bytes": 1 << 20}, id="in chunks on a mesh", marks=pytest.mark.slow),
        pytest.param({"clipped": True}, None, {}, id="clip ranges", marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients_equal_those_of_running_every_expert(platform, kind, mesh, options):
    want = plain_results(**kind)
    with Devices.choose(mesh, False, None).scope():
        run = with_gradients(functools.partial(by_routing, **options), experts_with(**kind))
        for name, routing_weights in ROUTINGS.items():
            assert max(map(error, run(X, routing_weights), want[name])) < 1e-5, name


def lowered(platform, experts, length=LENGTH, **options):
    x = X[:, :length].astype(jnp.bfloat16)
    run = with_gradients(functools.partial(by_routing, **options), experts, nnx.LoRAParam)
    traced = run.trace(x, ROUTINGS["all to one device"][:, :length])
    return traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("quant", [None, "int4"])
def test_a_step_has_no_loop_and_no_float32_product_and_only_a_tpu_has_ragged_ones(platform, quant):
    program = lowered(platform, experts_with(quant, lora=True))
    assert "stablehlo.while" not in program
    assert ("ragged_dot" in program) == (platform == "tpu")
    products = re.findall(r"(?:ragged_dot|dot_general)\b.* : \(tensor<\w+x(\w+)>, tensor<\w+x(\w+)>", program)
    assert set(products) == {("bf16", "bf16")}
    # Each of two projections has three products in the forward pass and five in the backward, for each kind of block.
    assert len(products) == 16 * (1 if platform == "tpu" else 2)


@pytest.mark.parametrize("settings", [{"length": 1}, {"expert_bytes": 1 << 16}], ids=["decoding", "little memory"])
def test_the_loop_is_kept_where_grouped_products_do_not_pay(platform, settings):
    program = lowered(platform, FLOAT_EXPERTS, **settings)
    assert "stablehlo.while" in program
    assert "top_k" not in program


def test_grouped_products_take_chunks_of_tokens_where_all_do_not_fit(platform):
    program = lowered(platform, FLOAT_EXPERTS, expert_bytes=1 << 20)
    assert "stablehlo.while" in program
    assert "top_k" in program


def test_quantize_sees_the_inputs_of_only_the_chosen_experts():
    observer = importance_observer(FLOAT_EXPERTS, ["gating_einsum", "linear"])
    jax.jit(by_routing)(observer.module, X, ROUTINGS["all to one device"])
    assert {observation.layer for observation in observer.results()} == {(2,), (3,)}


def test_a_cpu_keeps_the_loop():
    program = jax.make_jaxpr(lambda x: run_experts(FLOAT_EXPERTS, SPEC, x, ROUTINGS["all to one device"]))(X)
    assert "while" in str(program)
    assert "top_k" not in str(program)


@pytest.mark.parametrize("platform", ["tpu"], indirect=True)  # A TPU then takes a GPU's blocks.
def test_dropout_reaches_the_adapters_of_first_and_spare_blocks(platform):
    experts = experts_with(lora=True)
    dropping = nnx.clone(experts)
    dropping.linear.set_lora_dropout(0.5, jax.random.key(0))
    run = jax.jit(by_routing)
    routing_weights = ROUTINGS["all to one device"]
    change = run(dropping, X, routing_weights) - run(experts, X, routing_weights)
    assert np.abs(change).max(axis=-1).min() > 1e-4
