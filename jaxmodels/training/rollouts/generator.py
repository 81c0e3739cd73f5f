"""Turns a batch of questions into one of rewarded replies, by the batching engine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.base import local_numbers
from jaxmodels.data.batches.prompts import Question, Questions, RepeatedQuestions
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.errors import InputError
from jaxmodels.evaluation.reply_functions import TrainingProgress
from jaxmodels.evaluation.written_replies import as_written
from jaxmodels.inference.engine import Engine
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.replies.parser import ReplyParser
from jaxmodels.inference.replies.syntax import syntax_of
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel import hosts
from jaxmodels.parallel.sharding import Devices
from jaxmodels.progress import log, progress
from jaxmodels.training.config.objectives import GRPOConfig
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.rollouts.rewards import Reward, Rollouts

_MOST_SLOTS_PER_SHARD = 32
_LEAST_DEVIATION = 1e-4
_SAMPLES_EVERY = 10


class ScoredReplies(NamedTuple):
    sequences: TokenBatch
    advantages: Array | np.ndarray  # [B]

    @property
    def size(self) -> Any:
        return self.sequences.size


class _Scores(NamedTuple):
    rewards: np.ndarray
    """Each reply's sum over the rewards, or NaN if all have left it out."""
    metrics: dict[str, float]
    samples: list[dict[str, Any]]


class RolloutGenerator:
    """GRPO's `RolloutSource`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: TrainingConfig,
        grpo: GRPOConfig,
        rewards: Sequence[Reward],
        devices: Devices,
    ) -> None:
        if devices.pmap and jax.process_count() > 1:
            raise InputError("On several hosts, --objective grpo needs a mesh. Give --mesh data=-1 in place of --pmap.")
        self._checkpoint = checkpoint
        self._config = config
        self._rewards = rewards
        self._devices = devices
        self._group_size = grpo.num_generations
        self._temperature = grpo.temperature
        self._has_warned = False

    def batch(
        self, module: LanguageModel, source: RepeatedQuestions, asked: Questions, step: int
    ) -> tuple[ScoredReplies, dict[str, Any]]:
        """Returns this host's rows of the step's batch, and what to log of it."""
        # Only the last batch of a run has padding, at its end.
        questions = [question for question in asked.questions if question]
        size = len(asked.numbers)
        replies = self._replies(module, questions, step * size, self._temperature)
        scores = self._scores(self._rollouts(questions, replies, step))
        padding = size - len(questions)
        rewards = np.pad(scores.rewards, (0, padding), constant_values=np.nan)
        advantages, deviations = group_advantages(rewards.reshape(-1, self._group_size))
        examples: list[TokenExample | None] = [
            question.answered(reply.token_ids) for question, reply in zip(questions, replies, strict=True)
        ]
        examples += [None] * padding
        local_rows = np.array(local_numbers(range(size), asked.local))
        sequences = source.one_to_a_row(asked.numbers, asked.local, [examples[row] for row in local_rows])
        logged: dict[str, Any] = scores.metrics | {"reward_std": float(deviations.mean())}
        if not (advantages.any() or self._has_warned):
            self._has_warned = True
            log.warning(
                "At step %d the replies of each group got the same reward, which teaches nothing. If `reward_std` "
                "stays 0, check the reward, or raise --temperature or --num-generations.",
                step + 1,
            )
        if step % _SAMPLES_EVERY == 0:
            logged["samples"] = scores.samples[: self._group_size]
        return ScoredReplies(sequences, advantages.ravel()[local_rows].astype(np.float32)), logged

    def validate(self, module: LanguageModel, source: RepeatedQuestions, step: int) -> dict[str, float]:
        """Scores one greedy reply to each question. The loss is minus the reward, so that the lowest is the best."""
        numbers = range(0, source.per_epoch, self._group_size)
        size = self._config.batch.size
        questions = []
        replies = []
        with progress("Validating", len(numbers), "prompt") as bar:
            for start in range(0, len(numbers), size):
                chunk = source.examples_of(numbers[start : start + size])
                replies += self._replies(module, chunk, first=0, temperature=0)
                questions += [question.without_media() for question in chunk]
                bar.update(len(chunk))
        metrics = self._scores(self._rollouts(questions, replies, step)).metrics
        return {"loss": -metrics["reward"], **metrics}

    def _rollouts(self, questions: Sequence[Question], replies: Sequence[Reply], step: int) -> Rollouts:
        texts = as_written(replies, self._checkpoint)
        return Rollouts(questions, replies, texts, TrainingProgress(step, self._config.steps))

    def _replies(
        self, module: LanguageModel, questions: Sequence[Question], first: int, temperature: float
    ) -> list[Reply]:
        """Samples from the policy itself, so the checkpoint's own top-k, top-p and penalties do not apply."""
        tokenizer = self._checkpoint.tokenizer
        sampling = Sampling(temperature, seed=self._config.seed % 2**31)

        def generation_for(number: int, question: Question) -> Generation:
            syntax = syntax_of(tokenizer, has_tools="tools" in question.row)
            parser = ReplyParser(tokenizer, syntax, question.prompt.token_ids)
            settings = GenerationSettings(sampling, question.room)
            return Generation(question.prompt, settings, parser, question.length, number % 2**31)

        generations = [generation_for(number, question) for number, question in enumerate(questions, first)]
        slots = min(self._config.batch.size, _MOST_SLOTS_PER_SHARD * self._devices.batch_shards)
        engine = Engine(module, self._devices, self._checkpoint.stop_ids, slots, streams=False)
        with progress("Sampling", len(generations), "reply") as bar:
            for _ in engine.finish(generations):
                bar.update()
        return [generation.reply for generation in generations]

    def _scores(self, rollouts: Rollouts) -> _Scores:
        """The first host calls the rewards for all, since a reward need not give the same result twice."""
        with hosts.failing_together():
            scores = [reward(rollouts) for reward in self._rewards] if hosts.is_first() else []
        scores, metrics = hosts.gather([scores, rollouts.metrics])[0]
        by_reward = np.ma.masked_invalid(scores)  # [rewards, replies]
        names = [reward.name for reward in self._rewards]
        replies = rollouts.replies
        if by_reward.mask.all():
            raise InputError(f"{' and '.join(names)} returned None for every reply. Return numbers.")
        rewards = by_reward.sum(axis=0)
        if len(names) > 1:
            means = zip(names, by_reward.mean(axis=1).tolist(), strict=True)
            metrics |= {f"reward/{name}": mean for name, mean in means if mean is not None}
        metrics |= {
            "reward": float(rewards.mean()),
            "reply_length": float(np.mean([len(reply.token_ids) for reply in replies])),
            "cut_replies": float(np.mean([reply.finish_reason != "stop" for reply in replies])),
        }
        samples = [_sample(rollouts, index, reward) for index, reward in enumerate(rewards.tolist())]
        return _Scores(rewards.filled(np.nan), metrics, samples)


def _sample(rollouts: Rollouts, index: int, reward: float | None) -> dict[str, Any]:
    """Describes one reply for the log, with the columns that the rewards have added."""
    reply = rollouts.replies[index]
    place = rollouts.questions[index].row.place
    columns = {name: str(values[index]) for name, values in rollouts.columns.items() if index < len(values)}
    return {"row": place, "reasoning": reply.reasoning, "answer": reply.answer, "reward": reward} | columns


def group_advantages(rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Standardises each group's rewards [groups, size], and returns the deviations too. A NaN gets no advantage."""
    known = np.ma.masked_invalid(rewards)
    deviations = known.std(axis=1, ddof=1, keepdims=True)
    advantages = (known - known.mean(axis=1, keepdims=True)) / (deviations + _LEAST_DEVIATION)
    return advantages.filled(0), deviations.filled(0)
