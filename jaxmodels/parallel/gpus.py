"""What a GPU needs before JAX starts, and what it can multiply. This imports no JAX, since it runs before that."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import jax

# JAX's own share is three quarters. The rest is for the driver, the compiled code and the collectives' buffers.
_MEMORY_SHARE = 0.9
# JAX refuses to start if both are set.
_SHARE_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_OLDER_SHARE_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def prepare_for_gpus() -> None:
    """Sets what the user has not set of the environment. JAX reads it once, when it first looks for devices."""
    if _chosen_share() is None:
        os.environ[_SHARE_VARIABLE] = str(_MEMORY_SHARE)


def memory_share() -> float:
    """Returns the share of a GPU's memory that JAX takes after `prepare_for_gpus`."""
    return float(_chosen_share() or _MEMORY_SHARE)


def _chosen_share() -> str | None:
    return os.environ.get(_SHARE_VARIABLE) or os.environ.get(_OLDER_SHARE_VARIABLE) or None


def multiplies_only_float16(device: "jax.Device") -> bool:
    """Tells whether its tensor cores take float16 and not bfloat16, as a T4's and a V100's do. Older GPUs have none."""
    return device.platform == "gpu" and device.compute_capability.startswith("7.")
