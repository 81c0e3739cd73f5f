"""A frozen embedding table that stays in the host's memory, and of which a device gets only the rows that it needs."""

import threading
from collections.abc import Callable

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxmodels.errors import InputError
from jaxmodels.layers.projection.weight_types import Weight
from jaxmodels.parallel.sharding import active_mesh, batch_axes

# Each device calls back in a thread of its own.
_LOADING = threading.Lock()


class HostTable:
    """Its rows travel in their weight type, and the device expands them.

    It is no variable but a static attribute of its module, and so no argument of any program.
    """

    def __init__(self, name: str, abstract: Weight, read: Callable[[], Weight]) -> None:
        """`abstract` has the shapes and dtypes of the NumPy arrays that `read` returns."""
        self.name = name
        self._abstract = abstract
        self._read = read
        self._weight: Weight | None = None

    def load(self) -> Weight:
        with _LOADING:
            if self._weight is None:
                self._weight = self._read()
            return self._weight

    def release(self) -> None:
        """Frees the arrays until they are needed again. JAX's caches of programs keep the table itself alive."""
        self._weight = None

    def gather(self, ids: np.ndarray | Array) -> Weight:
        """Takes rows on the host."""
        ids = np.asarray(ids)
        return jax.tree.map(lambda array: array[ids], self.load())

    def abstract_rows(self, ids: np.ndarray | Array) -> Weight:
        """Returns the shapes and dtypes of what `gather` would, without reading the table."""
        return jax.tree.map(
            lambda array: jax.ShapeDtypeStruct((*ids.shape, *array.shape[1:]), array.dtype), self._abstract
        )

    def fetch(self, ids: Array) -> Weight:
        """Has a running program call the host for rows, where the host cannot know the ids beforehand."""
        _require_cpu_backend()

        def call_host(ids: Array) -> Weight:
            return jax.pure_callback(self.gather, self.abstract_rows(ids), ids, vmap_method="expand_dims")

        mesh = active_mesh()
        if mesh is None:
            return call_host(ids)
        # Otherwise the first device would fetch every device's rows.
        by_rows = PartitionSpec(batch_axes(mesh, len(ids)))
        return jax.shard_map(call_host, in_specs=by_rows, out_specs=by_rows, check_vma=False)(ids)


def _require_cpu_backend() -> None:
    """JAX hands a callback its arguments on a CPU device, and without one would fail in the middle of the program."""
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise InputError(
            "The per-layer table is on the host, which JAX_PLATFORMS hides from JAX. Add cpu to it, as in cuda,cpu."
        ) from error
