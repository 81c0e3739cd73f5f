"""What a family tells the shared code. Nothing outside a family's folder asks which family it has."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.inputs.media import Processor
from jaxmodels.models.table import Table, native
from jaxmodels.settings import Settings

PARTS = ("decoder", "vision", "audio")


@dataclass(frozen=True)
class Scheme:
    """One way in which checkpoints name and lay out a family's tensors."""

    format: str
    table: Callable[[Any], Table]
    adapt: Callable[[Settings], Settings] = lambda settings: settings
    """Changes config.json, where such checkpoints hold another model than it describes."""
    ignored: str | None = None
    """A pattern for the names of dead tensors that are too many to list."""


def native_scheme(table: Callable[[Any], Table]) -> Scheme:
    return Scheme("orbax", lambda config: native(table(config)))


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json that mean this family."""
    read_config: Callable[[Settings], Any]
    """Gives a frozen dataclass with a field for each of the family's parts, which is None for an absent one."""
    schemes: Mapping[str, Scheme]
    """Every family has "transformers" and "orbax", which can be written as well as read."""
    module: str
    """Where the NNX module is, as "package:class". Only loading imports it, and JAX with it."""
    make_processor: Callable[[Any, Settings], Processor] = lambda config, settings: Processor()
    starts_with_bos: bool = False
    sentencepiece_template: str | None = None
    """The chat template for a bare SentencePiece model, which cannot carry one."""

    def module_class(self) -> Any:
        return pkgutil.resolve_name(self.module)
