"""A run from start to finish, or from its last checkpoint."""

import contextlib
import dataclasses
import itertools
import signal
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import use_persistent_cache
from jaxmodels.progress import log, progress
from jaxmodels.quantization.calibrate import calibrate, range_sources
from jaxmodels.sharding import Devices
from jaxmodels.training.batches import prefetched
from jaxmodels.training.corpus import Corpus
from jaxmodels.training.feeds import Feed, check_parts_have_data, make_feed, open_corpus
from jaxmodels.training.program import Program, check_batch
from jaxmodels.training.recipe import Recipe
from jaxmodels.training.run_folder import RunFolder
from jaxmodels.training.step import Arrays
from jaxmodels.training.trainee import plan_trainee, random_weights
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import load_module, set_quant
from jaxmodels.weights.quantized import check_ranges
from jaxmodels.weights.variables import FLOAT32, Source

_CALIBRATION_INPUTS = 32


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


def run_recipe(
    checkpoint: Checkpoint,
    recipe: Recipe,
    devices: Devices,
    *,
    data: str,
    out: str,
    validation_data: str | None,
    save_every: int,
    accumulate: int,
) -> Run:
    check_batch(recipe.batch_size, accumulate, devices)
    use_persistent_cache()
    folder, settings = RunFolder(out), dataclasses.asdict(recipe) | {"model": checkpoint.fingerprint}
    folder.check_settings(settings)
    corpus = open_corpus(checkpoint, data)
    feed = make_feed(checkpoint, recipe, corpus, recipe.seed)
    check_parts_have_data(recipe, feed)
    validation = make_feed(checkpoint, recipe, open_corpus(checkpoint, validation_data), 0) if validation_data else None

    start = random_weights(checkpoint, recipe)
    ranges = _calibrated_ranges(checkpoint, corpus, start) if recipe.quant == "fake" else {}
    trainee = plan_trainee(checkpoint, recipe, start | ranges)
    check_ranges(trainee.sources, checkpoint.name)
    set_quant(trainee.module, recipe.quant, trainee.sources)
    program = Program(trainee, recipe, devices, accumulate)
    log.info("Training %s, on %s.", trainee.summary(), devices)
    log.info("An epoch is %s.", feed)

    record = {
        "base": None if recipe.from_scratch else checkpoint.origin,
        "calibrated": bool(ranges),
        "settings": settings | {"data": corpus.fingerprint},
    }
    with folder.opened(checkpoint, record):
        run = Run(out, folder.step)
        if run.step:
            log.info("%s has done %d of %d steps.", out, run.step, recipe.steps)
        if run.step < recipe.steps:
            _Loop(program, folder, feed, validation, save_every).run(run)
    run.finished = run.step == recipe.steps
    return run


class _Loop:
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
        constants = {name: self._frozen[name] for name in self._program.trainee.constants}
        state, constants = jax.device_get((self._state, constants)) if self._via_host else (self._state, constants)
        # Shuffling is the only randomness, so these numbers are the whole random state and data position.
        position = {"step": step, "seed": self._recipe.seed, "sequences": step * self._recipe.batch_size}
        self._folder.save(step, state, constants, position)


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


def _calibrated_ranges(checkpoint: Checkpoint, corpus: Corpus, start: dict[str, Source]) -> dict[str, Source]:
    """From the first inputs of each kind, on one device, so that every host and every resumption finds the same."""
    if not corpus.media:
        return {}
    module = load_module(checkpoint, checkpoint.parts_for(*corpus.media), FLOAT32, None, "clamp", start)

    def first_inputs(kind: str) -> Iterator:
        media = (item for row in range(len(corpus.lengths)) for item in corpus.example(row).media)
        return itertools.islice((item for item in media if item.kind == kind), _CALIBRATION_INPUTS)

    paths = calibrate(module, itertools.chain.from_iterable(map(first_inputs, corpus.media)))
    if paths:
        log.info(
            "Calibrated the ranges of %d projections on up to %d inputs of each kind.", len(paths), _CALIBRATION_INPUTS
        )
    return range_sources(module, paths)
