"""A batch of token sequences, read by a model a chunk at a time into its cache.

Prefill, scoring and decoding are each one jitted function that is given the cache to overwrite.
"""

import copy
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import bucket
from jaxmodels.inference.programs import FlatModule, RowProgram
from jaxmodels.inference.sampling import Sampling, sample
from jaxmodels.inference.towers import require_finite, run_frames
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.backend import tokens_per_chunk
from jaxmodels.layers.loss import token_logprobs
from jaxmodels.models.language_model import Cache, LanguageModel, SoftTokens
from jaxmodels.progress import progress
from jaxmodels.sharding import ONE_DEVICE, Devices

_SMALLEST_CACHE = 256
_SMALL_CHUNK = 32
_MOST_STEPS = 32


class Scores(NamedTuple):
    logprobs: Any
    greedy: Any
    """Whether each token is the one that the model would have chosen."""


@functools.partial(RowProgram, static=1, donate=False)
def _grown(module: LanguageModel, cache: Cache, rows: Array, _: None, length: int) -> tuple[None, Cache]:
    empty = module.empty_cache(len(rows), length)
    if not cache:
        return None, empty
    # A ring that can still grow has not wrapped, so its entries keep their slots.
    return None, jax.tree.map(lambda new, old: jax.lax.dynamic_update_slice(new, old, (0,) * new.ndim), empty, cache)


@RowProgram
def _prefill(module: LanguageModel, cache: Cache, chunk: Any, _: None) -> tuple[None, Cache]:
    # With only the cache returned, XLA drops the head and every layer that shares keys and values.
    tokens, positions, soft, _targets = chunk
    return None, module.decode(tokens, positions, soft, cache)[1]


@RowProgram
def _score(module: LanguageModel, cache: Cache, chunk: Any, _: None) -> tuple[Scores, Cache]:
    tokens, positions, soft, targets = chunk
    hidden, cache = module.decode(tokens, positions, soft, cache)
    # Logits are large, so a chunk's worth is shared out over the rows at a time.
    batch, pieces = len(tokens), math.gcd(*tokens.shape)
    columns = tuple(each.reshape(batch, pieces, -1, *each.shape[2:]).swapaxes(0, 1) for each in (hidden, targets))

    def scores(at: tuple[Array, ...]) -> Scores:
        logits = module.logits(at[0])
        chosen = jnp.take_along_axis(logits, at[1][..., None], axis=-1)[..., 0]
        return Scores(chosen - jax.nn.logsumexp(logits, axis=-1), chosen >= logits.max(axis=-1))

    return Scores(*(each.swapaxes(0, 1).reshape(tokens.shape) for each in jax.lax.map(scores, columns))), cache


@RowProgram
def _steps(module: LanguageModel, cache: Cache, rows: Any, shared: Any) -> tuple[tuple[Array, Array], Cache]:
    """Each row's next tokens [B, most], with -1 past its count or a stop token, and their log-probabilities."""
    (first_tokens, starts, counts, numbers, shifts), (sampling, stop_ids) = rows, shared

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, going, tokens, (all_chosen, logprobs), cache = state
        positions = jnp.where(going, starts + done, -1)
        soft = SoftTokens(jnp.zeros(1), jnp.zeros(1, bool), shifts[:, done, None]) if module.reads_shifts else None
        # Tied to the step, or XLA would move the weights' widening out of the loop, and keep a float32 copy of all.
        model, tokens = jax.lax.optimization_barrier((module, tokens))
        hidden, cache = model.decode(tokens[:, None], positions[:, None], soft, cache)
        logits = model.logits(hidden[:, 0])
        chosen = sample(logits, sampling, numbers, positions)
        results = (
            all_chosen.at[:, done].set(jnp.where(going, chosen, -1)),
            logprobs.at[:, done].set(token_logprobs(logits, chosen)),
        )
        return done + 1, going & (done + 1 < counts) & ~jnp.isin(chosen, stop_ids), chosen, results, cache

    blank = jnp.full(shifts.shape[:2], -1), jnp.zeros(shifts.shape[:2])
    return jax.lax.while_loop(lambda state: state[1].any(), step, (0, counts > 0, first_tokens, blank, cache))[3:]


class Reader:
    def __init__(self, module: LanguageModel, rows: int, devices: Devices = ONE_DEVICE) -> None:
        self.module, self._flat, self._devices = module, FlatModule.of(module), devices
        self.batch = bucket(-(-rows // devices.row_shards)) * devices.row_shards
        self.history: list[list[int]] = [[] for _ in range(rows)]
        """The tokens that the cache holds for each row."""
        self._shifts = [np.zeros((1, 3), np.int32)] * rows
        self._cache: Cache = ()
        self._capacity = 0

    def _run(self, program: RowProgram, *arguments: Any) -> Any:
        results, self._cache = program(self._devices, self._flat, self._cache, *arguments)
        return results

    def fork(self) -> Self:
        """A reader that goes on from here without disturbing this one."""
        other = copy.copy(self)
        other.history, other._cache = copy.deepcopy(self.history), jax.tree.map(jnp.copy, self._cache)
        return other

    def reserve(self, length: int) -> None:
        if length > self._capacity:
            self._capacity = bucket(length, _SMALLEST_CACHE)
            self._run(_grown, np.zeros(self.batch, np.int32), None, self._capacity)

    def read(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> None:
        """Reads each row's prompt from where the row stands up to, and without, the position in `stops`."""
        for chunk in self._chunks(prompts, stops):
            self._run(_prefill, chunk)
            jax.block_until_ready(self._cache)

    def score(self, prompts: Sequence[Prompt]) -> list[Scores]:
        """Reads on to each prompt's last token, and scores the token after each one read."""
        rows = [Scores([], []) for _ in prompts]
        for chunk in self._chunks(prompts, [len(each.token_ids) - 1 for each in prompts]):
            for row, logprobs, greedy, real in zip(rows, *self._run(_score, chunk), chunk[1] >= 0, strict=False):
                row.logprobs.extend(require_finite(logprobs[real], "logits"))
                row.greedy.extend(greedy[real])
        return [Scores(np.array(row.logprobs, np.float64), np.array(row.greedy, bool)) for row in rows]

    def steps(
        self, wanted: dict[int, tuple[int, int]], sampling: Sampling, stop_ids: Collection[int] = (), first_row: int = 0
    ) -> dict[int, list[tuple[int, float]]]:
        """From a token and a count for some rows, their next tokens with log-probabilities: at least one of each."""
        ids, starts, counts = np.zeros((3, self.batch), np.int32)
        shifts = np.zeros((self.batch, _MOST_STEPS, 3), np.int32)
        for row, (token, count) in wanted.items():
            ids[row], starts[row], counts[row] = token, len(self.history[row]), count
            shifts[row] = self._shifts[row].take(starts[row] + np.arange(_MOST_STEPS), axis=0, mode="clip")
        self.reserve(int(starts.max()) + 1)
        # The cache grows at the same token whatever the counts, so they cannot change a result's last bit.
        counts = np.minimum(counts, min(_MOST_STEPS, self._capacity - int(starts.max())))
        numbers = np.arange(first_row, first_row + self.batch, dtype=np.int32)
        shared = sampling, np.array(sorted(stop_ids), np.int32)
        chosen, logprobs = self._run(_steps, (ids, starts, counts, numbers, shifts), shared)
        require_finite(logprobs[chosen >= 0], "logits")
        found = {}
        for row, (token, _) in wanted.items():
            tokens = chosen[row][chosen[row] >= 0].tolist()
            self.history[row] += [token, *tokens[:-1]]
            found[row] = list(zip(tokens, logprobs[row].tolist(), strict=False))
        return found

    def _chunks(
        self, prompts: Sequence[Prompt], stops: Sequence[int]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, SoftTokens, np.ndarray]]:
        """Tokens, positions, soft tokens and next tokens. Chunks keep memory linear in the length."""
        for prompt in prompts:
            check_prompt(self.module, prompt)
        self.reserve(max(stops))
        soft_at, self._shifts = self._soft_rows(prompts, stops), [prompt.shifts() for prompt in prompts]
        remaining = max(stop - len(past) for stop, past in zip(stops, self.history, strict=True))
        size = _SMALL_CHUNK if remaining <= _SMALL_CHUNK else tokens_per_chunk()
        shape, width = (self.batch, size), self.module.config.decoder.width
        with progress("Reading", remaining, "token") as bar:
            for done in range(0, remaining, size):
                tokens, targets, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.full(shape, -1)
                values, mask = np.zeros((*shape, width), self.module.dtype), np.zeros(shape, bool)
                shifts = np.zeros((*shape, 3), np.int32)
                for row, (prompt, stop, past) in enumerate(zip(prompts, stops, self.history, strict=True)):
                    for column, position in enumerate(range(len(past), stop)[:size]):
                        tokens[row, column], targets[row, column] = prompt.token_ids[position : position + 2]
                        positions[row, column], shifts[row, column] = position, self._shifts[row][position]
                        if position in soft_at[row]:
                            values[row, column], mask[row, column] = soft_at[row][position], True
                        past.append(prompt.token_ids[position])
                yield tokens, positions.astype(np.int32), SoftTokens(values, mask, shifts), targets
                bar.update(min(size, remaining - done))

    def _soft_rows(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> list[dict[int, np.ndarray]]:
        """For each row, the soft token at each position, from only those media that are about to be read."""
        due = [
            (row, item, slots)
            for row, (prompt, stop) in enumerate(zip(prompts, stops, strict=True))
            for item, slots in prompt.placed_media()
            if slots[-1] >= len(self.history[row]) and slots[0] < stop
        ]
        rows: list[dict[int, np.ndarray]] = [{} for _ in prompts]
        for (row, _, slots), encoded in zip(
            due, run_frames(self.module, [item for _, item, _ in due], self._devices), strict=True
        ):
            rows[row].update(zip(slots, encoded.reshape(len(slots), -1), strict=True))
        return rows


def check_prompt(module: LanguageModel, prompt: Prompt, room: int = 0) -> None:
    """Refuses a prompt that the model cannot read, or that leaves it less than `room` positions."""
    decoder, ids = module.config.decoder, prompt.token_ids
    if len(ids) + room > decoder.context:
        raise InputError(f"The prompt has {len(ids)} tokens and the model's context is {decoder.context}. Shorten it.")
    if max(ids) >= decoder.vocabulary:
        raise InputError(
            f"The tokenizer gave the id {max(ids)}, but the model has only {decoder.vocabulary} tokens. "
            "Give the model's own tokenizer."
        )
