"""The kinds of variable that modules hold, with their paths, dtypes and shardings."""

from typing import TypeVar

import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxmodels.parallel.sharding import Axes, weight_sharding


def random_weight(shape: tuple[int, ...], axes: Axes, fan_in: int, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(rngs.params.normal(shape) * fan_in**-0.5, axes=axes)


def keep_float32(*modules: nnx.Module) -> None:
    """Keeps these modules' weights in float32, whatever the compute dtype."""
    for _, node in nnx.iter_graph(modules):
        if isinstance(node, nnx.Param):
            node.set_metadata(float32=True)


class Constant(nnx.Variable):
    """A number that stays float32 and is never trained."""


class Frozen(nnx.Variable):
    """A quantised weight or its scales, which training leaves alone."""


Node = TypeVar("Node")


def named(module: nnx.Module, kind: type[Node]) -> dict[str, Node]:
    """Returns the module's submodules or variables of a kind, by their dotted paths."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, kind)}


def named_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    return named(module, nnx.Variable)


def stays_float32(variable: nnx.Variable) -> bool:
    return isinstance(variable, Constant) or bool(variable.get_metadata().get("float32"))


def dtype_of(variable: nnx.Variable, compute: np.dtype) -> np.dtype:
    if variable.get_metadata().get("exact"):
        return variable.dtype
    return np.dtype(np.float32) if stays_float32(variable) else compute


def sharding_of(variable: nnx.Variable, mesh: Mesh | None) -> Sharding:
    return weight_sharding(variable.get_metadata().get("axes", ()), variable.shape, mesh)
