"""Running on many hosts."""

import json
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmodels.errors import InputError


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """With no arguments JAX finds the other hosts of a TPU slice or a Slurm job. With all three it looks nowhere."""
    # The trainer handles SIGTERM itself, and JAX's own handler would race it.
    jax.config.update("jax_enable_preemption_service", False)
    if (coordinator, processes, process_id) == (None, None, None):
        jax.distributed.initialize()
    elif coordinator is None or processes is None or process_id is None or process_id >= processes:
        raise InputError("Give --coordinator HOST:PORT, --processes N and a --process-id from 0 to N - 1 together.")
    else:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )


def is_first() -> bool:
    return jax.process_index() == 0


def owns(number: int) -> bool:
    return number % jax.process_count() == jax.process_index()


def gather(value: Any) -> list[Any]:
    """Every host's JSON value. It returns once all have called it."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    return [
        json.loads(row.tobytes())
        for row in multihost_utils.process_allgather(np.frombuffer(data.ljust(longest), np.uint8))
    ]
