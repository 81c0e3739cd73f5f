"""The one projection that every family uses."""

import math
from typing import ClassVar

from flax import nnx
from jax import Array

from jaxmodels.layers.backend import project
from jaxmodels.sharding import Axes


def random_weight(shape: tuple[int, ...], axes: Axes, fan_in: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(rngs.params.normal(shape) * fan_in**-0.5, axes=axes)


class Einsum(nnx.Module):
    """A projection of the input's last axes. "D,NDH" takes [..., D] through a weight [N, D, H] to [..., N, H]."""

    weight_name: ClassVar[str] = "w"

    def __init__(self, equation: str, shape: tuple[int, ...], axes: Axes, *, rngs: nnx.Rngs) -> None:
        self.inputs, self.weights = equation.split(",")
        fan_in = math.prod(shape[self.weights.index(letter)] for letter in self.inputs)
        setattr(self, self.weight_name, random_weight(shape, axes, fan_in, rngs))

    @property
    def weight(self) -> nnx.Variable:
        return getattr(self, self.weight_name)

    def __call__(self, x: Array) -> Array:
        return project(x, self.weight[...].astype(x.dtype), self.inputs, self.weights).astype(x.dtype)


class Dense(Einsum):
    """The same, for towers whose checkpoints call the weight `kernel`."""

    weight_name = "kernel"
