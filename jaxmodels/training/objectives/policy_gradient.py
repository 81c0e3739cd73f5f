"""Group relative policy optimisation (Shao et al., 2024), with the loss that is TRL's default."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.prompts import Question, QuestionMaker, RepeatedQuestions
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.layers.chunks import sum_tokens
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.models.common.targets import logprobs_of
from jaxmodels.parallel.sharding import Devices
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import logits_at, targets_of
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.rollouts.sampler import Sampler, ScoredReplies


class PolicyGradientObjective(TokenObjective[ScoredReplies]):
    @property
    def reference(self) -> Checkpoint | None:
        return self.checkpoint if self.recipe.beta else None

    def example_maker(self) -> Callable[[Row], Question]:
        if not (rewards := self.ingredients.rewards):
            raise InputError("--objective grpo needs a --reward: FILE.py:FUNCTION, exact-match or wer.")
        maker = QuestionMaker(self.checkpoint, self.recipe.max_image_tokens)
        room = self.recipe.max_new_tokens
        assert room
        if room >= (length := self.longest_allowed):
            raise InputError(
                f"--max-new-tokens is {room}, and a sequence has {length} tokens. Leave room for a prompt."
            )

        def question(row: Row) -> Question:
            found = maker.question(row, room, hands_on_columns=any(each.reads_columns for each in rewards))
            for reward in rewards:
                reward.check(found)
            return found

        return question

    def batch_source(self, dataset: IndexedDataset, seed: int) -> RepeatedQuestions:
        assert self.recipe.num_generations
        return RepeatedQuestions(dataset, self.length_of(dataset), False, seed, repeats=self.recipe.num_generations)

    def shown(self, example: Question) -> Mapping[str, TokenExample]:
        return {"": example.answered([])}

    def sampler(self, devices: Devices) -> Sampler:
        return Sampler(self.checkpoint, self.recipe, self.ingredients.rewards, devices)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[ScoredReplies, str]:
        row, content = self.largest_sequence(media, scored)
        return ScoredReplies(row, np.zeros(1, np.float32)), content

    def target_count(self, batch: ScoredReplies) -> Array:
        return batch.sequences.mask.sum()

    def loss(self, module: LanguageModel, batch: ScoredReplies, context: LossContext) -> Loss:
        temperature = self.recipe.temperature
        beta = self.recipe.beta
        assert temperature and beta is not None
        targets = targets_of(batch.sequences)
        logits = logits_at(targets, module, batch.sequences)
        reference_logprobs = jnp.zeros(targets.ids.shape)
        if beta:
            reference_logits = logits_at(targets, context.reference, batch.sequences)
            reference_logprobs = logprobs_of(reference_logits, targets, temperature)

        def of_chunk(source: Array, ids: Array, advantages: Array, reference_logprobs: Array) -> tuple[Array, Any]:
            logprobs = logits.logprobs(source, ids, temperature)
            # The batch was sampled from these weights, so the ratio is 1 and needs no clipping. Its gradient counts.
            ratio = jnp.where(ids >= 0, jnp.exp(logprobs - lax.stop_gradient(logprobs)), 0)
            if not beta:
                return -ratio * advantages, {}
            # Schulman's estimator of the KL divergence, which is never negative.
            difference = reference_logprobs - logprobs
            divergence = ratio * (jnp.expm1(difference) - difference)
            return beta * divergence - ratio * advantages, {"kl": divergence}

        advantages = jnp.broadcast_to(batch.advantages[:, None], targets.ids.shape)
        arrays = logits.source, targets.ids, advantages, reference_logprobs
        return Loss(*sum_tokens(of_chunk, *arrays, needed=targets.needed))
