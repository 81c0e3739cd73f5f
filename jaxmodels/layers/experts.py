"""The parts of a dropless mixture of experts, which computes only the experts that a family's router picks.

Each expert takes its own tokens a block at a time, in a loop whose length depends on the routing. Over a mesh, the
experts stay where they are and the tokens are sent to them. Axes: B batch, T tokens, R all rows' tokens,
D hidden size, E experts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxmodels.layers.execution import expected_trips
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.projection.einsum import Einsum, linear
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.layers.stacked import stack_of
from jaxmodels.layers.variables import keep_float32
from jaxmodels.parallel.sharding import active_mesh, batch_axes_besides, constrain, expert_axes

Carry = TypeVar("Carry")

_SMALLEST_BLOCK = 8
_LARGEST_BLOCK = 512


class ExpertLoad(NamedTuple):
    """What a router did with a batch. The arrays [E] are sums over its real tokens."""

    tokens: Array
    choices: Array
    probabilities: Array


def make_router(hidden_size: int, spec: ExpertsSpec, rngs: nnx.Rngs) -> Einsum:
    """Returns the projection that scores the experts. It stays float32, since rounding would change their order."""
    router = linear(hidden_size, spec.count, (), bias=False, rngs=rngs)
    router.default_lora_target = False
    keep_float32(router)
    return router


def make_experts(
    hidden_size: int, spec: ExpertsSpec, activation: Callable[[Array], Array], rngs: nnx.Rngs
) -> FeedForward:
    """Returns one MLP whose weights have a leading axis of experts."""
    make_expert = functools.partial(FeedForward, hidden_size, spec.intermediate_size, activation)
    experts = stack_of(make_expert, spec.count, rngs)
    for einsum in (experts.gating_einsum, experts.linear):
        einsum.variable.set_metadata(axes=("experts",) + (None,) * len(einsum.weight_letters))
        einsum.default_lora_target = False
    return experts


def route(logits: Array, top_k: int, real: Array) -> tuple[Array, ExpertLoad]:
    """Returns routing weights [B, T, E], a softmax over each token's best experts. Padding, not `real`, gets none."""
    scores, chosen = lax.top_k(constrain(logits), top_k)
    choices = jax.nn.one_hot(chosen, logits.shape[-1]) * real[..., None, None]
    probabilities = jnp.where(real[..., None], jax.nn.softmax(logits), 0)
    load = ExpertLoad(real.sum(), choices.sum(axis=(0, 1, 2)), probabilities.sum(axis=(0, 1)))
    return (jax.nn.softmax(scores)[..., None] * choices).sum(axis=-2), load


def load_balancing_loss(loads: Sequence[ExpertLoad]) -> Array:
    """Returns the Switch Transformer's loss, over all the layers together as in transformers. Even loads give top_k."""
    tokens = sum(load.tokens for load in loads)
    choices = sum(load.choices for load in loads)
    probabilities = sum(load.probabilities for load in loads)
    return loads[0].choices.size * jnp.sum(choices * probabilities) / jnp.maximum(tokens, 1.0) ** 2


def run_experts(experts: FeedForward, spec: ExpertsSpec, x: Array, routing_weights: Array) -> Array:
    """Sums the experts' outputs for x [B, T, D] by their routing weights, and runs none whose weight is 0."""
    weights, structure = jax.tree.flatten(experts)
    x = constrain(x)
    routing_weights = constrain(routing_weights)

    def run_local_experts(weights: list[Array], x: Array, routing_weights: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        mean_load = -(-len(rows) * spec.top_k // spec.count)
        power_of_two = 1 << (mean_load - 1).bit_length()
        block_size = min(max(power_of_two, _SMALLEST_BLOCK), _LARGEST_BLOCK, len(rows))
        # Loads vary, so an expert whose mean load is a whole block needs a second one about half of the time.
        usual_blocks = round(routing_weights.shape[-1] * max(mean_load / block_size + 0.5, 1))
        with expected_trips(usual_blocks):
            return _mix(structure, block_size, weights, rows, routing_weights.reshape(len(rows), -1)).reshape(x.shape)

    mesh = active_mesh()
    if mesh is None:
        return run_local_experts(weights, x, routing_weights)
    axes_of_experts = expert_axes(mesh, spec.count)
    axes_of_rows = batch_axes_besides(axes_of_experts, mesh, len(x))
    weights_spec = PartitionSpec(axes_of_experts)
    x_spec = PartitionSpec(axes_of_rows)
    routing_spec = PartitionSpec(axes_of_rows, None, axes_of_experts)

    def run_all_experts(weights: list[Array], x: Array, routing_weights: Array) -> Array:
        return lax.psum(run_local_experts(weights, x, routing_weights), axes_of_experts)

    sharded = jax.shard_map(
        run_all_experts, in_specs=(weights_spec, x_spec, routing_spec), out_specs=x_spec, check_vma=False
    )
    return constrain(sharded(weights, x, routing_weights))


class _Block(NamedTuple):
    """One expert's weights, and a block of the tokens that are routed to it."""

    weights: list[Array]
    x: Array
    routing_weights: Array


class _Differentiable(NamedTuple):
    """The inputs of `_mix` that get a gradient, or those gradients."""

    trained_weights: dict[int, Array]
    x: Array
    routing_weights: Array


def _loop_over_blocks(
    routing_weights: Array, block_size: int, body: Callable[[Array, Array, Carry], Carry], initial: Carry
) -> Carry:
    """Calls `body(expert, rows, carry)` for each block. A block that is not full ends in rows past the last."""
    routed_so_far = jnp.cumsum(routing_weights.T != 0, axis=1)  # [E, R]
    block_counts = -(-routed_so_far[:, -1] // block_size)
    block_ends = jnp.cumsum(block_counts)

    def step(number: Array, carry: Carry) -> Carry:
        expert = jnp.sum(block_ends <= number)
        number_within_expert = number - block_ends[expert] + block_counts[expert]
        ranks = number_within_expert * block_size + jnp.arange(block_size)
        rows = jnp.sum(routed_so_far[expert] <= ranks[:, None], axis=1)
        return body(expert, rows, carry)

    return lax.fori_loop(0, block_ends[-1], step, initial)


def _take_block(weights: list[Array], x: Array, routing_weights: Array, expert: Array, rows: Array) -> _Block:
    block_routing = routing_weights.at[rows, expert].get(mode="fill", fill_value=0)
    return _Block([stack[expert] for stack in weights], x.at[rows].get(mode="clip"), block_routing)


def _run_block(structure: PyTreeDef, block: _Block) -> Array:
    expert = jax.tree.unflatten(structure, block.weights)
    return expert(block.x) * block.routing_weights[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(structure: PyTreeDef, block_size: int, weights: list[Array], x: Array, routing_weights: Array) -> Array:
    """Sums the experts' outputs for x [R, D] by their routing weights [R, E]. JAX cannot differentiate this loop."""

    def add_block(expert: Array, rows: Array, total: Array) -> Array:
        block = _take_block(weights, x, routing_weights, expert, rows)
        return total.at[rows].add(_run_block(structure, block), mode="drop")

    return _loop_over_blocks(routing_weights, block_size, add_block, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def _mix_forward(
    structure: PyTreeDef,
    block_size: int,
    weights: list[CustomVJPPrimal],
    x: CustomVJPPrimal,
    routing_weights: CustomVJPPrimal,
) -> tuple[Array, tuple[list[Array], _Differentiable]]:
    all_weights = [weight.value for weight in weights]
    # Frozen experts get no gradient, which would be as large as they are.
    trained_weights = {index: weight.value for index, weight in enumerate(weights) if weight.perturbed}
    y = _mix(structure, block_size, all_weights, x.value, routing_weights.value)
    return y, (all_weights, _Differentiable(trained_weights, x.value, routing_weights.value))


def _mix_backward(
    structure: PyTreeDef, block_size: int, saved: tuple[list[Array], _Differentiable], gradient: Array
) -> tuple[list[Array | None], Array, Array]:
    weights, inputs = saved

    def add_block(expert: Array, rows: Array, totals: _Differentiable) -> _Differentiable:
        block = _take_block(weights, inputs.x, inputs.routing_weights, expert, rows)

        def run(trained_weights: dict[int, Array], x: Array, routing_weights: Array) -> Array:
            merged_weights = [trained_weights.get(index, weight) for index, weight in enumerate(block.weights)]
            return _run_block(structure, _Block(merged_weights, x, routing_weights))

        trained_weights = {index: block.weights[index] for index in inputs.trained_weights}
        _, pull_back = jax.vjp(run, trained_weights, block.x, block.routing_weights)
        block_gradient = gradient.at[rows].get(mode="clip").astype(jnp.float32)
        weight_gradients, x_gradient, routing_gradient = pull_back(block_gradient)
        return _Differentiable(
            jax.tree.map(lambda total, term: total.at[expert].add(term), totals.trained_weights, weight_gradients),
            totals.x.at[rows].add(x_gradient, mode="drop"),
            totals.routing_weights.at[rows, expert].add(routing_gradient, mode="drop"),
        )

    zeros = jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), inputs)
    totals = _loop_over_blocks(inputs.routing_weights, block_size, add_block, zeros)
    totals = jax.tree.map(lambda total, array: total.astype(array.dtype), totals, inputs)
    return [totals.trained_weights.get(index) for index in range(len(weights))], totals.x, totals.routing_weights


_mix.defvjp(_mix_forward, _mix_backward, symbolic_zeros=True)
