"""The gated delta rule, for one token and for many.

Axes: B batch, T tokens, N value heads, K and L key size, V value size, C chunks, I and J the tokens of a chunk.
"""

import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmodels.layers.attention.triangular import invert_lower
from jaxmodels.layers.backend import contract
from jaxmodels.layers.execution import execution
from jaxmodels.layers.places import pad_tokens
from jaxmodels.parallel.sharding import constrain_by_heads, rows_per_device

_CHUNK_SIZE = 128
_MOST_UNROLLED_CHUNKS = 16
# With its gradients, a pair of tokens in a chunk takes the memory of about this many attention scores.
_SCORES_PER_PAIR = 4


class Tokens(NamedTuple):
    """The inputs of the delta rule. The betas and the decays are in float32."""

    queries: Array  # [B, T, N, K]
    keys: Array  # [B, T, N, K]
    values: Array  # [B, T, N, V]
    betas: Array  # [B, T, N], how far a token corrects the state
    log_decays: Array  # [B, T, N]


def recurrent_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to each row's first token, and returns outputs [B, T, N, V] and the state [B, N, K, V].

    Any later tokens must be padding.
    """
    queries, keys, values, betas, log_decays = (array[:, 0].astype(jnp.float32) for array in tokens)
    recurrent_state *= jnp.where(starts[:, :1], 0, jnp.exp(log_decays))[..., None, None]
    correction = betas[..., None] * (values - (keys[..., None] * recurrent_state).sum(axis=2))
    recurrent_state += keys[..., None] * correction[:, :, None]
    output = (queries[..., None] * recurrent_state).sum(axis=2)
    return pad_tokens(output[:, None].astype(tokens.values.dtype), 0, starts.shape[1] - 1), recurrent_state


def chunk_gated_delta_rule(tokens: Tokens, starts: Array, recurrent_state: Array) -> tuple[Array, Array]:
    """Applies the recurrence to many tokens, by matmuls in the values' dtype. The state and inverses are float32.

    A row that is too long for the device's memory is taken in spans of chunks, which the backward pass computes again.
    """
    batch, length, heads = tokens.betas.shape
    chunk_size = min(_CHUNK_SIZE, 1 << (length - 1).bit_length())
    span_count, chunk_count = _spans(-(-length // chunk_size), rows_per_device(batch) * heads * chunk_size**2)

    def to_spans(x: Array) -> Array:
        """Reshapes [B, T, N, ...] to [spans, C, B, N, I, ...]."""
        padded = pad_tokens(x, 0, span_count * chunk_count * chunk_size - length)
        chunks = padded.reshape(batch, span_count, chunk_count, chunk_size, *x.shape[2:])
        return jnp.moveaxis(chunks, (0, 3), (2, 4))

    tokens = Tokens(*(constrain_by_heads(array, 2) for array in tokens))
    spans = jax.tree.map(to_spans, (tokens, starts[..., None]))
    if span_count == 1:
        recurrent_state, outputs = _run_span(recurrent_state, jax.tree.map(lambda x: x[0], spans))
        outputs = outputs[None]
    else:
        recurrent_state, outputs = lax.scan(jax.checkpoint(_run_span, prevent_cse=False), recurrent_state, spans)
    outputs = jnp.moveaxis(outputs, (2, 4), (0, 3)).reshape(batch, -1, *tokens.values.shape[2:])
    return constrain_by_heads(outputs[:, :length], 2), recurrent_state


def _spans(chunks: int, pairs_per_chunk: int) -> tuple[int, int]:
    """Returns how many spans a row's chunks are taken in, and how many chunks each has."""
    most_chunks = max(execution().attention_scores // (_SCORES_PER_PAIR * pairs_per_chunk), 1)
    if chunks <= most_chunks:
        return 1, chunks
    # Rows of the usual lengths then need no padding.
    span_count = -(-chunks // (1 << (most_chunks.bit_length() - 1)))
    return span_count, -(-chunks // span_count)


def _run_span(state: Array, span: tuple[Tokens, Array]) -> tuple[Array, Array]:
    """Takes arrays [C, B, N, I, ...], and returns the next state and the outputs [C, B, N, I, V]."""
    (queries, keys, values, betas, log_decays), starts = span
    dtype = values.dtype
    summed_log_decays = jnp.cumsum(log_decays, axis=-1)
    segment_ids = jnp.cumsum(starts, axis=-1)
    visible = (segment_ids[..., None] == segment_ids[..., None, :]) & jnp.tri(starts.shape[-1], dtype=bool)
    # How much is left at token I of what token J wrote, and of the state that the chunk began with.
    pair_decay = _decay(summed_log_decays[..., None] - summed_log_decays[..., None, :], visible)
    state_decay = _decay(summed_log_decays, segment_ids == 0)[..., None]
    # How much is left at the chunk's end of what a token wrote.
    end_decay = _decay(summed_log_decays[..., -1:] - summed_log_decays, segment_ids == segment_ids[..., -1:])[..., None]

    # Without the barrier, XLA keeps unrounded float32 copies of these for the backward pass.
    queries, keys, values = lax.optimization_barrier((queries, keys, values))
    equations = _Equations(
        betas=betas,
        overlaps=contract("CBNIK,CBNJK->CBNIJ", keys, keys),
        pair_decay=pair_decay,
        values=values,
        reading_keys=(keys * state_decay).astype(dtype),
        writing_keys=(keys * end_decay).astype(dtype),
        chunk_decay=state_decay[..., -1:, :],
    )
    corrections, states, last_state = _solve(equations, state)
    scores = _matmul("CBNIK,CBNJK->CBNIJ", queries, keys) * pair_decay
    from_states = _matmul("CBNIK,CBNKV->CBNIV", (queries * state_decay).astype(dtype), states)
    return last_state, from_states + _matmul("CBNIJ,CBNJV->CBNIV", scores.astype(dtype), corrections)


def _decay(log_decay: Array, is_reached: Array) -> Array:
    return jnp.exp(jnp.where(is_reached, log_decay, -jnp.inf))


class _Equations(NamedTuple):
    """The equations of each chunk, in which only the pairs below the diagonal count.

    corrections = betas * (values - reading_keys @ state - (pair_decay * overlaps) @ corrections)
    next state = chunk_decay * state + writing_keys.T @ corrections
    """

    betas: Array  # [C, B, N, I], in float32
    overlaps: Array  # [C, B, N, I, J], in float32
    pair_decay: Array  # [C, B, N, I, J], in float32
    values: Array  # [C, B, N, I, V]
    reading_keys: Array  # [C, B, N, I, K]
    writing_keys: Array  # [C, B, N, I, K]
    chunk_decay: Array  # [C, B, N, 1, 1], in float32


class _Solution(NamedTuple):
    """What the backward pass needs besides the equations."""

    inverses: Array  # [C, B, N, I, J], in float32
    solved_keys: Array  # [C, B, N, I, K]
    transitions: Array  # [C, B, N, K, L], in float32
    corrections: Array  # [C, B, N, I, V]
    states: Array  # [C, B, N, K, V]


@jax.custom_vjp
def _solve(equations: _Equations, first_state: Array) -> tuple[Array, Array, Array]:
    """Returns the corrections [C, B, N, I, V], the state [C, B, N, K, V] before each chunk, and the last state."""
    return _solve_forward(equations, first_state)[0]


def _solve_forward(
    equations: _Equations, first_state: Array
) -> tuple[tuple[Array, Array, Array], tuple[_Equations, _Solution]]:
    """Makes each chunk an affine map of the state, so that the loop over the chunks has only one matmul."""
    # A pair's decay is the ratio of its tokens' decays, so it scales the inverse as it does the matrix.
    inverses = invert_lower(equations.overlaps, equations.betas) * equations.pair_decay
    solved_values = _matmul("CBNIJ,CBNJV->CBNIV", inverses, equations.values)
    solved_keys = _matmul("CBNIJ,CBNJK->CBNIK", inverses, equations.reading_keys)
    erasures = _matmul("CBNIK,CBNIL->CBNKL", equations.writing_keys, solved_keys)
    additions = _matmul("CBNIK,CBNIV->CBNKV", equations.writing_keys, solved_values)
    transitions = equations.chunk_decay * jnp.eye(erasures.shape[-1]) - erasures
    last_state, states = _scan_states(first_state, transitions, additions)
    corrections = solved_values - _matmul("CBNIK,CBNKV->CBNIV", solved_keys, states)
    solution = _Solution(inverses, solved_keys, transitions, corrections, states)
    return (corrections, states, last_state), (equations, solution)


def _solve_backward(
    saved: tuple[_Equations, _Solution], gradients: tuple[Array, Array, Array]
) -> tuple[_Equations, Array]:
    """Solves the transposed equations, so that neither the inverse nor the affine maps are differentiated."""
    equations, (inverses, solved_keys, transitions, corrections, states) = saved
    d_corrections, d_states, d_last_state = gradients
    additions = d_states - _matmul("CBNIK,CBNIV->CBNKV", solved_keys, d_corrections)
    d_first_state, d_next_states = _scan_states(d_last_state, transitions, additions, transposed=True)
    d_corrections += _matmul("CBNIK,CBNKV->CBNIV", equations.writing_keys, d_next_states)
    d_values = _matmul("CBNIJ,CBNIV->CBNJV", inverses, d_corrections)
    d_pairs = -jnp.tril(_matmul("CBNIV,CBNJV->CBNIJ", d_values, corrections), -1)
    # A token's correction and its value's gradient each have its beta as a factor. Padding's beta is 0.
    divisors = jnp.where(equations.betas > 0, equations.betas, 1)
    d_equations = _Equations(
        betas=(d_values.astype(jnp.float32) * corrections).sum(axis=-1) / divisors / divisors,
        overlaps=d_pairs * equations.pair_decay,
        pair_decay=d_pairs * equations.overlaps,
        values=d_values,
        reading_keys=-_matmul("CBNIV,CBNKV->CBNIK", d_values, states),
        writing_keys=_matmul("CBNIV,CBNKV->CBNIK", corrections, d_next_states),
        chunk_decay=(states.astype(jnp.float32) * d_next_states).sum(axis=(-2, -1), keepdims=True),
    )
    return d_equations, d_first_state


_solve.defvjp(_solve_forward, _solve_backward)


def _scan_states(state: Array, transitions: Array, additions: Array, transposed: bool = False) -> tuple[Array, Array]:
    """Applies each chunk's `transition @ state + addition` in float32. Returns the last state, and the others rounded.

    Transposed transitions are applied from the last chunk to the first.
    """
    equation = "BNLK,BNLV->BNKV" if transposed else "BNKL,BNLV->BNKV"
    group_size = _unrolled_chunks(len(transitions))
    order = range(group_size)[::-1] if transposed else range(group_size)

    def to_groups(x: Array) -> Array:
        return x.reshape(-1, group_size, *x.shape[1:])

    def advance(state: Array, group: tuple[Array, Array]) -> tuple[Array, Array]:
        # A GPU adds a whole array inside a matmul's kernel, but not a slice. One kernel then makes all the slices.
        chunk_transitions = lax.optimization_barrier(jnp.unstack(group[0]))
        chunk_additions = lax.optimization_barrier([addition.astype(jnp.float32) for addition in group[1]])
        states = {}
        for chunk in order:
            states[chunk] = state.astype(additions.dtype)
            state = contract(equation, chunk_transitions[chunk], state) + chunk_additions[chunk]
            state = constrain_by_heads(state, 1)
        return state, jnp.stack([states[chunk] for chunk in range(group_size)])

    groups = to_groups(transitions), to_groups(additions)
    last_state, states = lax.scan(advance, constrain_by_heads(state, 1), groups, reverse=transposed)
    return last_state, states.reshape(additions.shape)


def _unrolled_chunks(chunks: int) -> int:
    """Returns how many chunks one trip of the loop takes. On a GPU, a trip's own kernels outnumber a chunk's."""
    most = _MOST_UNROLLED_CHUNKS if execution().platform in ("cuda", "rocm") else 1
    return max(size for size in range(1, most + 1) if chunks % size == 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(equation: str, a: Array, b: Array) -> Array:
    """Multiplies in the dtype of `a`, and rounds the result to that of `b`.

    In both passes, a barrier stops XLA from joining matmuls that share an operand, whose results it would copy apart.
    """
    a, b = lax.optimization_barrier((a, b))
    return contract(equation, a, b.astype(a.dtype), a.dtype).astype(b.dtype)


def _matmul_backward(equation: str, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    a, b = operands
    a_axes, b_axes, result_axes = re.split(",|->", equation)
    d_a = _matmul(f"{result_axes},{b_axes}->{a_axes}", gradient, b)
    d_b = _matmul(f"{a_axes},{result_axes}->{b_axes}", a, gradient)
    return d_a.astype(a.dtype), d_b


_matmul.defvjp(lambda equation, a, b: (_matmul(equation, a, b), (a, b)), _matmul_backward)
