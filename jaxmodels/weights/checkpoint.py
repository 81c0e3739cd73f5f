"""Recognises a checkpoint and accounts for each of its tensors, from headers alone and without JAX."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import LazyTensor, TensorSet
from jaxmodels.inputs.tokenizer import Tokenizer
from jaxmodels.models import FAMILIES
from jaxmodels.models.family import PARTS, Family
from jaxmodels.models.table import Link, Table
from jaxmodels.settings import Settings
from jaxmodels.weights.catalogue import released_configs
from jaxmodels.weights.locate import PathLike, locate
from jaxmodels.weights.sidecars import Sidecars


@dataclass(frozen=True)
class Checkpoint:
    name: str
    stored: TensorSet
    sidecars: Sidecars
    family: Family
    settings: Settings
    """Its config.json, or that of the released size which it matches."""
    table: Table

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return self.stored.tensors

    @cached_property
    def present(self) -> list[Link]:
        return [link for link in self.table if link.name in self.tensors]

    @cached_property
    def parts(self) -> list[str]:
        found = {link.part for link in self.present if not link.dead}
        return [part for part in PARTS if part in found]

    @cached_property
    def missing(self) -> list[str]:
        needed = (link for link in self.table if link.part in self.parts and not (link.dead or link.optional))
        return [link.name for link in needed if link.name not in self.tensors]

    @cached_property
    def unexpected(self) -> list[str]:
        return sorted(self.tensors.keys() - {link.name for link in self.table})

    @cached_property
    def misshapen(self) -> list[Link]:
        return [link for link in self.present if not link.dead and not link.fits(self.tensors[link.name].shape)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.sidecars.tokenizer_file(), starts_with_bos=self.family.starts_with_bos)

    def config(self, parts: Collection[str]) -> Any:
        """The family's config, without the other parts."""
        config = self.family.read_config(self.settings)
        return replace(config, **{part: None for part in PARTS if part not in parts and hasattr(config, part)})

    def require(self, part: str) -> None:
        if part not in self.parts:
            held = " and ".join(self.parts)
            raise InputError(f"{self.name} has no {part} weights, only {held}. Give a checkpoint that has them.")

    def check(self) -> None:
        """Refuses a checkpoint that does not match its config exactly."""
        cure = f"Check that the files are whole and that {self.settings.source} is this model's config."
        if self.misshapen:
            link, others = self.misshapen[0], len(self.misshapen) - 1
            tensor = self.tensors[link.name]
            raise InputError(
                f"{tensor.file}: tensor {link.name} has shape {list(tensor.shape)}, not {list(link.stored_shape)}"
                f"{f', and {others} more differ' if others else ''}. {cure}"
            )
        if self.missing:
            raise InputError(f"{self.name} lacks the tensor {first_few(self.missing)}. {cure}")
        if self.unexpected:
            raise InputError(f"{self.name} holds {first_few(self.unexpected)}, which the model cannot use. {cure}")


def open_checkpoint(
    checkpoint: PathLike, config: PathLike | None = None, tokenizer: PathLike | None = None, *, weights: bool = True
) -> Checkpoint:
    stored, folder = locate(checkpoint, weights=weights)
    sidecars = Sidecars(folder, Path(tokenizer) if tokenizer else None)

    def readings(settings: Settings) -> Iterator[Checkpoint]:
        family = _family(settings)
        sizes = family.read_config(settings)
        for make_table in family.tables.values():
            yield Checkpoint(str(checkpoint), stored, sidecars, family, settings, make_table(sizes))

    settings = Settings.read(Path(config)) if config else Settings.read_if_present(folder / "config.json")
    if config or "model_type" in settings:
        best = max(readings(settings), key=lambda reading: len(reading.present))
        if not best.parts:
            raise InputError(
                f"{checkpoint} holds {first_few(stored.tensors) or 'no tensors'}, but {settings.source} describes "
                f"a {best.family.name} model, which has no such tensors. Give the right config with --config."
            )
        return best

    def errors(reading: Checkpoint) -> int:
        return len(reading.misshapen) + len(reading.unexpected) + len(reading.missing)

    candidates = []
    for reading in (each for file in released_configs() for each in readings(Settings.read(file)) if each.parts):
        if not errors(reading):
            return reading
        candidates.append(reading)
    nearest = min(candidates, key=errors, default=None)
    # A few wrong tensors mean a damaged copy of a released size, for which `check` has the better message.
    if nearest and len(nearest.misshapen) + len(nearest.unexpected) <= len(stored.tensors) // 20:
        return nearest
    raise InputError(
        f"{checkpoint} has no config.json, and its tensors ({first_few(stored.tensors, 2)}) match no released size of "
        f"{', '.join(family.name for family in FAMILIES)}. If it is of such a family, give its config with --config."
    )


def _family(settings: Settings) -> Family:
    families = {model_type: family for family in FAMILIES for model_type in family.model_types}
    settings.only("model_type", *families)
    return families[settings.text("model_type")]
