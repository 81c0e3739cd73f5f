"""Matmuls, with each platform's fastest way to run them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jaxmodels.layers.backend import single_row
from jaxmodels.layers.backend.compiler import by_platform, for_platform
from jaxmodels.layers.backend.float16 import contract_in_float16
from jaxmodels.layers.execution import execution

FEW_ROWS = 32
# From here on, the rows are those of a prompt or of training, which amortise a copy of the weight.
_MANY_ROWS = 128


def contract(equation: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """Computes an einsum with 32-bit sums, and rounds them to any `dtype`. Its gradients have the operands' dtype.

    Float32 operands are not rounded, as accelerators do by default. `b` may be int8 whatever `a` is.
    """
    if a.dtype == jnp.int8:
        return jnp.einsum(equation, a, b, preferred_element_type=jnp.int32)
    if execution().float16_products and jnp.float32 not in (a.dtype, b.dtype):
        return contract_in_float16(equation, a, b).astype(dtype or jnp.float32)
    if b.dtype == jnp.int8:
        b = b.astype(a.dtype)
    if a.dtype == jnp.float32:
        return jnp.einsum(equation, a, b, precision=lax.Precision.HIGHEST, preferred_element_type=dtype or a.dtype)
    if dtype == a.dtype:
        return jnp.einsum(equation, a, b, preferred_element_type=dtype)
    return _widening_einsum(equation, a, b)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening_einsum(equation: str, a: Array, b: Array) -> Array:
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


def _widening_einsum_jvp(equation: str, primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Narrow tangents make the backward pass round the float32 cotangent, which would make its matmuls float32."""
    a, b = primals
    pairs = [(tangents[0], b), (a, tangents[1])]
    nonzero_pairs = [pair for pair in pairs if not any(isinstance(operand, SymbolicZero) for operand in pair)]
    terms = [contract(equation, *pair, a.dtype) for pair in nonzero_pairs]
    return _widening_einsum(equation, a, b), sum(terms[1:], terms[0]).astype(jnp.float32)


_widening_einsum.defjvp(_widening_einsum_jvp, symbolic_zeros=True)


def project(x: Array, w: Array, input_letters: str, weight_letters: str, dtype: DTypeLike | None = None) -> Array:
    """Contracts the last axes of `x`, named by `input_letters`, with `w`. The other axes of `w` follow in order.

    The result has 32 bits, unless a `dtype` is given.
    """

    def on_cpu(x: Array, w: Array) -> Array:
        y = _project_on_cpu(x, w, input_letters, weight_letters)
        return y.astype(dtype or y.dtype)

    return _on_accelerator_or(on_cpu, x, w, input_letters, weight_letters, dtype)


def _on_accelerator_or(
    on_cpu: Callable[[Array, Array], Array],
    x: Array,
    w: Array,
    input_letters: str,
    weight_letters: str,
    dtype: DTypeLike | None = None,
) -> Array:
    """Projects with the platform's own implementation, where a CPU's is the given one."""
    choices = {"cpu": on_cpu}
    before, _, after = weight_letters.partition(input_letters)
    rows = math.prod(x.shape[: -len(input_letters)])
    if before and after and rows < min(math.prod(w.shape[-len(after) :]), _MANY_ROWS):
        choices["cuda"] = lambda x, w: _project_by_matrices(x, w, input_letters, weight_letters, dtype)
    equation = _projection_equation(input_letters, weight_letters)
    return by_platform(x, w, default=functools.partial(contract, equation, dtype=dtype), **choices)


def _project_by_matrices(x: Array, w: Array, input_letters: str, weight_letters: str, dtype: DTypeLike | None) -> Array:
    """Repeats a few rows for each of the weight's matrices, which a GPU would otherwise copy to be side by side."""
    before, _, after = weight_letters.partition(input_letters)
    repeated = jnp.broadcast_to(x, (*w.shape[: len(before)], *x.shape))
    y = contract(f"{before}...{input_letters},{weight_letters}->{before}...{after}", repeated, w, dtype)
    return jnp.einsum(f"{before}...{after}->...{before}{after}", y)


def _projection_equation(input_letters: str, weight_letters: str) -> str:
    return f"...{input_letters},{weight_letters}->...{weight_letters.replace(input_letters, '')}"


@functools.partial(jax.jit, static_argnames=("input_letters", "weight_letters"))
def _project_on_cpu(x: Array, w: Array, input_letters: str, weight_letters: str) -> Array:
    """Projects with plain matrices, since XLA would copy a weight of any other rank into a transposed one."""
    start = weight_letters.index(input_letters)
    before = w.shape[:start]
    after = w.shape[start + len(input_letters) :]
    batch = x.shape[: x.ndim - len(input_letters)]
    matrices = math.prod(before)
    outputs = math.prod(after)
    rows = x.reshape(math.prod(batch), -1)
    w = w.reshape(matrices, -1, outputs)
    # The bfloat16 kernel of XLA's matmul library needs over 8 rows.
    fewest_rows = 9 if w.dtype == jnp.bfloat16 else 2
    if single_row.suits(len(rows), w) and x.dtype != jnp.int8:
        y = single_row.inputs_last(rows[0], w[..., 0]) if outputs == 1 else single_row.outputs_last(rows[0], w)
    elif len(rows) == 1 and w.dtype != jnp.float32:
        # With one row of a narrow type, jax 0.10 copies every weight to float32. With two, it does not.
        y = _project_on_cpu(jnp.concatenate([rows, jnp.zeros_like(rows)]), w, "I", "GIO")[0]
    elif outputs == 1 and fewest_rows <= len(rows) <= FEW_ROWS:
        # XLA's matmul library repacks its second operand, so that should be the few rows and not the weight.
        y = lax.optimization_barrier(contract("OI,RI->OR", w[..., 0], rows)).T
    elif outputs == 1:
        y = contract("RI,OI->RO", rows, w[..., 0])
    elif matrices == 1:
        y = contract("RI,IO->RO", rows, w[0])
    elif len(rows) >= outputs:
        side_by_side = lax.optimization_barrier(jnp.concatenate(jnp.unstack(w), axis=1))
        y = contract("RI,IO->RO", rows, side_by_side)
    else:
        # Repeating a few rows costs less than bringing the weight's matrices side by side.
        y = contract("GRI,GIO->GRO", jnp.broadcast_to(rows, (matrices, *rows.shape)), w).swapaxes(0, 1)
    return lax.optimization_barrier(y).reshape(*batch, *before, *after)


def input_gradient(gradient: Array, w: Array, input_letters: str, weight_letters: str) -> Array:
    """Takes the gradient of `project`'s output back to its input."""
    return contract(
        f"...{weight_letters.replace(input_letters, '')},{weight_letters}->...{input_letters}",
        gradient,
        w,
        gradient.dtype,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def project_scaled(x: Array, w: Array, scales: Array, input_letters: str, weight_letters: str) -> Array:
    """Projects as `project` does, for float activations and an int8 weight with a scale for each output."""

    def as_two_int8_digits(x: Array, w: Array) -> Array:
        if single_row.suits(math.prod(x.shape[: -len(input_letters)]), w):
            return _project_on_cpu(x, w, input_letters, weight_letters)
        # A CPU would widen the weights into a copy, which takes ten times as long as an integer matmul. So each
        # token is written as two int8 digits, whose 16 bits keep small values beside a decoder's outliers.
        x = x.astype(jnp.float32)
        input_axes = tuple(range(-len(input_letters), 0))
        unit = jnp.maximum(jnp.abs(x).max(input_axes, keepdims=True), 1e-30) / 127
        high_digit = jnp.round(x / unit)
        low_digit = jnp.round((x / unit - high_digit) * 254)
        digits = jnp.stack([high_digit, low_digit]).astype(jnp.int8)
        coarse, fine = project(digits, w, input_letters, weight_letters)
        unit_shape = x.shape[: -len(input_letters)] + (1,) * scales.ndim
        return (coarse + fine / 254) * unit.reshape(unit_shape)

    return _on_accelerator_or(as_two_int8_digits, x, w, input_letters, weight_letters) * scales


def _scaled_forward(
    x: Array, w: Array, scales: Array, input_letters: str, weight_letters: str
) -> tuple[Array, tuple[Array, ...]]:
    return project_scaled(x, w, scales, input_letters, weight_letters), (w, scales, jnp.zeros((), x.dtype))


def _scaled_backward(
    input_letters: str, weight_letters: str, saved: tuple[Array, ...], gradient: Array
) -> tuple[Array, None, None]:
    w, scales, like_x = saved
    scaled_gradient = (gradient * scales).astype(like_x.dtype)
    return input_gradient(scaled_gradient, w, input_letters, weight_letters), None, None


project_scaled.defvjp(_scaled_forward, _scaled_backward)


def weighted_sum(weights: Array, rows: Array) -> Array:
    """Mixes rows [N, ...] by weights [..., N] in float32, where N or a row is only a few values long."""

    def by_elements(weights: Array, matrix: Array) -> Array:
        # A matrix unit would take six passes, and be nearly empty.
        return (weights[..., None, :] * matrix.T).sum(axis=-1)

    # On a CPU, jax 0.10 compiles `by_elements` to wrong results.
    weights = weights.astype(jnp.float32)
    matrix = rows.reshape(len(rows), -1).astype(jnp.float32)
    mixed = for_platform(weights, matrix, cpu=functools.partial(contract, "...N,NO->...O"), default=by_elements)
    return mixed.reshape(*weights.shape[:-1], *rows.shape[1:])
