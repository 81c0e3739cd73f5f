"""Runs experts a block of tokens at a time, in a loop whose length depends on the routing.

It reads only the chosen experts and holds one block, but a GPU waits for the host at each trip.
Axes: R tokens, D hidden size, E experts.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.tree_util import PyTreeDef

from jaxmodels.layers.execution import expected_trips

Carry = TypeVar("Carry")

_SMALLEST_BLOCK = 8
_LARGEST_BLOCK = 512


def run_in_loop(
    experts: nnx.Module, x: Array, routing_weights: Array, mean_load: int, *, is_usually_idle: bool = False
) -> Array:
    """Sums the experts' outputs for x [R, D] by their routing weights [R, E], in blocks that suit the `mean_load`."""
    weights, structure = jax.tree.flatten(experts)
    power_of_two = 1 << (mean_load - 1).bit_length()
    block_size = min(max(power_of_two, _SMALLEST_BLOCK), _LARGEST_BLOCK, len(x))
    # Loads vary, so an expert whose mean load is a whole block needs a second one about half of the time.
    usual_blocks = round(routing_weights.shape[-1] * max(mean_load / block_size + 0.5, 1))
    with expected_trips(1 if is_usually_idle else usual_blocks):
        return _mix(structure, block_size, weights, x, routing_weights)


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
