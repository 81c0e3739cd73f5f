"""The one place that knows a mesh. Weights and activations only name logical axes."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

Axes = tuple[str | None, ...]

_MESH_AXIS_OF = {"embed": "fsdp", "heads": "tensor", "mlp": "tensor", "vocab": "tensor"}


def weight_sharding(axes: Axes, shape: tuple[int, ...], mesh: Mesh | None) -> Sharding:
    """`axes` names the last axes of `shape`, so that it survives stacking. What does not divide is replicated."""
    if mesh is None:
        return SingleDeviceSharding(jax.local_devices()[0])
    spec: list[str | None] = []
    for axis, size in zip((None,) * (len(shape) - len(axes)) + axes, shape, strict=True):
        name = _MESH_AXIS_OF.get(axis or "")
        spec.append(name if name in mesh.shape and name not in spec and size % mesh.shape[name] == 0 else None)
    return NamedSharding(mesh, PartitionSpec(*spec))
