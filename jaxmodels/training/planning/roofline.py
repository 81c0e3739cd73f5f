"""Prices a program that XLA has compiled for a GPU, kernel by kernel. This is a lower bound, and not a measurement.

A kernel takes the longer of its arithmetic at the chip's peak and its bytes at the chip's bandwidth, and a launch
besides. A loop's body counts once for each trip, and a conditional as its slowest branch unless its
condition is given.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxmodels.parallel.chips import Gpu
from jaxmodels.training.planning.hlo import Computation, Instruction, Program

_LAUNCH_SECONDS = 2e-6
# The host reads the condition of a conditional or of a loop of traced length, and the GPU waits for it.
_HOST_TRIP_SECONDS = 1e-5
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier", "partition-id"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_COLLECTIVE = re.compile(r"all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute")
# The first of these named scopes that a kernel is inside is its part of the model.
_PARTS = {
    "towers": r"_tower\b",
    "attention": r"\battention\b",
    "experts": r"\bexperts\b",
    "head and loss": r"\b(head|loss)\b",
    "layers": r"\blayer_\d+|\bstacked_layers\b",
    "optimiser": r"\boptimizer\b",
}


class Kernel(NamedTuple):
    instruction: Instruction
    launches: int
    seconds: float
    """This and the next two are for one launch, without the launch itself."""
    flops: float
    bytes: float
    bound: str
    """What its time goes to."""


@dataclass(frozen=True)
class Estimate:
    seconds: float
    flops: float
    bytes: float
    kernels: int
    by_bound: dict[str, float]
    """The seconds that go to matmuls, memory traffic, launches, communication and host transfers."""
    by_part: dict[str, float]


def estimate(text: str, gpu: Gpu, chips: int, conditions: Mapping[str, bool] | None = None) -> Estimate:
    """Takes `compiled.as_text()`. Communication and host transfers are taken not to overlap with other work.

    `conditions` says which way a `lax.cond` goes, by the name of the scope directly round it.
    """
    kernels = price_kernels(text, gpu, chips, conditions)
    by_bound: Counter[str] = Counter()
    by_part: Counter[str] = Counter()
    for kernel in kernels:
        scope = kernel.instruction.scope
        part = next((name for name, pattern in _PARTS.items() if re.search(pattern, scope)), "other")
        by_bound.update({kernel.bound: kernel.launches * kernel.seconds})
        by_bound.update({"launches": kernel.launches * _LAUNCH_SECONDS})
        by_part.update({part: _total_seconds(kernel)})
    return Estimate(
        seconds=sum(by_bound.values()),
        flops=sum(kernel.launches * kernel.flops for kernel in kernels),
        bytes=sum(kernel.launches * kernel.bytes for kernel in kernels),
        kernels=sum(kernel.launches for kernel in kernels),
        by_bound=dict(by_bound.most_common()),
        by_part=dict(by_part.most_common()),
    )


def price_kernels(text: str, gpu: Gpu, chips: int, conditions: Mapping[str, bool] | None = None) -> list[Kernel]:
    program = Program.parse(text)
    return list(_Pricer(program, gpu, chips, conditions or {}).kernels(program.entry, 1))


def _total_seconds(kernel: Kernel) -> float:
    return kernel.launches * (kernel.seconds + _LAUNCH_SECONDS)


@dataclass(frozen=True)
class _Pricer:
    program: Program
    gpu: Gpu
    chips: int
    conditions: Mapping[str, bool]

    def kernels(self, computation: Computation, times: int) -> Iterator[Kernel]:
        for op in computation.values():
            if op.kind == "while":
                yield from self._loop(op, times)
            elif op.kind == "conditional":
                yield from self._conditional(op, times)
            elif op.kind in ("call", "async-start"):
                yield from self.kernels(self.program.called(op, "to_apply|calls"), times)
            elif op.kind not in _FREE and not op.kind.endswith("-done"):
                yield self._kernel(op, computation, times)

    def _conditional(self, op: Instruction, times: int) -> Iterator[Kernel]:
        yield Kernel(op, times, _HOST_TRIP_SECONDS, 0, 0, "launches")
        condition = self.conditions.get(op.find(r'op_name="[^"]*?(\w+)/cond"'))
        if condition is None:
            branches = [list(self.kernels(branch, times)) for branch in self.program.branches(op)]
            yield from max(branches, key=lambda kernels: sum(map(_total_seconds, kernels)))
        else:
            taken = "true_computation" if condition else "false_computation"
            yield from self.kernels(self.program.called(op, taken), times)

    def _loop(self, op: Instruction, times: int) -> Iterator[Kernel]:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', op.line):
            trips = int(known[1])
        else:
            # See `expected_trips`. A loop of XLA's own making has no such scope, and counts once.
            expected = re.findall(r"expected_trips_(\d+)", op.scope)
            trips = int(expected[-1]) if expected else 1
            yield Kernel(op, times * trips, _HOST_TRIP_SECONDS, 0, 0, "launches")
        yield from self.kernels(self.program.called(op, "body"), times * trips)

    def _kernel(self, op: Instruction, computation: Computation, times: int) -> Kernel:
        if _COLLECTIVE.match(op.kind):
            # In a ring, each chip sends all but its own share of the whole array, and twice for an all-reduce.
            whole = max(op.largest_array_bytes, sum(computation[name].bytes for name in op.operands))
            sent = whole * (1 - 1 / self.chips) * (2 if op.kind.startswith("all-reduce") else 1)
            return Kernel(op, times, sent / self.gpu.link_bandwidth, 0, 0, "communication")
        if op.is_host_transfer:
            return Kernel(op, times, op.largest_array_bytes / self.gpu.host_bandwidth, 0, 0, "host transfers")
        matmuls = list(self._matmuls(op, computation))
        computing = sum(flops / rate for flops, rate in matmuls)
        moved = self._traffic(op, computation)
        moving = moved / self.gpu.chip.bandwidth
        bound = "matmuls" if computing > moving else "memory traffic"
        return Kernel(op, times, max(computing, moving), sum(flops for flops, _ in matmuls), moved, bound)

    def _matmuls(self, op: Instruction, computation: Computation) -> Iterator[tuple[float, float]]:
        """Yields the FLOPs of each matmul in a kernel, and the chip's rate for it."""
        if op.kind == "fusion":
            inner = self.program.called(op, "calls")
            for part in inner.values():
                yield from self._matmuls(part, inner)
        elif op.kind in ("dot", "convolution", "custom-call") and op.operands:
            operands = [computation[name] for name in op.operands]
            yield _flops(op, operands), self._rate(op, operands[0].dtype)

    def _rate(self, op: Instruction, dtype: str) -> float:
        peak = self.gpu.chip.peak_flops
        if dtype == "s8":
            return 2 * peak
        if dtype == "f16":
            return peak
        # Before Ampere, tensor cores take neither bfloat16 nor float32.
        if self.gpu.compute_capability < (8, 0) or re.search(r"highest|triangularSolve", op.line, re.IGNORECASE):
            return self.gpu.float32_flops
        return peak / 2 if dtype == "f32" else peak

    def _traffic(self, op: Instruction, computation: Computation) -> float:
        if op.kind in _READS_A_PART:
            return 2 * op.bytes
        if op.kind == "dynamic-update-slice":
            return 2 * computation[op.operands[1]].bytes
        if op.kind != "fusion":
            return op.bytes + sum(computation[name].bytes for name in op.operands)
        inner = self.program.called(op, "calls")
        return max(op.bytes + sum(_read(part, inner) for part in inner.values() if part.kind == "parameter"), 0)


def _flops(op: Instruction, operands: list[Instruction]) -> float:
    """Counts the arithmetic of a matmul or convolution, or of a library's kernel that hides one."""
    if op.kind == "dot" or re.search(r"__cublas\$(gemm|lt)", op.line):
        summed = op.find(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')
        return 2 * op.size * math.prod(operands[0].sides[int(axis)] for axis in re.findall(r"\d+", summed))
    if op.kind == "convolution" or "__cudnn$conv" in op.line:
        outputs = op
        kernel = operands[1]
        if "BackwardInput" in op.line:
            outputs = operands[0]
        elif "BackwardFilter" in op.line:
            outputs = operands[1]
            kernel = op
        return 2 * outputs.size * kernel.size / kernel.sides[op.find(r"dim_labels=\w+_(\w+)->").index("o")]
    if "__cudnn$fmha" in op.line:
        # Queries are [B, T, N, H] and keys [B, S, K, H]. The backward pass makes the scores again.
        matmuls = 5 if "Backward" in op.line else 2
        return 2 * matmuls * operands[0].size * operands[1].sides[1] * (0.5 if "CAUSAL" in op.line else 1)
    if "__cublas$triangularSolve" in op.line:
        return op.size * operands[0].sides[-1]
    return 0


def _read(source: Instruction, fusion: Computation) -> float:
    """Returns the bytes that a fusion reads of an array. One that is updated in place takes its size off the result."""
    amount = 0.0
    for user in fusion.values():
        if source.name not in user.operands:
            continue
        is_first = user.operands[0] == source.name
        if user.kind == "bitcast":
            amount += _read(user, fusion)
        elif is_first and user.kind in _READS_A_PART:
            amount += user.bytes
        elif is_first and user.kind in ("dynamic-update-slice", "scatter"):
            amount += fusion[user.operands[-1 if user.kind == "scatter" else 1]].bytes - user.bytes
        else:
            amount += source.bytes
    return min(amount, source.bytes)
