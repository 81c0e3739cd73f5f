"""Group relative policy optimisation (Shao et al., 2024), with the loss that is TRL's default."""

import functools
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
from jaxmodels.training.config.objectives import GRPOConfig
from jaxmodels.training.objectives.base import Loss, LossContext
from jaxmodels.training.objectives.forward import logits_at, targets_of
from jaxmodels.training.objectives.tokens import TokenObjective
from jaxmodels.training.rollouts.generator import RolloutGenerator, ScoredReplies
from jaxmodels.training.rollouts.rewards import FunctionReward, Reward, open_reward
from jaxmodels.training.run_folder.code_fingerprints import of_function


class PolicyGradientObjective(TokenObjective[ScoredReplies]):
    @property
    def _grpo(self) -> GRPOConfig:
        return self.own_config(GRPOConfig)

    @functools.cached_property
    def _rewards(self) -> list[Reward]:
        if not self._grpo.reward:
            raise InputError("--objective grpo needs a --reward: FILE.py:FUNCTION, exact-match, json or wer.")
        return [open_reward(source) for source in self._grpo.reward]

    @property
    def reference(self) -> Checkpoint | None:
        return self.checkpoint if self._grpo.beta else None

    def recorded_settings(self) -> dict[str, Any]:
        return {"reward": [reward.name for reward in self._rewards]}

    def code_fingerprints(self) -> dict[str, str]:
        digests = [of_function(reward.function) for reward in self._rewards if isinstance(reward, FunctionReward)]
        return {"reward": " ".join(digests)} if digests else {}

    def example_maker(self) -> Callable[[Row], Question]:
        rewards = self._rewards
        maker = QuestionMaker(self.checkpoint, self.config.batch.max_image_tokens)
        room = self._grpo.max_new_tokens
        length = self.longest_allowed
        if room >= length:
            raise InputError(
                f"--max-new-tokens is {room}, and a sequence has {length} tokens. Leave room for a prompt."
            )

        hands_on_columns = any(reward.reads_columns for reward in rewards)

        def make_question(row: Row) -> Question:
            question = maker.question(row, room, hands_on_columns=hands_on_columns)
            for reward in rewards:
                reward.check(question)
            return question

        return make_question

    def batch_source(self, dataset: IndexedDataset, seed: int) -> RepeatedQuestions:
        return RepeatedQuestions(dataset, self.length_of(dataset), False, seed, repeats=self._grpo.num_generations)

    def shown(self, example: Question) -> Mapping[str, TokenExample]:
        return {"": example.answered([])}

    def rollout_source(self, devices: Devices) -> RolloutGenerator:
        return RolloutGenerator(self.checkpoint, self.config, self._grpo, self._rewards, devices)

    def largest_row(self, media: Mapping[str, int], scored: float) -> tuple[ScoredReplies, str]:
        row, content = self.largest_sequence(media, scored)
        return ScoredReplies(row, np.zeros(1, np.float32)), content

    def tokens_of(self, batch: ScoredReplies) -> np.ndarray:
        return batch.sequences.tokens

    def target_count(self, batch: ScoredReplies) -> Array:
        return batch.sequences.mask.sum()

    def loss(self, module: LanguageModel, batch: ScoredReplies, context: LossContext) -> Loss:
        temperature = self._grpo.temperature
        beta = self._grpo.beta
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
        return Loss(*sum_tokens(of_chunk, *arrays, needed_columns=targets.needed_columns))
