"""The parts of a dropless mixture of experts, which computes only the experts that a family's router picks.

Each expert takes its own tokens a block at a time, in a loop whose length depends on the routing. Over a mesh, the
experts stay where they are and the tokens are sent to them. Axes: B batch, T tokens, R all rows' tokens,
D width, E experts.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxmodels.layers.execution import expected_trips
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.projection.einsum import Einsum, linear
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.layers.stacked import stack_of
from jaxmodels.layers.variables import keep_float32
from jaxmodels.parallel.sharding import active_mesh, batch_axes, constrain, expert_axes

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
    experts = stack_of(
        functools.partial(FeedForward, hidden_size, spec.intermediate_size, activation), spec.count, rngs
    )
    for einsum in (experts.gating_einsum, experts.linear):
        einsum.variable.set_metadata(axes=("experts", *[None] * len(einsum.weight_letters)))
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
    """Returns the Switch Transformer's loss, over all the layers together as in transformers. An even load gives k."""
    tokens, choices, probabilities = map(sum, zip(*loads, strict=True))
    return loads[0].choices.size * jnp.sum(choices * probabilities) / jnp.maximum(tokens, 1.0) ** 2


def run_experts(experts: FeedForward, spec: ExpertsSpec, x: Array, routing_weights: Array) -> Array:
    """Sums the experts' outputs for x [B, T, D] by their routing weights, and runs none whose weight is 0."""
    weights, structure = jax.tree.flatten(experts)
    x = constrain(x)
    routing_weights = constrain(routing_weights)

    def own_experts(weights: list[Array], x: Array, routing_weights: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        mean_load = -(-len(rows) * spec.top_k // spec.count)
        size = min(max(1 << (mean_load - 1).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK, len(rows))
        # Loads vary, so an expert whose mean load is a whole block needs a second one about half of the time.
        usual_blocks = round(routing_weights.shape[-1] * max(mean_load / size + 0.5, 1))
        with expected_trips(usual_blocks):
            return _mix(structure, size, weights, rows, routing_weights.reshape(len(rows), -1)).reshape(x.shape)

    if (mesh := active_mesh()) is None:
        return own_experts(weights, x, routing_weights)
    across = expert_axes(mesh, spec.count)
    rows = tuple(name for name in batch_axes(mesh, len(x)) or () if name not in across)
    specs = PartitionSpec(across), PartitionSpec(rows), PartitionSpec(rows, None, across)

    def all_experts(*arguments: Any) -> Array:
        return lax.psum(own_experts(*arguments), across)

    sharded = jax.shard_map(all_experts, in_specs=specs, out_specs=specs[1], check_vma=False)
    return constrain(sharded(weights, x, routing_weights))


def _loop_over_blocks(routing_weights: Array, size: int, body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
    """Calls `body(expert, rows, carry)` for each block. A block that is not full ends in rows past the last."""
    ranks = jnp.cumsum(routing_weights.T != 0, axis=1)
    blocks = -(-ranks[:, -1] // size)
    ends = jnp.cumsum(blocks)

    def step(number: Array, carry: Any) -> Any:
        expert = jnp.sum(ends <= number)
        before = (number - ends[expert] + blocks[expert]) * size + jnp.arange(size)
        return body(expert, jnp.sum(ranks[expert] <= before[:, None], axis=1), carry)

    return lax.fori_loop(0, ends[-1], step, first)


def _block(weights: list[Array], x: Array, routing_weights: Array, expert: Array, rows: Array) -> tuple[Any, ...]:
    routing_weight = routing_weights.at[rows, expert].get(mode="fill", fill_value=0)
    return [each[expert] for each in weights], x.at[rows].get(mode="clip"), routing_weight


def _apply(structure: Any, weights: list[Array], x: Array, routing_weight: Array) -> Array:
    return jax.tree.unflatten(structure, weights)(x) * routing_weight[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(structure: Any, size: int, weights: list[Array], x: Array, routing_weights: Array) -> Array:
    """Sums the experts' outputs for x [R, D] by their routing weights [R, E]. JAX cannot differentiate this loop."""

    def add(expert: Array, rows: Array, total: Array) -> Array:
        return total.at[rows].add(_apply(structure, *_block(weights, x, routing_weights, expert, rows)), mode="drop")

    return _loop_over_blocks(routing_weights, size, add, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def _mix_forward(structure: Any, size: int, weights: list[Any], x: Any, routing_weights: Any) -> tuple[Array, Any]:
    # Frozen experts get no gradient, which would be as large as they are.
    trained = {index: each.value for index, each in enumerate(weights) if each.perturbed}
    arguments = [each.value for each in weights], x.value, routing_weights.value
    return _mix(structure, size, *arguments), (trained, *arguments)


def _mix_backward(structure: Any, size: int, saved: Any, gradient: Array) -> tuple[Any, ...]:
    trained, weights, x, routing_weights = saved

    def add(expert: Array, rows: Array, totals: Any) -> Any:
        own, *inputs = _block(weights, x, routing_weights, expert, rows)

        def apply(changing: dict[int, Array], *inputs: Array) -> Array:
            return _apply(structure, [changing.get(index, each) for index, each in enumerate(own)], *inputs)

        pull_back = jax.vjp(apply, {index: own[index] for index in trained}, *inputs)[1]
        of_weights, of_x, of_routing = pull_back(gradient.at[rows].get(mode="clip").astype(jnp.float32))
        return (
            jax.tree.map(lambda total, part: total.at[expert].add(part), totals[0], of_weights),
            totals[1].at[rows].add(of_x, mode="drop"),
            totals[2].at[rows, expert].add(of_routing, mode="drop"),
        )

    zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, jnp.float32), (trained, x, routing_weights))
    totals = _loop_over_blocks(routing_weights, size, add, zeros)
    of_weights, *others = jax.tree.map(
        lambda total, each: total.astype(each.dtype), totals, (trained, x, routing_weights)
    )
    return [of_weights.get(index) for index in range(len(weights))], *others


_mix.defvjp(_mix_forward, _mix_backward, symbolic_zeros=True)
