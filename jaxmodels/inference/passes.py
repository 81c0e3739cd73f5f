"""The jitted passes of a decoder: prefill, scoring and decoding. Each overwrites the KV cache that it is given."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmodels.inference.cache_passes import local_table, with_table
from jaxmodels.inference.compilation import BatchedJit
from jaxmodels.inference.sampling import LogitBias, Sampling, forbid, has_penalties, penalize, sample
from jaxmodels.layers.backend import PageTable
from jaxmodels.layers.backend.compiler import for_platform
from jaxmodels.layers.chunks import map_tokens
from jaxmodels.layers.execution import executing, execution
from jaxmodels.layers.loss import logprobs_from_logits
from jaxmodels.layers.places import pad_tokens
from jaxmodels.models.common.language_model import Cache, DecoderOutput, LanguageModel, SoftTokens
from jaxmodels.models.common.targets import LazyLogits, Targets
from jaxmodels.parallel.sharding import rows_per_device

MAX_TOP_LOGPROBS = 20
_RANKED_AT_ONCE = 128


class Chunk(NamedTuple):
    """A slice of the prompts, all [B, T]. Chunked prefill keeps memory linear in a prompt's length."""

    tokens: Any
    positions: Any  # -1 on padding
    soft: SoftTokens
    targets: Any  # the token after each one, or -1 where that is not scored


class Scores(NamedTuple):
    logprobs: Any
    greedy: Any
    """Whether each token is the one that the model would have chosen."""


class DecodeInputs(NamedTuple):
    history: Any  # [B, cache length], each row's tokens and then -1. The cache does not yet hold the last one.
    prompt_lengths: Any  # [B]
    counts: Any  # [B], the most tokens to generate
    numbers: Any  # [B], which seed the sampling
    top_logprobs: Any  # [B], how many of the likeliest tokens are wanted
    rope_offsets: Any  # [B, steps, 3]
    sampling: Sampling
    bias: LogitBias
    forbidden: Any  # [B, vocabulary / 8], a bit for each token that a row's grammar rules out in the first step
    page_table: PageTable | None = None


class Decoded(NamedTuple):
    tokens: Any  # [B, steps], -1 where a row has made none
    logprobs: Any  # [B, steps]
    top_tokens: Any  # [B, steps, MAX_TOP_LOGPROBS]
    top_logprobs: Any  # [B, steps, MAX_TOP_LOGPROBS]


class Token(NamedTuple):
    id: int
    logprob: float
    likeliest: list[tuple[int, float]]
    """The ids and log-probabilities of the likeliest tokens in its place, if they were asked for."""


class _LoopState(NamedTuple):
    step: ArrayLike
    goes_on: ArrayLike
    history: Array
    decoded: Decoded
    cache: Cache


@BatchedJit
def prefill(module: LanguageModel, cache: Cache, chunk: Chunk, _: None) -> tuple[None, Cache]:
    return None, module.run_trunk(chunk.tokens, chunk.positions, chunk.soft, cache).cache


@BatchedJit
def score(module: LanguageModel, cache: Cache, chunk: Chunk, _: None) -> tuple[Scores, Cache]:
    trunk = module.run_trunk(chunk.tokens, chunk.positions, chunk.soft, cache)
    targets = Targets.of(chunk.targets)
    lazy_logits = LazyLogits.of(module, trunk, targets)

    def scores(source: Array, ids: Array) -> tuple[Array, Array]:
        logits = lazy_logits.of_chunk(source)
        target_logits = jnp.take_along_axis(logits, ids[..., None], axis=-1)[..., 0]
        logprobs = jnp.where(ids >= 0, target_logits - jax.nn.logsumexp(logits, axis=-1), 0)
        return logprobs, target_logits >= logits.max(axis=-1)

    logprobs, greedy = map_tokens(scores, lazy_logits.source, targets.ids, needed_columns=targets.needed_columns)
    return Scores(targets.scatter_to_rows(logprobs), targets.scatter_to_rows(greedy)), trunk.cache


@BatchedJit
def rank(module: LanguageModel, cache: Cache, chunk: Chunk, _: None) -> tuple[Decoded, Cache]:
    """Prefills, and reports each target as decoding reports a new token: with the likeliest ones in its place."""
    hidden, cache = module.hidden_states(chunk.tokens, chunk.positions, chunk.soft, cache)
    batch, length = chunk.targets.shape
    columns = math.gcd(length, _RANKED_AT_ONCE)

    def in_blocks(x: Array) -> Array:
        return x.reshape(batch, -1, columns, *x.shape[2:]).swapaxes(0, 1)

    def rank_block(block: tuple[Array, Array]) -> Decoded:
        states, targets = block
        # Clients tell a greedy token by its equality with the likeliest, so both come from one array.
        logprobs = jax.nn.log_softmax(module.logits(states))
        top_logprobs, top_tokens = jax.lax.top_k(logprobs, MAX_TOP_LOGPROBS)
        target_logprobs = jnp.take_along_axis(logprobs, targets[..., None], axis=-1)[..., 0]
        return Decoded(targets, target_logprobs, top_tokens, top_logprobs)

    ranked = jax.lax.map(rank_block, (in_blocks(hidden), in_blocks(chunk.targets)))
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, length, *x.shape[3:]), ranked), cache


@BatchedJit
def decode(module: LanguageModel, cache: Cache, inputs: DecodeInputs, stop_ids: Array) -> tuple[Decoded, Cache]:
    """Generates tokens in a loop on the device, until some row has its count or a stop token, and so frees a slot."""
    table = local_table(inputs.page_table)
    active = inputs.counts > 0
    starts = (inputs.history >= 0).sum(axis=1) - 1
    columns = jnp.arange(inputs.history.shape[1])
    is_adjusted = has_penalties(inputs.sampling, inputs.bias) | inputs.forbidden.any()

    def next_token(state: _LoopState) -> _LoopState:
        step = state.step
        positions = jnp.where(active, starts + step, -1)
        soft = None
        if module.uses_rope_offsets:
            soft = SoftTokens(jnp.zeros(1), jnp.zeros(1, bool), inputs.rope_offsets[:, step, None])
        tokens = jnp.where(columns == positions[:, None], state.history, 0).sum(axis=1)
        # The barrier ties the weights to this step. Otherwise XLA would move their casts out of the loop, and keep a
        # float32 copy of them all.
        model, tokens = jax.lax.optimization_barrier((module, tokens))
        hidden, cache = _step(model, tokens, positions, soft, with_table(state.cache, table))
        logits = model.logits(hidden)
        chosen = _choose(logits, inputs._replace(history=state.history), positions, is_adjusted)
        new_tokens = jnp.where(active, chosen, -1)
        # With a cap, the sum is not shifted, and its rounding could lift a certain token's log-probability over 0.
        logprobs = jnp.minimum(logprobs_from_logits(logits, chosen, module.logit_cap), 0)
        top_tokens, top_logprobs = _likeliest(logits, inputs.top_logprobs)
        decoded = Decoded(
            tokens=state.decoded.tokens.at[:, step].set(new_tokens),
            logprobs=state.decoded.logprobs.at[:, step].set(logprobs),
            top_tokens=state.decoded.top_tokens.at[:, step].set(top_tokens),
            top_logprobs=state.decoded.top_logprobs.at[:, step].set(top_logprobs),
        )
        ends = active & ((step + 1 == inputs.counts) | jnp.isin(chosen, stop_ids))
        history = jnp.where(columns == positions[:, None] + 1, chosen[:, None], state.history)
        return _LoopState(step + 1, ~ends.any(), history, decoded, with_table(cache, None))

    shape = inputs.rope_offsets.shape[:2]
    top_shape = (*shape, MAX_TOP_LOGPROBS)
    empty = Decoded(jnp.full(shape, -1), jnp.zeros(shape), jnp.zeros(top_shape, jnp.int32), jnp.zeros(top_shape))
    first_state = _LoopState(0, active.any(), inputs.history, empty, cache)
    last_state = jax.lax.while_loop(lambda state: state.goes_on, next_token, first_state)
    return last_state.decoded, last_state.cache


def _step(
    module: LanguageModel, tokens: Array, positions: Array, soft: SoftTokens | None, cache: Cache
) -> DecoderOutput:
    """Runs one token [B] of each row through the decoder, and returns hidden states [B, D]."""
    spare = execution().lone_token_padding if rows_per_device(len(tokens)) == 1 else 0
    if soft is not None and soft.rope_offsets is not None:
        soft = soft._replace(rope_offsets=pad_tokens(jnp.asarray(soft.rope_offsets), 0, spare))
    tokens = pad_tokens(tokens[:, None], 0, spare)
    positions = pad_tokens(positions[:, None], 0, spare, constant_values=-1)
    with executing(spare_tokens=spare):
        hidden, cache = module.hidden_states(tokens, positions, soft, cache)
    return DecoderOutput(hidden[:, 0], cache)


def _choose(logits: Array, inputs: DecodeInputs, positions: Array, is_adjusted: Array) -> Array:
    """Samples each row's next token, after its penalties and its grammar if any row `is_adjusted` by them."""
    draw = functools.partial(jax.jit(sample), sampling=inputs.sampling, numbers=inputs.numbers, positions=positions)

    @jax.jit
    def adjust(logits: Array) -> Array:
        penalized = penalize(logits, inputs.sampling, inputs.bias, inputs.history, inputs.prompt_lengths)
        return forbid(penalized, inputs.forbidden)

    def in_each_branch(logits: Array) -> Array:
        # A branch that returns the logits unchanged copies them. A CPU would lose more by compiling `draw` twice.
        with jax.named_scope("adjusted"):
            return jax.lax.cond(is_adjusted, lambda logits: draw(adjust(logits)), draw, logits)

    return for_platform(logits, cuda=in_each_branch, default=lambda logits: draw(adjust(logits)))


def _likeliest(logits: Array, wanted: Array) -> tuple[Array, Array]:
    """Returns the likeliest tokens and their log-probabilities, or zeros if no row wants any."""

    def top() -> tuple[Array, Array]:
        logprobs, tokens = jax.lax.top_k(jax.nn.log_softmax(logits), MAX_TOP_LOGPROBS)
        return tokens, logprobs

    with jax.named_scope("ranked"):
        return jax.lax.cond(wanted.any(), top, lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(top)))
