"""ChartQA, with the step-by-step prompt and the three metrics of lm-evaluation-harness."""

import math
import re
import string
from collections.abc import Sequence

from jaxmodels.evaluation.named.picture_questions import PictureQuestions

_TOLERANCE = 0.05
_TRAILING = string.punctuation.replace("%", "") + string.whitespace


class ChartQa(PictureQuestions):
    # Word for word, with its "should should", since a score holds only for its prompt.
    instruction = (
        "Analyze the image and question carefully, using step-by-step reasoning.\n"
        "First, describe any image provided in detail. Then, present your reasoning. "
        "And finally your final answer in this format:\n"
        "Final Answer: <answer>\n"
        "where <answer> follows the following instructions:\n"
        "- <answer> should should be a single phrase or number.\n"
        "- <answer> should not paraphrase or reformat the text in the image.\n"
        "- If <answer> is a ratio, it should be a decimal value like 0.25 instead of 1:4.\n"
        "- If the question is a Yes/No question, <answer> should be Yes/No.\n"
        "- If <answer> is a number, it should not contain any units.\n"
        "- If <answer> is a percentage, it should include a % sign.\n"
        "- If <answer> is an entity, it should include the full label from the graph.\n"
        "IMPORTANT: Remember, to end your answer with Final Answer: <answer>.\n"
    )

    @staticmethod
    def scores(reply: str, answers: Sequence[str]) -> dict[str, float]:
        final = _final_answer(reply)
        last_line = re.search(r"(?i)final answer: (.+)$", reply)
        relaxed = bool(final) and any(_is_close(final, answer) for answer in answers)
        literal = last_line[1].strip().lower().removesuffix(".") if last_line else None
        return {
            "relaxed_accuracy": float(relaxed),
            "exact_match": float(any(literal == answer.strip().lower() for answer in answers)),
            "anywhere_accuracy": float(relaxed if final else any(_mentions(reply, answer) for answer in answers)),
        }


def _final_answer(reply: str) -> str:
    """Returns the first line after the last "answer:", without its markdown."""
    _, *after = re.split(r"(?:[aA]nswer\**:\**|(?i:answer:))", reply)
    return re.sub(r"[][()*_]", "", after[-1].strip().partition("\n")[0].strip()) if after else ""


def _is_close(given: str, answer: str) -> bool:
    """Numbers may be 5% off, and a percentage may be written as a fraction. Texts must be equal but for case."""
    given = _cleaned(given)
    answer = _cleaned(answer)
    if (value := _number(given.strip().rstrip("%"))) is None or (right := _number(answer.strip().rstrip("%"))) is None:
        if given and len(answer) == 1 and answer.isalpha():
            return given[0].lower() == answer.lower()
        return given.rstrip(string.punctuation).lower() == answer.lower()
    pairs = [(value, right)]
    pairs += [(value / 100, right)] * given.endswith("%") + [(value, right / 100)] * answer.endswith("%")
    return any(abs(first - second) / max(abs(second), 1e-10) <= _TOLERANCE for first, second in pairs)


def _cleaned(text: str) -> str:
    if any(map(str.isdigit, text)):
        return re.sub("[,$]", "", text.rstrip(_TRAILING))
    return text[1:-1] if text[:1] in ("'", '"') and text.endswith(text[0]) else text


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _mentions(reply: str, answer: str) -> bool:
    if (number := _number(answer)) is None or not math.isfinite(number):
        return any(form.format(answer).lower() in reply for form in ("is {}", "was {}", "are {}", " {}.", "\n\n{}"))
    shortest = int(number) if number.is_integer() else number
    return f"{shortest}" in reply or f"{shortest:,}" in reply
