"""Watching what passes through every projection, inside jit and scan."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import Frozen, named

Measure = Callable[..., tuple[Array, Array]]
"""Takes a projection, its input and any extra array. It gives the projection's output and a vector of measurements."""


class Observation(NamedTuple):
    path: str
    layer: tuple[int, ...]
    """The projection's index in its stack."""
    values: np.ndarray


class _Observed(nnx.Module):
    def __init__(self, einsum: Einsum, first_number: int, observer: "Observer", extra: np.ndarray | None) -> None:
        self.einsum = einsum
        self.observer = observer
        self.extra = None if extra is None else Frozen(jax.numpy.asarray(extra))
        # A variable changed inside a scan is lost, so measurements leave by callback. Scanned with the weights,
        # this number tells the callback which layer of a stack is calling.
        numbers = np.arange(first_number, first_number + math.prod(einsum.stack_shape), dtype=np.int32)
        self.number = Frozen(jax.numpy.asarray(numbers.reshape(einsum.stack_shape)))

    def __call__(self, x: Array) -> Array:
        extras = [] if self.extra is None else [self.extra[...]]
        y, measured = self.observer.measure(self.einsum, x, *extras)
        jax.debug.callback(self.observer.record, self.number[...], measured)
        return y


class Observer:
    """Holds `module`, a copy that shares the original's weights and measures the chosen projections as it runs."""

    def __init__(
        self,
        module: nnx.Module,
        paths: list[str],
        measure: Measure,
        combine: np.ufunc,
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`extras` has an array for some of the paths, with the projection's stack axes first."""
        self.measure = measure
        self._combine = combine
        self.module = nnx.clone(module)
        self._layers: list[tuple[str, tuple[int, ...]]] = []
        self._totals: dict[int, np.ndarray] = {}
        modules = named(self.module, nnx.Module)
        for path in paths:
            einsum = modules[path]
            parent, _, name = path.rpartition(".")
            assert isinstance(einsum, Einsum)
            extra = extras.get(path) if extras else None
            setattr(modules[parent], name, _Observed(einsum, len(self._layers), self, extra))
            self._layers += [(path, layer) for layer in np.ndindex(einsum.stack_shape)]

    def record(self, number: Array, values: Array) -> None:
        key = int(number)
        new = np.asarray(values, np.float64)
        self._totals[key] = self._combine(self._totals[key], new) if key in self._totals else new

    def results(self) -> Iterator[Observation]:
        """Yields the combined measurement of each projection that ran."""
        jax.effects_barrier()
        for number in sorted(self._totals):
            path, layer = self._layers[number]
            yield Observation(path, layer, self._totals[number])
