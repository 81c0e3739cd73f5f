"""The names that `--train` takes: a model's parts, and the projector, which is a piece of each tower's part."""

from collections.abc import Collection

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWERS

PROJECTOR = "projector"


def require_part(checkpoint: Checkpoint, part: str) -> None:
    if part != PROJECTOR:
        checkpoint.require(part)
    elif not part_of_variables(checkpoint, [PROJECTOR]):
        raise InputError(
            f"{checkpoint.name} has no projector, which lies between a tower and a language model's decoder. "
            f"Give --train some of its parts: {','.join(checkpoint.parts)}."
        )


def part_of_variables(checkpoint: Checkpoint, parts: Collection[str]) -> dict[str, str]:
    """Returns the variables that these parts cover, each with its part. A tower's part includes its projector."""
    projector_paths = tuple(f"{module}." for module in checkpoint.family.projector_modules)
    part_of = {}
    for link in checkpoint.table:
        if link.part in parts:
            part_of[link.variable] = link.part
        elif PROJECTOR in parts and link.part in checkpoint.parts and link.variable.startswith(projector_paths):
            part_of[link.variable] = PROJECTOR
    return part_of


def parts_without_input(checkpoint: Checkpoint, parts: Collection[str], idle: Collection[str]) -> list[str]:
    """Lists those of `parts` that learn nothing from data which leaves the model's `idle` parts without input."""
    has_busy_tower = any(tower in checkpoint.parts and tower not in idle for tower in TOWERS)
    return [part for part in parts if part in idle or (part == PROJECTOR and not has_busy_tower)]
