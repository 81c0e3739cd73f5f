"""What scores a reply in training: the user's own function, or a built-in metric."""

import abc
from collections.abc import Sequence

from jaxmodels.evaluation.reply_functions import AskedRow, FunctionSource, ReplyFunction, Rollouts
from jaxmodels.evaluation.tasks.json_answers import json_answers
from jaxmodels.evaluation.tasks.json_values import score_json
from jaxmodels.evaluation.tasks.normalization import answer_tokens, is_exact_match
from jaxmodels.metrics import word_errors, words

__all__ = ["FunctionReward", "Reward", "RewardSource", "Rollouts", "open_reward"]

RewardSource = FunctionSource


class BuiltInReward(abc.ABC):
    name: str
    reads_columns = False

    @abc.abstractmethod
    def check(self, question: AskedRow) -> None:
        """Refuses a row whose answer cannot be scored."""

    @abc.abstractmethod
    def score(self, reply: str, question: AskedRow) -> float: ...

    def __call__(self, rollouts: Rollouts) -> list[float]:
        pairs = zip(rollouts.replies, rollouts.questions, strict=True)
        return [self.score(reply.answer, question) for reply, question in pairs]

    def _require_tokens(self, question: AskedRow, tokens_of_answers: Sequence[Sequence[str]]) -> None:
        if not tokens_of_answers or not all(tokens_of_answers):
            question.row.refuse("answer", f"the right reply, which --reward {self.name} needs")


class _ExactMatch(BuiltInReward):
    name = "exact-match"

    def check(self, question: AskedRow) -> None:
        self._require_tokens(question, [answer_tokens(answer) for answer in question.answers])

    def score(self, reply: str, question: AskedRow) -> float:
        return float(is_exact_match(reply, question.answers))


class _FieldAccuracy(BuiltInReward):
    """A partly right reply earns a part, so that a group has something to teach before any reply is all right."""

    name = "json"

    def check(self, question: AskedRow) -> None:
        self._answers(question)

    def score(self, reply: str, question: AskedRow) -> float:
        return score_json(reply, self._answers(question)).field_accuracy

    def _answers(self, question: AskedRow) -> list[str]:
        return json_answers(question.row, question.answers, f"--reward {self.name}")


class _WordAccuracy(BuiltInReward):
    name = "wer"

    def check(self, question: AskedRow) -> None:
        self._require_tokens(question, [words(answer) for answer in question.answers])

    def score(self, reply: str, question: AskedRow) -> float:
        references = map(words, question.answers)
        return max(1 - word_errors(reference, words(reply)) / len(reference) for reference in references)


_BUILT_IN = {reward.name: reward for reward in (_ExactMatch(), _FieldAccuracy(), _WordAccuracy())}


class FunctionReward(ReplyFunction):
    role = "reward"
    choices = f"FILE.py:FUNCTION, or one of {', '.join(_BUILT_IN)}"
    reads_columns = True

    def check(self, question: AskedRow) -> None:
        """Any row will do, since only the function knows what it needs."""


Reward = BuiltInReward | FunctionReward


def open_reward(source: RewardSource) -> Reward:
    """Takes a function, FILE.py:FUNCTION, MODULE:FUNCTION or the name of a built-in reward."""
    if isinstance(source, str) and source in _BUILT_IN:
        return _BUILT_IN[source]
    return FunctionReward.open(source)
