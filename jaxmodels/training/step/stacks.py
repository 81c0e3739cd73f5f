"""Holds LoRA's factors and their moments in stacks of one shape, so that the optimiser has one kernel for each stack.

A Gemma has some 500 factors, and updating one takes an accelerator less time than launching the kernel.
"""

import collections
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmodels.layers.specs import LORA_NAMES

Arrays = dict[str, Any]


@dataclass(frozen=True)
class LoRAStacks:
    members: Mapping[str, list[str]] = field(default_factory=dict)
    """The weights in each stack, which takes its first one's name."""

    @classmethod
    def of(cls, weights: Arrays) -> Self:
        by_shape = collections.defaultdict(list)
        for name in sorted(weights):
            if name.endswith(LORA_NAMES):
                by_shape[weights[name].shape].append(name)
        return cls({names[0]: names for names in by_shape.values()})

    def stack(self, tree: Any) -> Any:
        """Stacks within each of a tree's dictionaries of weights, gradients or moments."""

        def stacked(arrays: Arrays) -> Arrays:
            rest = dict(arrays)
            stacks = {first: jnp.stack([rest.pop(name) for name in names]) for first, names in self.members.items()}
            return rest | stacks

        return self._map_dictionaries(stacked, tree)

    def unstack(self, tree: Any) -> Any:
        def by_name(stacks: Arrays) -> Arrays:
            arrays = dict(stacks)
            for first, names in self.members.items():
                # Indexes that XLA cannot see let the slices share a kernel, where it would compile one for each.
                indexes = lax.optimization_barrier([np.uint32(index) for index in range(len(names))])
                for name, index in zip(names, indexes, strict=True):
                    arrays[name] = lax.dynamic_index_in_dim(stacks[first], index, keepdims=False)
            return arrays

        return self._map_dictionaries(by_name, tree)

    def _map_dictionaries(self, function: Callable[[Arrays], Arrays], tree: Any) -> Any:
        if not self.members:
            return tree
        return jax.tree.map(lambda node: function(node) if _is_dict(node) else node, tree, is_leaf=_is_dict)


def _is_dict(node: Any) -> bool:
    return isinstance(node, dict)
