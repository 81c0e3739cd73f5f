"""Turns the options for segmentation, as the user spells them, into a recipe's settings."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.examples.augmentation import AUGMENTATIONS
from jaxmodels.data.examples.palette import Palette
from jaxmodels.errors import InputError, first_few
from jaxmodels.inputs.pictures.masks import class_number
from jaxmodels.models.sapiens2.config import BODY_PARTS, Sapiens2Config
from jaxmodels.settings import split_names

_LIMB_WEIGHTS = (4, 4, 2, 2, 6, 10, 3, 3)
_META_WEIGHTS = (0.1, 10, 10, 3, 2, *_LIMB_WEIGHTS, 1, *_LIMB_WEIGHTS, 1, 1, 10, 10, 10, 10, 10)
"""One for each of the `BODY_PARTS`."""


def with_segmentation_settings(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """The recipe gets a palette's content and not its path, so the file may move but not change when a run resumes."""
    settings = dict(settings)
    given = {name: settings.pop(name, None) for name in ("class_weights", "dice", "augment", "palette")}
    if not (given := {name: value for name, value in given.items() if value is not None and value is not False}):
        return settings
    if "segment" not in checkpoint.uses:
        flag = next(iter(given)).replace("_", "-")
        raise InputError(f"--{flag} is for segmentation, which {checkpoint.name} does not do. Leave it out.")
    config = checkpoint.full_config
    assert isinstance(config, Sapiens2Config) and config.head
    if "class_weights" in given:
        given["class_weights"] = _class_weights(given["class_weights"], config.head.classes)
    if given.get("dice") is True:
        given["dice"] = 1.0
    if "augment" in given:
        given["augment"] = _augmentations(given["augment"])
    if "palette" in given:
        given["palette"] = Palette.read(given["palette"]).numbered(config.head.classes)
    return settings | given


def _augmentations(given: object) -> tuple[str, ...]:
    names = ",".join(map(str, given)) if isinstance(given, list | tuple | set) else "all" if given is True else given
    kinds = {*split_names(str(names))} - {""}
    if unknown := sorted(kinds - {"all", *AUGMENTATIONS}):
        raise InputError(f"--augment has no {unknown[0]!r}. Give all, or some of {','.join(AUGMENTATIONS)}.")
    return tuple(kind for kind in AUGMENTATIONS if kinds & {"all", kind})


def _class_weights(given: Any, classes: Sequence[str]) -> tuple[float, ...]:
    """Takes "meta", or else names with weights or a weight for each class, as text or as Python's own."""
    if isinstance(given, str) and given.lower() == "meta":
        return tuple(map(_meta_weight, classes))
    listed = split_names(given) if isinstance(given, str) else given
    if isinstance(given, Mapping):
        listed = _in_order(given.items(), classes)
    elif isinstance(given, str) and "=" in given:
        listed = _in_order((each.rsplit("=", 1) if "=" in each else (each, None) for each in listed), classes)
    with contextlib.suppress(TypeError, ValueError):
        weights = tuple(map(float, listed))
        if len(weights) == len(classes) and any(weights) and all(0 <= weight < math.inf for weight in weights):
            return weights
    raise InputError(
        f"--class-weights is {given!r:.80}. Give meta, pairs such as {classes[0]}=0.1, or one number for each of the "
        f"{len(classes)} classes. None may be negative, and one must be above 0."
    )


def _in_order(pairs: Iterable[Sequence[Any]], classes: Sequence[str]) -> list[Any]:
    """Returns a weight for each class, which is 1 unless a pair names it."""
    weights = {}
    for name, weight in pairs:
        if (number := class_number(str(name), classes)) is None:
            raise InputError(
                f"--class-weights names {name!r}, which is no class. Give NAME=WEIGHT for some of "
                f"{first_few(classes, 32)}."
            )
        if number in weights:
            raise InputError(f"--class-weights names {classes[number]} twice. Give it one weight.")
        weights[number] = weight
    return [weights.get(number, 1) for number in range(len(classes))]


def _meta_weight(name: str) -> float:
    if (number := class_number(name, BODY_PARTS)) is None:
        raise InputError(
            f"Meta's class weights are for its body parts, and {name} is none. Give your own, as in "
            f"--class-weights {name}=2."
        )
    return float(_META_WEIGHTS[number])
