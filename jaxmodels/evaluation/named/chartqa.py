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
    pieces = re.split(r"(?:[aA]nswer\**:\**|(?i:answer:))", reply)
    if len(pieces) == 1:
        return ""
    first_line, _, _ = pieces[-1].strip().partition("\n")
    return re.sub(r"[][()*_]", "", first_line.strip())


def _is_close(stated: str, answer: str) -> bool:
    """Numbers may be 5% off, and a percentage may be written as a fraction. Texts must be equal but for case."""
    stated = _cleaned(stated)
    answer = _cleaned(answer)
    stated_value = _number(stated.strip().rstrip("%"))
    true_value = _number(answer.strip().rstrip("%"))
    if stated_value is None or true_value is None:
        if stated and len(answer) == 1 and answer.isalpha():
            return stated[0].lower() == answer.lower()
        return stated.rstrip(string.punctuation).lower() == answer.lower()
    pairs = [(stated_value, true_value)]
    if stated.endswith("%"):
        pairs.append((stated_value / 100, true_value))
    if answer.endswith("%"):
        pairs.append((stated_value, true_value / 100))
    return any(abs(value - target) / max(abs(target), 1e-10) <= _TOLERANCE for value, target in pairs)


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
    number = _number(answer)
    if number is None or not math.isfinite(number):
        return any(form.format(answer).lower() in reply for form in ("is {}", "was {}", "are {}", " {}.", "\n\n{}"))
    shortest = int(number) if number.is_integer() else number
    return f"{shortest}" in reply or f"{shortest:,}" in reply
