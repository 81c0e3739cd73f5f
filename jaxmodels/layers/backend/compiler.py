"""Steering XLA, and choosing an implementation for each platform."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmodels.layers.execution import execution
from jaxmodels.parallel.sharding import active_mesh

Tree = TypeVar("Tree")

# Accelerators ignore these.
COMPILER_OPTIONS = {
    # By default, half of an AVX-512 register goes unused.
    "xla_cpu_prefer_vector_width": 512,
    # Scratch memory is mapped afresh in every call, at a quarter of a second a gigabyte.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}

# JAX's guide to GPU performance gives this one, which lets a layer's weights arrive while the layer before it runs.
_LATENCY_HIDING = "xla_gpu_enable_latency_hiding_scheduler"


def step_compiler_options(platform: str | None, device_count: int) -> dict[str, Any]:
    """Returns the options for a training step. A choice in the user's `XLA_FLAGS` stands."""
    if platform != "cuda" or device_count == 1 or _LATENCY_HIDING in os.environ.get("XLA_FLAGS", ""):
        return COMPILER_OPTIONS
    return COMPILER_OPTIONS | {_LATENCY_HIDING: True}


def by_platform(*arguments: Any, default: Callable[..., Any], **choices: Callable[..., Any]) -> Any:
    """Picks an implementation. A mesh of CPUs takes the accelerators', since the CPU's would move shards about."""
    if active_mesh():
        choices.pop("cpu", None)
    return for_platform(*arguments, default=default, **choices)


def for_platform(*arguments: Any, default: Callable[..., Any], **choices: Callable[..., Any]) -> Any:
    """Traces only the target's implementation if the target is known, and otherwise leaves the choice to lowering."""
    platform = execution().platform
    if platform is None and choices:
        return lax.platform_dependent(*arguments, default=default, **choices)
    return choices.get(platform or "", default)(*arguments)


def materialized(values: Tree) -> Tree:
    """Stops a CPU from fusing the making of these arrays into the loops that read them, which would not vectorise."""
    return by_platform(values, cpu=lax.optimization_barrier, default=lambda values: values)


def gradients_together(values: Tree) -> Tree:
    """Returns `values` as they are, but holds back their gradients until all have been computed.

    Nothing waits for a weight's gradient before the optimiser does. Left alone, the TPU compiler computes those of the
    small weights last, and until then holds every layer's rematerialised activations.
    """
    options = execution()
    # A GPU's compiler schedules them well where nothing is rematerialised, and the barrier would cost it fusions.
    if options.platform == "cuda" and options.remat == "none":
        return values
    return _with_tied_gradients(values)


@jax.custom_jvp
def _with_tied_gradients(values: Any) -> Any:
    return values


def _tie_tangents(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    leaves, structure = jax.tree.flatten(tangents[0])
    nonzero = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    tied = jax.lax.optimization_barrier(nonzero)
    tied_leaves = [tied.get(index, leaf) for index, leaf in enumerate(leaves)]
    return primals[0], jax.tree.unflatten(structure, tied_leaves)


_with_tied_gradients.defjvp(_tie_tangents, symbolic_zeros=True)
