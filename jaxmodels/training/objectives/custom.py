"""The user's own loss, on the batches of supervised fine-tuning."""

import jax.numpy as jnp

from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.errors import InputError
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.next_token import NextTokenObjective


class CustomObjective(NextTokenObjective):
    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        assert self.ingredients.loss
        # A micro-batch may be all padding. It gets one target, which weighs nothing, so that a mean is finite.
        count = self.target_count(batch)
        result = self.ingredients.loss(module, batch._replace(targets=batch.targets.at[0, 0].max(-jnp.sign(count))))
        mean, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, dict) or any(each is None or jnp.ndim(each) for each in (mean, *metrics.values())):
            raise InputError(
                f"The loss {self.recipe.loss} must return one number, its mean over the batch's targets. It may also "
                "return a dictionary of such numbers after it, to be logged."
            )
        return Loss(mean * count, {name: each * count for name, each in metrics.items()})
