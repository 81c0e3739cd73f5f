"""The parts of a dropless mixture of experts, which computes only the experts that a family's router picks.

An accelerator runs many tokens through grouped products, and a CPU or a few tokens go through a loop. Over a mesh, the
experts stay where they are and the tokens are sent to them. Axes: B batch, T tokens, R all rows' tokens,
D hidden size, E experts.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxmodels.layers.backend.expert_blocks import PaddedBlocks
from jaxmodels.layers.backend.expert_loop import run_in_loop
from jaxmodels.layers.backend.expert_slots import Grouping, mean_load
from jaxmodels.layers.execution import KEPT, execution
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.projection.einsum import Einsum, linear
from jaxmodels.layers.projection.weight_types import FloatWeight
from jaxmodels.layers.ragged_experts import RaggedGroups, suits_ragged_products
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.layers.stacked import stack_of
from jaxmodels.layers.variables import keep_float32
from jaxmodels.parallel.sharding import (
    active_mesh,
    batch_axes_besides,
    constrain,
    constrain_tokens,
    expert_axes,
    pieces_as_rows,
    whole_rows,
)

# Grouped products read every expert, which pays only if nearly all of them get tokens.
_LEAST_GROUPED_LOAD = 8
# Each chunk of tokens reads the experts again, so the loop is faster than smaller chunks.
_LEAST_CHUNK_LOAD = 64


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
    scores, chosen = lax.top_k(constrain_tokens(logits), top_k)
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
    """Sums the experts' outputs for x [B, T, D] by their routing weights, which are 0 for all but a token's top_k."""
    weights, structure = jax.tree.flatten(experts)
    batch = len(x)
    x = constrain(pieces_as_rows(x))
    routing_weights = constrain(pieces_as_rows(routing_weights))

    def run_local_experts(weights: list[Array], x: Array, routing_weights: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        local_experts = jax.tree.unflatten(structure, weights)
        with jax.named_scope("experts"):
            return _run_on_device(local_experts, spec, rows, routing_weights.reshape(len(rows), -1)).reshape(x.shape)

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
    return whole_rows(constrain(sharded(weights, x, routing_weights)), batch)


def _run_on_device(experts: FeedForward, spec: ExpertsSpec, x: Array, routing_weights: Array) -> Array:
    """Takes x [R, D], and the routing weights [R, E] of the experts that this device holds."""
    grouping = _fitting_grouping(experts, spec, x)
    if grouping is None:
        return run_in_loop(experts, x, routing_weights, mean_load(spec, len(x)))
    if grouping.tokens == len(x):
        return _run_grouped(grouping, experts, x, routing_weights)

    def in_chunks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, -len(array) % grouping.tokens), (0, 0)))
        return padded.reshape(-1, grouping.tokens, array.shape[-1])

    run = jax.checkpoint(functools.partial(_run_grouped, grouping), prevent_cse=False)
    chunks = lax.map(lambda chunk: run(experts, *chunk), (in_chunks(x), in_chunks(routing_weights)))
    return chunks.reshape(-1, x.shape[-1])[: len(x)]


def _run_grouped(grouping: Grouping, experts: FeedForward, x: Array, routing_weights: Array) -> Array:
    # The backward pass gathers again, since the copies of tokens and weights are larger than all else in a layer.
    run = jax.checkpoint(grouping.run, policy=jax.checkpoint_policies.save_only_these_names(KEPT))
    total, has_no_slot = run(experts, x, routing_weights)
    if grouping.planned_choices < grouping.most_choices:
        remaining_weights = jnp.where(has_no_slot, routing_weights, 0)
        total += run_in_loop(experts, x, remaining_weights, mean_load(grouping.spec, len(x)), is_usually_idle=True)
    return total.astype(x.dtype)


def _fitting_grouping(experts: FeedForward, spec: ExpertsSpec, x: Array) -> Grouping | None:
    """Returns the grouped products for as many tokens at once as the memory allows, or None if the loop is better."""
    # `quantize` wraps the projections to watch their inputs, and must see only the experts that tokens choose.
    is_watched = not all(isinstance(einsum, Einsum) for einsum in (experts.gating_einsum, experts.linear))
    if is_watched or mean_load(spec, len(x)) < _LEAST_GROUPED_LOAD:
        return None
    (local_experts,) = experts.linear.stack_shape
    kind = RaggedGroups if suits_ragged_products(experts) else PaddedBlocks
    most_chunks = max(mean_load(spec, len(x)) // _LEAST_CHUNK_LOAD, 1)
    for chunk_count in range(1, most_chunks + 1):
        grouping = kind(spec, local_experts, math.ceil(len(x) / chunk_count))
        if _working_values(experts, grouping) * x.dtype.itemsize <= execution().expert_bytes:
            return grouping
    return None


def _working_values(experts: FeedForward, grouping: Grouping) -> int:
    """Counts each projection's inputs and outputs, and the weights that are gathered or dequantised for it."""
    total = 0
    for einsum in (experts.gating_einsum, experts.linear):
        inputs = math.prod(einsum.input_shape)
        outputs = math.prod(einsum.output_shape)
        is_quantized = not isinstance(einsum.weight(einsum.weight_name), FloatWeight)
        copied_experts = grouping.gathered_experts + is_quantized * grouping.local_experts
        total += grouping.slot_count * (inputs + outputs) + copied_experts * inputs * outputs
    return total
