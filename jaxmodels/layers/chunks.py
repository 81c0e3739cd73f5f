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
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxmodels.layers.execution import execution, expected_trips
from jaxmodels.layers.places import pad_tokens
from jaxmodels.parallel.sharding import constrain, pieces_as_rows, rows_per_device, whole_rows

ChunkFunction = Callable[..., tuple[Array, Any]]
"""Takes arrays [B, C, ...]. It returns a float32 value for each token, which depends on no other token's entries, and
any further arrays [B, C], which have no gradient.
"""
Gradients = dict[int, Array]
"""The gradients of some of a loop's inputs, by their indices."""

_FEWEST_COLUMNS = 8


def map_tokens(function: ChunkFunction, *arrays: Array, needed_columns: Array | None = None) -> tuple[Array, Any]:
    """Returns the function's results [B, S]. Chunks past the first `needed_columns` columns do not run, and give 0."""
    results = _in_chunks(function, arrays, needed_columns, summed=False)
    return jax.tree.map(functools.partial(whole_rows, rows=len(arrays[0])), results)


def sum_tokens(function: ChunkFunction, *arrays: Array, needed_columns: Array | None = None) -> tuple[Array, Any]:
    """Returns the sums of `map_tokens`'s results. Only a sum gives trained weights their gradient in the same pass."""
    total, extras = _in_chunks(function, arrays, needed_columns, summed=True)
    return total, jax.tree.map(jnp.sum, extras)


def _in_chunks(
    function: ChunkFunction, arrays: tuple[Array, ...], needed_columns: Array | None, *, summed: bool
) -> tuple[Array, Any]:
    arrays = tuple(map(pieces_as_rows, arrays))
    batch, length = arrays[0].shape[:2]
    most_columns = max(execution().loss_tokens // rows_per_device(batch), _FEWEST_COLUMNS)
    chunk_count = -(-length // most_columns)
    if chunk_count == 1:
        values, extras = function(*map(constrain, arrays))
        return (values.sum() if summed else values), jax.lax.stop_gradient(extras)
    columns = -(-length // chunk_count)
    padded = [pad_tokens(x, 0, chunk_count * columns - length, mode="edge") for x in arrays]
    # Tracing finds the weights that the function reads, which a custom gradient must have as arguments.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*(x[:, :columns] for x in padded))

    def with_explicit_inputs(captured: list[Array], chunks: list[Array]) -> tuple[Array, Any]:
        results = jax.core.eval_jaxpr(traced.jaxpr, captured, *map(constrain, chunks))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    loop = _Loop(with_explicit_inputs, len(traced.consts), columns, length, summed)
    trips = None if needed_columns is None else -(-needed_columns // columns)
    return _mapped(loop, [*traced.consts, *padded], trips)


class _Results(NamedTuple):
    values: Array
    extras: Any
    gradients: Gradients


@dataclass(frozen=True)
class _Loop:
    """Its inputs are one list: first the captured arrays that every chunk reads, and then those cut into chunks."""

    function: Callable[[list[Array], list[Array]], tuple[Array, Any]]
    captured_count: int
    columns: int
    length: int
    summed: bool

    def run(
        self, inputs: list[Array], trips: Array | None, wanted: Collection[int] = (), token_weights: Array | None = None
    ) -> _Results:
        """Also differentiates the sum of the values, times any `token_weights` [B, S], by the `wanted` inputs."""
        batch, padded_length = inputs[-1].shape[:2]
        if token_weights is None:
            token_weights = jnp.ones((batch, self.length), jnp.float32)
        token_weights = jnp.pad(token_weights, ((0, 0), (0, padded_length - self.length)))

        def run_chunk(number: Array | int) -> _Results:
            # The barrier ties the model's weights to this trip, or XLA would cast or gather them before the loop.
            captured, number = lax.optimization_barrier((inputs[: self.captured_count], number))
            cut = functools.partial(
                lax.dynamic_slice_in_dim, start_index=number * self.columns, slice_size=self.columns, axis=1
            )
            chunk_inputs = [*captured, *map(cut, inputs[self.captured_count :])]

            def call(differentiated: Gradients) -> tuple[Array, Any]:
                merged = [differentiated.get(index, array) for index, array in enumerate(chunk_inputs)]
                return self.function(merged[: self.captured_count], merged[self.captured_count :])

            values, pull_back, extras = jax.vjp(call, {index: chunk_inputs[index] for index in wanted}, has_aux=True)
            (gradients,) = pull_back(cut(token_weights))
            return _Results(values, extras, gradients)

        def add_chunk(number: Array, totals: _Results) -> _Results:
            def write_chunk(whole: Array, chunk: Array) -> Array:
                return constrain(lax.dynamic_update_slice_in_dim(whole, chunk, number * self.columns, axis=1))

            results = run_chunk(number)
            gradients = {}
            for index, total in totals.gradients.items():
                accumulate = jnp.add if index < self.captured_count else write_chunk
                gradients[index] = accumulate(total, results.gradients[index])
            values = write_chunk(totals.values, results.values)
            extras = jax.tree.map(write_chunk, totals.extras, results.extras)
            return _Results(values, extras, gradients)

        chunk_shapes = [
            jax.ShapeDtypeStruct((batch, self.columns, *x.shape[2:]), x.dtype) for x in inputs[self.captured_count :]
        ]
        shapes = jax.eval_shape(self.function, inputs[: self.captured_count], chunk_shapes)
        values, extras = jax.tree.map(lambda result: jnp.zeros((batch, padded_length), result.dtype), shapes)
        zeros = _Results(values, extras, {index: jnp.zeros_like(inputs[index]) for index in wanted})
        most_trips = padded_length // self.columns
        with expected_trips(most_trips):
            totals = lax.fori_loop(0, most_trips if trips is None else trips, add_chunk, zeros)
        values, extras = jax.tree.map(lambda x: x[:, : self.length], (totals.values, totals.extras))
        return _Results(values.sum() if self.summed else values, extras, totals.gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mapped(loop: _Loop, inputs: list[Array], trips: Array | None) -> tuple[Array, Any]:
    results = loop.run(inputs, trips)
    return results.values, results.extras


class _TakenGradients(NamedTuple):
    """What the forward pass leaves if it has taken the gradients. An input that is not wanted has None."""

    gradients: list[Array | None]


class _Rerun(NamedTuple):
    """What the forward pass leaves if the backward pass must run the loop again."""

    wanted: dict[int, None]
    """The indices of the inputs to differentiate by. A dictionary's keys stay static in a pytree."""
    inputs: list[Array]
    trips: Array | None


def _forward(
    loop: _Loop, primals: list[CustomVJPPrimal], trips_primal: CustomVJPPrimal | None
) -> tuple[tuple[Array, Any], _TakenGradients | _Rerun]:
    wanted = dict.fromkeys(index for index, primal in enumerate(primals) if primal.perturbed)
    inputs = [primal.value for primal in primals]
    trips = None if trips_primal is None else trips_primal.value
    if not loop.summed and any(index < loop.captured_count for index in wanted):
        # A shared weight's gradient mixes the tokens by factors that only the backward pass knows.
        results = loop.run(inputs, trips)
        return (results.values, results.extras), _Rerun(wanted, inputs, trips)
    results = loop.run(inputs, trips, wanted)
    gradients = _TakenGradients([results.gradients.get(index) for index in range(len(inputs))])
    return (results.values, results.extras), gradients


def _backward(
    loop: _Loop, saved: _TakenGradients | _Rerun, cotangents: tuple[Any, Any]
) -> tuple[list[Array | None], None]:
    factors, _ = cotangents
    input_count = len(saved.inputs if isinstance(saved, _Rerun) else saved.gradients)
    if isinstance(factors, SymbolicZero):
        return [None] * input_count, None
    if isinstance(saved, _Rerun):
        gradients = loop.run(saved.inputs, saved.trips, saved.wanted, factors).gradients
        return [gradients.get(index) for index in range(input_count)], None

    def scaled(gradient: Array) -> Array:
        padded = factors if loop.summed else jnp.pad(factors, ((0, 0), (0, gradient.shape[1] - loop.length)))
        return (gradient * jnp.expand_dims(padded, range(padded.ndim, gradient.ndim))).astype(gradient.dtype)

    return jax.tree.map(scaled, saved.gradients), None


_mapped.defvjp(_forward, _backward, symbolic_zeros=True)
