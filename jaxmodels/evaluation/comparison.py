"""Paired differences between two models' results on the same samples."""

from typing import NamedTuple

from jaxmodels.errors import first_few
from jaxmodels.evaluation.task import Result
from jaxmodels.metrics import Metric, standard_error
from jaxmodels.progress import log


class Difference(NamedTuple):
    value: float
    stderr: float | None


def differences(base: dict[str, Result], compared: dict[str, Result], name: str) -> dict[str, Difference]:
    """Returns each metric of `compared` less that of `base`. A notice names what cannot be paired, under `name`."""
    by_metric: dict[str, Difference] = {}
    for data, result in compared.items():
        if reason := _obstacle(base.get(data), result):
            log.warning("%s has no difference on %s: %s.", name, data, reason)
            continue
        base_metrics = base[data].metrics
        paired = {
            key: _paired(base_metrics[key], metric) for key, metric in result.metrics.items() if key in base_metrics
        }
        if unpaired := [key for key, difference in paired.items() if difference.stderr is None]:
            log.warning(
                "%s: the difference in %s has no standard error, which needs values for two or more samples.",
                name,
                first_few(unpaired),
            )
        by_metric |= paired
    return by_metric


def _obstacle(base: Result | None, compared: Result) -> str | None:
    if base is None:
        return "the first checkpoint was not scored on it"
    if [sample.get("row") for sample in base.samples] != [sample.get("row") for sample in compared.samples]:
        return "it and the first checkpoint skipped different rows"
    if base.tokens_digest != compared.tokens_digest:
        return (
            "its tokens are not the first checkpoint's, and perplexity per token depends on the tokenizer and template"
        )
    return None


def _paired(base: Metric, compared: Metric) -> Difference:
    if base.shares is None or compared.shares is None or base.shares.shape != compared.shares.shape:
        return Difference(compared.value - base.value, None)
    return Difference(compared.value - base.value, standard_error(compared.shares - base.shares))
