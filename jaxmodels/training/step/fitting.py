"""Finds the fastest way to run a step that fits in a device's memory, and that its compiler takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax

from jaxmodels.errors import InputError, first_line
from jaxmodels.layers.costs import working_bytes
from jaxmodels.layers.execution import ExecutionOptions, Remat
from jaxmodels.parallel import hosts
from jaxmodels.parallel.sharding import memory_of
from jaxmodels.progress import log

# The rest is for the next batch, the compiled code and fragmentation.
_USABLE_SHARE = 0.9
# A host's memory is shared, and running out of it kills the process. So a CPU keeps only this much for speed's sake.
_CPU_WORKING_BYTES = 2 << 30
# The share of a trace's working memory that an accelerator still needs after fusion, at the least.
_AFTER_FUSION = 0.6
# A block's activations take about a gigabyte, and its matmuls are still large enough to fill a chip.
_BLOCK_TOKENS = 4096
_LEAN_BLOCK_TOKENS = 1024
_LEAN_LOSS_TOKENS = 128
_LEAN_ATTENTION_SCORES = 1 << 24
_ON_DEVICE: tuple[Remat, ...] = ("none", "matmuls", "full")


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes of one device."""

    total: int | None
    """None for a CPU."""
    resident: int
    """Those of the weights and the optimiser's state."""

    @classmethod
    def of(cls, device: jax.Device, resident: int) -> Self:
        """Takes the smallest of the hosts' figures, since they must all compile the same step."""
        return cls(min(hosts.gather(memory_of(device) or 0)) or None, resident)

    def may_hold(self, working: float) -> bool:
        """Judges a trace's working memory, which takes seconds to find where compiling takes minutes."""
        if self.total is None:
            return working <= _CPU_WORKING_BYTES
        return self.resident + _AFTER_FUSION * working <= _USABLE_SHARE * self.total


class Fitted(NamedTuple):
    options: ExecutionOptions
    compiled: jax.stages.Compiled
    needed: int
    """The bytes of one device."""


class OutOfMemory(InputError):
    def __init__(self, cause: object, options: ExecutionOptions) -> None:
        cure = "" if options.remat in ("full", "offload") else "--remat full, "
        super().__init__(
            f"The step does not fit in the device's memory ({first_line(cause)}). Try {cure}--accumulate, a smaller "
            "--batch-size or --sequence-length, --lora-rank, --quant int8, or more devices."
        )


def is_out_of_memory(error: Exception) -> bool:
    """A kernel that overflows a TPU's fast memory gets the same status, and no remat helps it."""
    return "RESOURCE_EXHAUSTED" in str(error) and "vmem" not in str(error).lower()


class Fitter:
    """Holds the `ExecutionOptions` that are still worth trying, from the fastest to the leanest."""

    def __init__(self, options: ExecutionOptions, remat: str, budget: MemoryBudget, batch_shards: int) -> None:
        self._budget = budget
        self._batch_shards = batch_shards
        self._is_automatic = remat == "auto"
        first = 0 if self._is_automatic else _ON_DEVICE.index(remat)
        self.candidates = [replace(options, remat=level) for level in _ON_DEVICE[first:]]
        if budget.total is not None:
            in_blocks = replace(self.candidates[-1], block_tokens=_BLOCK_TOKENS)
            offloaded = replace(in_blocks, remat="offload")
            lean = replace(
                offloaded,
                block_tokens=_LEAN_BLOCK_TOKENS,
                loss_tokens=_LEAN_LOSS_TOKENS,
                attention_scores=_LEAN_ATTENTION_SCORES,
                expert_bytes=0,
            )
            self.candidates += [in_blocks, offloaded, lean]

    def fit(self, trace: Callable[[ExecutionOptions], jax.stages.Traced]) -> Fitted:
        """Compiles the first candidate that fits, or else the last. `trace` traces the step with some options."""
        too_large = math.inf
        while True:
            options = self.candidates[0]
            is_last = len(self.candidates) == 1
            traced = trace(options)
            working = self._working_bytes(traced)
            if not is_last and not self._is_worth_compiling(options, working, too_large):
                del self.candidates[0]
                continue
            try:
                compiled = traced.lower().compile()
            except Exception as error:  # Pallas, Mosaic, cuDNN and XLA each refuse with errors of their own.
                self._after_refusal(error)
                continue
            needed = _bytes_needed(compiled)
            limit = self._budget.total or math.inf
            if self._is_automatic:
                limit *= _USABLE_SHARE
            if is_last or needed <= limit:
                return Fitted(options, compiled, needed)
            too_large = working
            self.fall_back(f"it needs {needed / 1e9:.1f} GB, and there is room for {limit / 1e9:.1f}")

    def fall_back(self, cause: object) -> None:
        if len(self.candidates) == 1:
            raise OutOfMemory(cause, self.candidates[0]) from (cause if isinstance(cause, Exception) else None)
        given_up = self.candidates.pop(0)
        way = f"remat {given_up.remat} in blocks" if given_up.block_tokens else f"remat {given_up.remat}"
        log.warning("The step does not fit with %s (%s). Compiling a leaner one.", way, first_line(cause))

    def _is_worth_compiling(self, options: ExecutionOptions, working: float, too_large: float) -> bool:
        """Judges a trace's working memory. `too_large` is that of a step which the compiler has found not to fit."""
        # A short row is a single block, and would be compiled to the same program again.
        if options.block_tokens and working >= too_large:
            return False
        # Blocks and the host keep the same arrays as "full", so they stand in for it even if the user chose it.
        is_users_choice = not self._is_automatic and options.remat in ("none", "matmuls")
        return is_users_choice or self._budget.may_hold(working)

    def _after_refusal(self, error: Exception) -> None:
        options = self.candidates[0]
        if is_out_of_memory(error):
            self.fall_back(error)
        elif options.kernels and options.platform != "cpu":
            log.warning(
                "The compiler refused the step (%s). Compiling it with plain attention, which is slower.",
                first_line(error),
            )
            self.candidates = [replace(candidate, kernels=False) for candidate in self.candidates]
        elif options.remat == "offload":
            log.warning("The compiler refused the step (%s). Compiling it with no use of the host.", first_line(error))
            self.candidates = [replace(self.candidates[-1], remat="full")]
        else:
            raise error

    def _working_bytes(self, traced: jax.stages.Traced) -> float:
        return working_bytes(traced.jaxpr.jaxpr) / self._batch_shards


def host_bytes(compiled: jax.stages.Compiled) -> int:
    """Returns how much of the host's memory a step takes for each device."""
    memory: Any = compiled.memory_analysis()
    return memory.host_temp_size_in_bytes


def _bytes_needed(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + results + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
