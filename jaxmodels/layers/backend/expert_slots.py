"""Copies tokens into slots that are sorted by expert, and sums the slots' results back into tokens.

Axes: R tokens, D hidden size, E experts, K a token's choices of expert, S slots.
"""

import abc
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.specs import ExpertsSpec

# On a mesh, every token might choose one device's experts. With slots for that, each would do the whole mesh's work.
_MESH_HEADROOM = 1.5


@dataclass(frozen=True)
class Grouping(abc.ABC):
    """A layout of slots for grouped products. Its shapes do not depend on the routing."""

    spec: ExpertsSpec
    local_experts: int
    """How many of the experts this device holds."""
    tokens: int
    """How many go through at once."""

    @property
    def most_choices(self) -> int:
        """How often the tokens can choose one of this device's experts."""
        return self.tokens * min(self.spec.top_k, self.local_experts)

    @property
    def planned_choices(self) -> int:
        """How many choices are sure of a slot, however they are spread. With all the experts at hand, that is all."""
        even_share = mean_load(self.spec, self.tokens) * self.local_experts
        return min(math.ceil(_MESH_HEADROOM * even_share), self.most_choices)

    @property
    @abc.abstractmethod
    def slot_count(self) -> int: ...

    @property
    def gathered_experts(self) -> int:
        """How many copies of an expert's weights the products need."""
        return 0

    @abc.abstractmethod
    def run(self, experts: Any, x: Array, routing_weights: Array) -> tuple[Array, Array]:
        """Sums the experts' outputs for x [R, D] by their routing weights [R, E], in float32.

        The second result [R, E] marks the choices that got no slot, which the sum leaves out.
        """


def mean_load(spec: ExpertsSpec, tokens: int) -> int:
    """Returns how many of these tokens an expert gets under an even routing."""
    return math.ceil(tokens * spec.top_k / spec.count)


def ranks_and_loads(routing_weights: Array) -> tuple[Array, Array]:
    """Returns each token's place [R, E] among an expert's tokens, or -1 if it is not one, and their counts [E]."""
    is_routed = routing_weights != 0
    routed_so_far = jnp.cumsum(is_routed, axis=0)
    return jnp.where(is_routed, routed_so_far - 1, -1), routed_so_far[-1]


def through_slots(
    run: Callable[[Array], Array], x: Array, routing_weights: Array, top_k: int, slots: Array, slot_count: int
) -> Array:
    """Calls `run` on the filled slots [S, D], and sums its results for each token by the routing weights, in float32.

    `slots` [R, E] has each choice's own slot, or `slot_count` or more for none. Slots that no token takes hold zeros.
    """
    _, chosen = lax.top_k(abs(lax.stop_gradient(routing_weights)), min(top_k, routing_weights.shape[-1]))
    choice_weights = jnp.take_along_axis(routing_weights, chosen, axis=1)
    slot_of_choice = jnp.take_along_axis(slots, chosen, axis=1)
    choices = jnp.arange(chosen.size).reshape(chosen.shape)
    choice_of_slot = jnp.full(slot_count, chosen.size).at[slot_of_choice].set(choices, mode="drop")
    results = run(_dispatch(x, slot_of_choice, choice_of_slot))
    return _combine(results, choice_weights, slot_of_choice, choice_of_slot)


def _take(array: Array, indices: Array) -> Array:
    """An index past the end gives zeros."""
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


# These two gather in their backward passes too. JAX would scatter, which is slow and rounds the sum after each term.
@jax.custom_vjp
def _dispatch(x: Array, slot_of_choice: Array, choice_of_slot: Array) -> Array:
    return _take(x, choice_of_slot // slot_of_choice.shape[1])


def _dispatch_forward(x: Array, slot_of_choice: Array, choice_of_slot: Array) -> tuple[Array, Array]:
    return _dispatch(x, slot_of_choice, choice_of_slot), slot_of_choice


def _dispatch_backward(slot_of_choice: Array, gradient: Array) -> tuple[Array, None, None]:
    return _take(gradient, slot_of_choice).sum(axis=1, dtype=jnp.float32).astype(gradient.dtype), None, None


_dispatch.defvjp(_dispatch_forward, _dispatch_backward)


@jax.custom_vjp
def _combine(results: Array, choice_weights: Array, slot_of_choice: Array, choice_of_slot: Array) -> Array:
    return (_take(results, slot_of_choice).astype(jnp.float32) * choice_weights[..., None]).sum(axis=1)


def _combine_forward(*arguments: Array) -> tuple[Array, tuple[Array, ...]]:
    return _combine(*arguments), arguments


def _combine_backward(saved: tuple[Array, ...], gradient: Array) -> tuple[Array, Array, None, None]:
    results, choice_weights, slot_of_choice, choice_of_slot = saved
    slot_weights = _take(choice_weights.ravel(), choice_of_slot)
    slot_gradients = _dispatch(gradient.astype(results.dtype), slot_of_choice, choice_of_slot)
    results_gradient = (slot_gradients * slot_weights[:, None]).astype(results.dtype)
    weights_gradient = (_take(results, slot_of_choice) * gradient[:, None]).sum(axis=-1)
    return results_gradient, weights_gradient.astype(choice_weights.dtype), None, None


_combine.defvjp(_combine_forward, _combine_backward)
