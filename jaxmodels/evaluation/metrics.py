"""Metrics with their standard errors, and the text normalisation behind them."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None
    """None if there is only one sample."""
    samples: int


def ratio(numerators: Sequence[float] | np.ndarray, denominators: Sequence[float] | None = None) -> Metric:
    """The ratio of two sums over independent samples. Without denominators, the mean."""
    top = np.asarray(numerators, np.float64)
    bottom = np.ones_like(top) if denominators is None else np.asarray(denominators, np.float64)
    value, count = float(top.sum() / bottom.sum()), len(top)
    if count == 1:
        return Metric(value, None, count)
    return Metric(value, float(np.std(top - value * bottom, ddof=1) / (math.sqrt(count) * bottom.mean())), count)


def perplexity(losses: np.ndarray) -> Metric:
    """The error treats tokens as independent, so it is on the low side."""
    loss = ratio(losses)
    value = math.exp(loss.value)
    return Metric(value, None if loss.stderr is None else value * loss.stderr, loss.samples)


def words(text: str, *, spell_digits: bool = False) -> list[str]:
    """Lower-case words, without the punctuation around them. A number keeps its sign and decimal point."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    if spell_digits:
        text = "".join(f" {_DIGIT_NAMES[int(letter)]} " if letter.isdecimal() else letter for letter in text)

    def kept(before: str, letter: str, after: str) -> bool:
        if letter == "'":
            return before.isalpha() and after.isalpha()
        if letter in "-.":
            return after.isdecimal() and not before.isalpha()
        return letter != "`" and not unicodedata.category(letter).startswith("P")

    triples = zip(f" {text}", text, f"{text[1:]} ", strict=False)
    return "".join(letter if kept(before, letter, after) else " " for before, letter, after in triples).split()


def word_errors(reference: list[str], transcript: list[str]) -> int:
    import jiwer

    edits = jiwer.process_words(" ".join(reference), " ".join(transcript))
    return edits.substitutions + edits.deletions + edits.insertions
