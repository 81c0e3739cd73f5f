"""What ChartQA and DocVQA share: a question about one picture, whose reply gets a score for each metric."""

import abc
from collections.abc import Sequence

from jaxmodels.data.rows.answers import answers_of
from jaxmodels.data.rows.row import Row
from jaxmodels.evaluation.task import Result
from jaxmodels.evaluation.tasks.answers import AnsweredRow, ReplyTask
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.prompt import user_turn
from jaxmodels.metrics import ratio


class PictureQuestions(ReplyTask):
    instruction: str
    """What follows the question, on a new line."""

    @staticmethod
    @abc.abstractmethod
    def scores(reply: str, answers: Sequence[str]) -> dict[str, float]: ...

    def parse(self, row: Row) -> AnsweredRow:
        question = row.required_text("prompt", "the question")
        answers = answers_of(row)
        if not any(map(str.strip, answers)):
            row.refuse("answer", "the right answers, so choose a --split that has them")
        turn = user_turn(f"{question}\n{self.instruction}", image=[row.medium("image")])
        return AnsweredRow([dict(turn)], tuple(answers))

    def run(self, runner: Runner) -> Result:
        scored = [(sample, self.scores(sample["reply"], example.answers)) for example, sample in self.replies(runner)]
        _, first_scores = scored[0]
        metrics = {name: ratio([scores[name] for _, scores in scored]) for name in first_scores}
        return Result(metrics, [sample | scores for sample, scores in scored])
