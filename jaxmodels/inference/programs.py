"""One function of a batch's rows, compiled for one device, for a mesh or by pmap."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmodels.sharding import Devices, constrain


class RowProgram:
    """Wraps `function(module, state, rows, shared, *static) -> (results, state)`.

    `rows` and `results` are host arrays whose first axis is the batch. `state` has such an axis too, but stays on the
    devices, and is donated.
    """

    def __init__(self, function: Callable[..., Any], static: int = 0, *, donate: bool = True) -> None:
        @functools.wraps(function)
        def placed(module: Any, state: Any, rows: Any, *rest: Any) -> Any:
            results, state = function(module, state, jax.tree.map(constrain, rows), *rest)
            return jax.tree.map(lambda x: constrain(x, None), results), jax.tree.map(constrain, state)

        numbers, donated = tuple(range(4, 4 + static)), (1,) if donate else ()
        # Without its unused arguments a program's results could be uncommitted, and the next would compile twice.
        self.jitted = jax.jit(placed, static_argnums=numbers, donate_argnums=donated, keep_unused=True)
        in_axes = (None, 0, 0, None, *[None] * static)
        self._pmapped = jax.pmap(function, in_axes=in_axes, static_broadcasted_argnums=numbers, donate_argnums=donated)

    def __call__(self, devices: Devices, module: Any, state: Any, rows: Any, shared: Any = None, *static: Any) -> Any:
        if not devices.pmap:
            with devices.scope():
                results, state = self.jitted(module, state, rows, shared, *static)
            return jax.tree.map(np.asarray, results), state
        rows = jax.tree.map(lambda x: x.reshape(devices.row_shards, -1, *x.shape[1:]), rows)
        results, state = self._pmapped(module, state, rows, shared, *static)
        return jax.tree.map(lambda x: np.concatenate(np.asarray(x)), results), state
