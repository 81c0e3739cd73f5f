"""Runs a model on a reference's inputs, and measures how far each layer is from it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxmodels.inference.runner import Runner
from jaxmodels.layers.variables import named
from jaxmodels.verification.inputs import TEXT, clip_for, picture_for

_LAYER = re.compile(r"layer_\d+|.*\.block|.*\.layers\.\d+")
_JUMP = 10

Trace = Mapping[str, np.ndarray]
"""What `reference.py` saves."""


def relative_error(got: Any, want: Any) -> float:
    """Returns the norm of the difference over the reference's norm."""
    got = np.asarray(got, np.float64)
    want = np.asarray(want, np.float64)
    if got.shape != want.shape:
        raise ValueError(f"The shapes differ: {got.shape} and {want.shape}.")
    return float(np.linalg.norm(got - want) / max(np.linalg.norm(want), np.finfo(np.float64).tiny))


@dataclass(frozen=True)
class Comparison:
    error: float
    layers: dict[str, float]
    """Each layer's error, in the order in which they run, under transformers' names."""

    def first_divergence(self, tolerance: float, sudden: float = math.inf) -> str | None:
        """Names the first layer whose error is past the tolerance, or has jumped past `sudden`.

        Rounding errors grow by a small factor in each layer, while a fault appears all at once.
        """
        largest = 0.0
        for name, error in (self.layers | {"the output": self.error}).items():
            bound = min(tolerance, max(sudden, _JUMP * largest))
            if not error <= bound:  # NaN is past it too.
                return name
            largest = max(largest, error)
        return None


def same_prompt(runner: Runner, trace: Trace) -> bool:
    chat = runner.tokenizer.template is not None
    ids = runner.prompt(TEXT).token_ids if chat else runner.tokenizer.encode(TEXT, start=False)
    return list(ids) == trace["prompt"].tolist()


def compare(runner: Runner, part: str, trace: Trace) -> Comparison:
    kind = "audio" if part == "audio" else "image"
    inputs: tuple[np.ndarray, ...]
    if part == "decoder":
        method = "__call__"
        inputs = (trace["decoder/ids"][None],)
    else:
        source = clip_for(runner.processor) if part == "audio" else picture_for(runner.processor)
        method = "__call__" if part == "head" else f"encode_{kind}"
        inputs = runner.prepare_media(kind, source).arrays
    names = [str(name) for name in trace.get(f"{part}/layers", ())]
    errors: list[float] = []

    def error_of(name: str, values: jax.Array) -> float:
        tokens = np.asarray(values).reshape(-1, values.shape[-1])
        rows = trace[f"{part}/{name}/rows"]
        return relative_error(tokens[rows], trace[f"{part}/{name}"])

    def measure(values: jax.Array) -> None:
        errors.append(error_of(names[len(errors)], values))

    module = _reporting(runner.module, measure) if names else runner.module
    output = jax.jit(lambda module, *inputs: getattr(module, method)(*inputs))(module, *inputs)
    error = error_of("output", output)
    jax.effects_barrier()
    return Comparison(error, dict(zip(names, errors, strict=True)))


def _reporting(module: nnx.Module, report: Callable[[jax.Array], None]) -> nnx.Module:
    """Returns a copy, on the same weights, whose layers hand their outputs to `report` in order, even under a scan."""

    def reporting_class(plain: Any) -> type:
        def call(self: Any, *arguments: Any) -> Any:
            result = plain.__call__(self, *arguments)
            jax.debug.callback(report, result[0] if isinstance(result, tuple) else result, ordered=True)
            return result

        return type(plain.__name__, (plain,), {"__call__": call})

    module = nnx.clone(module)
    for path, layer in named(module, nnx.Module).items():
        if _LAYER.fullmatch(path) and not isinstance(layer, nnx.Sequential):
            object.__setattr__(layer, "__class__", reporting_class(type(layer)))
    return module
