"""The user's own loss, on the batches of supervised fine-tuning."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.errors import InputError
from jaxmodels.evaluation.reply_functions import name_of
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.config.objectives import SFTConfig
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.next_token import NextTokenObjective
from jaxmodels.training.run_folder.code_fingerprints import of_function


class CustomObjective(NextTokenObjective):
    reads_only_its_batch = False

    @property
    def _function(self) -> Callable[..., Any]:
        function = self.own_config(SFTConfig).loss
        assert function
        return function

    def recorded_settings(self) -> dict[str, Any]:
        return {"loss": name_of(self._function)}

    def code_fingerprints(self) -> dict[str, str]:
        return {"loss": of_function(self._function)}

    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        count = self.target_count(batch)
        # A micro-batch that is all padding gets one target, which weighs nothing, so that the user's mean is finite.
        first_target = jnp.where(count == 0, 0, batch.targets[0, 0])
        result = self._function(module, batch._replace(targets=batch.targets.at[0, 0].set(first_target)))
        has_metrics = isinstance(result, tuple) and len(result) == 2
        mean, metrics = result if has_metrics else (result, {})
        if not isinstance(metrics, dict) or not all(map(_is_scalar, (mean, *metrics.values()))):
            raise InputError(
                f"The loss {name_of(self._function)} must return one number, its mean over the batch's targets. It may "
                "also return a dictionary of such numbers after it, to be logged."
            )
        return Loss(mean * count, {name: metric * count for name, metric in metrics.items()})


def _is_scalar(value: Any) -> bool:
    return value is not None and jnp.ndim(value) == 0
