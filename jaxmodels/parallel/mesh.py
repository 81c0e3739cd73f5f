"""Arranges devices into a mesh, so that the busiest axes get the fastest links.

A slice is a group of devices with fast links between them: a TPU slice, or a node of GPUs.
"""

import math
import os
import re
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jaxmodels.errors import InputError
from jaxmodels.progress import log

MESH_AXES = ("data", "fsdp", "context", "tensor")
"""The axes, from the one that communicates the least to the one that communicates the most."""


def parse_mesh(text: str, devices: int) -> dict[str, int]:
    """Returns each axis's size, and `context` only if it is named. A size of -1 takes the devices that are left."""
    stated_sizes: dict[str, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(rf"({'|'.join(MESH_AXES)})=([1-9]\d*|-1)", entry.strip())
        if not match or match[1] in stated_sizes or (match[2] == "-1" and -1 in stated_sizes.values()):
            raise InputError(
                f"--mesh has '{entry}'. Give each axis once, of {', '.join(MESH_AXES)}, "
                "as in data=2,fsdp=2,tensor=2, and at most one as -1."
            )
        stated_sizes[match[1]] = int(match[2])
    stated_devices = abs(math.prod(stated_sizes.values()))
    sizes = {axis: stated_sizes.get(axis, 1) for axis in MESH_AXES if axis != "context" or axis in stated_sizes}
    sizes = {axis: math.ceil(devices / stated_devices) if size == -1 else size for axis, size in sizes.items()}
    mesh_devices = math.prod(sizes.values())
    if mesh_devices > devices or (mesh_devices < devices and jax.process_count() > 1):
        raise InputError(
            f"--mesh {text} takes {mesh_devices} devices, and there are {devices}. Give sizes of that product."
        )
    return sizes


def default_sizes(batch: int, devices: Sequence[jax.Device]) -> dict[str, int]:
    """Gives each slice a copy of the model, with FSDP as far as the batch divides and tensor parallelism beyond."""
    slices = _slice_count(devices)
    fsdp = math.gcd(max(batch // slices, 1), len(devices) // slices)
    return {"data": slices, "fsdp": fsdp, "tensor": len(devices) // slices // fsdp}


def build_mesh(sizes: dict[str, int], devices: Sequence[jax.Device]) -> Mesh:
    shape = tuple(sizes.values())
    count = math.prod(sizes.values())
    if count < len(devices):
        # Part of a slice need not be a box, which JAX's layouts require.
        grid = np.reshape(devices[:count], shape)
    elif _slice_count(devices) == 1:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    else:
        across = _across_slices(sizes, _slice_count(devices))
        within = tuple(size // share for size, share in zip(shape, across, strict=True))
        grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(shape))


def _slice_count(devices: Sequence[jax.Device]) -> int:
    _, counts = np.unique([getattr(device, "slice_index", 0) for device in devices], return_counts=True)
    if len(set(counts)) > 1:
        raise InputError(f"The nodes or slices have {', '.join(map(str, counts))} devices. Give each the same number.")
    return len(counts)


def _across_slices(sizes: dict[str, int], slices: int) -> list[int]:
    """Returns how many slices each axis spans. `data` takes all that it can, since it communicates once a step."""
    shares: list[int] = []
    for size in sizes.values():
        shares.append(math.gcd(size, slices // math.prod(shares)))
    if shares[0] < slices:
        log.warning(
            "Weights will cross the slow links between the %d nodes or slices. If the model fits in one, it is faster "
            "to make `data` in --mesh a multiple of that number.",
            slices,
        )
    return shares


def spare_threads_for_simulated_devices() -> None:
    """Adds threads to XLA's CPU client, which must not have started yet.

    The client starts one thread a device, and a collective blocks that thread, so a mesh can deadlock.
    """
    flag = re.search(r"force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    count = int(flag[1]) if flag else jax.config.values["jax_num_cpu_devices"]
    if count > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(8 * count, os.cpu_count() or 1)))
