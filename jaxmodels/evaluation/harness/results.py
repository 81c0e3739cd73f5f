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
_SMOOTH_AGGREGATIONS = (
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


def results_of(output: dict[str, Any], loaded: dict[str, Any], *, paired: bool) -> dict[str, Result]:
    """`loaded` holds the tasks and the groups by name. The shares take time, so only `paired` results have them."""
    metrics = {name: _metrics(output, name) for name in output["results"]}
    if paired:
        for name in metrics.keys() & loaded["tasks"].keys():
            for key, metric in metrics[name].items():
                shares = _task_shares(loaded["tasks"][name], output["samples"][name], key, metric.value)
                metrics[name][key] = replace(metric, shares=shares)
        for name in metrics.keys() & loaded["groups"].keys():
            for key, metric in metrics[name].items():
                metrics[name][key] = replace(metric, shares=_group_shares(loaded["groups"][name], metrics, key))
    results = {}
    for name, task_metrics in metrics.items():
        named_metrics = {f"{name}/{key.removesuffix(',none')}": metric for key, metric in task_metrics.items()}
        results[name] = Result(named_metrics, [_shortened(sample) for sample in output["samples"].get(name, [])])
    return results


def _shortened(sample: dict[str, Any]) -> dict[str, Any]:
    return {key: sample[key] for key in ("doc_id", "target", "filtered_resps", *sample["metrics"])}


def _metrics(output: dict[str, Any], task: str) -> dict[str, Metric]:
    """Returns them under the harness's keys, which are METRIC,FILTER."""
    values = output["results"][task]
    metrics = {}
    count = values.get("sample_len") or len(output["samples"].get(task, []))
    for key, value in values.items():
        name, _, filter_name = key.partition(",")
        if filter_name and not name.endswith("_stderr") and isinstance(value, int | float):
            stderr = values.get(f"{name}_stderr,{filter_name}")
            metrics[key] = Metric(float(value), stderr if isinstance(stderr, float) else None, count)
    return metrics


def _task_shares(task: Any, samples: list[dict[str, Any]], key: str, value: float) -> np.ndarray | None:
    name, _, filter_name = key.partition(",")
    items: list[Any] = [sample.get(name) for sample in samples if sample["filter"] == filter_name]
    aggregate = task.aggregation().get(name)
    if len(items) < 2 or any(item is None for item in items) or aggregate is aggregations.median:
        return None
    if any(aggregate is getattr(aggregations, smooth) for smooth in _SMOOTH_AGGREGATIONS):
        return _by_jackknife(aggregate, items)
    is_mean = all(isinstance(item, Real | np.bool_) for item in items) and math.isclose(np.mean(items), value)
    return ratio(items).shares if is_mean else None


def _by_jackknife(aggregate: Callable[[list[Any]], float], items: list[Any]) -> np.ndarray:
    blocks = min(len(items), _JACKKNIFE_BLOCKS)
    values = []
    for left_out in range(blocks):
        values.append(aggregate([item for index, item in enumerate(items) if index % blocks != left_out]))
    return jackknife_shares(np.array(values, np.float64))


def _group_shares(group: Any, metrics: dict[str, dict[str, Metric]], key: str) -> np.ndarray | None:
    """A group's metric is a weighted mean of those of its tasks."""
    members = [metric for task in group.get_all_tasks() if (metric := metrics.get(task.task_name, {}).get(key))]
    shares = [member.shares for member in members if member.shares is not None]
    if not members or len(shares) < len(members):
        return None
    name, _, _ = key.partition(",")
    by_size = next(config.weight_by_size for config in group.aggregate_metric_list if config.metric == name)
    weights = [member.samples if by_size else 1 for member in members]
    return np.concatenate(
        [task_shares * weight / sum(weights) for task_shares, weight in zip(shares, weights, strict=True)]
    )
