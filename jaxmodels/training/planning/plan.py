"""Asks a chip's compiler how much memory a run would need, and prices its step, with no chip and no weights."""

import math
import re
import time
from dataclasses import dataclass, replace
from typing import Any

import jax

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_blank
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.sources.base import TRAINING_TEXT_BLOCK
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.errors import InputError
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import elapsed_time, log
from jaxmodels.training.compiled_step import CompiledStep
from jaxmodels.training.fitting import OutOfMemory
from jaxmodels.training.ingredients import Ingredients
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.planning import roofline
from jaxmodels.training.planning.gpu_node import GpuNode
from jaxmodels.training.planning.topology import Topology
from jaxmodels.training.prepare import placeholder_ranges, prepare_step
from jaxmodels.training.recipe import SMALLEST_GROUP, make_recipe
from jaxmodels.training.run_data import DataRequest

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan:
    bytes_per_chip: int
    fits: bool
    resident_bytes: int
    """The size of the weights and the optimiser's state, which stay on the chip between steps."""
    chip_bytes: int
    remat: str | None
    compile_seconds: float
    model_flops: float
    """Those that a step needs, over all the chips."""
    scored: float
    """The share of the tokens that were taken for targets."""
    step_seconds: float | None = None
    """This and the rest are estimates, for GPUs alone."""
    utilisation: float | None = None
    estimate: roofline.Estimate | None = None


def plan_run(
    checkpoint: Checkpoint,
    topology: Topology | GpuNode,
    chips: list[Any],
    mesh: str | None,
    pmap: bool,
    media: dict[str, int],
    accumulate: int = 1,
    exact: bool = False,
    ingredients: Ingredients | None = None,
    remat: str = "auto",
    scored: float | DataRequest = 1.0,
    **settings: Any,
) -> Plan:
    """Compiles a run's step for examples that hold this many of each kind of medium, at their largest.

    `scored` is the share of the tokens that are targets, or the data to find it in. Unless `exact`, a TPU's compiler
    tunes less than it does for a run, which is several times as quick.
    """
    if not exact and isinstance(topology, Topology):
        jax.config.update("jax_optimization_level", "O1")
    if pmap:
        # pmap runs only on real devices. Its step is this one on a single chip, with a sum of gradients added.
        mesh = f"data={len(chips)}"
    # By default each chip takes one row, as far as GRPO's groups allow.
    group = settings.get("num_generations", SMALLEST_GROUP) if settings.get("objective") == "grpo" else 1
    checkpoint, recipe = make_recipe(checkpoint, **{"batch_size": math.lcm(len(chips) * accumulate, group), **settings})
    devices = Devices.choose(mesh, False, max(recipe.batch_size // accumulate, 1), chips)
    objective = objective_for(checkpoint, recipe, ingredients)
    share = _scored_share(objective, scored) if isinstance(scored, DataRequest) else scored
    if not 0 < share <= 1:
        raise InputError(f"--scored is {share}. Give a share above 0 and at most 1, such as 0.25.")
    ranges = placeholder_ranges(checkpoint, recipe)
    step = prepare_step(objective, devices, accumulate, ranges, remat=remat, memory=topology.memory)
    if remat in ("none", "matmuls"):  # A run would fall back, and the question is whether it must.
        del step.fitter.ways[1:]
    row, content = objective.largest_row(media, share)
    log.info("Compiling for %s, on %s.", step.model.summary(), devices)
    log.info("A step has a batch of %d, each of %s.", recipe.batch_size, content)
    with elapsed_time("Compiling"):
        return _compile(step, row, topology, share)


def _scored_share(objective: Objective, request: DataRequest) -> float:
    """Data that cannot be read here, such as a file on the TPU, gives 1, which bounds the time and the memory."""
    if not isinstance(objective, TokenObjective):
        return 1.0
    checkpoint = objective.checkpoint
    recipe = objective.recipe
    if recipe.max_new_tokens:  # The targets are replies that the run will sample.
        return min(recipe.max_new_tokens / objective.longest_allowed, 1.0)
    try:
        rows = open_rows(request.data, replace(request.options, text_block=TRAINING_TEXT_BLOCK))
        if checkpoint.name in releases() and checkpoint.tokenizer_file is None:
            objective = objective_for(open_blank(checkpoint.name), recipe, objective.ingredients)
        dataset = IndexedDataset.checked(rows, objective.example_maker())
    except InputError as error:
        log.warning("%s\nSo the plan takes every token for a target. Give --scored for another share.", error)
        return 1.0
    return min(float(dataset.most_targets.sum() / max((dataset.lengths - 1).sum(), 1)), 1.0)


def _compile(step: CompiledStep, row: Any, topology: Topology | GpuNode, scored: float) -> Plan:
    resident = step.resident_bytes
    compiled = None
    began = time.monotonic()
    try:
        _, compiled, needed = step.compile_for(row)
    except OutOfMemory as error:
        figure = re.search(r"(?:Used|temporaries \()\s*([\d.]+)([KMGT])", str(error.__cause__))
        # Despite its wording, the compiler's figure for temporaries includes the arguments.
        needed = max(int(float(figure[1]) * _UNITS[figure[2]]) if figure else 0, resident)
    plan = Plan(
        bytes_per_chip=needed,
        fits=compiled is not None and needed <= topology.memory,
        resident_bytes=resident,
        chip_bytes=topology.memory,
        remat=step.fitter.ways[0].remat,
        compile_seconds=round(time.monotonic() - began, 1),
        model_flops=step.count_flops(row) * step.step.recipe.batch_size,
        scored=scored,
    )
    if compiled is None or not isinstance(topology, GpuNode):
        return plan
    assert step.devices.mesh is not None
    chips = step.devices.mesh.size
    estimate = roofline.estimate(compiled.as_text(), topology.gpu, chips)
    utilisation = plan.model_flops / (estimate.seconds * chips * topology.gpu.chip.peak_flops)
    return replace(plan, step_seconds=estimate.seconds, utilisation=utilisation, estimate=estimate)
