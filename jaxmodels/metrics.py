"""Metrics with their standard errors, and the text normalisation behind them."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

_DIGIT_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None
    """The standard error. It is None if there is only one sample, or the metric is no mean over samples."""
    samples: int
    shares: np.ndarray | None = field(default=None, repr=False, compare=False)
    """Each sample's share of the value's error, to first order. Two models' shares give a paired standard error."""


def standard_error(shares: np.ndarray) -> float | None:
    return float(np.std(shares, ddof=1) * math.sqrt(len(shares))) if len(shares) > 1 else None


def jackknife_shares(leave_one_out: np.ndarray) -> np.ndarray:
    """Takes a metric's values with each sample, or each block of samples, left out in turn."""
    return (leave_one_out.mean() - leave_one_out) * (1 - 1 / len(leave_one_out))


def ratio(numerators: Sequence[float] | np.ndarray, denominators: Sequence[float] | np.ndarray | None = None) -> Metric:
    """Returns the ratio of two sums over independent samples, or without denominators the mean."""
    top = np.asarray(numerators, np.float64)
    bottom = np.ones_like(top) if denominators is None else np.asarray(denominators, np.float64)
    value = float(top.sum() / bottom.sum())
    count = len(top)
    errors = top - value * bottom
    stderr = float(np.std(errors, ddof=1) / (math.sqrt(count) * bottom.mean())) if count > 1 else None
    return Metric(value, stderr, count, errors / bottom.sum())


def mean_of_known(scores: np.ndarray) -> Metric:
    """Returns the mean of the scores that are not NaN. The others keep a share of 0, so that models can be paired."""
    is_known = ~np.isnan(scores)
    mean = ratio(scores[is_known])
    if mean.stderr is None:
        return replace(mean, shares=None)
    shares = np.zeros(len(scores))
    shares[is_known] = mean.shares
    return replace(mean, shares=shares)


def perplexity(losses: np.ndarray) -> Metric:
    """Returns exp of the mean loss. Its standard error treats tokens as independent, so it is on the low side."""
    loss = ratio(losses)
    value = math.exp(loss.value)
    shares = value * (losses - loss.value) / loss.samples
    return Metric(value, None if loss.stderr is None else value * loss.stderr, loss.samples, shares)


def mean_iou(hits: np.ndarray, unions: np.ndarray) -> Metric:
    """Returns the mean IoU of the classes that occur, from counts [pictures, classes], with a jackknife error."""

    def score(hits: np.ndarray, unions: np.ndarray) -> np.ndarray:
        return (hits / np.maximum(unions, 1)).sum(axis=-1) / np.maximum((unions > 0).sum(axis=-1), 1)

    shares = jackknife_shares(score(hits.sum(axis=0) - hits, unions.sum(axis=0) - unions))
    return Metric(float(score(hits.sum(axis=0), unions.sum(axis=0))), standard_error(shares), len(hits), shares)


def psnr(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the PSNR of two 8-bit pictures in decibels. Equal ones score 100, since JSON has no infinity."""
    return -10 * math.log10(max(np.mean(np.square((first.astype(float) - second) / 255)), 1e-10))


def ssim(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the SSIM of two 8-bit pictures (Wang et al.), over every whole 11 by 11 Gaussian window."""
    from scipy.ndimage import gaussian_filter  # Slow to import.

    x = first / 255
    y = second / 255

    def local_mean(values: np.ndarray) -> np.ndarray:
        return gaussian_filter(values, 1.5, radius=5, axes=(0, 1))[5:-5, 5:-5]

    mean_x = local_mean(x)
    mean_y = local_mean(y)
    product = mean_x * mean_y
    squares = mean_x**2 + mean_y**2
    covariance = local_mean(x * y) - product
    variances = local_mean(x * x) + local_mean(y * y) - squares
    brightness = (2 * product + 0.01**2) / (squares + 0.01**2)
    return float(np.mean(brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)))


def words(text: str, *, spell_digits: bool = False) -> list[str]:
    """Splits a transcript into lower-case words without punctuation. A number keeps its sign and decimal point."""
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
