"""`eval --metric`: what the user's own functions add to a task's result."""

import itertools
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmodels.evaluation.reply_functions import FunctionSource, ReplyFunction, Rollouts
from jaxmodels.metrics import Metric, mean_of_known
from jaxmodels.progress import log

if TYPE_CHECKING:
    from jaxmodels.evaluation.task import Result

MetricSources = FunctionSource | Sequence[FunctionSource] | None


class OwnMetric(ReplyFunction):
    role = "metric"


def open_metrics(sources: MetricSources) -> tuple[OwnMetric, ...]:
    if sources is None:
        return ()
    several: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
    return tuple(OwnMetric.open(source) for source in several)


def with_own_metrics(result: "Result", own_metrics: Sequence[OwnMetric], rollouts: Rollouts) -> "Result":
    """Adds each function's mean to the metrics, and its scores to the samples, which are in the replies' order."""
    metrics = dict(result.metrics)
    samples = [dict(sample) for sample in result.samples]

    def free_name(name: str) -> str:
        # The commands add `ckpt` and `data` to a sample.
        return _numbered(name, {"ckpt", "data", *metrics}.union(*samples))

    for own_metric in own_metrics:
        scores = np.array(own_metric(rollouts))
        name = free_name(own_metric.name)
        if np.isnan(scores).all():
            log.warning("The metric %s returned None for every reply, so it has no value.", own_metric.name)
        else:
            metrics[name] = mean_of_known(scores)
        for sample, score in zip(samples, scores.tolist(), strict=True):
            sample[name] = None if np.isnan(score) else score
    for logged_name, value in rollouts.metrics.items():
        metrics[free_name(logged_name)] = Metric(value, None, len(samples))
    for column, values in rollouts.columns.items():
        name = free_name(column)
        for sample, value in zip(samples, values, strict=False):
            sample[name] = value
    return replace(result, metrics=metrics, samples=samples)


def _numbered(name: str, taken: Container[str]) -> str:
    """Two lambdas have one name, and a function may have that of the task's own metric."""
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)
