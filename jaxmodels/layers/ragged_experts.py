"""Runs experts as ragged products over tokens that are sorted by expert, which a TPU does with no padding.

Axes: R tokens, D hidden size, E experts, S slots, I inputs, O outputs.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxmodels.layers.backend.expert_slots import Grouping, ranks_and_loads, through_slots
from jaxmodels.layers.execution import execution, kept
from jaxmodels.layers.feed_forward import FeedForward
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.projection.weight_types import FloatWeight

# A TPU's ragged product takes whole tiles of rows.
_TILE = 512


def suits_ragged_products(experts: FeedForward) -> bool:
    """XLA's other compilers expand a ragged product to a dense one, in which every token meets every expert."""
    options = execution()
    # Clip ranges and dropout belong to one expert, and so need a block that holds only its tokens.
    needs_blocks = any(einsum.clipped or einsum.lora_dropout for einsum in (experts.gating_einsum, experts.linear))
    return options.platform == "tpu" and options.kernels and not needs_blocks


class RaggedGroups(Grouping):
    @property
    def slot_count(self) -> int:
        return _TILE * math.ceil(self.planned_choices / _TILE)

    def run(self, experts: FeedForward, x: Array, routing_weights: Array) -> tuple[Array, Array]:
        ranks, loads = ranks_and_loads(routing_weights)
        starts = jnp.cumsum(loads) - loads
        group_sizes = jnp.clip(self.slot_count - starts, 0, loads)
        is_routed = ranks >= 0
        slots = jnp.where(is_routed, starts + ranks, self.slot_count)

        def run_groups(rows: Array) -> Array:
            gate, value = jnp.unstack(_project(experts.gating_einsum, rows, group_sizes), axis=-2)
            return _project(experts.linear, experts.activation(gate) * value, group_sizes)

        total = through_slots(run_groups, x, routing_weights, self.spec.top_k, slots, self.slot_count)
        return total, is_routed & (slots >= self.slot_count)


def _project(einsum: Einsum, x: Array, group_sizes: Array) -> Array:
    """Does what `einsum` does, with each expert's weights for its own group of x [S, I]."""
    weight = einsum.weight(einsum.weight_name)
    if not isinstance(weight, FloatWeight):
        # Without the barrier, XLA could dequantise every layer's weights at the start.
        weight, x = lax.optimization_barrier((weight, x))
        weight = lax.stop_gradient(weight)
    w = weight.dequantize().astype(x.dtype)
    inputs_first = einsum.weight_letters.startswith(einsum.input_letters)
    w = w.reshape((len(w), x.shape[1], -1) if inputs_first else (len(w), -1, x.shape[1]))
    input_axis = 1 if inputs_first else 2
    if einsum.lora_rank:
        b = einsum.lora_b[...]
        if einsum.lora_is_masked:
            b = b * einsum.lora_mask[...]
        scaled_b = b.reshape(len(b), einsum.lora_rank, -1) * einsum.lora_gain[...][:, None, None]
        low_rank = kept(_ragged_dot(1, x, einsum.lora_a[...].astype(x.dtype), group_sizes, x.dtype))
        y = _widening_dot(input_axis, x, w, group_sizes) + _widening_dot(
            1, low_rank, scaled_b.astype(x.dtype), group_sizes
        )
    else:
        y = _ragged_dot(input_axis, x, w, group_sizes, x.dtype)
    return kept(y.astype(x.dtype)).reshape(len(x), *einsum.output_shape)


def _ragged_dot(input_axis: int, x: Array, w: Array, group_sizes: Array, dtype: DTypeLike) -> Array:
    """Multiplies x [S, I] by w [E, I, O] or [E, O, I]. As in `contract`, float32 operands are not rounded."""
    dimensions = lax.RaggedDotDimensionNumbers((([1], [input_axis]), ([], [])), [0], [0])
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return lax.ragged_dot_general(x, w, group_sizes, dimensions, precision, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening_dot(input_axis: int, x: Array, w: Array, group_sizes: Array) -> Array:
    return _ragged_dot(input_axis, x, w, group_sizes, jnp.float32)


def _widening_dot_jvp(input_axis: int, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Narrow tangents make the backward pass round the float32 cotangent, which would make its products float32."""
    x, w, group_sizes = primals
    pairs = [(tangents[0], w), (x, tangents[1])]
    nonzero_pairs = [pair for pair in pairs if not any(isinstance(operand, SymbolicZero) for operand in pair)]
    terms = [_ragged_dot(input_axis, *pair, group_sizes, x.dtype) for pair in nonzero_pairs]
    return _widening_dot(input_axis, x, w, group_sizes), sum(terms[1:], terms[0]).astype(jnp.float32)


_widening_dot.defjvp(_widening_dot_jvp, symbolic_zeros=True)
