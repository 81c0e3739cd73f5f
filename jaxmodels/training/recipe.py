"""The settings of a run. None may change when it resumes; the devices and how often it saves may."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
from jax.typing import DTypeLike

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.opening import with_new_classes
from jaxmodels.errors import InputError
from jaxmodels.files import local_path
from jaxmodels.formats.tensor import compute_dtype
from jaxmodels.inputs.pictures.masks import Colours
from jaxmodels.layers.projection.weight_types import QUANTIZED_TYPES
from jaxmodels.layers.specs import LORA_A, Quant
from jaxmodels.settings import split_names
from jaxmodels.training.segmentation_settings import with_segmentation_settings

SCHEDULES = ("cosine", "linear", "constant")

# The settings that only some objectives have, with each one's default.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "sft": {"loss": None, "load_balancing": None},
    "dpo": {"beta": 0.1, "loss_type": "sigmoid"},
    "grpo": {"beta": 0.04, "temperature": 1.0, "max_new_tokens": 256, "num_generations": None, "reward": ()},
    "distill": {"beta": 0.0, "temperature": 1.0, "teacher": None},
}
SMALLEST_GROUP = 2
_LARGEST_DEFAULT_GROUP = 8

_LEAST_COUNTS = {
    "num_generations": SMALLEST_GROUP,
    **dict.fromkeys(("batch_size", "sequence_length", "max_image_tokens", "max_new_tokens"), 1),
    **dict.fromkeys(("warmup_steps", "lora_rank", "seed", "images", "clips"), 0),
}
_LARGEST = float(np.finfo(np.float32).max)
# NaN fails every comparison, so none of these lets it through.
_REAL_NUMBERS = {
    "learning_rate": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "epochs": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "validation_split": (lambda value: 0 < value < 1, "a share between 0 and 1, such as 0.05"),
    "lora_alpha": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "weight_decay": (lambda value: 0 <= value <= _LARGEST, "a finite number of at least 0"),
    "temperature": (lambda value: 0 < value <= _LARGEST, "a finite number above 0"),
    "beta": (lambda value: 0 <= value <= _LARGEST, "a finite number of at least 0"),
    "load_balancing": (lambda value: 0 <= value <= _LARGEST, "a finite number of at least 0"),
    "dice": (lambda value: 0 <= value <= _LARGEST, "a finite number of at least 0"),
    "lora_dropout": (lambda value: 0 <= value < 1, "a share of at least 0 and below 1"),
    "max_grad_norm": (lambda value: value > 0, "a number above 0, or inf for no clipping"),
}


@dataclass(frozen=True)
class Recipe:
    """A run's settings. A new field's default must be what runs did without it, since older records lack it."""

    steps: int
    """With `epochs`, it is 0 until the data has been counted."""
    train: tuple[str, ...]
    dtype: str
    quant: Quant
    batch_size: int = 8
    learning_rate: float = 2e-4
    warmup_steps: int | None = 0
    """None is a share of the steps, which `with_steps` works out."""
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    sequence_length: int | None = None
    pack: bool = True
    lora_rank: int = 0
    lora_alpha: float | None = None
    lora_targets: tuple[str, ...] = ()
    adapts_only_named: bool = False
    """Whether a projection that is fused with one of the `lora_targets` stays as it is."""
    from_scratch: bool = False
    seed: int = 0
    classes: tuple[str, ...] = ()
    epochs: float | None = None
    schedule: str = "cosine"
    validation_split: float | None = None
    """The share of the rows that is held out."""
    max_image_tokens: int | None = None
    images: int | None = None
    """The most pictures to pack into one sequence, as `clips` is for sound. A row that has more stays whole."""
    clips: int | None = None
    lora_dropout: float = 0.0
    load_balancing: float | None = None
    class_weights: tuple[float, ...] = ()
    dice: float = 0.0
    """The weight of the Dice term."""
    augment: tuple[str, ...] = ()
    palette: Colours = ()
    lpips: tuple[str, ...] = ()
    """The absolute paths of the weights for UniTok's perceptual term."""
    objective: str = "sft"
    beta: float | None = None
    loss_type: str | None = None
    temperature: float | None = None
    num_generations: int | None = None
    max_new_tokens: int | None = None
    reward: tuple[str, ...] = ()
    """This and the rest only name the run's `Ingredients`."""
    teacher: str | None = None
    loss: str | None = None
    optimizer: str | None = None

    def __post_init__(self) -> None:
        for name, least in _LEAST_COUNTS.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) >= least):
                _refuse(name, value, f"a whole number of at least {least}")
        for name, (is_allowed, wanted) in _REAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, Real) and is_allowed(value)):
                _refuse(name, value, wanted)
        if not self.lora_rank and (self.lora_targets or self.lora_alpha or self.lora_dropout):
            raise InputError("--lora-targets, --lora-dropout and --lora-alpha need --lora-rank.")
        self._check_objective()
        if self.quant in QUANTIZED_TYPES and not self.lora_rank:
            raise InputError(
                f"{self.quant.capitalize()} weights cannot be trained. "
                "Add --lora-rank, or use --quant fake on a float model."
            )
        if self.from_scratch and self.lora_rank:
            raise InputError("LoRA would leave the random weights of --from-scratch as they are. Give one of the two.")
        if self.schedule not in SCHEDULES:
            _refuse("schedule", self.schedule, f"one of {', '.join(SCHEDULES)}")
        if self.steps and (self.warmup_steps or 0) >= self.steps:
            raise InputError(f"--warmup-steps is {self.warmup_steps}. Give fewer than the {self.steps} steps.")

    def _check_objective(self) -> None:
        if self.loss_type not in (None, "sigmoid", "ipo"):
            _refuse("loss_type", self.loss_type, "sigmoid or ipo")
        if self.objective == "dpo" and not self.beta:
            _refuse("beta", self.beta, "a number above 0, such as 0.1")
        if self.objective == "distill" and (self.beta or 0) > 1:
            _refuse("beta", self.beta, "0 for the forward KL, 1 for the reverse, or a number between them")
        if self.objective == "grpo" and self.batch_size % (self.num_generations or 2):
            _refuse("batch_size", self.batch_size, f"a multiple of --num-generations, {self.num_generations or 2}")

    def sequences(self, per_epoch: int) -> int:
        """Returns how many sequences or pictures the whole run takes."""
        return max(round(self.epochs * per_epoch), 1) if self.epochs else self.steps * self.batch_size

    def with_steps(self, steps: int) -> Self:
        if not (isinstance(steps, Integral) and steps >= 1):
            _refuse("steps", steps, "a whole number of at least 1")
        return replace(self, steps=steps, warmup_steps=steps // 20 if self.warmup_steps is None else self.warmup_steps)


def _refuse(name: str, value: object, wanted: str) -> NoReturn:
    raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {wanted}.")


def make_recipe(
    checkpoint: Checkpoint,
    *,
    steps: int | None = None,
    train: str | Sequence[str] | None = None,
    dtype: DTypeLike = "bfloat16",
    quant: Quant | None = None,
    learning_rate: float | None = None,
    warmup_steps: int | None = None,
    lora_targets: str | Sequence[str] = (),
    classes: str | Sequence[str] = (),
    lpips: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
    **settings: Any,
) -> tuple[Checkpoint, Recipe]:
    """Gives the model any new classes, and fills in the defaults that depend on it or on other settings."""
    if (steps is None) == (settings.get("epochs") is None):
        raise InputError("Say how long to train with --steps or with --epochs, and give only one of the two.")
    classes = split_names(classes)
    checkpoint = with_new_classes(checkpoint, classes) if classes else checkpoint
    if checkpoint.family.with_classes and "finetune" not in checkpoint.uses:
        raise InputError(f"{checkpoint.name} is a backbone with no head. Name the classes of a new one with --classes.")
    default_parts = checkpoint.parts_for("finetune")
    if checkpoint.adapter and settings.get("from_scratch"):
        raise InputError("An adapter needs its base's weights. Leave out --adapter or --from-scratch.")
    if checkpoint.has_adapters and not settings.get("from_scratch"):
        default_parts, settings["lora_rank"] = _adapters_to_continue(checkpoint, settings.get("lora_rank"))
    if settings.get("max_image_tokens") and not checkpoint.family.generates:
        raise InputError(f"A {checkpoint.family.name} model takes pictures of one size. Leave out --max-image-tokens.")
    from_scratch = settings.get("from_scratch")
    parts = _names(train or (checkpoint.parts if from_scratch else default_parts))
    parts = _names(checkpoint.parts) if parts == ("all",) else parts
    for part in parts:
        checkpoint.require(part)
    if from_scratch and set(parts) != set(checkpoint.parts):
        raise InputError(f"--from-scratch must train every part: {','.join(checkpoint.parts)}. Leave out --train.")
    settings = _with_own_settings(checkpoint, with_segmentation_settings(checkpoint, settings))
    # Preferences and rewards move a model a long way with each step.
    full_rate, lora_rate = (1e-6, 1e-5) if settings.get("objective") in ("dpo", "grpo") else (2e-5, 2e-4)
    default_rate = 1e-3 if from_scratch else lora_rate if settings.get("lora_rank") else full_rate
    recipe = Recipe(
        steps=0,
        train=parts,
        dtype=compute_dtype(dtype).name,
        quant=checkpoint.choose_quant(quant),
        learning_rate=default_rate if learning_rate is None else learning_rate,
        warmup_steps=warmup_steps,
        lora_targets=_names(lora_targets),
        adapts_only_named=True,
        classes=classes,
        lpips=_lpips_paths(checkpoint, lpips),
        **settings,
    )
    return checkpoint, recipe if steps is None else recipe.with_steps(steps)


def _with_own_settings(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """Fills in the objective's own settings, and refuses those of any other."""
    given = {name: value for name, value in settings.items() if value is not None and value != ()}
    if (objective := given.get("objective", "sft")) not in _OWN_SETTINGS:
        _refuse("objective", objective, f"one of {', '.join(_OWN_SETTINGS)}")
    if not checkpoint.family.generates and (objective != "sft" or "loss" in given):
        what = "Your own loss" if objective == "sft" else f"--objective {objective}"
        raise InputError(f"{what} is for language models, and this is a {checkpoint.family.name} model. Leave it out.")
    for name in given.keys() - _OWN_SETTINGS[objective].keys():
        if others := [each for each, own in _OWN_SETTINGS.items() if name in own]:
            raise InputError(
                f"--{name.replace('_', '-')} goes with --objective {' or '.join(others)}. Give that, or leave it out."
            )
    if given.get("load_balancing") and "loss" in given:
        raise InputError("--load-balancing adds to the built-in loss, which yours replaces. Give one of the two.")
    if given.get("load_balancing") and not (checkpoint.family.generates and checkpoint.decoder_config.experts):
        raise InputError(f"{checkpoint.name} has no experts to balance. Leave out --load-balancing.")
    if objective == "grpo" and isinstance(size := given.get("batch_size", Recipe.batch_size), Integral):
        groups = (count for count in range(SMALLEST_GROUP, _LARGEST_DEFAULT_GROUP + 1) if int(size) % count == 0)
        given.setdefault("num_generations", max(groups, default=SMALLEST_GROUP))
    return settings | {name: given.get(name, default) for name, default in _OWN_SETTINGS[objective].items()}


def _lpips_paths(checkpoint: Checkpoint, given: object) -> tuple[str, ...]:
    paths = given if isinstance(given, list | tuple) else () if given is None else (given,)
    if paths and checkpoint.family.objective != "reconstruction":
        raise InputError(f"--lpips is for UniTok, and this is a {checkpoint.family.name} model. Leave it out.")
    if not all(path and isinstance(path, str | PathLike) for path in paths):
        _refuse("lpips", given, "the path of a file of weights, or a list of such paths")
    return tuple(str(local_path(path).absolute()) for path in paths)


def _adapters_to_continue(checkpoint: Checkpoint, wanted_rank: int | None) -> tuple[list[str], int]:
    """Returns the parts that have adapters, and their rank."""
    links = [link for link in checkpoint.present if link.variable.endswith(LORA_A)]
    if wanted_rank not in (None, rank := checkpoint.adapter.config.rank if checkpoint.adapter else links[0].shape[-1]):
        raise InputError(
            f"{checkpoint.name} has LoRA adapters of rank {rank}. Leave out --lora-rank to train them on. For other "
            "adapters or the weights, merge these with `export --to safetensors`, and train that."
        )
    saved = checkpoint.adapter.saved if checkpoint.adapter else ()
    return [link.part for link in checkpoint.present if link.variable in saved] + [link.part for link in links], rank


def _names(names: str | Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted({*split_names(names)} - {""}))
