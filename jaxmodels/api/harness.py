"""Registers the back end for lm-evaluation-harness as "jaxmodels", which happens when this module is imported."""

from typing import Any

import lm_eval.models  # noqa: F401  The harness lists its own back ends only if nothing is registered yet.
from lm_eval.api.registry import register_model

from jaxmodels.api.model import Model, load
from jaxmodels.evaluation.harness.backend import Backend


@register_model("jaxmodels")
class RegisteredBackend(Backend):
    """Takes `--model_args`, whose other keywords are those of `load`. JAX picks the device, so `device` is not used."""

    def __init__(
        self,
        pretrained: str | Model,
        batch_size: int | str = 8,
        max_length: int | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        size = int(batch_size) if str(batch_size).isdecimal() else max_batch_size or 8
        super().__init__(model._runner, size, max_length, enable_thinking)
