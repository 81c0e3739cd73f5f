"""Which variables a run trains, and where each variable's first value comes from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import announce_weight_types, module_and_sources
from jaxmodels.checkpoint.read.shipped import file_roundings, has_adapter, shipped_sources
from jaxmodels.checkpoint.read.variables import FLOAT32, VariableSource
from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import is_float
from jaxmodels.layers.projection.shipping import Rounding
from jaxmodels.layers.specs import LORA_A, TOKEN_ROWS
from jaxmodels.layers.stacked import StackedLayers
from jaxmodels.layers.variables import Constant, dtype_of, named, named_variables
from jaxmodels.progress import log
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.lora import add_adapters
from jaxmodels.training.parts import part_of_variables


@dataclass(frozen=True)
class TrainableModel:
    module: nnx.Module
    """An abstract module, with shapes and no values. The step fills a copy of it."""
    sources: dict[str, VariableSource]
    trained: dict[str, str]
    """The part that each trained variable belongs to."""
    dtypes: dict[str, np.dtype]
    roundings: dict[str, Rounding]
    """With `--ship`, the weights that each step rounds anew. The file's other ones are rounded as they are loaded."""

    @property
    def constants(self) -> list[str]:
        """Clip ranges and the adapters' scalings, which are saved with the trained weights."""
        return list(named(self.module, Constant))

    def summary(self) -> str:
        variables = named_variables(self.module)
        sizes = dict.fromkeys(self.trained.values(), 0)
        for name, part in self.trained.items():
            sizes[part] += variables[name].size
        adapters = sum(name.endswith(LORA_A) for name in self.trained)
        what = f"adapters on {adapters} projections" if adapters else "weights"
        parts = ", ".join(f"{part} ({size:,})" for part, size in sizes.items())
        total = sum(variable.size for variable in variables.values())
        return f"{what} of {parts}, out of {total:,} values"


def make_trainable(
    checkpoint: Checkpoint, config: TrainingConfig, overrides: Mapping[str, VariableSource]
) -> TrainableModel:
    """Chooses the variables to train, and adds any adapters. `overrides` add to or replace the checkpoint's sources."""
    uses_lora = bool(config.lora.rank)
    quant = config.weights.quant
    parts = config.weights.parts
    ship = config.weights.ship
    if checkpoint.quantized_type and not uses_lora:
        raise InputError(
            f"{checkpoint.name} is {checkpoint.quantized_type}, which cannot be trained. "
            "Add --lora-rank, or give the float model."
        )
    # Only LoRA leaves the base weights frozen, and so lets a file's quantised ones stay quantised.
    keep_quantized = uses_lora and not ship
    module, sources = module_and_sources(
        checkpoint, checkpoint.parts, quant, overrides, keep_quantized=keep_quantized, before_shipping=True
    )
    announce_weight_types(checkpoint, module, quant, keep_quantized)
    part_of = part_of_variables(checkpoint, parts)
    if uses_lora:
        adapters = add_adapters(checkpoint, module, config, sources)
        sources |= adapters.first_values
        trained = adapters.factors | _saved_modules(checkpoint, module, part_of)
    else:
        trained = {name: part_of[name] for name in named(module, nnx.Param) if name in part_of}
    trained |= {link.variable: link.part for link in checkpoint.table if link.variable in checkpoint.new_variables}
    if not trained:
        raise InputError(f"The {' and '.join(parts)} part has no projection to adapt. Leave out --lora-rank.")
    if config.weights.add_tokens or "decoder" in parts:
        trained |= {name: "decoder" for name in sources if name.endswith(TOKEN_ROWS)}
    idle_parts = set(parts) - set(trained.values())
    if uses_lora and idle_parts and not config.lora.targets:
        log.warning("The %s has no projection to adapt, so it stays as it is.", " and ".join(sorted(idle_parts)))
    for path, stack in named(module, StackedLayers).items():
        stack.is_trained = any(name.startswith(f"{path}.") for name in trained)
    compute_dtype = np.dtype(config.weights.dtype)
    dtypes = {
        name: FLOAT32 if name in trained else dtype_of(variable, compute_dtype)
        for name, variable in named_variables(module).items()
    }
    roundings = file_roundings(checkpoint, ship, sources) if ship else {}
    changing = {name: rounding for name, rounding in roundings.items() if name in trained or has_adapter(name, sources)}
    sources = shipped_sources(sources, {name: roundings[name] for name in roundings.keys() - changing.keys()})
    # The file is rounded from the stored values, which the compute dtype may be too narrow for.
    dtypes |= {name: FLOAT32 for name in changing if sources[name].dtype != compute_dtype}
    return TrainableModel(module, sources, trained, dtypes, changing)


def _saved_modules(checkpoint: Checkpoint, module: nnx.Module, part_of: Mapping[str, str]) -> dict[str, str]:
    """Returns the parts of the variables that a PEFT adapter's `modules_to_save` names, which train in full."""
    if not (adapter := checkpoint.adapter):
        return {}
    floats = {name for name, variable in named(module, nnx.Param).items() if is_float(variable.dtype)}
    trained = {name: part_of[name] for name in sorted(adapter.saved & floats & part_of.keys())}
    changed = [whole.link for whole in adapter.wholes]
    changed += [factors.link for factors in adapter.factors if not factors.on_projection]
    if frozen := [link.name for link in changed if link.variable not in trained]:
        log.warning("The adapter's changes to %s apply, but are not trained further.", first_few(frozen))
    return trained
