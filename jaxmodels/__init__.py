"""Multimodal models in JAX and Flax, loaded straight from their checkpoints.

The names in `__all__` are the public API. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmodels.errors import InputError

if TYPE_CHECKING:
    from jaxmodels.api import Chat, Model, Reply, load
    from jaxmodels.training.api import Run, finetune

__all__ = ["Chat", "InputError", "Model", "Reply", "Run", "finetune", "load"]


def __getattr__(name: str) -> Any:
    # Importing JAX takes over a second, which `--help` and `inspect` should not pay.
    if name in __all__:
        module = "jaxmodels.training.api" if name in ("Run", "finetune") else "jaxmodels.api"
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'jaxmodels' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
