"""Maps a function over a chunk of tokens at a time, and takes its gradient while the chunk's logits are alive.

The logits of 8,192 tokens over a vocabulary of 262,144 would take 8.6 GB. Axes: B batch, S tokens, C those of a chunk.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.execution import execution, expected_trips
from jaxmodels.parallel.sharding import constrain, rows_per_device

ChunkFunction = Callable[..., tuple[Array, Any]]
"""Takes arrays [B, C, ...]. It returns a float32 value for each token, which depends on no other token's entries, and
any further arrays [B, C], which have no gradient.
"""
Gradients = dict[int, Array]

_FEWEST_COLUMNS = 8


def map_tokens(function: ChunkFunction, *arrays: Array, needed: Array | None = None) -> tuple[Array, Any]:
    """Returns the function's results [B, S]. Chunks past the first `needed` columns do not run, and give 0."""
    return _in_chunks(function, arrays, needed, summed=False)


def sum_tokens(function: ChunkFunction, *arrays: Array, needed: Array | None = None) -> tuple[Array, Any]:
    """Returns the sums of `map_tokens`'s results. Only a sum gives trained weights their gradient in the same pass."""
    total, extras = _in_chunks(function, arrays, needed, summed=True)
    return total, jax.tree.map(jnp.sum, extras)


def _in_chunks(
    function: ChunkFunction, arrays: tuple[Array, ...], needed: Array | None, *, summed: bool
) -> tuple[Array, Any]:
    batch, length = arrays[0].shape[:2]
    count = -(-length // max(execution().loss_tokens // rows_per_device(batch), _FEWEST_COLUMNS))
    if count == 1:
        values, extras = function(*map(constrain, arrays))
        return values.sum() if summed else values, extras
    columns = -(-length // count)
    padded = [jnp.pad(x, ((0, 0), (0, count * columns - length), *[(0, 0)] * (x.ndim - 2)), "edge") for x in arrays]
    # Tracing finds the weights that the function reads, which a custom gradient must have as arguments.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*(x[:, :columns] for x in padded))

    def pure(captured: list[Array], chunks: list[Array]) -> tuple[Array, Any]:
        results = jax.core.eval_jaxpr(traced.jaxpr, captured, *map(constrain, chunks))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    loop = _Loop(pure, len(traced.consts), columns, length, summed)
    trips = None if needed is None else -(-needed // columns)
    return _mapped(loop, [*traced.consts, *padded], trips)


class _Results(NamedTuple):
    values: Array
    extras: Any
    gradients: Gradients


@dataclass(frozen=True)
class _Loop:
    """Its inputs are one list: first the `captured` arrays that every chunk reads, and then those cut into chunks."""

    function: Callable[[list[Array], list[Array]], tuple[Array, Any]]
    captured: int
    columns: int
    length: int
    summed: bool

    def run(
        self, inputs: list[Array], trips: Array | None, wanted: Collection[int] = (), weights: Array | None = None
    ) -> _Results:
        """Also differentiates the sum of the values, times any `weights` [B, S], by the `wanted` inputs."""
        batch, padded_length = inputs[-1].shape[:2]
        if weights is None:
            weights = jnp.ones((batch, self.length), jnp.float32)
        weights = jnp.pad(weights, ((0, 0), (0, padded_length - self.length)))

        def of_chunk(number: Array | int) -> _Results:
            # The barrier ties the weights to this trip. XLA would otherwise cast or gather them all before the loop.
            captured, number = lax.optimization_barrier((inputs[: self.captured], number))
            cut = functools.partial(
                lax.dynamic_slice_in_dim, start_index=number * self.columns, slice_size=self.columns, axis=1
            )
            own = [*captured, *map(cut, inputs[self.captured :])]

            def call(changing: Gradients) -> tuple[Array, Any]:
                merged = [changing.get(index, array) for index, array in enumerate(own)]
                return self.function(merged[: self.captured], merged[self.captured :])

            values, pull_back, extras = jax.vjp(call, {index: own[index] for index in wanted}, has_aux=True)
            return _Results(values, extras, pull_back(cut(weights))[0])

        def add_chunk(number: Array, totals: _Results) -> _Results:
            def written(whole: Array, chunk: Array) -> Array:
                return constrain(lax.dynamic_update_slice_in_dim(whole, chunk, number * self.columns, axis=1))

            found = of_chunk(number)
            gradients = {
                index: (jnp.add if index < self.captured else written)(total, found.gradients[index])
                for index, total in totals.gradients.items()
            }
            values, extras = jax.tree.map(written, totals[:2], found[:2])
            return _Results(values, extras, gradients)

        chunk = [jax.ShapeDtypeStruct((batch, self.columns, *x.shape[2:]), x.dtype) for x in inputs[self.captured :]]
        shapes = jax.eval_shape(self.function, inputs[: self.captured], chunk)
        values, extras = jax.tree.map(lambda result: jnp.zeros((batch, padded_length), result.dtype), shapes)
        zeros = _Results(values, extras, {index: jnp.zeros_like(inputs[index]) for index in wanted})
        most_trips = padded_length // self.columns
        with expected_trips(most_trips):
            totals = lax.fori_loop(0, most_trips if trips is None else trips, add_chunk, zeros)
        values, extras = jax.tree.map(lambda x: x[:, : self.length], totals[:2])
        return _Results(values.sum() if self.summed else values, extras, totals.gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mapped(loop: _Loop, inputs: list[Array], trips: Array | None) -> tuple[Array, Any]:
    return loop.run(inputs, trips)[:2]


def _forward(loop: _Loop, inputs: list[Any], trips: Any) -> tuple[tuple[Array, Any], Any]:
    wanted = dict.fromkeys(index for index, primal in enumerate(inputs) if primal.perturbed)
    arrays = [primal.value for primal in inputs]
    trips = trips and trips.value
    if not loop.summed and any(index < loop.captured for index in wanted):
        # A shared weight's gradient mixes the tokens by factors that only the backward pass knows.
        return loop.run(arrays, trips)[:2], (wanted, arrays, trips)
    values, extras, gradients = loop.run(arrays, trips, wanted)
    return (values, extras), (gradients, [None] * len(arrays), None)


def _backward(loop: _Loop, saved: Any, cotangents: tuple[Any, Any]) -> tuple[list[Array | None], None]:
    gradients, arrays, trips = saved
    factors = cotangents[0]

    def scaled(gradient: Array) -> Array:
        own = factors if loop.summed else jnp.pad(factors, ((0, 0), (0, gradient.shape[1] - loop.length)))
        return (gradient * jnp.expand_dims(own, range(own.ndim, gradient.ndim))).astype(gradient.dtype)

    if isinstance(factors, jax.custom_derivatives.SymbolicZero):
        gradients = {}
    elif arrays[-1] is None:
        gradients = jax.tree.map(scaled, gradients)
    else:
        gradients = loop.run(arrays, trips, gradients, factors).gradients
    return [gradients.get(index) for index in range(len(arrays))], None


_mapped.defvjp(_forward, _backward, symbolic_zeros=True)
