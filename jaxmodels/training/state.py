"""What a job holds while it trains, as the `Trainer` and its callbacks share it."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.workers import prefetched
from jaxmodels.errors import InputError
from jaxmodels.progress import elapsed_time
from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder
from jaxmodels.training.run_folder.retention import Best
from jaxmodels.training.step.compiled_step import CompiledStep, shapes_of
from jaxmodels.training.step.train_step import AnyBatch, Arrays


@dataclass
class Run:
    """What one call of `finetune` did."""

    out: str
    step: int
    """The last step that has run, in this call or an earlier one."""
    finished: bool = False
    """False if SIGTERM or Ctrl-C ended it early."""
    losses: list[float] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)
    best_step: int | None = None
    """The step with the lowest validation loss, whose checkpoint is kept."""
    validation_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """The objective's other figures at each validation, such as DPO's `accuracy`."""
    skipped_rows: int = 0
    """The bad rows that `skip_bad_rows` has left out."""
    long_rows: int = 0
    """The rows that were left out since they fit into no sequence."""


class TrainerState:
    """Loads the weights, from the model or from the run's last checkpoint, and saves them again."""

    def __init__(self, compiled: CompiledStep, folder: RunFolder, data: RunData, run: Run) -> None:
        self.config = compiled.config
        self.compiled = compiled
        self.folder = folder
        self.data = data
        self.run = run
        self.best: Best | None = folder.best
        self._saved_step = folder.step
        self._compiled_for: set[Hashable] = set()
        # Under pmap each host holds whole copies, which Orbax takes only as host arrays.
        self._via_host = compiled.devices.pmap
        self.frozen: Arrays = compiled.load(compiled.abstract_frozen)
        if folder.step:
            self.train_state = compiled.resumed_state(folder.restore(compiled.abstract_state, self._via_host))
        else:
            self.train_state = compiled.first_state()

    @property
    def step(self) -> int:
        """The last step whose metrics have arrived."""
        return self.run.step

    def module(self) -> nnx.Module:
        """Returns the model with its current weights. The next step overwrites them."""
        train_step = self.compiled.train_step
        return train_step.filled(train_step.stacks.unstack(self.train_state.weights), self.frozen)

    def batches(self, source: BatchSource, steps: Iterable[int], total_sequences: int) -> Iterator[AnyBatch]:
        """Yields this host's rows of each step's batch. Rows past the `total_sequences` are padding."""
        size = self.config.batch.size
        local_rows = self.compiled.local_rows.ravel().tolist()

        def batch(step: int) -> AnyBatch:
            numbers = range(step * size, (step + 1) * size)
            return source.batch([number if number < total_sequences else None for number in numbers], local_rows)

        return prefetched(batch, steps)

    @contextlib.contextmanager
    def showing_compilation(self, program: str, batch: AnyBatch) -> Iterator[bool]:
        """Yields whether this is the first batch of its shapes, for which the program must be compiled."""
        key = program, shapes_of(batch)
        is_new = key not in self._compiled_for
        self._compiled_for.add(key)
        with elapsed_time(f"Compiling {program}") if is_new else contextlib.nullcontext():
            yield is_new

    def save(self) -> None:
        # A step's loss is that of the weights before its update, so a finite loss does not vouch for these.
        if not _all_finite(self.train_state.weights):
            raise InputError(
                f"Step {self.step} left NaN or infinite weights, which are not saved. The checkpoints in "
                f"{self.folder.name} are whole. Start a new run with a lower --learning-rate or --weight-decay."
            )
        constants = {name: self.frozen[name] for name in self.compiled.model.constants}
        train_state = self.compiled.train_step.stacks.unstack(self.train_state)
        if self._via_host:
            train_state, constants = jax.device_get((train_state, constants))
        # All randomness follows from these numbers, so they are the whole random state and data position.
        position: dict[str, Any] = {
            "step": self.step,
            "seed": self.config.seed,
            "sequences": self.step * self.config.batch.size,
        }
        position["data"] = self.data.position_after(self.step)
        self.folder.save(self.step, train_state, constants, position, self.best)
        self._saved_step = self.step

    @contextlib.contextmanager
    def saving_if_a_reward_fails(self) -> Iterator[None]:
        """A reward that fails has done no harm to the weights, so no step need be lost."""
        try:
            yield
        except InputError as error:
            self.folder.forget_reward()
            if self.step > self._saved_step:
                self.save()
            saved = f"Step {self.step} is saved. " if self.step else ""
            raise InputError(f"{error}\n{saved}Once that is mended, the same command resumes the run.") from error


@jax.jit
def _all_finite(weights: Arrays) -> jax.Array:
    return jnp.array([jnp.isfinite(weight).all() for weight in weights.values()]).all()
