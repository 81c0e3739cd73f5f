"""What a traced program costs, without compiling it. XLA's own count takes a scan for a single layer."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

# JAX's scope for what a checkpoint computes again.
_RECOMPUTED = "rematted_computation"


def matmul_flops(function: Callable[..., Any], *arguments: Any) -> int:
    """Counts the FLOPs of the matmuls and convolutions that the results need, without those that remat repeats."""
    return _flops(_without_dead_code(jax.make_jaxpr(function)(*arguments).jaxpr))


def working_bytes(jaxpr: Jaxpr) -> int:
    """Returns the most bytes that are alive at once besides the arguments. Fusion makes the true figure smaller."""
    return _peak(_without_dead_code(jaxpr))


def _without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return dce_jaxpr(jaxpr, True)[0]


def _flops(jaxpr: Jaxpr) -> int:
    return sum(_flops_of(eqn) for eqn in jaxpr.eqns if _RECOMPUTED not in str(eqn.source_info.name_stack))


def _flops_of(eqn: JaxprEqn) -> int:
    operands: list[Any] = [variable.aval for variable in eqn.invars]
    results: list[Any] = [variable.aval for variable in eqn.outvars]
    match eqn.primitive.name:
        case "dot_general":
            (summed_axes, _), _ = eqn.params["dimension_numbers"]
            return 2 * results[0].size * math.prod(operands[0].shape[axis] for axis in summed_axes)
        case "conv_general_dilated":
            kernel = operands[1]
            output_channels = kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
            # The gradient of a strided convolution is written with zeros between its inputs.
            return 2 * results[0].size * kernel.size // output_channels // math.prod(eqn.params["lhs_dilation"])
        case "cond":  # The last branch is the accelerators'.
            return _flops(eqn.params["branches"][-1].jaxpr)
    return eqn.params.get("length", 1) * sum(map(_flops, jaxprs_in_params(eqn.params)))


def _peak(jaxpr: Jaxpr) -> int:
    last_use: dict[Var, int] = {}
    for number, eqn in enumerate(jaxpr.eqns):
        last_use |= {variable: number for variable in eqn.invars if isinstance(variable, Var)}
    last_use |= {variable: len(jaxpr.eqns) for variable in jaxpr.outvars if isinstance(variable, Var)}
    freed_after = [0] * (len(jaxpr.eqns) + 1)
    alive = 0
    peak = 0
    for number, eqn in enumerate(jaxpr.eqns):
        made = 0
        # A barrier's results are its operands.
        if eqn.primitive.name != "optimization_barrier":
            for variable in eqn.outvars:
                made += _bytes(variable)
                freed_after[last_use.get(variable, number)] += _bytes(variable)
        inner_peak = max(map(_peak, jaxprs_in_params(eqn.params)), default=0)
        # A scan's stacked results exist while its body runs.
        during = made + inner_peak if eqn.primitive.name == "scan" else max(made, inner_peak)
        peak = max(peak, alive + during)
        alive += made - freed_after[number]
    return peak


def _bytes(variable: Var) -> int:
    array: Any = variable.aval
    if not hasattr(array, "dtype") or getattr(array, "memory_space", None) == jax.memory.Space.Host:
        return 0
    return array.size * array.dtype.itemsize
