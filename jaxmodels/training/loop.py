"""Takes the steps of a run: logging, validating, saving, and stopping when asked to."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.progress import log, progress
from jaxmodels.training.batches import prefetched
from jaxmodels.training.feeds import Feed
from jaxmodels.training.program import Program
from jaxmodels.training.run_folder import RunFolder
from jaxmodels.training.step import Arrays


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


class Loop:
    def __init__(
        self, program: Program, folder: RunFolder, feed: Feed, validation: Feed | None, save_every: int
    ) -> None:
        self._program, self._folder, self._recipe = program, folder, program.step.recipe
        self._feed, self._validation, self._save_every = feed, validation, save_every
        # Under pmap each host holds whole copies, which Orbax takes only as host arrays.
        self._via_host = program.devices.pmap
        self._frozen: Arrays = program.load(program.abstract_frozen)
        self._state = folder.restore(program.abstract_state, self._via_host) if folder.step else program.first_state()

    def run(self, run: Run) -> None:
        steps, size, rows = self._recipe.steps, self._recipe.batch_size, self._program.own_rows.ravel()
        batches = prefetched(lambda step: self._feed.batch((step * size + rows).tolist()), range(run.step, steps))
        with _stop_requests() as stop, progress("Training", steps, "step", run.step) as bar:
            for batch in batches:
                began = time.monotonic()
                self._state, metrics = self._program.run(self._state, self._frozen, batch, stop.is_set())
                if not np.isfinite([metrics.loss, metrics.gradient_norm]).all():
                    raise InputError(
                        f"Step {run.step + 1} gave a loss of {metrics.loss} and a gradient of {metrics.gradient_norm}. "
                        f"The checkpoints in {run.out} are whole. Start a new run with a lower --learning-rate."
                    )
                seconds = time.monotonic() - began
                pace = int(metrics.tokens) / seconds
                values = {
                    "loss": float(metrics.loss),
                    "gradient_norm": float(metrics.gradient_norm),
                    "learning_rate": float(metrics.learning_rate),
                    "seconds": seconds,
                    f"{self._feed.unit}_per_second": pace,
                }
                run.step += 1
                run.losses.append(values["loss"])
                due = run.step % self._save_every == 0 or run.step == steps
                if due and self._validation and not metrics.stop:
                    values["validation_loss"] = run.validation_losses[run.step] = self._validate(self._validation)
                    log.info("Step %d: validation loss %.4f.", run.step, values["validation_loss"])
                self._folder.log(run.step, values)
                if due or metrics.stop:
                    self._save(run.step)
                bar.set_postfix_str(f"loss {values['loss']:.4f}, {pace:,.1f} {self._feed.unit}/s", False)
                bar.update()
                if metrics.stop:
                    break

    def _validate(self, feed: Feed) -> float:
        count, rows = feed.per_epoch, self._program.own_rows.ravel()
        starts, totals = range(0, count, self._recipe.batch_size), np.zeros(2)
        batches = prefetched(lambda start: feed.batch([row if row < count else None for row in start + rows]), starts)
        with progress("Validating", len(starts), "batch") as bar:
            for batch in batches:
                totals += self._program.validate(self._state, self._frozen, batch)
                bar.update()
        return float(totals[0] / totals[1])

    def _save(self, step: int) -> None:
        # The loss shows only the weights before a step's update.
        if not _all_finite(self._state.weights):
            raise InputError(
                f"Step {step} left NaN or infinite weights, which are not saved. The checkpoints in "
                f"{self._folder.name} are whole. Start a new run with a lower --learning-rate or --weight-decay."
            )
        constants = {name: self._frozen[name] for name in self._program.trainee.constants}
        state, constants = jax.device_get((self._state, constants)) if self._via_host else (self._state, constants)
        # Shuffling is the only randomness, so these numbers are the whole random state and data position.
        position = {"step": step, "seed": self._recipe.seed, "sequences": step * self._recipe.batch_size}
        self._folder.save(step, state, constants, position)


@jax.jit
def _all_finite(weights: Arrays) -> jax.Array:
    return jnp.array([jnp.isfinite(each).all() for each in weights.values()]).all()


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM or Ctrl-C asks for a save after the next step. A second Ctrl-C acts as it would have."""
    stop = threading.Event()
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in signals}

    def request(number: int, frame: object) -> None:
        stop.set()
        if number == signal.SIGINT:
            signal.signal(number, usual[signal.SIGINT])

    for number in usual:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
