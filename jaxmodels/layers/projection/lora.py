"""LoRA (Hu et al., 2021): a projection's output gains `x @ A @ B * alpha / rank`. Axis k is the rank.

`training/lora.py` chooses the projections that a run adapts, and gives A and B their first values.
"""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jaxmodels.layers.backend import project
from jaxmodels.layers.execution import kept
from jaxmodels.layers.places import take_places
from jaxmodels.layers.variables import Constant


class Adaptable(nnx.Module):
    """The LoRA half of `Einsum`. It is a base class, since checkpoints store the factors beside the weight."""

    input_letters: str
    weight_letters: str
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    default_lora_target = True
    """Whether LoRA adapts this projection without `--lora-targets` naming it."""
    lora_rank = 0
    """0 means no adapter, and none of the variables below."""
    lora_a: nnx.Param
    lora_b: nnx.Param
    lora_gain: Constant
    """The scaling, alpha / rank."""
    lora_is_masked = False
    lora_mask: Constant
    """If `lora_is_masked`, this is 0 where `lora_b` must stay zero, and 1 elsewhere."""
    lora_dropout = 0.0
    lora_key: Constant
    lora_places: Constant
    lora_row_length = 0
    """If this is set, the input holds only the tokens at `lora_places` [B, S] of rows of this length."""

    @property
    @abc.abstractmethod
    def stack_shape(self) -> tuple[int, ...]: ...

    def add_lora(self, rank: int, mask_shape: tuple[int, ...] = ()) -> None:
        """Prepares an abstract module for an adapter, which acts inside the clip ranges and is never sharded."""
        stack = self.stack_shape
        a_shape = (*stack, *self.input_shape, rank)
        b_shape = (*stack, rank, *self.output_shape)
        self.lora_rank = rank
        # In float32, so that an optimiser's small updates are not rounded away.
        self.lora_a = nnx.LoRAParam(jax.ShapeDtypeStruct(a_shape, jnp.float32), float32=True)
        self.lora_b = nnx.LoRAParam(jax.ShapeDtypeStruct(b_shape, jnp.float32), float32=True)
        self.lora_gain = Constant(jax.ShapeDtypeStruct(stack, jnp.float32))
        if mask_shape:
            self.lora_is_masked = True
            self.lora_mask = Constant(jax.ShapeDtypeStruct(mask_shape, jnp.float32))

    def set_lora_dropout(self, rate: float, key: Array) -> None:
        """Drops this share of the adapter's inputs. Each layer of a stack gets a key of its own."""
        self.lora_dropout = rate
        self.lora_key = Constant(jax.random.key_data(jax.random.split(key, self.stack_shape)))

    def set_lora_places(self, places: Array, row_length: int) -> None:
        """Makes dropout give each token the mask that it would get in its whole row."""
        self.lora_places = Constant(places)
        self.lora_row_length = row_length

    def lora_output(self, x: Array, dtype: DTypeLike) -> Array:
        """Returns what the adapter adds to the projection's output."""
        if self.lora_dropout:
            x = jnp.where(self._survives_dropout(x.shape), x / (1 - self.lora_dropout), 0)
        a, b, scaling = self._factors()
        low_rank = kept(project(x, a.astype(x.dtype), self.input_letters, f"{self.input_letters}k", x.dtype))
        output_letters = self.weight_letters.replace(self.input_letters, "")
        scaled_b = (b * scaling).astype(x.dtype)
        return project(low_rank, scaled_b, "k", f"k{output_letters}", dtype)

    def take_lora(self) -> tuple[Array, Array, Array]:
        """Removes the adapter, for a caller that merges it, and returns A, B and the scaling."""
        factors = self._factors()
        del self.lora_a, self.lora_b, self.lora_gain
        if self.lora_is_masked:
            del self.lora_mask
        self.lora_rank = 0
        self.lora_is_masked = False
        return factors

    def _factors(self) -> tuple[Array, Array, Array]:
        b = self.lora_b[...]
        return self.lora_a[...], b * self.lora_mask[...] if self.lora_is_masked else b, self.lora_gain[...]

    def _survives_dropout(self, shape: tuple[int, ...]) -> Array:
        key = jax.random.wrap_key_data(self.lora_key[...])
        if not self.lora_row_length:
            return jax.random.bernoulli(key, 1 - self.lora_dropout, shape)
        whole_rows = jax.random.bernoulli(key, 1 - self.lora_dropout, (shape[0], self.lora_row_length, *shape[2:]))
        return take_places(whole_rows, self.lora_places[...])


def weight_change(a: Any, b: Any, stacks: int, input_axes: tuple[int, ...]) -> Any:
    """Multiplies NumPy's or JAX's factors out, into the weight's layout. Their first `stacks` axes count layers."""
    stack = a.shape[:stacks]
    inputs = a.shape[stacks:-1]
    outputs = b.shape[stacks + 1 :]
    rank = a.shape[-1]
    change = a.reshape(*stack, -1, rank) @ b.reshape(*stack, rank, math.prod(outputs))
    change = change.reshape(*stack, *inputs, *outputs)
    return change.__array_namespace__().moveaxis(change, tuple(range(stacks, stacks + len(inputs))), input_axes)
