"""Asks the TPU compiler how much memory a run would need, on a machine with no TPU and no weights."""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

import jax

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import elapsed_time, log
from jaxmodels.training.compiled_step import CompiledStep
from jaxmodels.training.ingredients import Ingredients
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.planning.topology import Topology
from jaxmodels.training.prepare import placeholder_ranges, prepare_step
from jaxmodels.training.recipe import SMALLEST_GROUP, make_recipe

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan:
    bytes_per_chip: int
    fits: bool
    resident_bytes: int
    """The size of the weights and the optimiser's state, which stay on the chip between steps."""
    chip_bytes: int
    compile_seconds: float


def plan_run(
    checkpoint: Checkpoint,
    topology: Topology,
    chips: list[Any],
    mesh: str | None,
    pmap: bool,
    media: dict[str, int],
    accumulate: int = 1,
    exact: bool = False,
    ingredients: Ingredients | None = None,
    **settings: Any,
) -> Plan:
    """Compiles a run's step for examples that hold this many of each kind of medium, at their largest.

    Unless `exact`, the compiler tunes less than it does for a run, which is several times as quick.
    """
    if not exact:
        jax.config.update("jax_optimization_level", "O1")
    if pmap:
        # pmap runs only on real devices. Its step is this one on a single chip, with a sum of gradients added.
        mesh = f"data={len(chips)}"
    # By default each chip takes one row, as far as GRPO's groups allow.
    group = settings.get("num_generations", SMALLEST_GROUP) if settings.get("objective") == "grpo" else 1
    checkpoint, recipe = make_recipe(checkpoint, **{"batch_size": math.lcm(len(chips) * accumulate, group), **settings})
    devices = Devices.choose(mesh, False, max(recipe.batch_size // accumulate, 1), chips)
    objective = objective_for(checkpoint, recipe, ingredients)
    step = prepare_step(objective, devices, accumulate, placeholder_ranges(checkpoint, recipe))
    row, content = objective.largest_row(media)
    log.info("Compiling for %s, on %s.", step.model.summary(), devices)
    log.info("A step is %d examples of %s.", recipe.batch_size, content)
    with elapsed_time("Compiling"):
        return _compile(step, row, topology)


def _compile(step: CompiledStep, row: Any, topology: Topology) -> Plan:
    arrays = jax.tree.leaves((step.abstract_state, step.abstract_frozen))
    resident = sum(math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize for each in arrays)
    began, refused = time.monotonic(), False
    try:
        memory = step.trace(row).lower().compile().memory_analysis()
        needed = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        needed += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error) or "hbm" not in str(error).lower():
            raise
        figure = re.search(r"(?:Used|temporaries \()\s*([\d.]+)([KMGT])", str(error))
        # Despite its wording, the compiler's figure for temporaries includes the arguments.
        needed, refused = max(int(float(figure[1]) * _UNITS[figure[2]]) if figure else 0, resident), True
    fits = not refused and needed <= topology.memory
    return Plan(needed, fits, resident, topology.memory, round(time.monotonic() - began, 1))
