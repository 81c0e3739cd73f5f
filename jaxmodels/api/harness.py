"""Registers the back end for lm-evaluation-harness as "jaxmodels", which happens when this module is imported."""

from typing import Any

import lm_eval.models  # noqa: F401  The harness lists its own back ends only if nothing is registered yet.
from lm_eval.api.registry import register_model

from jaxmodels.api.model import Model, load
from jaxmodels.evaluation.harness.backend import Backend
from jaxmodels.inference.options import DEFAULT_BATCH_SIZE


@register_model("jaxmodels")
class RegisteredBackend(Backend):
    """Takes `--model_args`, whose other keywords are those of `load`. JAX picks the device, so `device` is not used."""

    def __init__(
        self,
        pretrained: str | Model,
        batch_size: int | str = DEFAULT_BATCH_SIZE,
        max_length: int | None = None,
        device: str | None = None,
        max_batch_size: int | None = None,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        if not str(batch_size).isdecimal():  # Such as the harness's "auto".
            batch_size = max_batch_size or DEFAULT_BATCH_SIZE
        super().__init__(model._runner, int(batch_size), max_length, enable_thinking)
