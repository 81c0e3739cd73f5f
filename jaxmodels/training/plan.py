"""What a run would need on a TPU, from the real compiler, on a machine with no TPU and no weights."""

import math
import re
import time
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmodels.inputs.media import TOWERS
from jaxmodels.layers.einsum import Einsum
from jaxmodels.layers.specs import BOUNDS
from jaxmodels.progress import log, ticking
from jaxmodels.quantization.calibrate import range_holders
from jaxmodels.sharding import Devices
from jaxmodels.training.api import make_recipe
from jaxmodels.training.feeds import largest_row
from jaxmodels.training.program import Program
from jaxmodels.training.topology import Topology
from jaxmodels.training.trainee import plan_trainee
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import named
from jaxmodels.weights.variables import ArraySource

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan:
    bytes_per_chip: int
    fits: bool
    resident_bytes: int
    """Weights and optimiser state, which stay on the chip between steps."""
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
    **settings: Any,
) -> Plan:
    """Each example holds the given number of each kind of medium, at its largest.

    Unless `exact`, the compiler tunes less than it does for a run, which is several times as quick.
    """
    if not exact:
        jax.config.update("jax_optimization_level", "O1")
    if pmap:
        # pmap runs only on real devices. Its step is this one on a single chip, with a sum of gradients added.
        mesh = f"data={len(chips)}"
    checkpoint, recipe = make_recipe(checkpoint, **{"batch_size": len(chips) * accumulate, **settings})
    trainee = plan_trainee(checkpoint, recipe, {})
    if recipe.quant == "fake":
        lacking = [path for tower in TOWERS for path in range_holders(trainee.module, tower)]
        einsums = named(trainee.module, Einsum)
        added = {
            f"{path}.clip_{bound}": ArraySource(np.zeros(einsums[path].stack_shape))
            for path in lacking
            for bound in BOUNDS
        }
        trainee = plan_trainee(checkpoint, recipe, added)
    for einsum in named(trainee.module, Einsum).values():
        einsum.quant = recipe.quant if einsum.clipped else "clamp"
    devices = Devices.choose(mesh, False, max(recipe.batch_size // accumulate, 1), chips)
    row, content = largest_row(checkpoint, recipe, media)
    log.info("Compiling for %s, on %s.", trainee.summary(), devices)
    log.info("A step is %d examples of %s.", recipe.batch_size, content)
    with ticking("Compiling"):
        return _compile(Program(trainee, recipe, devices, accumulate), row, topology)


def _compile(program: Program, row: Any, topology: Topology) -> Plan:
    arrays = jax.tree.leaves((program.abstract_state, program.abstract_frozen))
    resident = sum(math.prod(each.sharding.shard_shape(each.shape)) * each.dtype.itemsize for each in arrays)
    began, refused = time.monotonic(), False
    try:
        memory = program.trace(row).lower().compile().memory_analysis()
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
