"""Running on many hosts."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmodels.errors import InputError
from jaxmodels.parallel.mesh import spare_threads_for_simulated_devices
from jaxmodels.progress import log

# A host that fails alone waits this long at exit for the others, which then stop too.
_EXIT_SECONDS = 30


def join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Joins the hosts at the given address, or with no arguments lets JAX find a TPU slice or a Slurm job."""
    options: dict[str, Any] = {"shutdown_timeout_seconds": _EXIT_SECONDS}
    address = re.fullmatch(r"(?P<host>.+):\d+", coordinator or "")
    if (coordinator, processes, process_id) == (None, None, None):
        options["local_device_ids"] = _gpus_of_a_whole_slurm_node()
    elif address is None or processes is None or process_id is None or process_id >= processes:
        raise InputError("Give --coordinator HOST:PORT, --processes N and a --process-id from 0 to N - 1 together.")
    else:
        options["cluster_detection_method"] = "deactivate"
        options["coordinator_bind_address"] = coordinator  # JAX would listen on every address.
        if process_id == 0 and _is_own_name_for_loopback(address["host"]):
            log.warning(
                "%s is a loopback address here, which other machines cannot reach. For those, give --coordinator this "
                "host's IP address.",
                address["host"],
            )
    # The trainer handles SIGTERM itself, and JAX's own handler would race it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, processes, process_id, **options)
    except ValueError as error:
        raise InputError(
            f"Found no TPU slice or Slurm job to join ({error}). On one host leave out --distributed; on other "
            "clusters give --coordinator, --processes and --process-id."
        ) from error


def _is_own_name_for_loopback(host: str) -> bool:
    """Debian and Ubuntu give a machine's own name the address 127.0.1.1."""
    with contextlib.suppress(OSError):
        address = socket.gethostbyname(host)
        return host not in ("localhost", address) and address.startswith("127.")
    return False


def _gpus_of_a_whole_slurm_node() -> list[int] | None:
    """Returns all the GPUs of a node that has a single Slurm task. JAX would give that task only one."""
    tasks = os.environ.get("SLURM_NTASKS")
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    has_one_task_per_node = bool(tasks) and tasks == os.environ.get("SLURM_STEP_NUM_NODES")
    if gpus and has_one_task_per_node and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        return list(range(len(gpus.split(","))))
    return None


def require_joined() -> None:
    """Refuses hosts that have not joined. A TPU slice shows them all its chips, but they could not save together."""
    spare_threads_for_simulated_devices()
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise InputError(
            f"This is one of {jax.process_count()} hosts. Add --distributed, or in Python call "
            "jax.distributed.initialize() first."
        )


def is_first() -> bool:
    return jax.process_index() == 0


def share_of(count: int) -> range:
    """Returns this host's share of that many numbered items."""
    return range(jax.process_index(), count, jax.process_count())


def gather(value: Any) -> list[Any]:
    """Returns every host's JSON value, once all the hosts have called it."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    rows = multihost_utils.process_allgather(np.frombuffer(data.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raises any host's InputError on all, since the others would wait for that host. It is also a barrier."""
    try:
        yield
    except InputError as error:
        gather(str(error))
        raise
    for number, message in enumerate(gather(None)):
        if message:
            raise InputError(f"On host {number}: {message}")
