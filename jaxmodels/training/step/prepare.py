"""Sets up the step of a run, for `finetune`, `plan` and `doctor` alike, and the values that a checkpoint lacks."""

import itertools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import load_module, module_and_sources, set_range_mode
from jaxmodels.checkpoint.read.quantized import check_ranges
from jaxmodels.checkpoint.read.variables import FLOAT32, ArraySource, VariableSource
from jaxmodels.data.index import IndexedDataset
from jaxmodels.inputs.media import TOWERS, Media
from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.specs import CLIP_BOUNDS, range_mode_of
from jaxmodels.layers.variables import named, named_variables
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import log
from jaxmodels.quantization.calibrate import calibrate, range_holders, range_sources
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.fitted_start import with_fitted_roundings
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.reference import make_reference
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.offloading import Workload
from jaxmodels.training.trainable import make_trainable

_CALIBRATION_INPUTS = 32


def prepare_step(
    objective: Objective,
    devices: Devices,
    overrides: Mapping[str, VariableSource] | None = None,
    *,
    memory: int | None = None,
    workload: Workload | None = None,
) -> CompiledStep:
    """Builds the step for the objective's checkpoint and config. Of the stored values it reads only the clip ranges.

    `overrides` add to the checkpoint's variables, or replace them. The other functions of this module make them.
    `memory` is that of a chip which is only compiled for. The `workload` decides which weights may stay off a chip.
    """
    checkpoint = objective.checkpoint
    config = objective.config
    overrides = overrides or {}
    model = make_trainable(checkpoint, config, overrides)
    if model.roundings and not checkpoint.ship and objective.learns_from_itself:
        model = with_fitted_roundings(model)
    check_ranges(model.sources, checkpoint.name)
    set_range_mode(model.module, range_mode_of(config.weights.quant), model.sources)
    reference = objective.loss_network()
    if reference_checkpoint := objective.reference:
        reference = make_reference(reference_checkpoint, checkpoint, model, config, overrides)
    step = CompiledStep(model, objective, devices, reference, memory, workload)
    if left_out := step.offloading.left_out:
        log.info("Kept off the device, to save its memory: %s.", ", ".join(left_out))
    return step


def random_weights(checkpoint: Checkpoint, config: TrainingConfig) -> dict[str, VariableSource]:
    """Initialises the variables that have no values: all of them from scratch, or those that `--classes` brings."""
    from_scratch = config.weights.from_scratch
    links = [link for link in checkpoint.table if from_scratch or link.variable in checkpoint.new_variables]
    if not links:
        return {}
    model_config = checkpoint.config({link.part for link in links})
    module_class = checkpoint.family.module_class()
    # On the host, so that every kind of accelerator starts from the same values.
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        module = module_class(model_config, rngs=nnx.Rngs(config.seed))
    variables = named_variables(module)
    return {link.variable: ArraySource(np.asarray(variables[link.variable][...])) for link in links}


def calibrated_ranges(
    checkpoint: Checkpoint, dataset: IndexedDataset, initial_weights: dict[str, VariableSource]
) -> dict[str, VariableSource]:
    """Calibrates the towers on the first inputs of each kind, on one device, so every host and resume agrees."""
    if not dataset.media_kinds:
        return {}
    module = load_module(
        checkpoint, checkpoint.parts_for(*dataset.media_kinds), FLOAT32, None, "clamp", initial_weights
    )

    def first_inputs(kind: str) -> Iterator[Media]:
        media = (item for row in range(len(dataset)) for item in dataset.example(row).media)
        return itertools.islice((item for item in media if item.kind == kind), _CALIBRATION_INPUTS)

    paths = calibrate(module, itertools.chain.from_iterable(map(first_inputs, dataset.media_kinds)))
    if paths:
        log.info(
            "Calibrated the ranges of %d projections on up to %d inputs of each kind.", len(paths), _CALIBRATION_INPUTS
        )
    return range_sources(module, paths)


def placeholder_ranges(checkpoint: Checkpoint, config: TrainingConfig) -> dict[str, VariableSource]:
    """Returns zeros for every clip range that the run would have, for `plan`, which has no values to read."""
    module, _ = module_and_sources(checkpoint, checkpoint.parts)
    einsums = {path: einsum for path, einsum in named(module, Einsum).items() if einsum.clipped}
    if config.weights.quant == "fake":
        for tower in TOWERS:
            einsums |= range_holders(module, tower)
    return {
        f"{path}.clip_{bound}": ArraySource(np.zeros(einsum.stack_shape))
        for path, einsum in einsums.items()
        for bound in CLIP_BOUNDS
    }
