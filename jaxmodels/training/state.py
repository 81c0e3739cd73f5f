"""What a job holds while it trains, as the `Trainer` and its callbacks share it."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.host_tables import load_table
from jaxmodels.data.batches.base import BatchSource
from jaxmodels.data.workers import prefetched
from jaxmodels.errors import InputError
from jaxmodels.inference.runner import Runner
from jaxmodels.progress import elapsed_time
from jaxmodels.training.config.training import BatchConfig
from jaxmodels.training.run_data import RunData
from jaxmodels.training.run_folder.folder import RunFolder
from jaxmodels.training.run_folder.retention import Best
from jaxmodels.training.step.compiled_step import CompiledStep, shapes_of
from jaxmodels.training.step.train_step import AnyBatch, Arrays


@dataclass
class Run:
    """What one call of `finetune` did. If the run had finished before the call, its losses are the whole run's."""

    out: str
    step: int
    """The last step that has run, in this call or an earlier one."""
    finished: bool = False
    """False if SIGTERM or Ctrl-C interrupted it."""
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
    stopped_early: bool = False
    """Whether `stop_early` or a callback has ended it. It then counts as finished."""

    def __fspath__(self) -> str:
        """Lets a run stand for its folder, as in `load` and `export`."""
        return self.out

    def add_validation(self, step: int, scores: Mapping[str, float]) -> None:
        self.validation_losses[step] = scores["loss"]
        if metrics := {name: score for name, score in scores.items() if name != "loss"}:
            self.validation_metrics[step] = metrics

    def add_history(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """Adds the steps of earlier calls, from their lines of the log."""
        for line in lines:
            self.losses.append(line["loss"])
            for step, prefix in ((0, "initial_validation_"), (line["step"], "validation_")):
                names = [name for name in line if name.startswith(prefix) and isinstance(line[name], int | float)]
                if f"{prefix}loss" in names:
                    self.add_validation(step, {name.removeprefix(prefix): line[name] for name in names})


class TrainerState:
    """Loads the weights, from the model or from the run's last checkpoint, and saves them again."""

    def __init__(self, compiled: CompiledStep, folder: RunFolder, data: RunData, run: Run) -> None:
        self.config = compiled.config
        self.compiled = compiled
        self.folder = folder
        self.data = data
        self.run = run
        self.best: Best | None = folder.best
        # A run that had stopped early, and is asked to go on, gets its full patience again.
        position = {} if folder.position.get("stopped_early") else folder.position
        self.validations_since_best: int = position.get("validations_since_best", 0)
        self.error: Exception | None = None
        """What a callback has raised, for the `Trainer` to raise once the step is saved."""
        self._saved_step = folder.step
        self._compiled_for: set[Hashable] = set()
        # Under pmap each host holds whole copies, which Orbax takes only as host arrays.
        self._via_host = compiled.devices.pmap
        self.frozen: Arrays = compiled.load(compiled.abstract_frozen)
        for table in compiled.offloading.tables.values():
            load_table(table, owner=self)
        if folder.step:
            self.train_state = compiled.resumed_state(folder.restore(compiled.abstract_state, self._via_host))
        else:
            self.train_state = compiled.first_state()

    @property
    def step(self) -> int:
        """The last step whose metrics have arrived."""
        return self.run.step

    def module(self) -> nnx.Module:
        """Returns the model with its current weights, which the next step overwrites. It may lack idle towers."""
        train_step = self.compiled.train_step
        return train_step.filled(train_step.stacks.unstack(self.train_state.weights), self.frozen)

    def runner(self, *, with_idle_towers: bool = False) -> Runner:
        """Returns a runner of `module`, which prompts as the run's own checkpoints will."""
        module = self.module()
        if with_idle_towers:
            self.compiled.offloading.add_idle_towers(module)
        weights = self.config.weights
        runner = Runner(
            self.compiled.objective.checkpoint,
            np.dtype(weights.dtype),
            devices=self.compiled.devices,
            quant=weights.quant,
            max_image_tokens=self.config.batch.max_image_tokens,
            module=module,
        )
        thinks = self.data.batches.dataset.index.thinks
        if thinks is not None:
            runner.default_thinking = thinks
        return runner

    def stop(self, error: Exception | None = None) -> None:
        """Ends the job once this step is saved. Only a callback that has asked for the step's weights may call it."""
        self.error = self.error or error
        self.run.stopped_early = self.error is None

    @property
    def is_stopped(self) -> bool:
        return self.run.stopped_early or self.error is not None

    def batches(
        self, source: BatchSource, steps: Iterable[int], total_sequences: int, layout: BatchConfig
    ) -> Iterator[AnyBatch]:
        """Yields this host's rows of each step's batch. Rows past the `total_sequences` are padding."""
        local_rows = self.compiled.local_rows.ravel().tolist()

        def number_in(row: int) -> int | None:
            number = layout.sequence_in(row)
            return number if number is not None and number < total_sequences else None

        def batch(step: int) -> AnyBatch:
            rows = range(step * layout.size, (step + 1) * layout.size)
            return source.batch([number_in(row) for row in rows], local_rows)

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
        position["validations_since_best"] = self.validations_since_best
        position["stopped_early"] = self.run.stopped_early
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
            raise self.saved_after(error) from error

    def saved_after(self, error: InputError) -> InputError:
        """Saves the last step, and returns the error with word of that."""
        if self.step > self._saved_step:
            self.save()
        saved = f"Step {self.step} is saved. " if self.step else ""
        return InputError(f"{error}\n{saved}Once that is mended, the same command resumes the run.")


@jax.jit
def _all_finite(weights: Arrays) -> jax.Array:
    return jnp.array([jnp.isfinite(weight).all() for weight in weights.values()]).all()
