"""How much each input of a projection matters, so that rounding can spare the weights that meet large ones.

It is the input's mean square on the data, as in llama.cpp's importance matrix.
"""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from jaxmodels.quantization.observe import Observer

# An input that is zero on the calibration data may not be on other data.
_LEAST_SHARE = 1e-3


def _sums_of_squares(einsum: Einsum, x: Array) -> tuple[Array, Array]:
    return einsum(x), jnp.square(x.astype(jnp.float32)).reshape(-1, math.prod(einsum.input_shape)).sum(axis=0)


def importance_observer(module: nnx.Module, paths: list[str]) -> Observer:
    return Observer(module, paths, _sums_of_squares, np.add)


def importance_from(observer: Observer, module: nnx.Module) -> dict[str, np.ndarray]:
    """Returns an array for each projection that ran, which broadcasts against its weight."""
    einsums = named(module, Einsum)
    importance: dict[str, np.ndarray] = {}
    for path, layer, sums in observer.results():
        einsum = einsums[path]
        size_of = dict(zip(einsum.input_letters, einsum.input_shape, strict=True))
        shape = [size_of.get(axis, 1) for axis in einsum.weight_letters]
        all_layers = importance.setdefault(path, np.ones((*einsum.stack_shape, *shape), np.float32))
        all_layers[layer] = sums.reshape(shape) / max(sums.mean(), 1e-30) + _LEAST_SHARE
    return importance


def by_weight(importance: dict[str, np.ndarray], module: nnx.Module) -> dict[str, np.ndarray]:
    """Puts each projection's array under the name of its weight."""
    einsums = named(module, Einsum)
    return {f"{path}.{einsums[path].weight_name}": values for path, values in importance.items()}
