"""A run from start to finish, or from its last checkpoint."""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxmodels.inference.compilation import use_persistent_cache
from jaxmodels.progress import log
from jaxmodels.quantization.calibrate import calibrate, range_sources
from jaxmodels.sharding import Devices
from jaxmodels.training import hosts
from jaxmodels.training.corpus import Corpus
from jaxmodels.training.feeds import check_parts_have_data, make_feed, open_corpus
from jaxmodels.training.loop import Loop, Run
from jaxmodels.training.program import Program, check_batch
from jaxmodels.training.recipe import Recipe
from jaxmodels.training.run_folder import RunFolder
from jaxmodels.training.trainee import plan_trainee, random_weights
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.load import load_module, set_quant
from jaxmodels.weights.quantized import check_ranges
from jaxmodels.weights.variables import FLOAT32, Source

_CALIBRATION_INPUTS = 32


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
    folder, settings = RunFolder(out, checkpoint), dataclasses.asdict(recipe)
    with hosts.failing_together():
        folder.check(settings)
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

    notes = {"base": None if recipe.from_scratch else checkpoint.origin, "calibrated": bool(ranges)}
    with folder.opened(settings | {"data": corpus.fingerprint}, notes):
        run = Run(out, folder.step)
        if run.step:
            log.info("%s has done %d of %d steps.", out, run.step, recipe.steps)
        if run.step < recipe.steps:
            Loop(program, folder, feed, validation, save_every).run(run)
    hosts.gather("Done")  # The first host has more to write, and the others would not wait long at exit.
    run.finished = run.step == recipe.steps
    return run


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
