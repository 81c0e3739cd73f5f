"""Paired differences between two models' results on the same samples."""

from typing import NamedTuple

from jaxmodels.errors import first_few
from jaxmodels.evaluation.task import Result
from jaxmodels.metrics import Metric, standard_error
from jaxmodels.progress import log


class Difference(NamedTuple):
    value: float
    stderr: float | None


def differences(base: dict[str, Result], other: dict[str, Result], name: str) -> dict[str, Difference]:
    """Returns each metric of `other` less that of `base`. A notice names what cannot be paired, under `name`."""
    found: dict[str, Difference] = {}
    for data, result in other.items():
        if reason := _obstacle(base.get(data), result):
            log.warning("%s has no difference on %s: %s.", name, data, reason)
            continue
        firsts = base[data].metrics
        own = {key: _paired(firsts[key], metric) for key, metric in result.metrics.items() if key in firsts}
        if unpaired := [key for key, each in own.items() if each.stderr is None]:
            log.warning(
                "%s: the difference in %s has no standard error, which needs values for two or more samples.",
                *(name, first_few(unpaired)),
            )
        found |= own
    return found


def _obstacle(base: Result | None, other: Result) -> str | None:
    if base is None:
        return "the first checkpoint was not scored on it"
    if [each.get("row") for each in base.samples] != [each.get("row") for each in other.samples]:
        return "it and the first checkpoint skipped different rows"
    if base.tokens_digest != other.tokens_digest:
        return (
            "its tokens are not the first checkpoint's, and perplexity per token depends on the tokenizer and template"
        )
    return None


def _paired(base: Metric, other: Metric) -> Difference:
    if base.shares is None or other.shares is None or base.shares.shape != other.shares.shape:
        return Difference(other.value - base.value, None)
    return Difference(other.value - base.value, standard_error(other.shares - base.shares))
