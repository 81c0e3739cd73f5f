"""Loads the models that an export runs, one at a time."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

import numpy as np
from flax import nnx

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.checkpoint.read.load import module_and_sources
from jaxmodels.checkpoint.read.variables import FLOAT32
from jaxmodels.errors import InputError
from jaxmodels.formats.tensor import BFLOAT16
from jaxmodels.layers.variables import dtype_of, named_variables
from jaxmodels.parallel.sharding import ONE_DEVICE

# Computing in bfloat16 adds about as much KL as eight-bit weights do, so a model of this size computes in float32.
_LARGEST_IN_FLOAT32 = 500_000_000
_SPARE_BYTES = 2 << 30


def dtype_for(checkpoint: Checkpoint) -> np.dtype:
    return FLOAT32 if checkpoint.parameters <= _LARGEST_IN_FLOAT32 else BFLOAT16


def require_memory(checkpoint: Checkpoint, parts: Collection[str], dtype: np.dtype) -> None:
    """Writing streams a model of any size, but running it does not, and Linux kills a process that takes too much."""
    if dtype_for(checkpoint) == FLOAT32:
        return
    module, _ = module_and_sources(checkpoint, parts, checkpoint.choose_quant(None), keep_quantized=True)
    variables = named_variables(module).values()
    needed = sum(variable.size * np.dtype(dtype_of(variable, dtype)).itemsize for variable in variables) + _SPARE_BYTES
    memory = ONE_DEVICE.memory or _host_memory()
    if needed > memory:
        raise InputError(f"Running the model takes about {needed / 1e9:.0f} GB, and {memory / 1e9:.0f} GB are free.")


def _host_memory() -> int:
    """Returns the least of the machine's memory, what Linux has to spare of it, and a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def unload(module: nnx.Module, keep: tuple[str, ...] = ()) -> None:
    """Frees the weights whose names start otherwise. Compiled callbacks would keep them from the garbage collector."""
    for name, variable in named_variables(module).items():
        if not name.startswith(keep):
            variable.get_value().delete()
            variable.set_value(None)
