"""`jaxmodels.finetune`."""

from collections.abc import Sequence
from os import fspath
from typing import Any

from jax.typing import DTypeLike

from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.layers.specs import Quant
from jaxmodels.settings import split_names
from jaxmodels.sharding import Devices
from jaxmodels.training import hosts
from jaxmodels.training.finetune import run_recipe
from jaxmodels.training.loop import Run
from jaxmodels.training.recipe import Recipe
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.locate import PathLike
from jaxmodels.weights.opening import open_blank, open_checkpoint, with_new_classes


def finetune(
    checkpoint: PathLike,
    *,
    data: PathLike,
    out: PathLike,
    steps: int,
    validation_data: PathLike | None = None,
    save_every: int = 100,
    accumulate: int = 1,
    mesh: str | None = None,
    pmap: bool = False,
    config: PathLike | None = None,
    tokenizer: PathLike | None = None,
    **settings: Any,
) -> Run:
    """Trains, or resumes the run in `out`. The keywords are the flags of `jaxmodels finetune`, such as `lora_rank`."""
    if min(save_every, accumulate) < 1:
        raise InputError("save_every and accumulate must be at least 1.")
    hosts.require_joined()
    opened = (open_blank if settings.get("from_scratch") else open_checkpoint)(checkpoint, config, tokenizer)
    opened, recipe = make_recipe(opened, steps=steps, **settings)
    return run_recipe(
        opened,
        recipe,
        Devices.choose(mesh, pmap, max(recipe.batch_size // accumulate, 1)),
        data=fspath(data),
        out=fspath(out),
        validation_data=fspath(validation_data) if validation_data else None,
        save_every=save_every,
        accumulate=accumulate,
    )


def make_recipe(
    checkpoint: Checkpoint,
    *,
    steps: int,
    train: str | Sequence[str] | None = None,
    dtype: DTypeLike = "bfloat16",
    quant: Quant | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    lora_targets: str | Sequence[str] = (),
    classes: str | Sequence[str] = (),
    **settings: Any,
) -> tuple[Checkpoint, Recipe]:
    """Gives the model any new classes, and fills in the defaults that depend on it or on other settings."""
    classes = split_names(classes)
    checkpoint = with_new_classes(checkpoint, classes) if classes else checkpoint
    if checkpoint.family.with_classes and "finetune" not in checkpoint.uses:
        raise InputError(f"{checkpoint.name} is a backbone with no head. Name the classes of a new one with --classes.")
    usual_parts = checkpoint.parts_for("finetune")
    from_scratch = settings.get("from_scratch")
    parts = _names(train or (checkpoint.parts if from_scratch else usual_parts))
    parts = _names(checkpoint.parts) if parts == ("all",) else parts
    for part in parts:
        checkpoint.require(part)
    if from_scratch and set(parts) != set(checkpoint.parts):
        raise InputError(f"--from-scratch must train every part: {','.join(checkpoint.parts)}. Leave out --train.")
    usual_rate = 1e-3 if from_scratch else 2e-4 if settings.get("lora_rank") else 2e-5
    return checkpoint, Recipe(
        steps=steps,
        train=parts,
        dtype=compute_dtype(dtype).name,
        quant=checkpoint.choose_quant(quant),
        learning_rate=usual_rate if learning_rate is None else learning_rate,
        warmup_steps=steps // 20 if warmup_steps is None else warmup_steps,
        lora_targets=_names(lora_targets),
        classes=classes,
        **settings,
    )


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({*split_names(names)} - {""}))
