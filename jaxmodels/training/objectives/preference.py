"""Direct preference optimisation (Rafailov et al., 2023), with its sigmoid loss or that of IPO (Azar et al., 2023)."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.preferences import Pair, PairMaker, PreferencePairs, paired
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.training.config.objectives import DPOConfig
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import target_logprobs
from jaxmodels.training.objectives.tokens import TokenObjective


class PreferenceObjective(TokenObjective[TokenBatch]):
    sequences_per_row = 2

    @property
    def reference(self) -> Checkpoint:
        return self.checkpoint

    def example_maker(self) -> Callable[[Row], Pair]:
        return PairMaker(self.checkpoint, self.config.batch.max_image_tokens).pair

    def batch_source(self, dataset: IndexedDataset, seed: int) -> PreferencePairs:
        return PreferencePairs(dataset, self.length_of(dataset), False, seed)

    def shown(self, example: Pair) -> Mapping[str, TokenExample]:
        return example._asdict()

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[TokenBatch, str]:
        row, content = self.largest_sequence(media, scored)
        return paired(row, row), f"two sequences of {content}"

    def target_count(self, batch: TokenBatch) -> Array:
        return batch.mask.any(axis=(-2, -1)).sum()

    def loss(self, module: LanguageModel, batch: TokenBatch, context: LossContext) -> Loss:
        dpo = self.own_config(DPOConfig)
        beta = dpo.beta
        is_real = batch.mask.any(axis=(1, 2))
        log_ratios = (target_logprobs(module, batch) - target_logprobs(context.reference, batch)).sum(axis=-1)  # [B, 2]
        chosen, rejected = jnp.unstack(beta * log_ratios, axis=1)
        if dpo.loss_type == "ipo":
            # As in TRL, per token, so that one beta suits replies of any length.
            per_token = log_ratios / jnp.maximum(batch.mask.sum(axis=-1), 1)
            losses = jnp.square(per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta))
        else:
            losses = -jax.nn.log_sigmoid(chosen - rejected)
        metrics = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return jax.tree.map(lambda per_pair: jnp.where(is_real, per_pair, 0.0).sum(), Loss(losses, metrics))
