"""A batch of sequences with their KV cache, which is prefilled in chunks and then extended by decoding."""

import contextlib
import copy
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inference import cache_passes, passes
from jaxmodels.inference.compilation import BatchedJit, FlatModule, next_power_of_two
from jaxmodels.inference.passes import MAX_TOP_LOGPROBS, Chunk, Decoded, DecodeInputs, Scores, Token
from jaxmodels.inference.sampling import LogitBias, Sampling
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inference.towers import require_finite, run_frames
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.attention.cache import PAGE_SIZE
from jaxmodels.layers.execution import execution
from jaxmodels.layers.specs import AttentionSpec
from jaxmodels.models.common.language_model import Cache, LanguageModel, SoftTokens
from jaxmodels.parallel.sharding import ONE_DEVICE, Devices
from jaxmodels.progress import progress

SMALL_CHUNK = 32
# The choices of a question are often a word or two, and each is a call of its own.
_CHOICE_CHUNK = 8
# A chunk that must hold a whole picture is rounded up to this, so that few sizes are compiled.
_SPAN_MULTIPLE = 128
MAX_STEPS = 32
_FEWEST_BIASES = 512


class RowRequest(NamedTuple):
    last_token: int
    """The token to go on from, which the cache does not yet hold."""
    max_tokens: int
    settings: GenerationSettings
    number: int = 0
    prompt_length: int = 0
    forbidden: np.ndarray | None = None
    """The packed bits of the tokens that may not come next. They hold for one token, so the row gets only one."""


class Snapshot(NamedTuple):
    """What rows are copied from. It shares its session's arrays, so it lasts only until that runs again."""

    cache: Cache
    history: list[list[int]]
    rope_offsets: list[np.ndarray]
    pages: np.ndarray
    """Each row's pages in order. A cache of whole rows counts as cut into pages."""


def cache_length(tokens: int) -> int:
    return next_power_of_two(tokens, PAGE_SIZE)


def page_count(tokens: int) -> int:
    return math.ceil(tokens / PAGE_SIZE)


def rewind_limit(module: LanguageModel) -> float:
    """Returns up to which length a KV cache can be cut back: a ring buffer until it wraps, a recurrent state never."""
    specs = module.decoder_config.attention
    return min((spec.window or math.inf) if isinstance(spec, AttentionSpec) else 0 for spec in specs)


class DecodeSession:
    """All rows have room for `capacity` tokens, which grows as they do."""

    def __init__(self, module: LanguageModel, rows: int, devices: Devices = ONE_DEVICE) -> None:
        self.module = module
        self._flat = FlatModule.of(module)
        self.devices = devices
        rows_per_shard = next_power_of_two(math.ceil(rows / devices.batch_shards))
        self.batch = rows_per_shard * devices.batch_shards
        self.history: list[list[int]] = [[] for _ in range(self.batch)]
        """The tokens that the cache holds for each row."""
        self.capacity = 0
        self._rope_offsets = [np.zeros((1, 3), np.int32)] * self.batch
        self._cache: Cache = ()

    def _run(self, compiled: BatchedJit, *arguments: Any) -> Any:
        results, self._cache = compiled(self.devices, self._flat, self._cache, *arguments)
        return results

    def shard_of(self, row: int) -> int:
        return row * self.devices.batch_shards // self.batch

    def fork(self) -> Self:
        """Returns a session with a copy of the KV cache, which can go on without disturbing this one."""
        forked = copy.copy(self)
        forked.history = [list(tokens) for tokens in self.history]
        forked._rope_offsets = list(self._rope_offsets)
        forked._cache = jax.tree.map(jnp.copy, self._cache)
        return forked

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = cache_length(length)
            self._run(cache_passes.grow_cache, np.zeros(self.batch, np.int32), None, self.capacity)

    @property
    def _pages(self) -> np.ndarray:
        return np.arange(self.batch * page_count(self.capacity)).reshape(self.batch, page_count(self.capacity))

    @property
    def pool_size(self) -> int:
        """How many pages a layer without a window has, in all the rows."""
        return self.batch * page_count(self.capacity)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._cache, self.history, self._rope_offsets, self._pages)

    def copy_rows(self, snapshot: Snapshot, source_of: Mapping[int, int], length: int | None = None) -> None:
        """Replaces some rows with the snapshot's, or with their first `length` tokens within the `rewind_limit`.

        Each must fit in this KV cache, and under pmap stay on its shard.
        """
        for row, source in source_of.items():
            self.history[row] = snapshot.history[source][:length]
            self._rope_offsets[row] = snapshot.rope_offsets[source]
        self._make_room_for_history()
        sources = cache_passes.Sources(
            rows=np.full(self.batch, -1, np.int32), pages=np.full(self.pool_size, -1, np.int32), lengths=self._lengths()
        )
        for row, source in source_of.items():
            count = page_count(len(self.history[row]))
            sources.rows[row] = source
            sources.pages[self._pages[row, :count]] = snapshot.pages[source, :count]
        self._run(cache_passes.copy_rows, sources, snapshot.cache)

    def _make_room_for_history(self) -> None:
        self.reserve(max(map(len, self.history)))

    def _lengths(self) -> np.ndarray:
        return np.array([len(tokens) for tokens in self.history], np.int32)

    @contextlib.contextmanager
    def branch(self, length: int) -> Iterator[Self]:
        """Gives a session that may go on to this length, and that leaves this one as it was."""
        if length > rewind_limit(self.module):
            yield self.fork()
            return
        lengths = self._lengths()
        yield self
        self.history = [tokens[:count] for tokens, count in zip(self.history, lengths, strict=True)]
        self._run(cache_passes.rewind, lengths)

    def prefill(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> None:
        """Prefills each row's prompt, from the tokens that the cache holds up to the exclusive position in `stops`."""
        for _ in self.prefill_chunks(prompts, stops):
            pass

    def prefill_chunks(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> Iterator[None]:
        """Does what `prefill` does, and pauses after each chunk."""
        for chunk in self._chunks(prompts, stops):
            self._run(passes.prefill, chunk)
            jax.block_until_ready(self._cache)
            yield

    def score(self, prompts: Sequence[Prompt]) -> list[Scores]:
        """Prefills the rest of each prompt, and returns the scores of the tokens that follow those it reads.

        A soft token is not scored, and gets a log-probability of 0.
        """
        rows = [Scores([], []) for _ in prompts]
        for chunk in self._chunks(prompts, [len(prompt.token_ids) - 1 for prompt in prompts], _CHOICE_CHUNK):
            if (chunk.targets >= 0).any():
                scores = self._run(passes.score, chunk)
            else:
                self._run(passes.prefill, chunk)
                scores = Scores(np.zeros(chunk.targets.shape), np.zeros(chunk.targets.shape, bool))
            is_token = chunk.positions >= 0
            for index, row in enumerate(rows):
                row.logprobs.extend(require_finite(scores.logprobs[index, is_token[index]], "logits"))
                row.greedy.extend(scores.greedy[index, is_token[index]])
        return [Scores(np.array(row.logprobs, np.float64), np.array(row.greedy, bool)) for row in rows]

    def rank_chunks(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> Iterator[list[list[Token]]]:
        """Prefills, and yields for each chunk and row the tokens that follow those it read, with the likeliest ones."""
        for chunk in self._chunks(prompts, stops):
            ranked = self._run(passes.rank, chunk)
            require_finite(ranked.logprobs[ranked.tokens >= 0], "logits")
            yield [_tokens_of_row(ranked, row, MAX_TOP_LOGPROBS) for row in range(len(prompts))]

    def decode(self, requests: Mapping[int, RowRequest], stop_ids: Collection[int] = ()) -> dict[int, list[Token]]:
        """Generates at least one token for each of these rows, and returns once some row has ended."""
        self._make_room(requests)
        decoded = self._run(passes.decode, self.decode_inputs(requests), np.array(sorted(stop_ids), np.int32))
        new_tokens = {}
        for row, request in requests.items():
            tokens = _tokens_of_row(decoded, row, request.settings.top_logprobs)
            self.history[row] += [request.last_token, *(token.id for token in tokens[:-1])]
            new_tokens[row] = tokens
        return new_tokens

    def _make_room(self, rows: Collection[int]) -> None:
        self.reserve(max(len(self.history[row]) for row in rows) + 1)

    def _room(self, row: int) -> int:
        """Returns how many more tokens the cache has room for in this row."""
        return self.capacity - len(self.history[row])

    def decode_inputs(self, requests: Mapping[int, RowRequest]) -> DecodeInputs:
        def zeros(*shape: int, dtype: type = np.int32) -> np.ndarray:
            return np.zeros((self.batch, *shape), dtype)

        most_biases = max(len(request.settings.logit_bias) for request in requests.values())
        bias_count = next_power_of_two(most_biases, _FEWEST_BIASES)
        default_sampling = [
            np.full(self.batch, default, np.int32 if type(default) is int else np.float32) for default in Sampling()
        ]
        inputs = DecodeInputs(
            history=zeros(self._pages.shape[1] * PAGE_SIZE) - 1,
            prompt_lengths=zeros(),
            counts=zeros(),
            numbers=zeros(),
            top_logprobs=zeros(),
            rope_offsets=zeros(MAX_STEPS, 3),
            sampling=Sampling(*default_sampling),
            bias=LogitBias(zeros(bias_count), zeros(bias_count, dtype=np.float32)),
            forbidden=zeros(math.ceil(self.module.decoder_config.vocab_size / 8), dtype=np.uint8),
        )
        for row, request in requests.items():
            start = len(self.history[row])
            settings = request.settings
            bias = settings.logit_bias
            inputs.history[row, : start + 1] = [*self.history[row], request.last_token]
            # The cache grows at the same token whatever the counts, so they cannot change a result's last bit.
            inputs.counts[row] = min(request.max_tokens, MAX_STEPS, self._room(row))
            if request.forbidden is not None:
                inputs.counts[row] = 1
                inputs.forbidden[row] = request.forbidden
            inputs.prompt_lengths[row] = request.prompt_length
            inputs.numbers[row] = request.number
            inputs.top_logprobs[row] = settings.top_logprobs
            inputs.rope_offsets[row] = self._rope_offsets[row].take(start + np.arange(MAX_STEPS), axis=0, mode="clip")
            inputs.bias.token_ids[row, : len(bias)] = list(bias)
            inputs.bias.values[row, : len(bias)] = list(bias.values())
            for values, value in zip(inputs.sampling, settings.sampling, strict=True):
                values[row] = value
        return inputs

    def _chunks(self, prompts: Sequence[Prompt], stops: Sequence[int], smallest: int = SMALL_CHUNK) -> Iterator[Chunk]:
        """Yields the tokens between each row's history and its stop in chunks, and adds them to the history."""
        for prompt in prompts:
            check_prompt(self.module, prompt)
        self.reserve(max(stops))
        soft_tokens: list[dict[int, np.ndarray]] = [{} for _ in prompts]
        self._rope_offsets[: len(prompts)] = [prompt.rope_offsets() for prompt in prompts]
        spans = [
            _bidirectional_spans(prompt.token_ids[:stop], len(self.history[row]), self.module.bidirectional_ids)
            for row, (prompt, stop) in enumerate(zip(prompts, stops, strict=True))
        ]

        def most_remaining() -> int:
            return max(stop - len(self.history[row]) for row, stop in enumerate(stops))

        remaining = most_remaining()
        size = smallest if remaining <= smallest else _chunk_size(remaining, spans)
        with progress("Reading", remaining, "token") as bar:
            while remaining > 0:
                chunk = self._empty_chunk(size)
                ends = [
                    _outside_spans(min(len(self.history[row]) + size, stop), spans[row])
                    for row, stop in enumerate(stops)
                ]
                self._add_soft_tokens(soft_tokens, prompts, ends)
                for row, prompt in enumerate(prompts):
                    self._fill_row(chunk, row, prompt, ends[row], soft_tokens[row])
                yield chunk
                remaining_before = remaining
                remaining = most_remaining()
                bar.update(remaining_before - remaining)

    def _empty_chunk(self, size: int) -> Chunk:
        shape = (self.batch, size)
        soft = SoftTokens(
            np.zeros((*shape, self.module.decoder_config.hidden_size), self.module.dtype),
            np.zeros(shape, bool),
            np.zeros((*shape, 3), np.int32),
        )
        return Chunk(
            tokens=np.zeros(shape, np.int32),
            positions=np.full(shape, -1, np.int32),
            soft=soft,
            targets=np.full(shape, -1, np.int32),
        )

    def _fill_row(
        self, chunk: Chunk, row: int, prompt: Prompt, end: int, soft_tokens: Mapping[int, np.ndarray]
    ) -> None:
        """Writes the prompt's tokens from the row's history up to `end` into the chunk, and into that history."""
        history = self.history[row]
        soft: Any = chunk.soft  # Its arrays are still NumPy's, and can be written to.
        for column, position in enumerate(range(len(history), end)):
            chunk.tokens[row, column] = prompt.token_ids[position]
            chunk.positions[row, column] = position
            soft.rope_offsets[row, column] = self._rope_offsets[row][position]
            if position in soft_tokens:
                soft.values[row, column] = soft_tokens[position]
                soft.mask[row, column] = True
            if prompt.identity[position + 1] >= 0:
                chunk.targets[row, column] = prompt.token_ids[position + 1]
            history.append(prompt.token_ids[position])

    def _add_soft_tokens(
        self, soft_tokens: Sequence[dict[int, np.ndarray]], prompts: Sequence[Prompt], ends: Sequence[int]
    ) -> None:
        """Runs the towers on the media that the next chunk reaches, and adds each row's soft tokens by position."""
        media = []
        destinations = []
        for row, (prompt, end) in enumerate(zip(prompts, ends, strict=True)):
            for medium, placeholders in prompt.placed_media():
                is_reached = placeholders[-1] >= len(self.history[row]) and placeholders[0] < end
                if is_reached and placeholders[0] not in soft_tokens[row]:
                    media.append(medium)
                    destinations.append((row, placeholders))
        features = run_frames(self.module, media, self.devices)
        for (row, placeholders), frames in zip(destinations, features, strict=True):
            soft_tokens[row].update(zip(placeholders, frames.reshape(len(placeholders), -1), strict=True))


def _tokens_of_row(decoded: Decoded, row: int, top_count: int) -> list[Token]:
    is_made = decoded.tokens[row] >= 0
    steps = zip(*(array[row, is_made].tolist() for array in decoded), strict=True)
    return [
        Token(token_id, logprob, list(zip(top_tokens[:top_count], top_logprobs, strict=False)))
        for token_id, logprob, top_tokens, top_logprobs in steps
    ]


def _chunk_size(remaining: int, spans: Sequence[Sequence[range]]) -> int:
    size = SMALL_CHUNK if remaining <= 2 * SMALL_CHUNK else execution().prefill_tokens
    longest_span = max((len(span) for row_spans in spans for span in row_spans), default=0)
    if longest_span > size:
        return math.ceil(longest_span / _SPAN_MULTIPLE) * _SPAN_MULTIPLE
    return size


def _bidirectional_spans(token_ids: Sequence[int], start: int, bidirectional_ids: Collection[int]) -> list[range]:
    """Returns the runs of positions from `start` on whose attention is bidirectional."""
    if not bidirectional_ids:
        return []
    spans = []
    runs = itertools.groupby(range(start, len(token_ids)), lambda position: token_ids[position] in bidirectional_ids)
    for is_bidirectional, run in runs:
        if is_bidirectional:
            positions = list(run)
            spans.append(range(positions[0], positions[-1] + 1))
    return spans


def _outside_spans(end: int, spans: Sequence[range]) -> int:
    """Moves a chunk's end back to the start of a bidirectional span that it would cut."""
    for span in spans:
        if span.start < end < span.stop:
            return span.start
    return end


def check_prompt(module: LanguageModel, prompt: Prompt, room: int = 0) -> None:
    """Refuses a prompt that the model cannot read, or that leaves it less than `room` positions."""
    decoder = module.decoder_config
    ids = prompt.token_ids
    context = decoder.max_position_embeddings
    if len(ids) + room > context:
        raise InputError(f"The prompt has {len(ids)} tokens and the model's context is {context}. Shorten it.")
    if max(ids, default=0) >= decoder.vocab_size:
        raise InputError(
            f"The tokenizer gave the id {max(ids)}, but the model has only {decoder.vocab_size} tokens. "
            "Give the model's own tokenizer."
        )
