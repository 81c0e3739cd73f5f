"""One job of a run, from checking its folder and its data to its last checkpoint."""

import dataclasses
import math

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.compilation_cache import use_persistent_cache
from jaxmodels.data.batches.base import BatchSource
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import log
from jaxmodels.training.compiled_step import check_batch
from jaxmodels.training.ingredients import Ingredients
from jaxmodels.training.loop import Intervals, Run, TrainingLoop
from jaxmodels.training.lpips import LpipsWeights
from jaxmodels.training.objectives import objective_for
from jaxmodels.training.prepare import calibrated_ranges, prepare_step, random_weights
from jaxmodels.training.recipe import Recipe
from jaxmodels.training.run_data import DataRequest, RunData
from jaxmodels.training.run_folder.folder import OwnCode, RunFolder
from jaxmodels.training.run_folder.record import model_notes


def train(
    checkpoint: Checkpoint,
    recipe: Recipe,
    ingredients: Ingredients,
    devices: Devices,
    *,
    request: DataRequest,
    out: str,
    intervals: Intervals,
    keep: int,
    accumulate: int,
    remat: str,
    allow_changed_code: bool,
) -> Run:
    """Takes a run to its last step, from its start or from its last checkpoint in `out`."""
    check_batch(recipe.batch_size, accumulate, devices)
    use_persistent_cache()
    folder = RunFolder(out, checkpoint, keep, OwnCode(ingredients.fingerprints(), allow_changed_code))
    not_yet_known = () if recipe.steps else ("steps", "warmup_steps")
    if teacher := ingredients.teacher:  # Its name may change when the run resumes, but not its weights.
        recipe = dataclasses.replace(recipe, teacher=f"weights {teacher.fingerprints['weights']}")
    with hosts.failing_together():
        digests = {"lpips": f"weights {LpipsWeights(recipe.lpips).fingerprint()}"} if recipe.lpips else {}
        known = {name: value for name, value in dataclasses.asdict(recipe).items() if name not in not_yet_known}
        folder.check(known | digests)
    checkpoint = folder.model
    recipe = dataclasses.replace(recipe, adapts_only_named=folder.version >= 3)
    objective = objective_for(checkpoint, recipe, ingredients)
    objective.announce()
    sampler = objective.sampler(devices)
    data = RunData(objective, request, folder)
    batches = data.batches
    _check_parts_have_data(recipe, batches)
    if recipe.epochs:
        steps = math.ceil(recipe.sequences(batches.per_epoch) / recipe.batch_size)
        objective.recipe = recipe = recipe.with_steps(steps)

    initial = random_weights(checkpoint, recipe)
    ranges = calibrated_ranges(checkpoint, batches.dataset, initial) if recipe.quant == "fake" else {}
    step = prepare_step(objective, devices, accumulate, initial | ranges, remat=remat)
    log.info("Training %s, on %s.", step.model.summary(), devices)
    log.info("An epoch is %s.", batches)

    settings = dataclasses.asdict(recipe) | digests | {"data": batches.dataset.fingerprint}
    notes = model_notes(checkpoint) | {"calibrated": bool(ranges)} | ({"base": None} if recipe.from_scratch else {})
    notes["thinking"] = batches.dataset.index.thinks
    with folder.opened(settings, notes, data.new_files):
        run = Run(out, folder.step, skipped_rows=data.skipped_rows, long_rows=data.long_rows)
        if run.step:
            log.info("%s has done %d of %d steps.", out, run.step, recipe.steps)
        if intervals.profile and (intervals.profile[-1] <= run.step or intervals.profile[0] > recipe.steps):
            log.warning(
                "This job runs steps %d to %d. --profile names none of them, so nothing is traced.",
                run.step + 1,
                recipe.steps,
            )
        if run.step < recipe.steps:
            TrainingLoop(step, folder, data, intervals, sampler).run(run)
    hosts.gather("Done")  # The first host has more to write, and the others would not wait long at exit.
    run.finished = run.step == recipe.steps
    run.best_step = folder.best.step if folder.best else None
    scored = run.validation_losses
    if len(scored) > 1 and min(scored, key=scored.__getitem__) == 0:
        log.warning("The validation loss was lowest before the first step. Try a lower --learning-rate.")
    return run


def _check_parts_have_data(recipe: Recipe, batches: BatchSource) -> None:
    idle = [part for part in recipe.train if part in batches.idle_parts]
    source = batches.dataset.source
    names = " or ".join(idle)
    if len(idle) == len(recipe.train):
        raise InputError(f"{source} has no input for the {names} tower. Add some, or train the decoder.")
    if idle:
        log.warning("%s has no input for the %s tower, which will learn nothing.", source, names)
