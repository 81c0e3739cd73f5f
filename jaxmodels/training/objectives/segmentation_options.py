"""Reads the options for segmentation, as the user spells them, against a model's classes."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmodels.data.examples.augmentation import AUGMENTATIONS
from jaxmodels.data.examples.palette import Palette
from jaxmodels.errors import InputError, first_few
from jaxmodels.inputs.pictures.masks import Colours, class_number
from jaxmodels.models.sapiens2.config import BODY_PARTS
from jaxmodels.settings import split_names
from jaxmodels.training.config.training import SegmentationConfig

_LIMB_WEIGHTS = (4, 4, 2, 2, 6, 10, 3, 3)
_META_WEIGHTS = (0.1, 10, 10, 3, 2, *_LIMB_WEIGHTS, 1, *_LIMB_WEIGHTS, 1, 1, 10, 10, 10, 10, 10)
"""One for each of the `BODY_PARTS`."""


class SegmentationOptions(NamedTuple):
    class_weights: tuple[float, ...]
    dice: float
    """The weight of the Dice term."""
    augment: tuple[str, ...]
    palette: Colours

    @classmethod
    def read(cls, config: SegmentationConfig, classes: Sequence[str]) -> "SegmentationOptions":
        in_use = config.in_use
        return cls(
            class_weights=_class_weights(config.class_weights, classes) if "class_weights" in in_use else (),
            dice=config.dice,
            augment=_augmentations(config.augment),
            palette=Palette.read(config.palette).numbered(classes) if "palette" in in_use else (),
        )


def _augmentations(given: object) -> tuple[str, ...]:
    """Takes True, "all", or some kinds in a list or in one string."""
    if given is True:
        return AUGMENTATIONS
    names = ",".join(map(str, given)) if isinstance(given, list | tuple | set) else str(given)
    kinds = set(split_names(names)) - {""}
    if unknown := sorted(kinds - {"all", *AUGMENTATIONS}):
        raise InputError(f"--augment has no {unknown[0]!r}. Give all, or some of {','.join(AUGMENTATIONS)}.")
    return tuple(kind for kind in AUGMENTATIONS if kind in kinds or "all" in kinds)


def _class_weights(given: Any, classes: Sequence[str]) -> tuple[float, ...]:
    """Takes "meta", or else names with weights or a weight for each class, as text or as Python's own."""
    if isinstance(given, str) and given.lower() == "meta":
        return tuple(map(_meta_weight, classes))
    if isinstance(given, Mapping):
        listed = _in_order(given.items(), classes)
    elif isinstance(given, str) and "=" in given:
        listed = _in_order(map(_name_and_weight, split_names(given)), classes)
    elif isinstance(given, str):
        listed = list(split_names(given))
    else:
        listed = given
    with contextlib.suppress(TypeError, ValueError):
        weights = tuple(map(float, listed))
        if len(weights) == len(classes) and any(weights) and all(0 <= weight < math.inf for weight in weights):
            return weights
    raise InputError(
        f"--class-weights is {given!r:.80}. Give meta, pairs such as {classes[0]}=0.1, or one number for each of the "
        f"{len(classes)} classes. None may be negative, and one must be above 0."
    )


def _name_and_weight(pair: str) -> tuple[str, str | None]:
    name, equals, weight = pair.rpartition("=")
    return (name, weight) if equals else (pair, None)


def _in_order(pairs: Iterable[tuple[Any, Any]], classes: Sequence[str]) -> list[Any]:
    """Returns a weight for each class, which is 1 unless a pair names it."""
    weights = {}
    for name, weight in pairs:
        number = class_number(str(name), classes)
        if number is None:
            raise InputError(
                f"--class-weights names {name!r}, which is no class. Give NAME=WEIGHT for some of "
                f"{first_few(classes, 32)}."
            )
        if number in weights:
            raise InputError(f"--class-weights names {classes[number]} twice. Give it one weight.")
        weights[number] = weight
    return [weights.get(number, 1) for number in range(len(classes))]


def _meta_weight(name: str) -> float:
    number = class_number(name, BODY_PARTS)
    if number is None:
        raise InputError(
            f"Meta's class weights are for its body parts, and {name} is none. Give your own, as in "
            f"--class-weights {name}=2."
        )
    return float(_META_WEIGHTS[number])
