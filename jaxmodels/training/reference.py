"""The frozen model that an objective compares with: the one that the run began with, or a teacher."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources, set_range_mode
from jaxmodels.checkpoint.read.quantized import check_ranges
from jaxmodels.checkpoint.read.shipped import Shipped
from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.layers.projection.shipping import Rounding
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import range_mode_of
from jaxmodels.layers.variables import Frozen, dtype_of, named, named_variables
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.trainable import TrainableModel

PREFIX = "reference/"
"""It marks the reference's own arrays among the step's frozen ones."""


def name_among(frozen: Container[str], path: str) -> str:
    """Returns the name of a reference's variable among the step's frozen arrays: its own, or else the model's."""
    return PREFIX + path if PREFIX + path in frozen else path


@dataclass(frozen=True)
class ReferenceModel:
    module: nnx.Module
    """An abstract module, as `TrainableModel` has."""
    sources: dict[str, VariableSource]
    """Those of the variables that need arrays of their own. The others use the trained model's frozen arrays."""


def make_reference(
    checkpoint: Checkpoint,
    student: Checkpoint,
    model: TrainableModel,
    config: TrainingConfig,
    overrides: Mapping[str, VariableSource],
) -> ReferenceModel:
    """Under LoRA, a reference of the same checkpoint is the frozen weights without the new adapters.

    `--ship` rounds the first model too, or the rounding alone would count as a move away from it. It leaves a teacher
    as it is, since the student is to learn what the rounding loses.
    """
    is_first_model = checkpoint is student
    ship = config.weights.ship if is_first_model else None
    student_quant = config.weights.quant
    quant = student_quant if is_first_model else checkpoint.choose_quant(None)
    parts = [part for part in checkpoint.parts if part in student.parts]
    own_overrides = overrides if is_first_model else None
    if ship:
        checkpoint = checkpoint.shipped_as(ship)
    module, sources = module_and_sources(checkpoint, parts, quant, own_overrides, keep_quantized=True)
    check_ranges(sources, checkpoint.name)
    set_range_mode(module, range_mode_of(quant), sources)
    has_same_files = checkpoint.origin == student.origin and checkpoint.tensors.keys() == student.tensors.keys()
    if not has_same_files:
        return ReferenceModel(module, sources)

    differing = set(model.trained)
    if not is_first_model:
        differing |= overrides.keys()
    if quant != student_quant and student_quant in QUANTIZED_TYPES:
        differing |= named(model.module, Frozen).keys()  # The student has rounded these in its own way.
    differing |= {name for name in sources if _rounding(sources[name]) != _rounding(model.sources.get(name))}
    compute_dtype = np.dtype(config.weights.dtype)
    shared = {
        name
        for name, variable in named_variables(module).items()
        if name not in differing and model.dtypes.get(name) == dtype_of(variable, compute_dtype)
    }
    return ReferenceModel(module, {name: source for name, source in sources.items() if name not in shared})


def _rounding(source: VariableSource | None) -> Rounding | None:
    return source.rounding if isinstance(source, Shipped) else None
