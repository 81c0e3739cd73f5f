"""One optimiser step, written once for jit over a mesh and for pmap."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import LORA_A
from jaxmodels.layers.variables import dtype_of, named, named_variables
from jaxmodels.training.objectives.base import Loss, LossContext, Objective
from jaxmodels.training.recipe import Recipe
from jaxmodels.training.reference import PREFIX
from jaxmodels.training.stacks import Arrays, Stacks

Batch = Any
"""Whichever type of batch the objective makes."""

_DECAYED = ("w", "kernel", "lora_a", "lora_b")
_FINAL_RATE_FRACTION = 0.1


class TrainState(NamedTuple):
    weights: Arrays
    optimizer: Any


class Control(NamedTuple):
    """What each host tells the step, with a copy for each of its rows."""

    stop: Any
    """Its wish to end the run, which all hosts thus hear of at the same step."""
    step: Any


class StepMetrics(NamedTuple):
    loss: Array
    gradient_norm: Array
    learning_rate: Array | None
    """None under the user's own optimiser."""
    size: Array
    """The batch's count of real tokens or pictures."""
    stop: Array
    of_objective: dict[str, Array]


@dataclass(frozen=True)
class TrainStep:
    """The step as pure functions of batches [micro-batches, rows, ...]. `axis` is pmap's; a mesh needs none."""

    module: Any
    objective: Objective
    recipe: Recipe
    axis: str | None = None
    reference: Any = None
    """An abstract module, as `module` is."""
    options: ExecutionOptions = field(default_factory=ExecutionOptions)
    stacks: Stacks = field(default_factory=Stacks)
    """How `train` holds its state. The other methods take weights by their names."""

    @functools.cached_property
    def schedule(self) -> Callable[[Any], Any]:
        peak = self.recipe.learning_rate
        warmup = self.recipe.warmup_steps or 0
        steps = self.recipe.steps
        if self.recipe.schedule == "cosine":
            return optax.warmup_cosine_decay_schedule(
                peak / (warmup + 1), peak, warmup, steps, peak * _FINAL_RATE_FRACTION
            )
        last = 0.0 if self.recipe.schedule == "linear" else peak
        stages = [
            optax.linear_schedule(peak / (warmup + 1), peak, warmup),
            optax.linear_schedule(peak, last, steps - warmup),
        ]
        return optax.join_schedules(stages, [warmup])

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        def decayed(weights: Arrays) -> dict[str, bool]:
            return {name: name.rpartition(".")[2] in _DECAYED for name in weights}

        if own := self.objective.ingredients.optimizer:
            return own
        adamw = optax.adamw(self.schedule, b2=0.99, weight_decay=self.recipe.weight_decay, mask=decayed)
        return optax.chain(optax.clip_by_global_norm(self.recipe.max_grad_norm), adamw)

    def train(
        self, state: TrainState, frozen: Arrays, batch: Batch, control: Control
    ) -> tuple[TrainState, StepMetrics]:
        loss, gradients = self.gradients(self.stacks.unstack(state.weights), frozen, batch, control.step.max())
        with jax.named_scope("optimizer"):
            gradients = self.stacks.stack(gradients)
            updates, optimizer = self.optimizer.update(gradients, state.optimizer, state.weights)
            weights: Any = optax.apply_updates(state.weights, updates)
            gradient_norm = optax.tree.norm(gradients)
        state = TrainState(weights, optimizer)
        size, stops = self._total((batch.size, control.stop.sum()))
        rate = None if self.recipe.optimizer else self.schedule(control.step.max())
        return state, StepMetrics(loss.total, gradient_norm, rate, size, stops > 0, loss.metrics)

    def gradients(self, weights: Arrays, frozen: Arrays, batch: Batch, step: Any = 0) -> tuple[Loss, Arrays]:
        """Returns the loss and metrics as means over the whole batch's targets, and the gradients of that loss."""
        # Dividing by the whole batch's count gives every target the same weight, however the rows are split.
        per_target = 1 / jnp.maximum(self._total(self.objective.target_count(batch)), 1)

        def mean_loss(weights: Arrays, micro_batch: Batch, number: Any) -> Loss:
            module = self.filled(weights, frozen)
            if self.recipe.lora_dropout:
                self._set_dropout(module, weights, (step, number, jax.lax.axis_index(self.axis) if self.axis else 0))
            return jax.tree.map(lambda total: total * per_target, self.loss(module, frozen, micro_batch, self.axis))

        differentiate = functools.partial(jax.value_and_grad(mean_loss, has_aux=True), weights)
        with executing(self.options):
            loss, gradients = self._total(_summed_over(batch, differentiate))
        return Loss(*loss), gradients

    def validate(self, weights: Arrays, frozen: Arrays, batch: Batch) -> tuple[Loss, Array]:
        """Returns the summed loss and metrics, and the count of targets."""

        def summed_loss(micro_batch: Batch, _: Any) -> Loss:
            return self.loss(self.filled(weights, frozen), frozen, micro_batch, self.axis)

        with executing(self.options):
            loss = _summed_over(batch, summed_loss)
        return self._total((loss, self.objective.target_count(batch)))

    def filled(self, weights: Arrays, frozen: Arrays) -> Any:
        """Returns the module with these values, in the compute dtype."""
        module = nnx.clone(self.module)
        compute = jnp.dtype(self.recipe.dtype)
        for name, variable in named_variables(module).items():
            variable.set_value(weights[name].astype(dtype_of(variable, compute)) if name in weights else frozen[name])
        return module

    def filled_reference(self, frozen: Arrays) -> Any:
        if reference := self.reference and nnx.clone(self.reference):
            for name, variable in named_variables(reference).items():
                variable.set_value(frozen[PREFIX + name if PREFIX + name in frozen else name])
        return reference

    def loss(self, module: Any, frozen: Arrays, batch: Batch, axis: str | None) -> Loss:
        return self.objective.loss(module, batch, LossContext(axis, self.filled_reference(frozen)))

    def _set_dropout(self, module: Any, weights: Arrays, numbers: tuple[Any, ...]) -> None:
        """The masks follow from the seed and these numbers, so a resumed run draws the same."""
        key = functools.reduce(jax.random.fold_in, numbers, jax.random.key(self.recipe.seed % 2**31))
        adapted = (each for path, each in named(module, Einsum).items() if f"{path}.{LORA_A}" in weights)
        for number, einsum in enumerate(adapted):
            einsum.set_lora_dropout(self.recipe.lora_dropout, jax.random.fold_in(key, number))

    def _total(self, values: Any) -> Any:
        return jax.lax.psum(values, self.axis) if self.axis else values


def _summed_over(batch: Batch, function: Callable[[Batch, Any], Any]) -> Any:
    """Adds up the function's results for each micro-batch and its number."""
    first = jax.tree.map(lambda x: x[0], batch)
    count = len(jax.tree.leaves(batch)[0])
    if count == 1:
        return function(first, 0)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first, 0))

    def add(total: Any, part: tuple[Batch, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*part)), None

    return jax.lax.scan(add, zeros, (batch, jnp.arange(count)))[0]
