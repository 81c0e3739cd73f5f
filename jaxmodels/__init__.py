"""Multimodal models in JAX and Flax, loaded straight from their checkpoints.

The names in `__all__` are the public API. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmodels.errors import InputError

if TYPE_CHECKING:
    from jaxmodels.api.batch import Batch, token_logprobs
    from jaxmodels.api.chat import Chat
    from jaxmodels.api.commands import evaluate, export, quantize
    from jaxmodels.api.features import Features, features, hidden_states
    from jaxmodels.api.finetune import finetune
    from jaxmodels.api.model import Model, load
    from jaxmodels.api.step import Step
    from jaxmodels.heads.prediction import Prediction
    from jaxmodels.inference.generation import Reply
    from jaxmodels.inference.replies.parser import Delta
    from jaxmodels.models.common.batches import MediaBatch
    from jaxmodels.training.state import Run

__all__ = [
    "Batch",
    "Chat",
    "Delta",
    "Features",
    "InputError",
    "MediaBatch",
    "Model",
    "Prediction",
    "Reply",
    "Run",
    "Step",
    "evaluate",
    "export",
    "features",
    "finetune",
    "hidden_states",
    "load",
    "quantize",
    "token_logprobs",
]

_MODULES = {
    "Batch": "api.batch",
    "Chat": "api.chat",
    "Delta": "inference.replies.parser",
    "Features": "api.features",
    "MediaBatch": "models.common.batches",
    "Model": "api.model",
    "Prediction": "heads.prediction",
    "Reply": "inference.generation",
    "Run": "training.state",
    "Step": "api.step",
    "evaluate": "api.commands",
    "export": "api.commands",
    "features": "api.features",
    "finetune": "api.finetune",
    "hidden_states": "api.features",
    "load": "api.model",
    "quantize": "api.commands",
    "token_logprobs": "api.batch",
}


def __getattr__(name: str) -> Any:
    # Importing JAX takes over a second, which `--help` and `inspect` should not pay.
    if name in _MODULES:
        return getattr(importlib.import_module(f"jaxmodels.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'jaxmodels' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
