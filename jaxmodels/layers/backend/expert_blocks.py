"""Runs experts as batched matmuls over padded blocks of tokens, whose shapes do not depend on the routing.

Each expert has a first block, for which its weights are read where they lie. Its further tokens go to spare blocks,
for which they are gathered. Axes: R tokens, D hidden size, E experts.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxmodels.layers.backend.expert_slots import Grouping, ranks_and_loads, through_slots

# Gathering an expert's weights and reading the copy takes a GPU about as long as running this many tokens.
_GATHER_IN_TOKENS = 512
_TILE = 64


class PaddedBlocks(Grouping):
    @property
    def block_size(self) -> int:
        """Larger blocks hold more padding, and smaller ones need more gathers. This size makes the two costs equal."""
        balanced = math.sqrt(_GATHER_IN_TOKENS * self.planned_choices / self.local_experts)
        return min(_TILE * max(round(balanced / _TILE), 1), self.tokens)

    @property
    def gathered_experts(self) -> int:
        """Counts the spare blocks. Each one in use follows a full block, so the planned choices never need more."""
        most_per_expert = (self.tokens - 1) // self.block_size
        return min(self.planned_choices // self.block_size, most_per_expert * self.local_experts)

    @property
    def slot_count(self) -> int:
        return (self.local_experts + self.gathered_experts) * self.block_size

    def run(self, experts: nnx.Module, x: Array, routing_weights: Array) -> tuple[Array, Array]:
        size = self.block_size
        ranks, loads = ranks_and_loads(routing_weights)
        run_blocks = functools.partial(self._run_blocks, x, routing_weights)

        first_slots = jnp.arange(self.local_experts) * size + ranks
        total = run_blocks(experts, first_slots, (ranks >= 0) & (ranks < size))

        needs_spare = ranks >= size
        spare_counts = jnp.maximum(loads - 1, 0) // size
        spare_ends = jnp.cumsum(spare_counts)
        spare_slots = (spare_ends - spare_counts) * size + ranks - size
        if self.gathered_experts:
            owners = jnp.sum(spare_ends <= jnp.arange(self.gathered_experts)[:, None], axis=1)
            gathered = jax.tree.map(lambda stack: stack.at[owners].get(mode="clip"), experts)
            total += run_blocks(gathered, spare_slots, needs_spare)
        return total, needs_spare & (spare_slots >= self.gathered_experts * size)

    def _run_blocks(
        self, x: Array, routing_weights: Array, experts: nnx.Module, slots: Array, has_slot: Array
    ) -> Array:
        """Runs one block for each of these `experts`."""
        block_count = len(jax.tree.leaves(experts)[0])
        slot_count = block_count * self.block_size

        def run(rows: Array) -> Array:
            blocks = rows.reshape(block_count, self.block_size, -1)
            return jax.vmap(_call)(experts, blocks).reshape(rows.shape)

        slots = jnp.where(has_slot, slots, slot_count)
        return through_slots(run, x, routing_weights, self.spec.top_k, slots, slot_count)


def _call(expert: Callable[[Array], Array], block: Array) -> Array:
    return expert(block)
