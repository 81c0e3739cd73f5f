"""Asks a chip's compiler how much memory a run would need, and prices its step, with no chip and no weights."""

import math
import re
import time
from collections import Counter
from dataclasses import dataclass, replace

import jax

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_blank
from jaxmodels.checkpoint.sources.catalogue import releases
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.sources.opening import open_rows
from jaxmodels.errors import InputError
from jaxmodels.layers.projection.host_table import HostTable
from jaxmodels.parallel.mesh import parse_mesh
from jaxmodels.parallel.sharding import CONTEXT, Devices
from jaxmodels.progress import elapsed_time, log
from jaxmodels.training.config.objectives import GRPOConfig
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.model_defaults import fit_to_model
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.objectives.base import Objective
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.planning import roofline
from jaxmodels.training.planning.gpu_node import GpuNode
from jaxmodels.training.planning.topology import Topology
from jaxmodels.training.run_data import reading_options
from jaxmodels.training.step.compiled_step import CompiledStep
from jaxmodels.training.step.fitting import OutOfMemory, host_bytes
from jaxmodels.training.step.offloading import Workload
from jaxmodels.training.step.prepare import placeholder_ranges, prepare_step
from jaxmodels.training.step.train_step import AnyBatch, BatchWithRows

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Plan:
    bytes_per_chip: int
    fits: bool
    resident_bytes: int
    """The size of the weights and the optimiser's state, which stay on the chip between steps."""
    chip_bytes: int
    remat: str | None
    block_tokens: int | None
    """How many tokens a chip takes through a layer at once, if not all."""
    left_out: list[str]
    """The weights that are not on the chip: idle towers, and a per-layer table that stays on the host."""
    compile_seconds: float
    model_flops: float
    """Those that a step needs, over all the chips."""
    scored: float
    """The share of the tokens that were taken for targets."""
    host_bytes: int = 0
    """The layers' inputs that wait in the host's memory, for each chip."""
    step_seconds: float | None = None
    """This and the rest are estimates, for GPUs alone."""
    utilisation: float | None = None
    estimate: roofline.Estimate | None = None


def plan_run(
    checkpoint: Checkpoint,
    config: TrainingConfig,
    topology: Topology | GpuNode,
    chips: list[jax.Device],
    media: dict[str, int],
    *,
    scored: float | None = None,
    exact: bool = False,
    memory: int | None = None,
) -> Plan:
    """Compiles a run's step for examples that hold this many of each kind of medium, at their largest.

    `scored` is the share of the tokens that are targets, by default that of the config's data. Unless `exact`, a TPU's
    compiler tunes less than it does for a run, which is several times as quick. `memory` is the bytes that JAX may
    use of a chip, if they are not the topology's own.
    """
    if not exact and isinstance(topology, Topology):
        jax.config.update("jax_optimization_level", "O1")
    checkpoint, config = fit_to_model(checkpoint, _with_default_batch(config, len(chips)))
    # pmap runs only on real devices. Its step is this one on a single chip, with a sum of gradients added.
    mesh = f"data={len(chips)}" if config.job.pmap else config.job.mesh
    devices = Devices.choose(mesh, False, config.micro_batch_size, chips)
    objective = objective_for(checkpoint, config, reads_weights=False)
    share = _scored_share(objective) if scored is None else scored
    if not 0 < share <= 1:
        raise InputError(f"--scored is {share}. Give a share above 0 and at most 1, such as 0.25.")
    kinds = frozenset(kind for kind, count in media.items() if count)
    workload = Workload(objective.longest_allowed, kinds, bool(config.data.stream))
    memory = memory or topology.memory
    ranges = placeholder_ranges(checkpoint, config)
    step = prepare_step(objective, devices, ranges, memory=memory, workload=workload)
    if config.job.remat in ("none", "matmuls"):  # A run would fall back, and the question is whether it must.
        del step.fitter.candidates[1:]
    row, content = objective.largest_row(media, share)
    log.info("Compiling for %s, on %s.", step.model.summary(), devices)
    log.info("A step has a batch of %d, each of %s.", config.batch.size, content)
    with elapsed_time("Compiling"):
        return _compile(step, row, topology, memory, share)


def _with_default_batch(config: TrainingConfig, chips: int) -> TrainingConfig:
    """By default each chip takes one row, or one piece of a row under `context`, as far as GRPO's groups allow."""
    pieces = parse_mesh(config.job.mesh, chips).get(CONTEXT, 1) if config.job.mesh else 1
    group_size = config.objective.num_generations if isinstance(config.objective, GRPOConfig) else 1
    size = math.lcm(chips // pieces * config.job.accumulate, group_size)
    return config.replace(batch=config.batch.with_defaults(size=size))


def _scored_share(objective: Objective) -> float:
    """Data that cannot be read here, such as a file on the TPU, gives 1, which bounds the time and the memory."""
    checkpoint = objective.checkpoint
    config = objective.config
    if not config.data.sources or not isinstance(objective, TokenObjective):
        return 1.0
    if isinstance(config.objective, GRPOConfig):  # The targets are replies that the run will sample.
        return min(config.objective.max_new_tokens / objective.longest_allowed, 1.0)
    options = reading_options(config.data)
    try:
        rows = open_rows(config.data.sources, options)
        if checkpoint.name in releases() and checkpoint.tokenizer_file is None:
            objective = objective_for(open_blank(checkpoint.name), config, reads_weights=False)
        dataset = IndexedDataset.checked(rows, objective.example_maker())
    except InputError as error:
        log.warning("%s\nSo the plan takes every token for a target. Give --scored for another share.", error)
        return 1.0
    inputs = max((dataset.lengths - 1).sum(), 1)
    return min(float(dataset.most_targets.sum() / inputs), 1.0)


def _compile(step: CompiledStep, row: AnyBatch, topology: Topology | GpuNode, memory: int, scored: float) -> Plan:
    resident = step.resident_bytes
    compiled = None
    began = time.monotonic()
    try:
        _, compiled, needed = step.compile_for(row)
    except OutOfMemory as error:
        figure = re.search(r"(?:Used|temporaries \()\s*([\d.]+)([KMGT])", str(error.__cause__))
        # Despite its wording, the compiler's figure for temporaries includes the arguments.
        reported = int(float(figure[1]) * _UNITS[figure[2]]) if figure else 0
        needed = max(reported, resident)
    plan = Plan(
        bytes_per_chip=needed,
        fits=compiled is not None and needed <= memory,
        resident_bytes=resident,
        chip_bytes=memory,
        remat=step.fitter.candidates[0].remat,
        block_tokens=step.fitter.candidates[0].block_tokens,
        left_out=step.offloading.left_out,
        compile_seconds=round(time.monotonic() - began, 1),
        model_flops=step.count_flops(row) * step.config.batch.size,
        scored=scored,
        host_bytes=0 if compiled is None else host_bytes(compiled),
    )
    if compiled is None or not isinstance(topology, GpuNode):
        return plan
    chips = step.mesh.size
    estimate = roofline.estimate(str(compiled.as_text()), topology.gpu, chips)
    estimate = _with_sent_rows(estimate, step, row, topology)
    utilisation = plan.model_flops / (estimate.seconds * chips * topology.gpu.chip.peak_flops)
    return replace(plan, step_seconds=estimate.seconds, utilisation=utilisation, estimate=estimate)


def _with_sent_rows(estimate: roofline.Estimate, step: CompiledStep, row: AnyBatch, node: GpuNode) -> roofline.Estimate:
    """Adds the way from the host of a table's rows, which the compiled program does not show."""
    sent = step.offloading.with_rows(row, HostTable.abstract_rows)
    if not isinstance(sent, BatchWithRows):
        return estimate
    row_bytes = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(sent.rows))
    rows_per_chip = step.config.batch.size // step.devices.batch_shards
    seconds = rows_per_chip * row_bytes / node.gpu.host_bandwidth
    by_bound = Counter(estimate.by_bound) + Counter({"host transfers": seconds})
    by_part = Counter(estimate.by_part) + Counter({"other": seconds})
    return replace(
        estimate,
        seconds=estimate.seconds + seconds,
        by_bound=dict(by_bound.most_common()),
        by_part=dict(by_part.most_common()),
    )
