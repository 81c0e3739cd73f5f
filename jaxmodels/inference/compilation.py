"""Compiling for inference: on one device, a mesh or pmap, and for few distinct shapes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jax.tree_util import PyTreeDef

from jaxmodels.layers.backend import COMPILER_OPTIONS
from jaxmodels.parallel.sharding import Devices, constrain, constrain_cache


@functools.lru_cache(maxsize=64)
def _rebuilder(structure: PyTreeDef) -> Callable[[list[Any]], Any]:
    return lambda arrays: jax.tree.unflatten(structure, arrays)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlatModule:
    """A module, flattened once. Flattening takes milliseconds, which decoding cannot afford in every call."""

    arrays: list[Any]
    rebuild: Callable[[list[Any]], Any] = field(metadata={"static": True})

    @classmethod
    def of(cls, module: nnx.Module) -> Self:
        arrays, structure = jax.tree.flatten(module)
        return cls(arrays, _rebuilder(structure))


class BatchedJit:
    """Compiles `function(module, state, rows, shared, *static) -> (results, state)` for jit and for pmap.

    `rows` and `results` are host arrays whose first axis is the batch. `state`, such as a KV cache, has that axis too,
    but stays on the devices and is donated. `shared` is the same for every row, unless `shared_is_state` makes it a
    second state, which is only read.
    """

    def __init__(
        self, function: Callable[..., Any], static: int = 0, *, donate: bool = True, shared_is_state: bool = False
    ) -> None:
        @functools.wraps(function)
        def whole(module: FlatModule, *rest: Any) -> Any:
            return function(module.rebuild(module.arrays), *rest)

        @functools.wraps(function)
        def placed(module: FlatModule, state: Any, rows: Any, *rest: Any) -> Any:
            results, state = whole(module, state, jax.tree.map(constrain, rows), *rest)
            return jax.tree.map(lambda x: constrain(x, None), results), constrain_cache(state)

        static_argnums = tuple(range(4, 4 + static))
        donate_argnums = (1,) if donate else ()
        # Without its unused arguments a program's results could be uncommitted, and the next would compile twice.
        self.jitted = jax.jit(
            placed,
            static_argnums=static_argnums,
            donate_argnums=donate_argnums,
            keep_unused=True,
            compiler_options=COMPILER_OPTIONS,
        )
        shared_axis = 0 if shared_is_state else None
        in_axes = (None, 0, 0, shared_axis) + (None,) * static
        self._pmapped = jax.pmap(
            whole, in_axes=in_axes, static_broadcasted_argnums=static_argnums, donate_argnums=donate_argnums
        )

    def __call__(
        self, devices: Devices, module: FlatModule, state: Any, rows: Any, shared: Any = None, *static: Any
    ) -> Any:
        if not devices.pmap:
            with devices.scope():
                results, state = self.jitted(module, state, rows, shared, *static)
            return jax.tree.map(np.asarray, results), state
        rows = jax.tree.map(lambda x: x.reshape(devices.batch_shards, -1, *x.shape[1:]), rows)
        results, state = self._pmapped(module, state, rows, shared, *static)
        return jax.tree.map(lambda x: np.concatenate(np.asarray(x)), results), state


def next_power_of_two(size: int, smallest: int = 1) -> int:
    """Rounds a size up to its bucket, so that few shapes are compiled."""
    return max(smallest, 1 << (size - 1).bit_length())
