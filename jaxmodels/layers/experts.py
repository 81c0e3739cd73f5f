"""A mixture of experts that costs what its chosen experts cost.

Each expert takes its own tokens a block at a time, in a loop whose length depends on the routing. Over a mesh, the
experts stay where they are and the tokens are sent to them. Axes: R tokens, D width, E experts.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxmodels.layers.einsum import Einsum, linear
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.specs import ExpertsSpec
from jaxmodels.layers.stacked import stack_of
from jaxmodels.layers.weights import keep_float32
from jaxmodels.sharding import active_mesh, batch_axes, constrain, expert_axes

_SMALLEST_BLOCK, _LARGEST_BLOCK = 8, 512


class MixtureOfExperts(nnx.Module):
    """The routed experts, and a shared one that has a gate of its own."""

    def __init__(self, width: int, spec: ExpertsSpec, shared_hidden: int, *, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.router = linear(width, spec.count, (), bias=False, rngs=rngs)
        self.experts = stack_of(functools.partial(FeedForward, width, spec.hidden, jax.nn.silu), spec.count, rngs)
        self.shared = FeedForward(width, shared_hidden, jax.nn.silu, rngs=rngs)
        self.shared_gate = linear(width, 1, (), bias=False, rngs=rngs)
        keep_float32(self.router)
        routed: list[Einsum] = [self.experts.gating_einsum, self.experts.linear]
        for einsum in routed:
            einsum.weight.set_metadata(axes=("experts", *[None] * len(einsum.weights)))
        for einsum in (*routed, self.router, self.shared_gate):
            einsum.usual_target = False

    def __call__(self, x: Array, real: Array) -> Array:
        """Tokens that are not `real` go to no expert."""
        scores, chosen = lax.top_k(constrain(self.router(x.astype(jnp.float32))), self.spec.chosen)
        shares = (jax.nn.softmax(scores)[..., None] * jax.nn.one_hot(chosen, self.spec.count)).sum(axis=-2)
        routed = self._routed(constrain(x), constrain(jnp.where(real[..., None], shares, 0)))
        return constrain(routed) + self.shared(x) * jax.nn.sigmoid(self.shared_gate(x))

    def _routed(self, x: Array, shares: Array) -> Array:
        weights, structure = jax.tree.flatten(self.experts)

        def own_experts(weights: list[Array], x: Array, shares: Array) -> Array:
            rows = x.reshape(-1, x.shape[-1])
            usual = -(-len(rows) * self.spec.chosen // self.spec.count)
            size = min(max(1 << (usual - 1).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK, len(rows))
            return _mix(structure, size, weights, rows, shares.reshape(len(rows), -1)).reshape(x.shape)

        if (mesh := active_mesh()) is None:
            return own_experts(weights, x, shares)
        across = expert_axes(mesh, self.spec.count)
        rows = tuple(name for name in batch_axes(mesh, len(x)) or () if name not in across)
        specs = PartitionSpec(across), PartitionSpec(rows), PartitionSpec(rows, None, across)

        def all_experts(*arguments: Any) -> Array:
            return lax.psum(own_experts(*arguments), across)

        return jax.shard_map(all_experts, in_specs=specs, out_specs=specs[1], check_vma=False)(weights, x, shares)


def _over_blocks(shares: Array, size: int, body: Callable[[Array, Array, Any], Any], first: Any) -> Any:
    """Calls `body(expert, rows, carry)` for each block. A block that is not full ends in rows past the last."""
    ranks = jnp.cumsum(shares.T > 0, axis=1)
    blocks = -(-ranks[:, -1] // size)
    ends = jnp.cumsum(blocks)

    def step(number: Array, carry: Any) -> Any:
        expert = jnp.sum(ends <= number)
        before = (number - ends[expert] + blocks[expert]) * size + jnp.arange(size)
        return body(expert, jnp.sum(ranks[expert] <= before[:, None], axis=1), carry)

    return lax.fori_loop(0, ends[-1], step, first)


def _block(weights: list[Array], x: Array, shares: Array, expert: Array, rows: Array) -> tuple[Any, ...]:
    share = shares.at[rows, expert].get(mode="fill", fill_value=0)
    return [each[expert] for each in weights], x.at[rows].get(mode="clip"), share


def _apply(structure: Any, weights: list[Array], x: Array, share: Array) -> Array:
    return jax.tree.unflatten(structure, weights)(x) * share[:, None]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mix(structure: Any, size: int, weights: list[Array], x: Array, shares: Array) -> Array:
    """The sum of the experts' results for x [R, D], by their shares [R, E]. JAX cannot reverse such a loop itself."""

    def add(expert: Array, rows: Array, total: Array) -> Array:
        return total.at[rows].add(_apply(structure, *_block(weights, x, shares, expert, rows)), mode="drop")

    return _over_blocks(shares, size, add, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def _mix_forward(structure: Any, size: int, weights: list[Any], x: Any, shares: Any) -> tuple[Array, Any]:
    # Frozen experts get no gradient, which would be as large as they are.
    trained = {index: each.value for index, each in enumerate(weights) if each.perturbed}
    arguments = [each.value for each in weights], x.value, shares.value
    return _mix(structure, size, *arguments), (trained, *arguments)


def _mix_backward(structure: Any, size: int, saved: Any, gradient: Array) -> tuple[Any, ...]:
    trained, weights, x, shares = saved

    def add(expert: Array, rows: Array, totals: Any) -> Any:
        own, *inputs = _block(weights, x, shares, expert, rows)

        def apply(changing: dict[int, Array], *inputs: Array) -> Array:
            return _apply(structure, [changing.get(index, each) for index, each in enumerate(own)], *inputs)

        pull_back = jax.vjp(apply, {index: own[index] for index in trained}, *inputs)[1]
        of_weights, of_x, of_share = pull_back(gradient.at[rows].get(mode="clip").astype(jnp.float32))
        return (
            jax.tree.map(lambda total, part: total.at[expert].add(part), totals[0], of_weights),
            totals[1].at[rows].add(of_x, mode="drop"),
            totals[2].at[rows, expert].add(of_share, mode="drop"),
        )

    zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, jnp.float32), (trained, x, shares))
    totals = _over_blocks(shares, size, add, zeros)
    of_weights, *others = jax.tree.map(lambda total, each: total.astype(each.dtype), totals, (trained, x, shares))
    return [of_weights.get(index) for index in range(len(weights))], *others


_mix.defvjp(_mix_forward, _mix_backward, symbolic_zeros=True)
