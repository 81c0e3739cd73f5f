"""How much each input of a projection matters, so that rounding can spare the weights that meet large ones.

It is the input's mean square on the data, as in llama.cpp's importance matrix.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.layers.projection.einsum import Einsum
from jaxmodels.layers.variables import named
from jaxmodels.quantization.observe import Observer

# An input that the data left at zero may not always be.
_LEAST_SHARE = 1e-3


def _sums_of_squares(einsum: Einsum, x: Array) -> tuple[Array, Array]:
    return einsum(x), jnp.square(x.astype(jnp.float32)).reshape(-1, math.prod(einsum.input_shape)).sum(axis=0)


def importance_observer(module: Any, paths: list[str]) -> Observer:
    return Observer(module, paths, _sums_of_squares, np.add)


def importance_from(observer: Observer, module: Any) -> dict[str, np.ndarray]:
    """Returns an array for each projection that ran, which broadcasts against its weight."""
    einsums = named(module, Einsum)
    found = dict[str, np.ndarray]()
    for path, layer, sums in observer.results():
        einsum = einsums[path]
        size_of = dict(zip(einsum.input_letters, einsum.input_shape, strict=True))
        shape = [size_of.get(axis, 1) for axis in einsum.weight_letters]
        whole = found.setdefault(path, np.ones((*einsum.stack_shape, *shape), np.float32))
        whole[layer] = sums.reshape(shape) / max(sums.mean(), 1e-30) + _LEAST_SHARE
    return found
