"""What a family tells the shared code. Nothing outside a family's folder asks which family it has."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from jaxmodels.inputs.media import Processor
from jaxmodels.models.table import Table
from jaxmodels.settings import Settings

PARTS = ("decoder", "vision", "audio")


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    """The values of `model_type` in config.json that mean this family."""
    read_config: Callable[[Settings], Any]
    """Gives a frozen dataclass with a field for each of the family's parts, which is None for an absent one."""
    tables: Mapping[str, Callable[[Any], Table]]
    """A table for each way in which checkpoints name the tensors."""
    module: str
    """Where the NNX module is, as "package:class". Only loading imports it, and JAX with it."""
    make_processor: Callable[[Any, Settings], Processor] = lambda config, settings: Processor()
    starts_with_bos: bool = False

    def module_class(self) -> Any:
        return pkgutil.resolve_name(self.module)
