"""Shards weights and activations over a mesh. The modules themselves name only logical axes."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxmodels.errors import InputError
from jaxmodels.parallel.mesh import build_mesh, default_sizes, parse_mesh, spare_threads_for_simulated_devices

Axes = tuple[str | None, ...]
Method = TypeVar("Method", bound=Callable[..., Any])

_BATCH_AXES = ("data", "fsdp")
# Embedding tables are sharded by rows alone, so that a lookup moves the rows it finds and never the table.
_MESH_AXES_OF = {
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("fsdp", "tensor"),
    "experts": ("fsdp", "tensor"),
}


def weight_sharding(axes: Axes, shape: tuple[int, ...], mesh: Mesh | None) -> Sharding:
    """Maps logical axes to mesh axes, and replicates what does not divide. `axes` names the last axes of `shape`."""
    if mesh is None:
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    free = dict(mesh.shape)
    named = zip((None,) * (len(shape) - len(axes)) + axes, shape, strict=True)
    return NamedSharding(mesh, PartitionSpec(*(_take(free, axis, size) or None for axis, size in named)))


def expert_axes(mesh: Any, count: int) -> tuple[str, ...]:
    return _take(dict(mesh.shape), "experts", count)


def _take(free: dict[str, int], axis: str | None, size: int) -> tuple[str, ...]:
    taken = []
    for name in _MESH_AXES_OF.get(axis or "", ()):
        if name in free and size % free[name] == 0:
            size //= free.pop(name)
            taken.append(name)
    return tuple(taken)


def active_mesh() -> Any:
    """Returns the mesh that the current trace is partitioned over. There is none on one device or inside pmap."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.size == 1 or not mesh.are_all_axes_auto else mesh


def on_weights_mesh(method: Method) -> Method:
    """Decorates a method that users call under their own `jit`, so that it enters the mesh that the weights lie on.

    Without that, `constrain` would do nothing, and kernels would fail to split.
    """
    jitted = jax.jit(method)  # Only under jit can an argument that lies on one device be constrained to a mesh.

    @functools.wraps(method)
    def call(module: Any, *arguments: Any, **keywords: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            mesh = jax.typeof(jax.tree.leaves(module)[0]).sharding.mesh
            if mesh.size > 1:
                with jax.sharding.use_abstract_mesh(mesh):
                    return jitted(module, *arguments, **keywords)
        return method(module, *arguments, **keywords)

    return cast(Method, call)


def batch_axes(mesh: Any, rows: int) -> tuple[str, ...] | None:
    names = tuple(name for name in _BATCH_AXES if name in mesh.shape)
    return names if names and rows % math.prod(mesh.shape[name] for name in names) == 0 else None


def rows_per_device(rows: int) -> int:
    """Returns how many of a batch's rows each device holds in the current trace."""
    mesh = active_mesh()
    names = batch_axes(mesh, rows) if mesh else None
    return rows // math.prod(mesh.shape[name] for name in names or ())


def constrain(x: jax.Array, batch_axis: int | None = 0) -> jax.Array:
    """Constrains activations to be sharded along the batch, or with None to be replicated.

    Do this after every layer: left to itself, the partitioner has returned a right loss with wrong gradients.
    """
    if (mesh := active_mesh()) is None:
        return x
    spec = () if batch_axis is None else (*[None] * batch_axis, batch_axes(mesh, x.shape[batch_axis]))
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec))


def look_up(take: Callable[[Any, jax.Array], jax.Array], tables: Any, ids: jax.Array) -> jax.Array:
    """Computes `take(tables, ids)` for tables that are sharded by rows, which the partitioner would all-gather."""
    mesh = active_mesh()
    size = len(jax.tree.leaves(tables)[0])
    if mesh is None or not (across := _take(dict(mesh.shape), "vocab", size)):
        return take(tables, ids)
    apart = tuple(name for name in batch_axes(mesh, len(ids)) or () if name not in across)
    if ids.size // math.prod(mesh.shape[name] for name in apart) > size:
        return take(tables, ids)  # The rows would outweigh the table.

    def from_own_rows(tables: Any, ids: jax.Array) -> jax.Array:
        shard, row = divmod(ids, len(jax.tree.leaves(tables)[0]))
        found = take(tables, row)
        own = shard == jax.lax.axis_index(across)
        return jax.lax.psum(found * own.reshape(*ids.shape, *[1] * (found.ndim - ids.ndim)), across)

    specs = PartitionSpec(across), PartitionSpec(apart)
    return constrain(jax.shard_map(from_own_rows, in_specs=specs, out_specs=specs[1], check_vma=False)(tables, ids))


def memory_of(device: Any) -> int | None:
    """Returns the bytes that JAX may use on an accelerator, or None for a CPU, which does not say."""
    return (device.memory_stats() or {}).get("bytes_limit")


def _is_accelerator(device: Any) -> bool:
    """Tells whether sharding over such devices pays. A host's CPU devices share its cores, so there it does not."""
    return device.platform != "cpu"


@dataclass(frozen=True)
class Devices:
    """How work is spread: over a mesh under jit, by pmap, or with no mesh on one device."""

    mesh: Mesh | None = None
    """Under pmap, the mesh of this host's devices, each of which holds all the weights."""
    pmap: bool = False

    @classmethod
    def choose(cls, mesh: str | None, pmap: bool, batch: int | None, devices: Any = None) -> Self:
        """Follows --mesh and --pmap. `batch` is None for inference, whose default is tensor parallelism."""
        if mesh and pmap:
            raise InputError("Give --mesh or --pmap, not both.")
        if devices is None:
            spare_threads_for_simulated_devices()
            devices = jax.local_devices() if pmap or (batch is None and not mesh) else jax.devices()
        if pmap:
            return cls(Mesh(devices, ("data",)), pmap=True)
        if batch is None and not mesh and (len(devices) == 1 or not _is_accelerator(devices[0])):
            return cls()
        sizes = parse_mesh(mesh, len(devices)) if mesh else default_sizes(batch or 1, devices)
        return cls(build_mesh(sizes, devices))

    @property
    def batch_shards(self) -> int:
        """The number of shards that a batch is split into."""
        shards = math.prod(self.mesh.shape.get(name, 1) for name in _BATCH_AXES) if self.mesh else 1
        return shards * jax.process_count() if self.pmap else shards

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Enters the mesh, which makes `constrain` act. Under pmap it does nothing, since pmap fails inside a mesh."""
        return contextlib.nullcontext() if self.pmap or self.mesh is None else jax.set_mesh(self.mesh)

    def __str__(self) -> str:
        if self.pmap:
            return f"pmap over {self.batch_shards} devices"
        return ",".join(f"{name}={size}" for name, size in self.mesh.shape.items()) if self.mesh else "one device"


ONE_DEVICE = Devices()
