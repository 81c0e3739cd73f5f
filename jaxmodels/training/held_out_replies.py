"""Callbacks that generate at each validation: sample replies, and the metrics of a task of `eval`."""

from dataclasses import replace
from typing import Any

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.data.batches.prompts import Question, QuestionMaker
from jaxmodels.data.index import IndexedDataset
from jaxmodels.data.rows.forms import is_plain_text
from jaxmodels.data.rows.row import Row
from jaxmodels.errors import InputError
from jaxmodels.evaluation.own_metrics import open_metrics
from jaxmodels.evaluation.reply_functions import TrainingProgress
from jaxmodels.evaluation.suite import TASKS, OwnTasks
from jaxmodels.evaluation.task import EvalOptions
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.parallel import hosts
from jaxmodels.progress import log
from jaxmodels.training.callbacks import AtValidation, log_scores
from jaxmodels.training.config.base import refuse
from jaxmodels.training.config.training import TrainingConfig
from jaxmodels.training.state import TrainerState

_LONGEST_SAMPLE = 256
_TEXT_PROMPT_TOKENS = 32
_SHOWN_CHARACTERS = 400


class SampleReplies(AtValidation):
    """Answers the first held-out rows greedily."""

    def __init__(self, checkpoint: Checkpoint, config: TrainingConfig, held_out: dict[str, IndexedDataset]) -> None:
        if not checkpoint.family.generates:
            raise InputError(f"A {checkpoint.family.name} model writes no replies. Leave out --sample-replies.")
        maker = QuestionMaker(checkpoint, config.batch.max_image_tokens)
        self._longest_reply = config.longest_reply or _LONGEST_SAMPLE
        self._questions = [
            _question(maker, dataset.row(number), self._longest_reply)
            for dataset in held_out.values()
            for number in range(min(config.job.sample_replies, len(dataset)))
        ]

    def measure(self, state: TrainerState) -> dict[str, Any]:
        runner = state.runner()
        request: Any = {"temperature": 0, "max_new_tokens": self._longest_reply}
        generations = [runner.generation(question.prompt, request) for question in self._questions]
        replies = runner.replies(generations, len(generations), state.config.batch.size, "Sampling")
        samples = []
        for question, reply in zip(self._questions, replies, strict=True):
            samples.append({"row": question.row.place, "reply": reply.text, "answers": question.answers})
            log.info("Step %d replies to %s: %.*s", state.step, question.row.place, _SHOWN_CHARACTERS, reply.text)
        return {"samples": samples}


def _question(maker: QuestionMaker, row: Row, longest_reply: int) -> Question:
    """Plain text has no prompt, so the model continues its first tokens."""
    question = maker.question(row, longest_reply, hands_on_columns=True)
    if is_plain_text(row):
        return replace(question, prompt=Prompt(question.prompt.token_ids[:_TEXT_PROMPT_TOKENS]))
    return question


class TaskMetrics(AtValidation):
    """Scores the held-out rows as `eval` would."""

    def __init__(self, checkpoint: Checkpoint, config: TrainingConfig, held_out: dict[str, IndexedDataset]) -> None:
        """Checks the rows against the task, before any weights are loaded."""
        job = config.job
        if job.validation_task not in (None, *TASKS):
            refuse("validation_task", job.validation_task, f"one of {', '.join(TASKS)}")
        palette = config.segmentation.palette if "palette" in config.segmentation.in_use else None
        self._progress = TrainingProgress(max_steps=config.steps)
        options = EvalOptions(
            max_new_tokens=config.longest_reply,
            palette=palette,
            own_metrics=open_metrics(job.validation_metric),
            progress=self._progress,
        )
        self._scorings = {
            name: OwnTasks(job.validation_task, dataset.as_rows(), options, None, None).scoring(checkpoint)
            for name, dataset in held_out.items()
        }

    def measure(self, state: TrainerState) -> dict[str, Any]:
        self._progress.global_step = state.step
        try:
            with hosts.failing_together():
                scores = self._scores(state.runner())
        except InputError as error:  # Such as that of the user's own metric, which has done no harm to the weights.
            if state.step == 0:
                raise
            state.stop(error)
            return {}
        log_scores(state.step, scores)
        state.run.validation_metrics.setdefault(state.step, {}).update(scores)
        return scores

    def _scores(self, runner: Runner) -> dict[str, float]:
        scores: dict[str, float] = {}
        for source, scoring in self._scorings.items():
            suffix = f"/{source}" if len(self._scorings) > 1 else ""
            for result in scoring.run(runner).values():
                scores |= {name + suffix: metric.value for name, metric in result.metrics.items()}
        return scores
