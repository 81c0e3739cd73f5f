"""A batch of sequences with their KV cache, which is prefilled in chunks and then extended by decoding."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inference import passes
from jaxmodels.inference.compilation import BatchedJit, FlatModule, next_power_of_two
from jaxmodels.inference.passes import Chunk, DecodeInputs, Scores, Token
from jaxmodels.inference.sampling import LogitBias, Sampling
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inference.towers import require_finite, run_frames
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.layers.execution import execution
from jaxmodels.models.common.language_model import Cache, LanguageModel, SoftTokens
from jaxmodels.parallel.sharding import ONE_DEVICE, Devices
from jaxmodels.progress import progress

_SMALLEST_CACHE = 256
_SMALL_CHUNK = 32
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


def cache_length(tokens: int) -> int:
    return next_power_of_two(tokens, _SMALLEST_CACHE)


class DecodeSession:
    def __init__(self, module: LanguageModel, rows: int, devices: Devices = ONE_DEVICE) -> None:
        self.module = module
        self._flat = FlatModule.of(module)
        self._devices = devices
        self.batch = next_power_of_two(-(-rows // devices.batch_shards)) * devices.batch_shards
        self.history: list[list[int]] = [[] for _ in range(self.batch)]
        """The tokens that the cache holds for each row."""
        self.capacity = 0
        self._rope_offsets = [np.zeros((1, 3), np.int32)] * self.batch
        self._cache: Cache = ()

    def _run(self, compiled: BatchedJit, *arguments: Any) -> Any:
        results, self._cache = compiled(self._devices, self._flat, self._cache, *arguments)
        return results

    def fork(self) -> Self:
        """Returns a session with a copy of the KV cache, which can go on without disturbing this one."""
        other = copy.copy(self)
        other.history = copy.deepcopy(self.history)
        other._cache = jax.tree.map(jnp.copy, self._cache)
        return other

    def reserve(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = cache_length(length)
            self._run(passes.grow_cache, np.zeros(self.batch, np.int32), None, self.capacity)

    def copy_rows(self, other: "DecodeSession", source_of: Mapping[int, int]) -> None:
        """Replaces some rows with the other session's. Each must fit in this one's cache, and stay on its shard."""
        sources = np.full(self.batch, -1, np.int32)
        for row, source in source_of.items():
            sources[row] = source
            self.history[row] = list(other.history[source])
            self._rope_offsets[row] = other._rope_offsets[source]
        self._run(passes.copy_rows, sources, other._cache)

    def prefill(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> None:
        """Prefills each row's prompt, from the tokens that the cache holds up to the exclusive position in `stops`."""
        for chunk in self._chunks(prompts, stops):
            self._run(passes.prefill, chunk)
            jax.block_until_ready(self._cache)

    def score(self, prompts: Sequence[Prompt]) -> list[Scores]:
        """Prefills the rest of each prompt, and returns the scores of the tokens that follow those it reads.

        A soft token is not scored, and gets a log-probability of 0.
        """
        rows = [Scores([], []) for _ in prompts]
        for chunk in self._chunks(prompts, [len(each.token_ids) - 1 for each in prompts]):
            if (chunk.targets >= 0).any():
                scores = self._run(passes.score, chunk)
            else:
                self._run(passes.prefill, chunk)
                scores = Scores(np.zeros(chunk.targets.shape), np.zeros(chunk.targets.shape, bool))
            for row, logprobs, greedy, real in zip(rows, *scores, chunk.positions >= 0, strict=False):
                row.logprobs.extend(require_finite(logprobs[real], "logits"))
                row.greedy.extend(greedy[real])
        return [Scores(np.array(row.logprobs, np.float64), np.array(row.greedy, bool)) for row in rows]

    def decode(self, requests: Mapping[int, RowRequest], stop_ids: Collection[int] = ()) -> dict[int, list[Token]]:
        """Generates at least one token for each of these rows, and returns once some row has ended."""
        self.reserve(max(len(self.history[row]) for row in requests) + 1)
        decoded = self._run(passes.decode, self.decode_inputs(requests), np.array(sorted(stop_ids), np.int32))
        found = {}
        for row, request in requests.items():
            made = decoded.tokens[row] >= 0
            wanted = request.settings.top_logprobs
            found[row] = [
                Token(token, logprob, list(zip(top_tokens[:wanted], top_logprobs, strict=False)))
                for token, logprob, top_tokens, top_logprobs in zip(
                    *(each[row, made].tolist() for each in decoded), strict=True
                )
            ]
            self.history[row] += [request.last_token, *(token.id for token in found[row][:-1])]
        return found

    def decode_inputs(self, requests: Mapping[int, RowRequest]) -> DecodeInputs:
        def zeros(*shape: int, dtype: type = np.int32) -> np.ndarray:
            return np.zeros((self.batch, *shape), dtype)

        biases = next_power_of_two(max(len(each.settings.logit_bias) for each in requests.values()), _FEWEST_BIASES)
        inputs = DecodeInputs(
            history=zeros(self.capacity) - 1,
            prompt_lengths=zeros(),
            counts=zeros(),
            numbers=zeros(),
            top_logprobs=zeros(),
            rope_offsets=zeros(MAX_STEPS, 3),
            sampling=Sampling(
                *(np.full(self.batch, x, np.int32 if type(x) is int else np.float32) for x in Sampling())
            ),
            bias=LogitBias(zeros(biases), zeros(biases, dtype=np.float32)),
        )
        for row, request in requests.items():
            start = len(self.history[row])
            settings = request.settings
            bias = request.settings.logit_bias
            inputs.history[row, : start + 1] = [*self.history[row], request.last_token]
            # The cache grows at the same token whatever the counts, so they cannot change a result's last bit.
            inputs.counts[row] = min(request.max_tokens, MAX_STEPS, self.capacity - start)
            inputs.prompt_lengths[row] = request.prompt_length
            inputs.numbers[row] = request.number
            inputs.top_logprobs[row] = settings.top_logprobs
            inputs.rope_offsets[row] = self._rope_offsets[row].take(start + np.arange(MAX_STEPS), axis=0, mode="clip")
            inputs.bias.token_ids[row, : len(bias)] = [*bias]
            inputs.bias.values[row, : len(bias)] = [*bias.values()]
            for values, value in zip(inputs.sampling, settings.sampling, strict=True):
                values[row] = value
        return inputs

    def _chunks(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> Iterator[Chunk]:
        for prompt in prompts:
            check_prompt(self.module, prompt)
        self.reserve(max(stops))
        soft_at = self._soft_rows(prompts, stops)
        history = self.history[: len(prompts)]
        self._rope_offsets[: len(prompts)] = [prompt.rope_offsets() for prompt in prompts]

        def most_remaining() -> int:
            return max(stop - len(past) for stop, past in zip(stops, history, strict=True))

        remaining = most_remaining()
        size = _SMALL_CHUNK if remaining <= 2 * _SMALL_CHUNK else execution().prefill_tokens
        spans = [
            _two_way_spans(prompt.token_ids[:stop], len(past), self.module.bidirectional_ids)
            for prompt, stop, past in zip(prompts, stops, history, strict=True)
        ]
        if (longest := max((len(span) for each in spans for span in each), default=0)) > size:
            size = longest + -longest % _SPAN_MULTIPLE
        shape = (self.batch, size)
        width = self.module.decoder_config.hidden_size
        with progress("Reading", remaining, "token") as bar:
            while remaining > 0:
                tokens, targets, positions = (np.full(shape, value, np.int32) for value in (0, -1, -1))
                values = np.zeros((*shape, width), self.module.dtype)
                mask = np.zeros(shape, bool)
                rope_offsets = np.zeros((*shape, 3), np.int32)
                for row, (prompt, stop, past) in enumerate(zip(prompts, stops, history, strict=True)):
                    end = min(len(past) + size, stop)
                    end = next((span.start for span in spans[row] if span.start < end < span.stop), end)
                    for column, position in enumerate(range(len(past), end)):
                        tokens[row, column], targets[row, column] = prompt.token_ids[position : position + 2]
                        positions[row, column] = position
                        rope_offsets[row, column] = self._rope_offsets[row][position]
                        if position in soft_at[row]:
                            values[row, column] = soft_at[row][position]
                            mask[row, column] = True
                        if position + 1 in soft_at[row]:
                            targets[row, column] = -1
                        past.append(prompt.token_ids[position])
                yield Chunk(tokens, positions, SoftTokens(values, mask, rope_offsets), targets)
                before = remaining
                remaining = most_remaining()
                bar.update(before - remaining)

    def _soft_rows(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> list[dict[int, np.ndarray]]:
        """Runs the towers on the media about to be prefilled, and returns each row's soft tokens by position."""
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


def _two_way_spans(token_ids: Sequence[int], start: int, bidirectional_ids: Collection[int]) -> list[range]:
    """Returns the runs of positions from `start` on that attend both ways. A chunk must not end inside one."""
    positions = range(start, len(token_ids)) if bidirectional_ids else ()
    runs = (
        [*run] for inside, run in itertools.groupby(positions, lambda at: token_ids[at] in bidirectional_ids) if inside
    )
    return [range(run[0], run[-1] + 1) for run in runs]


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
