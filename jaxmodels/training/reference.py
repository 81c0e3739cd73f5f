"""The frozen model that an objective compares with: the one that the run began with, or a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources, set_range_mode
from jaxmodels.checkpoint.read.quantized import check_ranges
from jaxmodels.checkpoint.read.variables import VariableSource
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import range_mode_of
from jaxmodels.layers.variables import Frozen, dtype_of, named, named_variables
from jaxmodels.training.recipe import Recipe
from jaxmodels.training.trainable import TrainableModel

PREFIX = "reference/"


@dataclass(frozen=True)
class ReferenceModel:
    module: Any
    """An abstract module, as `TrainableModel` has."""
    sources: dict[str, VariableSource]
    """Those of the variables that need arrays of their own. The others use the trained model's frozen arrays."""


def make_reference(
    checkpoint: Checkpoint,
    student: Checkpoint,
    model: TrainableModel,
    recipe: Recipe,
    overrides: Mapping[str, VariableSource],
) -> ReferenceModel:
    """Under LoRA, a reference of the same checkpoint is the frozen weights without the new adapters."""
    is_start = checkpoint is student
    quant = recipe.quant if is_start else checkpoint.choose_quant(None)
    parts = [part for part in checkpoint.parts if part in student.parts]
    module, sources = module_and_sources(checkpoint, parts, quant, overrides if is_start else None, keep_quantized=True)
    check_ranges(sources, checkpoint.name)
    set_range_mode(module, range_mode_of(quant), sources)
    has_same_files = checkpoint.origin == student.origin and checkpoint.tensors.keys() == student.tensors.keys()
    changed = model.trained.keys() | (() if is_start else overrides.keys())
    if quant != recipe.quant and recipe.quant in QUANTIZED_TYPES:
        changed |= named(model.module, Frozen).keys()  # The student has rounded these in its own way.
    shared = {
        name
        for name, variable in named_variables(module).items()
        if has_same_files
        and name not in changed
        and model.dtypes.get(name) == dtype_of(variable, np.dtype(recipe.dtype))
    }
    return ReferenceModel(module, {name: source for name, source in sources.items() if name not in shared})
