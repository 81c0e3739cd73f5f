"""One optimiser step, written once for jit over a mesh and for pmap."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxmodels.layers.execution import ExecutionOptions, executing
from jaxmodels.layers.projection.embedder import host_table_of
from jaxmodels.layers.projection.shipping import Rounding, round_weights
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.layers.variables import dtype_of, named_variables
from jaxmodels.training import lora
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.objectives.base import Loss, LossContext, Objective
from jaxmodels.training.optimizer import make_optimizer, make_schedule
from jaxmodels.training.reference import name_among
from jaxmodels.training.step.stacks import Arrays, LoRAStacks

AnyBatch = Any
"""Whichever type of batch the objective makes."""


class BatchWithRows(NamedTuple):
    """An objective's batch, and its tokens' rows of each table that stays on the host."""

    batch: AnyBatch
    rows: dict[str, Weight]


class TrainState(NamedTuple):
    weights: Arrays
    """The trained ones, in float32."""
    optimizer: optax.OptState


class StepInputs(NamedTuple):
    """What each host tells the step beside its batch, with a copy for each of its rows."""

    stop_requested: Array | np.ndarray
    """The step sums these, so that all hosts learn of one host's stop request at the same step."""
    step: Array | np.ndarray


class StepMetrics(NamedTuple):
    loss: Array
    gradient_norm: Array
    learning_rate: Array | None
    """None under the user's own optimiser."""
    size: Array
    """The batch's count of real tokens or pictures."""
    stop_requested: Array
    of_objective: dict[str, Array]

    def as_floats(self) -> dict[str, float]:
        """Returns those that go into the log."""
        logged = {"loss": self.loss, **self.of_objective, "gradient_norm": self.gradient_norm}
        if self.learning_rate is not None:
            logged["learning_rate"] = self.learning_rate
        return {name: float(value) for name, value in logged.items()}


@dataclass(frozen=True)
class TrainStep:
    """The step as pure functions of batches [micro-batches, rows, ...].

    The weights travel as two flat dictionaries, the trained and the frozen, keyed by the variables' paths, as a run's
    folder stores them. `filled` puts them into a copy of the abstract `module`, where NNX code would use `merge`.
    """

    module: nnx.Module
    objective: Objective
    axis: str | None = None
    """The name of pmap's axis. A mesh needs none."""
    reference: nnx.Module | None = None
    """An abstract module, as `module` is."""
    options: ExecutionOptions = field(default_factory=ExecutionOptions)
    stacks: LoRAStacks = field(default_factory=LoRAStacks)
    """How `train` holds its state. The other methods take weights by their names."""
    roundings: Mapping[str, Rounding] = field(default_factory=dict)
    """The weights that `filled` merges and rounds, for `--ship`."""

    @property
    def config(self) -> TrainingConfig:
        return self.objective.config

    @functools.cached_property
    def schedule(self) -> optax.Schedule:
        return make_schedule(self.config.optimizer, self.config.steps)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.schedule)

    def train(
        self, state: TrainState, frozen: Arrays, batch: AnyBatch, inputs: StepInputs
    ) -> tuple[TrainState, StepMetrics]:
        loss, gradients = self.gradients(self.stacks.unstack(state.weights), frozen, batch, inputs.step.max())
        with jax.named_scope("optimizer"):
            gradients = self.stacks.stack(gradients)
            updates, optimizer_state = self.optimizer.update(gradients, state.optimizer, state.weights)
            weights: Any = optax.apply_updates(state.weights, updates)
            gradient_norm = optax.tree.norm(gradients)
        size, stop_requests = self._total((_without_rows(batch).size, inputs.stop_requested.sum()))
        learning_rate: Any = None if self.config.optimizer.custom else self.schedule(inputs.step.max())
        metrics = StepMetrics(loss.total, gradient_norm, learning_rate, size, stop_requests > 0, loss.metrics)
        return TrainState(weights, optimizer_state), metrics

    def gradients(self, weights: Arrays, frozen: Arrays, batch: AnyBatch, step: ArrayLike = 0) -> tuple[Loss, Arrays]:
        """Returns the loss and metrics as means over the whole batch's targets, and the gradients of that loss."""
        # Dividing by the whole batch's count gives every target the same weight, however the rows are split.
        per_target = 1 / jnp.maximum(self._total(self.objective.target_count(_without_rows(batch))), 1)

        def mean_loss(weights: Arrays, micro_batch: AnyBatch, number: ArrayLike) -> Loss:
            module = self.filled(weights, frozen)
            if rate := self.config.lora.dropout:
                lora.set_dropout(module, weights, rate, self._dropout_key(step, number))
            summed = self.loss(module, frozen, micro_batch, self.axis)
            return jax.tree.map(lambda total: total * per_target, summed)

        differentiate = functools.partial(jax.value_and_grad(mean_loss, has_aux=True), weights)
        with executing(self.options):
            loss, gradients = self._total(_summed_over(batch, differentiate))
        return Loss(*loss), gradients

    def validate(self, weights: Arrays, frozen: Arrays, batch: AnyBatch) -> tuple[Loss, Array]:
        """Returns the summed loss and metrics, and the count of targets."""

        def summed_loss(micro_batch: AnyBatch, _: ArrayLike) -> Loss:
            return self.loss(self.filled(weights, frozen), frozen, micro_batch, self.axis)

        with executing(self.options):
            loss = _summed_over(batch, summed_loss)
        return self._total((loss, self.objective.target_count(_without_rows(batch))))

    def filled(self, weights: Arrays, frozen: Arrays) -> Any:
        """Returns the module with these values, in the compute dtype."""
        module = nnx.clone(self.module)
        compute_dtype = jnp.dtype(self.config.weights.dtype)
        for name, variable in named_variables(module).items():
            if name in weights:
                variable.set_value(weights[name].astype(dtype_of(variable, compute_dtype)))
            else:
                variable.set_value(frozen[name])
        if self.roundings:
            round_weights(module, self.roundings, frozen | weights, compute_dtype)
        return module

    def filled_reference(self, frozen: Arrays) -> Any:
        """Returns the reference module, if any. Where it has no array of its own, it shares the model's."""
        if self.reference is None:
            return None
        reference = nnx.clone(self.reference)
        for name, variable in named_variables(reference).items():
            variable.set_value(frozen[name_among(frozen, name)])
        return reference

    def loss(self, module: Any, frozen: Arrays, batch: AnyBatch, axis: str | None) -> Loss:
        reference = self.filled_reference(frozen)
        if isinstance(batch, BatchWithRows):
            for model in (module, reference):
                if table := host_table_of(model):
                    model.embedder.receive_rows(batch.rows[table.name])
        return self.objective.loss(module, _without_rows(batch), LossContext(axis, reference))

    def _dropout_key(self, step: ArrayLike, micro_batch_number: ArrayLike) -> Array:
        """The masks follow from the seed and these numbers, so a resumed run draws the same."""
        device = jax.lax.axis_index(self.axis) if self.axis else 0
        key = jax.random.key(self.config.seed % 2**31)
        for number in (step, micro_batch_number, device):
            key = jax.random.fold_in(key, number)
        return key

    def _total(self, values: Any) -> Any:
        """Sums over the devices under pmap. On a mesh, the arrays are global already."""
        return jax.lax.psum(values, self.axis) if self.axis else values


def _without_rows(batch: AnyBatch) -> AnyBatch:
    return batch.batch if isinstance(batch, BatchWithRows) else batch


def _summed_over(batch: AnyBatch, function: Callable[[AnyBatch, Any], Any]) -> Any:
    """Adds up the function's results for each micro-batch and its number."""
    first = jax.tree.map(lambda x: x[0], batch)
    count = len(jax.tree.leaves(batch)[0])
    if count == 1:
        return function(first, 0)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first, 0))

    def add(total: Any, part: tuple[AnyBatch, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, function(*part)), None

    return jax.lax.scan(add, zeros, (batch, jnp.arange(count)))[0]
