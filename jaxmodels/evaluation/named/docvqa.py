"""DocVQA, with the prompt and the metric of lmms-eval."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein

from jaxmodels.evaluation.named.picture_questions import PictureQuestions

_LEAST_SIMILARITY = 0.5


class DocVqa(PictureQuestions):
    instruction = "Answer the question using a single word or phrase."

    @staticmethod
    def scores(reply: str, answers: Sequence[str]) -> dict[str, float]:
        """Returns the normalised Levenshtein similarity to the nearest answer, whose average is ANLS."""
        best = max(_similarity(reply.strip(), answer) for answer in answers)
        return {"anls": best if best >= _LEAST_SIMILARITY else 0.0}


def _similarity(reply: str, answer: str) -> float:
    edits = Levenshtein.distance(_normalized(reply), _normalized(answer))
    return 1 - edits / max(len(reply), len(answer), 1)


def _normalized(text: str) -> str:
    return " ".join(text.lower().split())
