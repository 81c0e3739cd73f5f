"""The public `finetune`."""

from os import fspath
from typing import Any

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import open_blank, open_checkpoint
from jaxmodels.checkpoint.sources.locate import PathLike
from jaxmodels.data.sources.base import DataOptions
from jaxmodels.data.sources.opening import Data
from jaxmodels.errors import InputError
from jaxmodels.parallel import hosts
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.fitting import REMAT_CHOICES
from jaxmodels.training.ingredients import Ingredients
from jaxmodels.training.job import train
from jaxmodels.training.loop import Intervals, Run
from jaxmodels.training.profiling import profiled_steps
from jaxmodels.training.recipe import make_recipe
from jaxmodels.training.run_data import DataRequest


def finetune(
    checkpoint: PathLike,
    *,
    data: Data,
    out: PathLike,
    steps: int | None = None,
    validation_data: Data = None,
    validation_split: float | str | None = None,
    save_every: int = 100,
    validate_every: int | None = None,
    keep: int = 2,
    accumulate: int = 1,
    remat: str = "auto",
    profile: str | None = None,
    allow_changed_code: bool = False,
    mesh: str | None = None,
    pmap: bool = False,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    adapter: PathLike | None = None,
    **settings: Any,
) -> Run:
    """Trains, or resumes the run in `out`. The keywords are the flags of `jaxmodels finetune`, such as `lora_rank`.

    `data` is a path, a glob, a URL or a hub id, a `datasets.Dataset`, a list of rows, or a list of any of these.
    `reward` may be functions. `loss` and `optimizer` replace the cross-entropy and AdamW with your own.
    """
    options = DataOptions.from_flags(settings)
    validation_data = None if validation_data == "" else validation_data
    intervals = Intervals(save_every, save_every if validate_every is None else validate_every, profiled_steps(profile))
    if min(save_every, intervals.validate, keep, accumulate, options.workers) < 1:
        raise InputError("save_every, validate_every, keep, accumulate and workers must be at least 1.")
    if remat not in REMAT_CHOICES:
        raise InputError(f"--remat is {remat!r}. Give one of {', '.join(REMAT_CHOICES)}.")
    share, split_name = (None, validation_split) if isinstance(validation_split, str) else (validation_split, None)
    if share is not None and validation_data is not None:
        raise InputError("--validation-data and a share for --validation-split are two sources. Give one of the two.")
    if validate_every and validation_data is None and validation_split is None:
        raise InputError("--validate-every needs rows to score. Add --validation-data or --validation-split.")
    hosts.require_joined()
    if settings.get("from_scratch") and not adapter:  # The recipe refuses the two together.
        opened = open_blank(checkpoint, config, tokenizer)
    else:
        opened = open_checkpoint(checkpoint, config, tokenizer, adapter)

    def open_teacher(name: str) -> Checkpoint:
        return open_checkpoint(name, *((config, tokenizer) if name == fspath(checkpoint) else ()))

    ingredients = Ingredients.from_settings(settings, open_teacher)
    opened, recipe = make_recipe(opened, steps=steps, validation_split=share, **settings)
    return train(
        opened,
        recipe,
        ingredients,
        Devices.choose(mesh, pmap, max(recipe.batch_size // accumulate, 1)),
        request=DataRequest(data, options, validation_data, split_name),
        out=fspath(out),
        intervals=intervals,
        keep=keep,
        accumulate=accumulate,
        remat=remat,
        allow_changed_code=allow_changed_code,
    )
