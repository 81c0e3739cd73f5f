"""Recognises a checkpoint and accounts for each of its tensors, from headers alone and without JAX."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxmodels.errors import InputError, first_few
from jaxmodels.formats.tensor import LazyTensor, TensorSet
from jaxmodels.inputs.tokenizer import Tokenizer
from jaxmodels.models import FAMILIES
from jaxmodels.models.extras import stored_extras, with_extras
from jaxmodels.models.family import PARTS, Family
from jaxmodels.models.table import Link, Table
from jaxmodels.settings import Settings
from jaxmodels.weights.catalogue import released_configs
from jaxmodels.weights.locate import PathLike, local_copy, locate, tokenizer_of_bucket
from jaxmodels.weights.quantized import check_ranges
from jaxmodels.weights.sidecars import Sidecars
from jaxmodels.weights.variables import StoredVariable, stored_variables


@dataclass(frozen=True)
class Checkpoint:
    name: str
    stored: TensorSet
    sidecars: Sidecars
    family: Family
    settings: Settings
    """Its config.json, or that of the released size which it matches."""
    table: Table
    ignored: str | None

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
        unknown = self.tensors.keys() - {link.name for link in self.table}
        return sorted(name for name in unknown if not (self.ignored and re.match(self.ignored, name)))

    @cached_property
    def misshapen(self) -> list[Link]:
        return [link for link in self.present if not link.dead and not link.fits(self.tensors[link.name].shape)]

    @property
    def is_int8(self) -> bool:
        return any(tensor.dtype == "int8" for tensor in self.tensors.values())

    @cached_property
    def tokenizer_file(self) -> Path | None:
        return self.sidecars.tokenizer_file() or tokenizer_of_bucket(self.name, self.family.name)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_file is None:
            raise InputError(
                f"{self.sidecars.tokenizer or self.name} has no tokenizer.json or tokenizer.model. "
                "Give the model's tokenizer, or its folder, with --tokenizer."
            )
        return Tokenizer(
            self.tokenizer_file,
            starts_with_bos=self.family.starts_with_bos,
            sentencepiece_template=self.family.sentencepiece_template,
        )

    @cached_property
    def whole_config(self) -> Any:
        return self.family.read_config(self.settings)

    def config(self, parts: Collection[str]) -> Any:
        """The family's config, without the other parts."""
        absent = [part for part in PARTS if part not in parts and hasattr(self.whole_config, part)]
        return replace(self.whole_config, **dict.fromkeys(absent))

    def variables(self, parts: Collection[str]) -> dict[str, StoredVariable]:
        """The variables of these parts, once the checkpoint has passed its checks."""
        self.check()
        variables = stored_variables((row for row in self.table if row.part in parts and not row.dead), self.tensors)
        check_ranges(variables, self.name)
        return variables

    def dead_variables(self) -> dict[str, StoredVariable]:
        """Those that nothing reads, but that the checkpoint holds whole."""

        def held(link: Link) -> bool:
            return link.name in self.tensors and link.fits(self.tensors[link.name].shape)

        variables = stored_variables((link for link in self.table if link.dead), self.tensors)
        return {name: variable for name, variable in variables.items() if all(map(held, variable.links))}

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
    location = locate(checkpoint, weights=weights)
    sidecars = Sidecars(location.folder, local_copy(tokenizer) if tokenizer else None)
    sidecars.check_version()
    settings = (
        Settings.read(local_copy(config)) if config else Settings.read_if_present(location.folder / "config.json")
    )
    if described := bool(config) or "model_type" in settings:
        _family(settings).read_config(settings)
    stored = location.tensors()

    def readings(settings: Settings) -> Iterator[Checkpoint]:
        family = _family(settings)
        for scheme in family.schemes.values():
            if stored.format not in (scheme.format, "listing"):
                continue
            adapted = scheme.adapt(settings)
            table = scheme.table(family.read_config(adapted))
            table = with_extras(table, stored_extras(table, stored.tensors))
            yield Checkpoint(str(checkpoint), stored, sidecars, family, adapted, table, scheme.ignored)

    if described:
        best = max(readings(settings), key=lambda reading: len(reading.present), default=None)
        if best is None:
            formats = dict.fromkeys(scheme.format for scheme in _family(settings).schemes.values())
            raise InputError(f"{checkpoint} is {stored.format}. Give this family as {' or '.join(formats)}.")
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
        f"{checkpoint} has no config.json, and its tensors ({first_few(stored.tensors, 2)}) match no supported release "
        f"({', '.join(file.stem for file in released_configs())}). For another size, give its config with --config."
    )


def _family(settings: Settings) -> Family:
    families = {model_type: family for family in FAMILIES for model_type in family.model_types}
    settings.only("model_type", *families)
    return families[settings.text("model_type")]
