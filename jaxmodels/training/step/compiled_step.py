"""The training step on its devices. `finetune` runs it, and `plan` compiles the very same one."""

import collections
import functools
import types
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmodels.checkpoint.read.load import place
from jaxmodels.data.batches.token_batch import LENGTH_MULTIPLE
from jaxmodels.errors import InputError
from jaxmodels.layers.backend import step_compiler_options
from jaxmodels.layers.execution import ExecutionOptions
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.layers.variables import dtype_of, named_variables, sharding_of
from jaxmodels.parallel.sharding import Devices, batch_axes, bytes_per_device
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.reference import PREFIX, ReferenceModel
from jaxmodels.training.step.fitting import Fitted, Fitter, MemoryBudget, OutOfMemory, is_out_of_memory
from jaxmodels.training.step.flops import FlopCounter
from jaxmodels.training.step.offloading import Offloading, Workload
from jaxmodels.training.step.stacks import LoRAStacks
from jaxmodels.training.step.train_step import (
    AnyBatch,
    Arrays,
    BatchWithRows,
    StepInputs,
    StepMetrics,
    TrainState,
    TrainStep,
)
from jaxmodels.training.trainable import TrainableModel


def check_batch(batch_size: int, accumulate: int, sequence_length: int | None, devices: Devices) -> None:
    """Refuses a batch that the devices cannot share evenly."""
    if batch_size % (multiple := accumulate * devices.batch_shards):
        into = f" into {accumulate} micro-batches" if accumulate > 1 else ""
        raise InputError(
            f"A batch of {batch_size} does not divide{into} over {devices}. "
            f"Give a --batch-size that is a multiple of {multiple}."
        )
    takes_whole_rows = batch_size % (multiple * devices.context_shards) == 0
    if not takes_whole_rows and (sequence_length or LENGTH_MULTIPLE) % devices.context_shards:
        raise InputError(
            f"The rows do not divide over context={devices.context_shards}. "
            f"Give a --sequence-length that is a multiple of {devices.context_shards}."
        )


class CompiledStep:
    """Shards the weights, the optimiser's state and the batches, and compiles a `TrainStep` by jit or pmap."""

    def __init__(
        self,
        model: TrainableModel,
        objective: Objective,
        devices: Devices,
        reference: ReferenceModel | None = None,
        memory: int | None = None,
        workload: Workload | None = None,
    ) -> None:
        """`memory` is that of a chip which is only compiled for. Without a `workload`, all weights go to the chip."""
        self.config = config = objective.config
        accumulate = config.job.accumulate
        check_batch(config.batch.size, accumulate, config.batch.sequence_length, devices)
        assert devices.mesh is not None
        self.mesh: Mesh = devices.mesh
        self.model = model
        self.objective = objective
        self.devices = devices
        self._batch_shape = accumulate, config.micro_batch_size
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._by_rows = NamedSharding(self.mesh, PartitionSpec(None, batch_axes(self.mesh, config.micro_batch_size)))

        abstract = self._abstract_variables(model.module, model.dtypes)
        weights = {name: abstract[name] for name in model.trained}
        self.abstract_frozen: Arrays = {name: array for name, array in abstract.items() if name not in weights}
        self._sources = collections.ChainMap(model.sources)
        if reference:
            self._add_reference(reference)

        # The user's own optimiser may need each weight by its name and shape.
        stacks = LoRAStacks() if config.optimizer.custom else LoRAStacks.of(weights)
        self.train_step = TrainStep(
            model.module,
            objective,
            axis="data" if devices.pmap else None,
            reference=reference.module if reference else None,
            stacks=stacks,
            roundings=model.roundings,
        )
        self.abstract_state = TrainState(weights, self._abstract_optimizer(weights))
        """As a run's folder holds it, with each weight under its name. The step holds it in `stacks`."""
        self._abstract_stacked = self._abstract_stacks(weights)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self._abstract_stacked)

        if memory:
            device = self.mesh.devices.flat[0]
            budget = MemoryBudget(memory, self.resident_bytes)
        else:
            device = self.mesh.local_devices[0]
            budget = MemoryBudget.of(device, self.resident_bytes)
        self.offloading = Offloading(self.train_step, self.abstract_frozen, self._sources)
        if workload and budget.total:
            self.offloading.fit(workload, budget.total - budget.resident, devices)
            self.train_step = self.offloading.step
            self.abstract_frozen = self.offloading.frozen
            budget = replace(budget, resident=self.resident_bytes)
        self.count_flops = FlopCounter(self.train_step, weights, self.abstract_frozen)
        self.train_step = replace(self.train_step, options=ExecutionOptions.for_device(device, budget.total))
        # Under pmap, the trace is already one device's.
        shards = 1 if devices.pmap else devices.batch_shards * devices.context_shards
        self.fitter = Fitter(self.train_step.options, config.job.remat, budget, shards)
        self._train = functools.cache(self._transformed_step)
        self._options_of: dict[Hashable, ExecutionOptions] = {}
        """The options that fit the memory, for each shape of batch that has run."""
        self._validate = functools.cache(self._transformed_validation)

    @property
    def resident_bytes(self) -> int:
        """The size of one device's weights and optimiser state."""
        return bytes_per_device((self.abstract_state, self.abstract_frozen))

    def _transformed_step(self, options: ExecutionOptions) -> Any:
        train = replace(self.train_step, options=options).train
        if self.devices.pmap:
            return jax.pmap(train, "data", in_axes=(None, None, 1, 1), out_axes=None, donate_argnums=0)
        return jax.jit(
            train,
            out_shardings=(self._shardings, self._replicated),
            donate_argnums=0,
            keep_unused=True,  # An idle tower takes memory too, and must count in the figures that `plan` reads.
            compiler_options=step_compiler_options(options.platform, self.mesh.size),
        )

    def _transformed_validation(self, options: ExecutionOptions) -> Callable[..., Any]:
        step = replace(self.train_step, options=options)
        return self.transform(lambda stacked, *rest: step.validate(step.stacks.unstack(stacked), *rest))

    def transform(self, function: Callable[[Arrays, Arrays, AnyBatch], Any]) -> Callable[..., Any]:
        """Applies jit or pmap to a function of the trained weights, the frozen ones and a batch."""
        if self.devices.pmap:
            return jax.pmap(function, "data", in_axes=(None, None, 1), out_axes=None)
        return jax.jit(function)

    def load(self, abstract: Arrays) -> Arrays:
        return place(self._sources, abstract)

    def first_state(self) -> TrainState:
        stacked = self.train_step.stacks.stack(self.load(self.abstract_state.weights))
        weights = jax.device_put(stacked, self._shardings.weights)
        # Under jit the moments would be replicated unless told otherwise.
        return TrainState(
            weights, jax.jit(self.train_step.optimizer.init, out_shardings=self._shardings.optimizer)(weights)
        )

    def resumed_state(self, saved: TrainState) -> TrainState:
        stacked = self.train_step.stacks.stack(saved)
        return jax.device_put(stacked, self._shardings)

    def run(
        self, state: TrainState, frozen: Arrays, batch: AnyBatch, stop: bool, step: int = 0
    ) -> tuple[TrainState, StepMetrics]:
        """Starts one step, on a batch that holds this host's `local_rows`. It waits for it only if it must compile."""
        to_send = self.offloading.with_rows(batch)
        if isinstance(to_send, BatchWithRows):
            # The memory is counted for one batch's rows, so the step before must be done with its own.
            jax.block_until_ready(state)
        sharded_batch, inputs = self._sharded((to_send, _step_inputs(self.local_rows.size, stop, step)))
        arguments = state, frozen, sharded_batch, inputs
        with self.devices.scope():
            if options := self._options_of.get(shapes_of(batch)):
                return self._train(options)(*arguments)
            results = self._run_first(arguments)
        self._options_of[shapes_of(batch)] = self.fitter.candidates[0]
        return results

    def _run_first(self, arguments: tuple[Any, ...]) -> tuple[TrainState, StepMetrics]:
        """Fits the step to the memory. A device may still find that it has less room than the compiler's figure."""
        while True:
            fitted = self.fitter.fit(functools.partial(self._traced, arguments))
            try:
                return jax.block_until_ready(self._train(fitted.options)(*arguments))
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                # Other hosts would not follow, and a step that has begun has used up its state.
                if jax.process_count() > 1 or any(leaf.is_deleted() for leaf in jax.tree.leaves(arguments[0])):
                    raise OutOfMemory(error, fitted.options) from error
                self.fitter.fall_back(error)

    def _traced(self, arguments: tuple[Any, ...], options: ExecutionOptions) -> Any:
        train = self._train(options)
        if not self.devices.pmap:
            return train.trace(*arguments)
        # pmap has no `trace`, so one device's share is traced here.
        state, frozen, *sharded = arguments
        one_device = jax.tree.map(lambda x: x[:, 0], sharded)
        axes = [("data", self.devices.batch_shards)]
        jaxpr = jax.make_jaxpr(replace(self.train_step, options=options).train, axis_env=axes)(
            state, frozen, *one_device
        )
        return types.SimpleNamespace(jaxpr=jaxpr, lower=functools.partial(train.lower, *arguments))

    def validate(self, state: TrainState, frozen: Arrays, batch: AnyBatch) -> dict[str, float]:
        """Returns the sums of the loss and the metrics, and the count of `targets` that they are over."""
        sharded = self.shard_batch(batch)
        # A row that the step must take in blocks does not fit whole here either.
        validate = self._validate(self.fitter.candidates[0])
        with self.devices.scope():
            loss, count = jax.device_get(validate(state.weights, frozen, sharded))
        sums = {"loss": loss.total, **loss.metrics, "targets": count}
        return {name: float(total) for name, total in sums.items()}

    @functools.cached_property
    def local_rows(self) -> np.ndarray:
        """The numbers of the rows of a global batch that this host's devices take, as [micro-batches, rows]."""
        rows = np.arange(np.prod(self._batch_shape)).reshape(self._batch_shape)
        if self.devices.pmap:
            return np.split(rows, jax.process_count(), axis=1)[jax.process_index()]
        regions = self._by_rows.addressable_devices_indices_map(self._batch_shape).values()
        columns = {column for region in regions if region for column in rows[0, region[1]]}
        return rows[:, sorted(columns)]

    def shard_batch(self, local: AnyBatch) -> AnyBatch:
        return self._sharded(self.offloading.with_rows(local))

    def _sharded(self, local: Any) -> Any:
        def shard(x: np.ndarray) -> np.ndarray | jax.Array:
            if self.devices.pmap:
                return x.reshape(self._batch_shape[0], self._replicated.num_devices, -1, *x.shape[1:])
            parts = x.reshape(self._batch_shape[0], -1, *x.shape[1:])
            return jax.make_array_from_process_local_data(self._by_rows, parts, (*self._batch_shape, *x.shape[1:]))

        return jax.tree.map(shard, local)

    def compile_for(self, row: AnyBatch) -> Fitted:
        """Fits the step to the memory, for a global batch of rows like this one."""
        return self.fitter.fit(functools.partial(self.trace, row))

    def trace(self, row: AnyBatch, options: ExecutionOptions) -> jax.stages.Traced:
        """Traces the step for a global batch of rows like this one, with no values at all."""

        def abstract(x: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*self._batch_shape, *x.shape[1:]), x.dtype, sharding=self._by_rows)

        row = self.offloading.with_rows(row, HostTable.abstract_rows)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            arguments = jax.tree.map(abstract, (row, _step_inputs(1, False, 0)))
            return self._train(options).trace(self._abstract_stacked, self.abstract_frozen, *arguments)

    def _abstract_variables(self, module: nnx.Module, dtypes: Mapping[str, np.dtype]) -> Arrays:
        return {
            name: jax.ShapeDtypeStruct(variable.shape, dtypes[name], sharding=sharding_of(variable, self.mesh))
            for name, variable in named_variables(module).items()
        }

    def _add_reference(self, reference: ReferenceModel) -> None:
        """Adds the arrays that the reference does not share with the model to the frozen ones."""
        compute_dtype = np.dtype(self.config.weights.dtype)
        variables = named_variables(reference.module)
        dtypes = {name: dtype_of(variable, compute_dtype) for name, variable in variables.items()}
        for name, array in self._abstract_variables(reference.module, dtypes).items():
            if name in reference.sources:
                self.abstract_frozen[PREFIX + name] = array
        self._sources.maps.append({PREFIX + name: source for name, source in reference.sources.items()})

    def _abstract_stacks(self, weights: Arrays) -> TrainState:
        stacks = self.train_step.stacks
        stacked = {
            name: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self._replicated)
            if name in stacks.members
            else weights[name]
            for name, array in jax.eval_shape(stacks.stack, weights).items()
        }
        return TrainState(stacked, self._abstract_optimizer(stacked))

    def _abstract_optimizer(self, weights: Arrays) -> optax.OptState:
        def placed(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            """A moment is stored under its weight's name, and is sharded as that weight is if it has its shape."""
            owners = (weights[entry.key] for entry in path if getattr(entry, "key", None) in weights)
            sharding = next((weight.sharding for weight in owners if weight.shape == leaf.shape), self._replicated)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, jax.eval_shape(self.train_step.optimizer.init, weights))


def shapes_of(batch: AnyBatch) -> Hashable:
    """Returns a key that differs between batches which need programs of their own."""
    leaves, structure = jax.tree.flatten(batch)
    return structure, *map(np.shape, leaves)


def _step_inputs(rows: int, stop: bool, step: int) -> StepInputs:
    return StepInputs(np.full(rows, stop), np.full(rows, step, np.int32))
