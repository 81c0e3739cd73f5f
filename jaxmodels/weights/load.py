"""Builds a module without allocating it, then streams each variable's slices to their devices."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding

from jaxmodels.models.family import Family
from jaxmodels.progress import progress
from jaxmodels.sharding import weight_sharding
from jaxmodels.weights.checkpoint import Checkpoint
from jaxmodels.weights.variables import StoredVariable, stored_variables


def abstract_module(family: Family, config: Any) -> Any:
    return nnx.eval_shape(lambda: family.module_class()(config, rngs=nnx.Rngs(0)))


def named_variables(module: nnx.Module) -> dict[str, nnx.Variable]:
    """The module's own variables, by their dotted paths."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Variable)}


def load_module(checkpoint: Checkpoint, parts: Collection[str], dtype: np.dtype, mesh: Mesh | None) -> Any:
    checkpoint.check()
    module = abstract_module(checkpoint.family, checkpoint.config(parts))
    variables = named_variables(module)
    stored = stored_variables(
        (row for row in checkpoint.table if row.part in parts and not row.dead), checkpoint.tensors
    )
    shapes = {name: variable.shape for name, variable in variables.items()}
    assert shapes == {name: each.shape for name, each in stored.items()}, "The weight table and the module disagree."
    with progress("Loading", sum(each.size for each in variables.values()) * dtype.itemsize, "B") as bar:
        for name, variable in variables.items():
            sharding = weight_sharding(variable.get_metadata().get("axes", ()), variable.shape, mesh)
            variable.set_value(_place(stored[name], dtype, sharding))
            bar.update(variable.size * dtype.itemsize)
    return module


def _place(stored: StoredVariable, dtype: np.dtype, sharding: Sharding) -> jax.Array:
    replicas = defaultdict(list)
    for device, region in sharding.addressable_devices_indices_map(stored.shape).items():
        replicas[tuple((part.start, part.stop) for part in region or ())].append(device)
    shards = []
    for bounds, devices in replicas.items():
        values = stored.read(dtype, tuple(slice(*pair) for pair in bounds))
        # Waiting keeps the host from holding more than one shard that is on its way to a device.
        shards += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(stored.shape, sharding, shards)
