"""Bfloat16 matmuls for a GPU whose tensor cores take only float16, such as a T4.

Float16 ends at 65,504, and loses small gradients. So each row of either operand is scaled by the power of two that
brings its largest value just under 2^15, and the float32 sums are scaled back. Float16 has three more bits than
bfloat16, so this rounds no value that is within a factor of 2^31 of its row's largest.

The matmul is a primitive, since JAX must transpose it, as attention's tangents need, and the transposed matmul must
find scales of its own for the cotangent. No custom derivative allows both.
"""

import functools
import math
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# A row's largest value gets this exponent. With one more, rounding could take it past 65,504.
_TOP_EXPONENT = 14
_FLOAT32_BIAS = 127
_FLOAT32_FRACTION_BITS = 23


@dataclass(frozen=True)
class _Einsum:
    """The letters of its operands and result, with no ellipsis. Each letter is in at least two of the three."""

    a: str
    b: str
    result: str
    sums_over_tokens: bool = False
    """Whether it gives the gradient of another einsum's second operand, such as a weight."""

    @classmethod
    def parse(cls, equation: str, a_rank: int, b_rank: int) -> Self:
        a, b, result = equation.replace("->", ",").split(",")
        unused = _unused_letters(equation)
        a_leading = unused[: a_rank - len(a.replace("...", ""))][::-1]
        b_leading = unused[: b_rank - len(b.replace("...", ""))][::-1]
        result_leading = max(a_leading, b_leading, key=len)
        return cls(a.replace("...", a_leading), b.replace("...", b_leading), result.replace("...", result_leading))

    @property
    def equation(self) -> str:
        return f"{self.a},{self.b}->{self.result}"


def contract_in_float16(equation: str, a: Array, b: Array) -> Array:
    """Computes an einsum with float16 products and float32 sums, as it does its gradients. The result is float32."""
    return _product_p.bind(a, b, einsum=_Einsum.parse(equation, a.ndim, b.ndim))


def _unused_letters(equation: str) -> str:
    return "".join(letter for letter in string.ascii_letters if letter not in equation)


@functools.partial(jax.jit, static_argnames="einsum")
def _product(a: Array, b: Array, *, einsum: _Einsum) -> Array:
    if _is_vector(a, einsum.a, einsum.b) or _is_vector(b, einsum.b, einsum.a):
        # XLA multiplies by a vector in one pass over the matrix, with no tensor core. A float16 copy would add three.
        a = a.astype(jnp.float32)
        b = b.astype(jnp.float32)
        return jnp.einsum(einsum.equation, a, b, precision=lax.Precision.HIGHEST)
    if einsum.sums_over_tokens:
        return _sum_over_tokens(a, b, einsum)
    a_scaled, a_shifts = _scaled_rows(a, einsum.a, einsum.result)
    b_scaled, b_shifts = _scaled_rows(b, einsum.b, einsum.result)
    sums = jnp.einsum(einsum.equation, a_scaled, b_scaled, preferred_element_type=jnp.float32)
    # One operand's scale alone could take a sum out of float32's range, and so could the product of the two.
    shifts = a_shifts + b_shifts
    half = shifts >> 1
    return sums * _power_of_two(half) * _power_of_two(shifts - half)


def _sum_over_tokens(a: Array, b: Array, einsum: _Einsum) -> Array:
    """Scales the larger operand by token, and moves those scales into the smaller one.

    Before a norm, a token with huge activations has a tiny cotangent, and still counts as much as any other. The larger
    operand's other matmuls scale it by token too, so they all share one float16 copy.
    """
    if a.size < b.size:
        return _sum_over_tokens(b, a, replace(einsum, a=einsum.b, b=einsum.a))
    a_scaled, token_shifts = _scaled_rows(a, einsum.a, einsum.b)
    b_scaled, shifts = _scaled_rows(b * _power_of_two(token_shifts), einsum.b, einsum.result)
    return jnp.einsum(einsum.equation, a_scaled, b_scaled, preferred_element_type=jnp.float32) * _power_of_two(shifts)


def _is_vector(x: Array, letters: str, other_letters: str) -> bool:
    return math.prod(size for size, letter in zip(x.shape, letters, strict=True) if letter not in other_letters) == 1


def _scaled_rows(x: Array, letters: str, other_letters: str) -> tuple[Array, Array]:
    """Returns `x / 2^shift` in float16, and the shifts, which broadcast against an array that has `other_letters`.

    A row runs along the axes that the other array lacks.
    """
    if x.dtype == jnp.int8:
        return x.astype(jnp.float16), jnp.zeros((), jnp.int32)
    row_axes = tuple(axis for axis, letter in enumerate(letters) if letter not in other_letters)
    x = x.astype(jnp.float32)
    largest = jnp.abs(x).max(row_axes, initial=0)
    exponents = (lax.bitcast_convert_type(largest, jnp.int32) >> _FLOAT32_FRACTION_BITS) - _FLOAT32_BIAS
    # The bound keeps the scale a normal number, in a row of zeros too.
    shifts = jnp.maximum(exponents - _TOP_EXPONENT, 1 - _FLOAT32_BIAS)
    scaled = x * jnp.expand_dims(_power_of_two(-shifts), row_axes)

    shift_letters = [letter for letter in letters if letter in other_letters]
    order = [shift_letters.index(letter) for letter in other_letters if letter in letters]
    new_axes = [axis for axis, letter in enumerate(other_letters) if letter not in letters]
    return scaled.astype(jnp.float16), jnp.expand_dims(shifts.transpose(order), new_axes)


def _power_of_two(exponents: Array) -> Array:
    """Is exact, which `exp2` is not."""
    return lax.bitcast_convert_type((exponents + _FLOAT32_BIAS) << _FLOAT32_FRACTION_BITS, jnp.float32)


def _result_type(a: Any, b: Any, *, einsum: _Einsum) -> Any:
    plain = functools.partial(jnp.einsum, einsum.equation, preferred_element_type=jnp.float32)
    return jax.make_jaxpr(plain)(a, b).out_avals[0]


def _gradient_of_a(cotangent: Array, a: Any, b: Array, *, einsum: _Einsum) -> Array:
    transposed = _Einsum(einsum.result, einsum.b, einsum.a)
    return _product_p.bind(cotangent, b, einsum=transposed).astype(a.aval.dtype)


def _gradient_of_b(cotangent: Array, a: Array, b: Any, *, einsum: _Einsum) -> Array:
    transposed = _Einsum(einsum.a, einsum.result, einsum.b, sums_over_tokens=True)
    return _product_p.bind(a, cotangent, einsum=transposed).astype(b.aval.dtype)


def _batched(operands: Sequence[Array], axes: Sequence[int | None], *, einsum: _Einsum) -> tuple[Array, int]:
    batch_letter = _unused_letters(einsum.equation)[0]

    def with_batch(letters: str, axis: int | None) -> str:
        return letters if axis is None else letters[:axis] + batch_letter + letters[axis:]

    a = with_batch(einsum.a, axes[0])
    b = with_batch(einsum.b, axes[1])
    batched = replace(einsum, a=a, b=b, result=batch_letter + einsum.result)
    return _product_p.bind(*operands, einsum=batched), 0


_product_p = Primitive("float16_product")
_product_p.def_impl(_product)
_product_p.def_abstract_eval(_result_type)
ad.defbilinear(_product_p, _gradient_of_a, _gradient_of_b)
batching.primitive_batchers[_product_p] = _batched
mlir.register_lowering(_product_p, mlir.lower_fun(_product, multiple_results=False))
