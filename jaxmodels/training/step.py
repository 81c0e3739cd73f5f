"""One optimiser step, written once for jit over a mesh and for pmap."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxmodels.models import language_model
from jaxmodels.models.picture_batch import PictureBatch
from jaxmodels.training.recipe import Recipe
from jaxmodels.weights.load import dtype_of, named_variables

Arrays = dict[str, Any]
Batch = language_model.Batch | PictureBatch

_DECAYED = ("w", "kernel", "lora_a", "lora_b")
_FINAL_SHARE_OF_RATE = 0.1


class State(NamedTuple):
    weights: Arrays
    optimizer: Any


class Metrics(NamedTuple):
    loss: Array
    gradient_norm: Array
    learning_rate: Array
    tokens: Array
    stop: Array


@dataclass(frozen=True)
class Step:
    """Batches are [micro-batches, rows, ...]. `axis` is pmap's axis; over a mesh, sums are global already."""

    module: Any
    recipe: Recipe
    axis: str | None = None

    @cached_property
    def schedule(self) -> Callable[[Any], Any]:
        peak, warmup = self.recipe.learning_rate, self.recipe.warmup_steps
        return optax.warmup_cosine_decay_schedule(
            peak / (warmup + 1), peak, warmup, self.recipe.steps, peak * _FINAL_SHARE_OF_RATE
        )

    @cached_property
    def optimizer(self) -> optax.GradientTransformation:
        def decayed(weights: Arrays) -> dict[str, bool]:
            return {name: name.rpartition(".")[2] in _DECAYED for name in weights}

        adamw = optax.adamw(self.schedule, b2=0.99, weight_decay=self.recipe.weight_decay, mask=decayed)
        return optax.chain(optax.clip_by_global_norm(self.recipe.max_grad_norm), adamw)

    def train(self, state: State, frozen: Arrays, batch: Batch, stop: Array) -> tuple[State, Metrics]:
        """`stop` is any host's wish to end the run, which rides along so that all hear of it at the same step."""
        loss, gradients = self.gradients(state.weights, frozen, batch)
        updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.weights)
        tokens, stops = self._total((batch.size, stop.sum()))
        rate = self.schedule(optax.tree.get_all_with_path(state.optimizer, "count")[0][1])
        metrics = Metrics(loss, optax.tree.norm(gradients), rate, tokens, stops > 0)
        return State(optax.apply_updates(state.weights, updates), optimizer), metrics  # type: ignore[arg-type]

    def gradients(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Array, Arrays]:
        # Dividing by the whole batch's count gives every target the same weight, however the rows are split.
        share = 1 / jnp.maximum(self._total(batch.target_count), 1)
        differentiate = jax.value_and_grad(lambda weights, part: self._summed_loss(weights, frozen, part) * share)
        return self._total(_summed_over(batch, lambda part: differentiate(weights, part)))

    def validate(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Array, Array]:
        """The summed loss, and the count of targets."""
        loss = _summed_over(batch, lambda part: self._summed_loss(weights, frozen, part))
        return self._total((loss, batch.target_count))

    def _summed_loss(self, weights: Arrays, frozen: Arrays, batch: Batch) -> Array:
        module, compute = nnx.clone(self.module), jnp.dtype(self.recipe.dtype)
        for name, variable in named_variables(module).items():
            variable.set_value(weights[name].astype(dtype_of(variable, compute)) if name in weights else frozen[name])
        return module.summed_loss(batch, self.axis)

    def _total(self, values: Any) -> Any:
        return jax.lax.psum(values, self.axis) if self.axis else values


def _summed_over(batch: Batch, function: Callable[[Batch], Any]) -> Any:
    first = jax.tree.map(lambda x: x[0], batch)
    if len(jax.tree.leaves(batch)[0]) == 1:
        return function(first)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))
    return jax.lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, function(part)), None), zeros, batch)[0]
