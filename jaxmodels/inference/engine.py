"""Continuous batching: replies share one decoding step, and a waiting generation takes the slot of a finished one.

A generation is prefilled apart from the batch, and its KV cache is then copied into a free row. Where the batch is
sharded over devices, a generation stays on one shard, so that no KV cache has to travel.
"""

import collections
import itertools
import math
import operator
import time
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from jaxmodels.errors import InputError
from jaxmodels.inference.compilation import next_power_of_two
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.passes import Token
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inference.session import MAX_STEPS, DecodeSession, RowRequest, cache_length
from jaxmodels.inference.towers import not_finite
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices

# The cache's whole length costs every row time in every step, and each new length is compiled. So a lone reply gets
# room to spare, and a batch grows its cache only when some reply gets there.
_RESERVED_ALONE = 256
_RESERVED_IN_A_BATCH = 32
# A call costs the host milliseconds, so it makes as many tokens as still look like a stream.
_SECONDS_PER_CALL = 0.2
# A step for this many rows costs little more than one for two, so the sizes between are not worth compiling.
_SMALL_BATCH = 8
_NO_PROMPT = Prompt(())

Event = tuple[Generation, Delta]
"""A generation with what its next token has added, or with an empty delta once it has failed."""


class _Prefilled(NamedTuple):
    """Each field has a row for each shard."""

    prompts: list[Prompt]
    session: DecodeSession
    ranked_prompts: list[list[Token]] | None


class Engine:
    def __init__(
        self, module: LanguageModel, devices: Devices, stop_ids: Collection[int], slots: int, *, streams: bool = True
    ) -> None:
        """Unless the engine `streams`, its calls do not depend on the clock, so several hosts make the same ones."""
        self.slots = slots
        self._module = module
        self._devices = devices
        self._stop_ids = stop_ids
        self.waiting: collections.deque[Generation] = collections.deque()
        self.running: dict[int, Generation] = {}
        """The generations by their rows of the batch."""
        self._batch: DecodeSession | None = None
        self._streams = streams
        self._tokens_per_call = 1 if streams else MAX_STEPS
        self._last_prefill: _Prefilled | None = None

    def run(self, generations: Iterable[Generation]) -> Iterator[Event]:
        """Runs the generations to their ends, and raises the first error. One is taken only once a slot is free."""
        generations = iter(generations)
        while True:
            self.waiting.extend(itertools.islice(generations, self.slots - len(self.running)))
            if not (self.waiting or self.running):
                return
            for generation, delta in self.step():
                if generation.error:
                    raise generation.error
                yield generation, delta

    def finish(self, generations: Iterable[Generation]) -> Iterator[Generation]:
        """Runs the generations, and yields each as it finishes, which is not in their order."""
        return (generation for generation, delta in self.run(generations) if delta.finish_reason)

    def step(self) -> Iterator[Event]:
        """Fills the free slots, and makes the next few tokens of every running generation."""
        self._release()
        self.waiting = collections.deque(generation for generation in self.waiting if not generation.cancelled)
        while self.waiting and len(self.running) < self.slots:
            yield from self._admit()
        self._last_prefill = None
        self._release()
        if self.running:
            yield from self._decode()
        self._release()

    def abandon(self) -> list[Generation]:
        """Drops every generation and the KV cache, after a step has failed, and returns the unfinished ones."""
        generations = [generation for generation in (*self.running.values(), *self.waiting) if not generation.is_over]
        self.running = {}
        self.waiting = collections.deque()
        self._batch = None
        return generations

    def _release(self) -> None:
        self.running = {row: generation for row, generation in self.running.items() if not generation.is_over}
        if not self.running:
            self._batch = None

    def _admit(self) -> Iterator[Event]:
        """Starts waiting generations: one for each of the shards that have the fewest."""
        loads = [len(rows) for rows in self._rows_by_shard()]
        joining = list(itertools.islice(self.waiting, self.slots - len(self.running)))
        # The batch gets its shape for all that are about to join, and not once for each.
        next_batch = [*self.running.values(), *joining]
        room = _RESERVED_ALONE if len(next_batch) == 1 else _RESERVED_IN_A_BATCH
        length = _cache_length_for(next_batch, room)
        even_load = math.ceil(len(next_batch) / len(loads))
        rows_per_shard = self._rows_per_shard(max(*loads, even_load))
        emptiest_shards = [shard for shard, load in enumerate(loads) if load == min(loads)]
        group = dict(zip(emptiest_shards, joining, strict=False))
        try:
            prefilled = self._prefill(group, room)
        except Exception as error:  # Such as a prompt that does not fit in memory. The batch has not been touched.
            for generation in group.values():
                generation.error = error
                yield generation, Delta()
        else:
            self._join(prefilled.session, group, rows_per_shard, length)
            for shard, generation in group.items():
                if prefilled.ranked_prompts:
                    generation.ranked_prompt = prefilled.ranked_prompts[shard]
                if not generation.tokens_left:  # Only its prompt's scores were wanted.
                    generation.reply.finish_reason = "length"
                    yield generation, Delta(finish_reason="length")
        for _ in group:
            self.waiting.popleft()

    def _join(self, prefilled: DecodeSession, group: dict[int, Generation], rows_per_shard: int, length: int) -> None:
        """Moves a group of prefilled generations, which is keyed by shard, into the batch."""
        if not self.running and rows_per_shard == 1:
            self._batch = prefilled
            self.running = group
            self._last_prefill = None
            return
        batch = self._batch_of(rows_per_shard, length)
        free_row_of = {row // rows_per_shard: row for row in range(batch.batch) if row not in self.running}
        batch.copy_rows(prefilled, {free_row_of[shard]: shard for shard in group})
        self.running |= {free_row_of[shard]: generation for shard, generation in group.items()}

    def _prefill(self, group: dict[int, Generation], room: int) -> _Prefilled:
        """Fills a session with one row for each shard, which holds all but the last token of that shard's prompt."""
        prompts = [group[shard].prompt if shard in group else _NO_PROMPT for shard in range(self._devices.batch_shards)]
        # Several replies to one prompt join one after another, and share its prefill.
        if self._last_prefill and all(map(operator.is_, prompts, self._last_prefill.prompts)):
            return self._last_prefill
        first_generation = next(iter(group.values()))
        session = first_generation.session or DecodeSession(self._module, 1, self._devices)
        session.reserve(_cache_length_for(group.values(), room))
        stops = [max(len(prompt.token_ids) - 1, 0) for prompt in prompts]
        ranked_prompts = None
        if any(generation.ranks_prompt for generation in group.values()):
            ranked_prompts = session.rank(prompts, stops)
        else:
            session.prefill(prompts, stops)
        self._last_prefill = _Prefilled(prompts, session, ranked_prompts)
        return self._last_prefill

    def _rows_per_shard(self, load: int) -> int:
        if load == 1:
            return 1
        max_rows = next_power_of_two(math.ceil(self.slots / self._devices.batch_shards))
        return next_power_of_two(load, min(_SMALL_BATCH, max_rows))

    def _rows_by_shard(self) -> list[list[int]]:
        shards = self._devices.batch_shards
        shard_size = self._batch.batch // shards if self._batch else 1
        return [[row for row in self.running if row // shard_size == shard] for shard in range(shards)]

    def _batch_of(self, rows_per_shard: int, length: int) -> DecodeSession:
        """Moves the running generations to a batch of this shape, unless it has that already."""
        old_batch = self._batch
        rows = rows_per_shard * self._devices.batch_shards
        if old_batch and (old_batch.batch, old_batch.capacity) == (rows, length):
            return old_batch
        old_row_of = {
            shard * rows_per_shard + index: row
            for shard, old_rows in enumerate(self._rows_by_shard())
            for index, row in enumerate(old_rows)
        }
        new_batch = DecodeSession(self._module, rows, self._devices)
        new_batch.reserve(length)
        if old_batch:
            new_batch.copy_rows(old_batch, old_row_of)
        self._batch = new_batch
        self.running = {row: self.running[old_row] for row, old_row in old_row_of.items()}
        return new_batch

    def _decode(self) -> Iterator[Event]:
        assert self._batch
        requests = {
            row: RowRequest(
                last_token=generation.last_token,
                max_tokens=min(self._tokens_per_call, generation.tokens_left),
                settings=generation.settings,
                number=generation.number,
                prompt_length=len(generation.prompt.token_ids),
                forbidden=generation.constraint.forbidden if generation.constraint else None,
            )
            for row, generation in self.running.items()
        }
        started = time.perf_counter()
        new_tokens = self._batch.decode(requests, self._stop_ids)
        if self._streams:
            steps = max(map(len, new_tokens.values()))
            seconds = time.perf_counter() - started
            self._tokens_per_call = max(1, int(_SECONDS_PER_CALL * steps / seconds))
        for row, generation in self.running.items():
            for token in new_tokens[row]:
                if generation.is_over:
                    break
                yield generation, self._extend(generation, token)

    def _extend(self, generation: Generation, token: Token) -> Delta:
        """Adds the token to its reply. A failure ends only that generation."""
        if not math.isfinite(token.logprob):
            generation.error = not_finite("logits")
            return Delta()
        try:
            return generation.extend(token, self._stop_ids)
        except InputError as error:
            generation.error = error
            return Delta()


def final_reply(events: Iterable[Event]) -> Reply:
    """Runs one generation's events to their end, and returns its reply."""
    generation, _ = list(events)[-1]
    return generation.reply


def _cache_length_for(generations: Iterable[Generation], room: int) -> int:
    """Returns a length that holds each generation's tokens so far, and up to `room` more."""
    lengths = (
        len(generation.prompt.token_ids) + len(generation.reply.token_ids) + min(generation.tokens_left, room)
        for generation in generations
    )
    return cache_length(max(lengths))
