"""Turns what lm-evaluation-harness returns into results, with each sample's share for paired comparisons."""

import math
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api import metrics as aggregations

from jaxmodels.evaluation.task import Result
from jaxmodels.metrics import Metric, jackknife_shares, ratio

# A metric such as BLEU reads all the documents each time, so they are left out in blocks.
_JACKKNIFE_BLOCKS = 100
# The jackknife fails for a median, and a task's own aggregation may be slow or call a service.
_SMOOTH = (
    "perplexity",
    "weighted_perplexity",
    "bits_per_byte",
    "f1_score",
    "matthews_corrcoef",
    "bleu",
    "chrf",
    "chrfpp",
    "ter",
)


def results_of(found: dict[str, Any], loaded: dict[str, Any], *, paired: bool) -> dict[str, Result]:
    """`loaded` holds the tasks and the groups by name. The shares take time, so only `paired` results have them."""
    metrics = {name: _metrics(found, name) for name in found["results"]}
    if paired:
        for name in metrics.keys() & loaded["tasks"].keys():
            for key, metric in metrics[name].items():
                shares = _task_shares(loaded["tasks"][name], found["samples"][name], key, metric.value)
                metrics[name][key] = replace(metric, shares=shares)
        for name in metrics.keys() & loaded["groups"].keys():
            for key, metric in metrics[name].items():
                metrics[name][key] = replace(metric, shares=_group_shares(loaded["groups"][name], metrics, key))
    kept = ("doc_id", "target", "filtered_resps")
    return {
        name: Result(
            {f"{name}/{key.removesuffix(',none')}": metric for key, metric in own.items()},
            [{key: each[key] for key in (*kept, *each["metrics"])} for each in found["samples"].get(name, [])],
        )
        for name, own in metrics.items()
    }


def _metrics(found: dict[str, Any], task: str) -> dict[str, Metric]:
    """Returns them under the harness's keys, which are METRIC,FILTER."""
    values = found["results"][task]
    metrics = {}
    count = values.get("sample_len") or len(found["samples"].get(task, []))
    for key, value in values.items():
        name, _, selection = key.partition(",")
        if selection and not name.endswith("_stderr") and isinstance(value, int | float):
            stderr = values.get(f"{name}_stderr,{selection}")
            metrics[key] = Metric(float(value), stderr if isinstance(stderr, float) else None, count)
    return metrics


def _task_shares(task: Any, samples: list[dict[str, Any]], key: str, value: float) -> np.ndarray | None:
    name, _, selection = key.partition(",")
    items: list[Any] = [each.get(name) for each in samples if each["filter"] == selection]
    aggregate = task.aggregation().get(name)
    if len(items) < 2 or any(each is None for each in items) or aggregate is aggregations.median:
        return None
    if any(aggregate is getattr(aggregations, each) for each in _SMOOTH):
        return _by_jackknife(aggregate, items)
    is_mean = all(isinstance(each, Real | np.bool_) for each in items) and math.isclose(np.mean(items), value)
    return ratio(items).shares if is_mean else None


def _by_jackknife(aggregate: Callable[[list[Any]], float], items: list[Any]) -> np.ndarray:
    blocks = min(len(items), _JACKKNIFE_BLOCKS)
    others = ([each for index, each in enumerate(items) if index % blocks != block] for block in range(blocks))
    return jackknife_shares(np.array([*map(aggregate, others)], np.float64))


def _group_shares(group: Any, metrics: dict[str, dict[str, Metric]], key: str) -> np.ndarray | None:
    """A group's metric is a weighted mean of those of its tasks."""
    members = [metric for task in group.get_all_tasks() if (metric := metrics.get(task.task_name, {}).get(key))]
    shares = [each.shares for each in members if each.shares is not None]
    if not members or len(shares) < len(members):
        return None
    by_size = next(each.weight_by_size for each in group.aggregate_metric_list if each.metric == key.partition(",")[0])
    weights = [each.samples if by_size else 1 for each in members]
    return np.concatenate([each * weight / sum(weights) for each, weight in zip(shares, weights, strict=True)])
