"""Shards weights and activations over a mesh. The modules themselves name only logical axes."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxmodels.errors import InputError
from jaxmodels.parallel.mesh import build_mesh, default_sizes, parse_mesh, spare_threads_for_simulated_devices

Axes = tuple[str | None, ...]
Method = TypeVar("Method", bound=Callable[..., Any])
Tree = TypeVar("Tree")

CONTEXT = "context"
_BATCH_AXES = ("data", "fsdp")
# Embedding matrices are sharded by rows alone, so that a lookup moves the rows it finds and never the matrix.
_MESH_AXES_OF = {
    "embed": ("fsdp", CONTEXT),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("fsdp", "tensor"),
    "experts": ("fsdp", "tensor"),
    "recurrent_heads": ("tensor", CONTEXT),
}


def weight_sharding(axes: Axes, shape: tuple[int, ...], mesh: Mesh | None) -> Sharding:
    """Maps logical axes to mesh axes, and replicates what does not divide. `axes` names the last axes of `shape`."""
    if mesh is None:
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    free_axes = dict(mesh.shape)
    logical_axes = (None,) * (len(shape) - len(axes)) + axes
    spec = [_claim_mesh_axes(free_axes, axis, size) or None for axis, size in zip(logical_axes, shape, strict=True)]
    return NamedSharding(mesh, PartitionSpec(*spec))


def expert_axes(mesh: Mesh | AbstractMesh, count: int) -> tuple[str, ...]:
    return _claim_mesh_axes(dict(mesh.shape), "experts", count)


def _claim_mesh_axes(free_axes: dict[str, int], logical_axis: str | None, size: int) -> tuple[str, ...]:
    """Returns the mesh axes that a logical axis of this size is sharded over, and removes them from `free_axes`."""
    claimed = []
    for name in _MESH_AXES_OF.get(logical_axis or "", ()):
        if name in free_axes and size % free_axes[name] == 0:
            size //= free_axes.pop(name)
            claimed.append(name)
    return tuple(claimed)


def active_mesh() -> AbstractMesh | None:
    """Returns the mesh that the current trace is partitioned over. There is none on one device or inside pmap."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.size == 1 or not mesh.are_all_axes_auto else mesh


def on_weights_mesh(method: Method) -> Method:
    """Decorates a method that users call under their own `jit`, so that it enters the weights' mesh.

    Without that, `constrain` would do nothing, and kernels would fail to split.
    """
    jitted = jax.jit(method)  # Only under jit can an argument that is on one device be constrained to a mesh.

    @functools.wraps(method)
    def call(module: object, *arguments: Any, **keywords: Any) -> Any:
        if jax.sharding.get_abstract_mesh().empty:
            # A head that the user has added may be on no mesh.
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(module))
            mesh = next((mesh for mesh in meshes if mesh.size > 1), None)
            if mesh is not None:
                with jax.sharding.use_abstract_mesh(mesh):
                    return jitted(module, *arguments, **keywords)
        return method(module, *arguments, **keywords)

    return cast(Method, call)


def batch_axes(mesh: Mesh | AbstractMesh, rows: int) -> tuple[str, ...] | None:
    """Returns the mesh axes that a batch of this many rows is sharded over, or None if they do not divide it.

    `context` is among them if there are enough rows, since whole rows need no keys from other devices.
    """
    for candidates in (*_BATCH_AXES, CONTEXT), _BATCH_AXES:
        names = tuple(name for name in candidates if name in mesh.shape)
        if rows % _device_count(mesh, names) == 0:
            return names
    return None


def batch_axes_besides(used_axes: tuple[str, ...], mesh: Mesh | AbstractMesh, rows: int) -> tuple[str, ...]:
    """Returns the batch's mesh axes, without those that a weight is sharded over in the same `shard_map`."""
    names = batch_axes(mesh, rows) or ()
    return tuple(name for name in names if name not in used_axes)


def _device_count(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def rows_per_device(rows: int) -> int:
    """Returns how many of a batch's rows each device holds in the current trace."""
    mesh = active_mesh()
    if mesh is None:
        return rows
    return rows // _device_count(mesh, batch_axes(mesh, rows) or ())


def constrain(x: jax.Array, batch_axis: int | None = 0) -> jax.Array:
    """Constrains activations to be sharded along the batch, or with None to be replicated.

    Do this after every layer: left to itself, the partitioner has returned a right loss with wrong gradients.
    """
    mesh = active_mesh()
    if mesh is None:
        return x
    if batch_axis is None:
        return jax.lax.with_sharding_constraint(x, PartitionSpec())
    leading_axes = [None] * batch_axis
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*leading_axes, batch_axes(mesh, x.shape[batch_axis])))


def pieces_per_row(rows: int, tokens: int) -> int:
    """Returns over how many devices each of these rows is split in the current trace."""
    mesh = active_mesh()
    if mesh is None:
        return 1
    row_axes = batch_axes(mesh, rows)
    if row_axes is None or CONTEXT in row_axes:
        return 1
    pieces = mesh.shape.get(CONTEXT, 1)
    return pieces if tokens % pieces == 0 else 1


def token_axes(rows: int, tokens: int) -> tuple[tuple[str, ...] | None, str | None]:
    """Returns the mesh axes of the first two axes of a decoder's activations [B, T, ...]."""
    mesh = active_mesh()
    assert mesh is not None
    return batch_axes(mesh, rows), CONTEXT if pieces_per_row(rows, tokens) > 1 else None


def constrain_tokens(x: jax.Array, batch_axis: int = 0) -> jax.Array:
    """Is `constrain` for activations [..., B, T, ...], whose tokens may be sharded along `context`."""
    if active_mesh() is None:
        return x
    leading_axes = [None] * batch_axis
    rows, tokens = x.shape[batch_axis : batch_axis + 2]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*leading_axes, *token_axes(rows, tokens)))


def constrain_by_heads(x: jax.Array, heads_axis: int) -> jax.Array:
    """Shards [B, ...] by rows and heads, for a recurrence, whose tokens must stay together."""
    mesh = active_mesh()
    if mesh is None:
        return x
    rows = batch_axes(mesh, len(x))
    free_axes = {name: size for name, size in mesh.shape.items() if name not in (rows or ())}
    heads = _claim_mesh_axes(free_axes, "recurrent_heads", x.shape[heads_axis])
    between = [None] * (heads_axis - 1)
    return jax.lax.with_sharding_constraint(x, PartitionSpec(rows, *between, heads or None))


def constrain_cache(cache: Tree) -> Tree:
    """Shards a cache by rows, and its keys, values and recurrent states [B, heads, entries, ...] along `tensor` too.

    Many models have fewer key heads than a host has chips. Then the entries are sharded in place of the heads.
    """
    mesh = active_mesh()
    if mesh is None:
        return cache

    def constrained(x: jax.Array) -> jax.Array:
        free_axes = dict(mesh.shape)
        sizes = x.shape[1:3] if x.ndim == 4 else ()
        further_axes = [_claim_mesh_axes(free_axes, "heads", size) or None for size in sizes]
        return jax.lax.with_sharding_constraint(x, PartitionSpec(batch_axes(mesh, len(x)), *further_axes))

    return jax.tree.map(constrained, cache)


def pieces_as_rows(x: jax.Array) -> jax.Array:
    """Makes a row of each device's piece of the rows [B, T, ...], for work in which no token affects another."""
    rows, tokens = x.shape[:2]
    pieces = pieces_per_row(rows, tokens)
    if pieces == 1:
        return x
    return constrain(constrain_tokens(x).reshape(rows * pieces, tokens // pieces, *x.shape[2:]))


def whole_rows(x: jax.Array, rows: int) -> jax.Array:
    """Undoes `pieces_as_rows`."""
    if len(x) == rows:
        return x
    return constrain_tokens(x.reshape(rows, -1, *x.shape[2:]))


def head_axes(query_heads: int, key_heads: int) -> tuple[str | None, str | None]:
    """Returns the mesh axes that attention's query heads and key heads are sharded over, in a `shard_map`."""
    mesh = active_mesh()
    shards = mesh.shape.get("tensor", 1) if mesh else 1
    if shards > 1 and key_heads % shards == 0:
        return "tensor", "tensor"
    # One key head serves every share of the query heads.
    splits_queries = shards > 1 and key_heads == 1 and query_heads % shards == 0
    return "tensor" if splits_queries else None, None


def look_up(take: Callable[[Any, jax.Array], jax.Array], matrix: Any, ids: jax.Array) -> jax.Array:
    """Computes `take(matrix, ids)` for an embedding matrix, which the partitioner would all-gather.

    `matrix` is a pytree of arrays that are sharded by rows.
    """
    mesh = active_mesh()
    if mesh is None:
        return take(matrix, ids)
    if ids.ndim > 1 and pieces_per_row(*ids.shape[:2]) > 1:
        return whole_rows(look_up(take, matrix, pieces_as_rows(ids)), len(ids))
    vocab_size = len(jax.tree.leaves(matrix)[0])
    vocab_axes = _claim_mesh_axes(dict(mesh.shape), "vocab", vocab_size)
    if not vocab_axes:
        return take(matrix, ids)
    ids_axes = batch_axes_besides(vocab_axes, mesh, len(ids))
    if ids.size // _device_count(mesh, ids_axes) > vocab_size:
        return take(matrix, ids)  # The rows would outweigh the matrix.

    def take_from_shard(matrix_shard: Any, ids: jax.Array) -> jax.Array:
        rows_per_shard = len(jax.tree.leaves(matrix_shard)[0])
        shard, row = divmod(ids, rows_per_shard)
        embeddings = take(matrix_shard, row)
        is_local = shard == jax.lax.axis_index(vocab_axes)
        is_local = is_local.reshape(ids.shape + (1,) * (embeddings.ndim - ids.ndim))
        return jax.lax.psum(embeddings * is_local, vocab_axes)

    ids_spec = PartitionSpec(ids_axes)
    sharded_take = jax.shard_map(
        take_from_shard, in_specs=(PartitionSpec(vocab_axes), ids_spec), out_specs=ids_spec, check_vma=False
    )
    return constrain(sharded_take(matrix, ids))


def memory_of(device: jax.Device) -> int | None:
    """Returns the bytes that JAX may use on an accelerator, or None for a CPU, which does not say."""
    return (device.memory_stats() or {}).get("bytes_limit")


def bytes_per_device(arrays: Any) -> int:
    """Takes a pytree of arrays, which may be abstract. NumPy's, as in a user's head, are on no device."""
    on_devices = (array for array in jax.tree.leaves(arrays) if hasattr(array, "sharding"))
    return sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in on_devices)


def _is_accelerator(device: jax.Device) -> bool:
    """Tells whether sharding over such devices pays. A host's CPU devices share its cores, so there it does not."""
    return device.platform != "cpu"


@dataclass(frozen=True)
class Devices:
    """How work is spread: over a mesh under jit, by pmap, or with no mesh on one device."""

    mesh: Mesh | None = None
    """Under pmap, the mesh of this host's devices, each of which holds all the weights."""
    pmap: bool = False

    @classmethod
    def choose(
        cls, mesh: str | None, pmap: bool, batch: int | None, devices: Sequence[jax.Device] | None = None
    ) -> Self:
        """Follows --mesh and --pmap. `batch` is None for inference, whose default is tensor parallelism."""
        if mesh and pmap:
            raise InputError("Give --mesh or --pmap, not both.")
        is_default_inference = batch is None and not mesh
        if devices is None:
            spare_threads_for_simulated_devices()
            devices = jax.local_devices() if pmap or is_default_inference else jax.devices()
        if pmap:
            return cls(Mesh(devices, ("data",)), pmap=True)
        if is_default_inference and (len(devices) == 1 or not _is_accelerator(devices[0])):
            return cls()
        sizes = parse_mesh(mesh, len(devices)) if mesh else default_sizes(batch or 1, devices)
        return cls(build_mesh(sizes, devices))

    @property
    def batch_shards(self) -> int:
        """The number of shards that a batch is split into."""
        shards = math.prod(self.mesh.shape.get(name, 1) for name in _BATCH_AXES) if self.mesh else 1
        return shards * jax.process_count() if self.pmap else shards

    @property
    def context_shards(self) -> int:
        """The number of devices that share each shard of a batch."""
        return self.mesh.shape.get(CONTEXT, 1) if self.mesh else 1

    @property
    def memory(self) -> int | None:
        """The bytes that JAX may use on each device, or None on CPUs."""
        return memory_of(self.mesh.local_devices[0] if self.mesh else jax.local_devices()[0])

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Enters the mesh, which makes `constrain` act. Under pmap it does nothing, since pmap fails inside a mesh."""
        return contextlib.nullcontext() if self.pmap or self.mesh is None else jax.set_mesh(self.mesh)

    def __str__(self) -> str:
        if self.pmap:
            return f"pmap over {self.batch_shards} devices"
        if self.mesh is None:
            return "one device"
        return ",".join(f"{name}={size}" for name, size in self.mesh.shape.items())


ONE_DEVICE = Devices()
