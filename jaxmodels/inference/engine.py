"""Continuous batching: replies share one decoding step, and a waiting generation takes the slot of a finished one.

A generation is prefilled apart from the batch, and its KV cache is then copied into a free row.
"""

import collections
import itertools
import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence

from jaxmodels.errors import InputError
from jaxmodels.inference.generation import Generation, Reply
from jaxmodels.inference.paged_session import PagedSession
from jaxmodels.inference.passes import Token
from jaxmodels.inference.prefill import Prefill
from jaxmodels.inference.prefix_cache import PrefixCache
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inference.running import Group, RunningBatch
from jaxmodels.inference.session import MAX_STEPS, DecodeSession, RowRequest
from jaxmodels.inference.towers import not_finite
from jaxmodels.inputs.prompt import NO_PROMPT
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices

# A call costs the host milliseconds, so it makes as many tokens as still look like a stream.
_SECONDS_PER_CALL = 0.2

Event = tuple[Generation, Delta]
"""A generation with what its next token has added, or with an empty delta once it has failed."""


class Engine:
    def __init__(
        self,
        module: LanguageModel,
        devices: Devices,
        stop_ids: Collection[int],
        slots: int,
        prefixes: PrefixCache | None = None,
        *,
        streams: bool = True,
    ) -> None:
        """Unless the engine `streams`, its calls do not depend on the clock, so several hosts make the same ones."""
        self.slots = slots
        self.prefixes = prefixes or PrefixCache(module, devices)
        self.waiting: collections.deque[Generation] = collections.deque()
        """The generations that have no row yet, including those that are being prefilled."""
        self._module = module
        self._devices = devices
        self._stop_ids = stop_ids
        self._prefills: collections.deque[Prefill] = collections.deque()
        self._batch = RunningBatch(module, devices, slots)
        self._streams = streams
        self._tokens_per_call = 1 if streams else MAX_STEPS

    @property
    def running(self) -> dict[int, Generation]:
        """The generations by their rows of the batch."""
        return self._batch.generations

    def run(self, generations: Iterable[Generation], *, interleaves: bool = True) -> Iterator[Event]:
        """Runs the generations to their ends, and raises the first error. One is taken only once a slot is free."""
        generations = iter(generations)
        while True:
            free_slots = max(self.slots - len(self.running) - len(self.waiting), 0)
            self.waiting.extend(itertools.islice(generations, free_slots))
            if not (self.waiting or self.running):
                return
            for generation, delta in self.step(interleaves=interleaves):
                if generation.error:
                    raise generation.error
                yield generation, delta

    def finish(self, generations: Iterable[Generation]) -> Iterator[Generation]:
        """Runs the generations, and yields each as it finishes, which is not in their order."""
        # Nobody waits for these tokens, and a full batch decodes the most of them.
        events = self.run(generations, interleaves=False)
        return (generation for generation, delta in events if delta.finish_reason)

    def step(self, *, interleaves: bool = True) -> Iterator[Event]:
        """Prefills a chunk, or unless it `interleaves` fills all the free slots, and then extends every reply."""
        self._release()
        self._drop_cancelled()
        has_prefilled = False
        while not (interleaves and has_prefilled) and (prefill := self._next_prefill(may_overtake=interleaves)):
            yield from self._advance(prefill)
            has_prefilled = True
        self._release()
        if self.running:
            # The next chunk, or a reply's first token, is not kept waiting.
            yield from self._decode(1 if interleaves and has_prefilled else self._tokens_per_call)
        self._release()

    def abandon(self) -> list[Generation]:
        """Drops every generation and KV cache, after a step has failed, and returns the unfinished ones."""
        generations = [generation for generation in (*self.running.values(), *self.waiting) if not generation.is_over]
        self.waiting = collections.deque()
        self._prefills.clear()
        self._batch = RunningBatch(self._module, self._devices, self.slots)
        self.prefixes.clear()
        return generations

    def _drop_cancelled(self) -> None:
        for prefill in list(self._prefills):
            if all(generation.cancelled for generation in prefill.generations):
                self._prefills.remove(prefill)
                self.prefixes.keep(prefill.session, prefill.prompts)  # A client that timed out will ask again.
        prefilling = self._prefilling()
        self.waiting = collections.deque(each for each in self.waiting if not each.cancelled or each in prefilling)

    def _release(self) -> None:
        for row, generation in self.running.items():
            if generation.is_over:
                if not generation.error:
                    self._keep_reply(row, generation)
                self._batch.remove(row)

    def _keep_reply(self, row: int, generation: Generation) -> None:
        session = self._batch.session
        assert session
        own_shard = session.shard_of(row)
        if isinstance(session, PagedSession) or len(self.running) > 1:
            if not (generation.in_conversation and self.prefixes.is_on):
                return
            session = self._batch.copy_of(row)
        prompts = [generation.prompt if shard == own_shard else NO_PROMPT for shard in range(session.batch)]
        self.prefixes.keep(session, prompts)

    def _prefilling(self) -> list[Generation]:
        return [generation for prefill in self._prefills for generation in prefill.generations]

    def _about_to_start(self) -> list[Generation]:
        """Returns the waiting generations that have a slot, and whose prefill has not begun."""
        prefilling = self._prefilling()
        free_slots = self.slots - len(self.running) - len(prefilling)
        return list(itertools.islice((each for each in self.waiting if each not in prefilling), free_slots))

    def _next_prefill(self, may_overtake: bool) -> Prefill | None:
        """Prefills take turns. Beside others, only a much shorter one begins, since equals would just delay them."""
        if self._prefills and not may_overtake:
            return self._prefills[0]
        candidates = self._about_to_start()
        if self._prefills:
            longest = min(prefill.tokens_left for prefill in self._prefills) // 2
            candidates = [each for each in candidates if self._tokens_to_read(each) <= longest]
        if not candidates:
            self._prefills.rotate()
            return self._prefills[0] if self._prefills else None
        group = self._group_of(candidates)
        members = [generation for generations in group.values() for generation in generations]
        first_in_line = itertools.islice(self.waiting, self.slots)
        others = [each for each in (*self.running.values(), *first_in_line) if each not in members]
        session = DecodeSession(self._module, 1, self._devices)
        self._prefills.appendleft(Prefill(session, group, self.prefixes, others, self._stop_ids))
        return self._prefills[0]

    def _tokens_to_read(self, generation: Generation) -> int:
        shards = () if generation.ranks_prompt else range(self._devices.batch_shards)
        held = min((self.prefixes.held_length(generation.prompt, shard) for shard in shards), default=0)
        return len(generation.prompt.token_ids) - 1 - held

    def _group_of(self, candidates: Sequence[Generation]) -> Group:
        """Gives a prompt to each of the emptiest shards, with as many of its generations as keep the loads even."""
        loads = [len(generations) for generations in self._batch.by_shard()]
        for prefill in self._prefills:
            for shard, generations in prefill.group.items():
                loads[shard] += len(generations)
        share = math.ceil((sum(loads) + len(candidates)) / len(loads)) - min(loads)
        free_shards = [shard for shard, load in enumerate(loads) if load == min(loads)]
        group = {}
        while candidates and free_shards:
            prompt = candidates[0].prompt
            shard = max(free_shards, key=lambda shard: self.prefixes.held_length(prompt, shard))
            free_shards.remove(shard)
            group[shard] = [each for each in candidates if each.prompt.reads_as(prompt)][:share]
            candidates = [each for each in candidates if each not in group[shard]]
        return group

    def _advance(self, prefill: Prefill) -> Iterator[Event]:
        """Reads a chunk, and after the last one moves the generations into the batch."""
        try:
            prefill.advance()
        except Exception as error:  # Such as a prompt that does not fit in memory. The batch has not been touched.
            self._end(prefill)
            self.prefixes.clear()
            for generation in prefill.generations:
                generation.error = error
                yield generation, Delta()
            return
        if prefill.tokens_left:
            return
        expected = [each for each in (*self._prefilling(), *self._about_to_start()) if each not in prefill.generations]
        self._batch.join(prefill.session, prefill.group, expected)
        self._end(prefill)
        if self._batch.session is not prefill.session and prefill.is_worth_keeping:
            self.prefixes.keep(prefill.session, prefill.prompts)
        for generation in prefill.generations:
            if not generation.tokens_left:  # Only its prompt's scores were wanted.
                generation.reply.finish_reason = "length"
                yield generation, Delta(finish_reason="length")

    def _end(self, prefill: Prefill) -> None:
        self._prefills.remove(prefill)
        self.waiting = collections.deque(each for each in self.waiting if each not in prefill.generations)

    def _decode(self, max_tokens: int) -> Iterator[Event]:
        session = self._batch.with_room()
        requests = {
            row: RowRequest(
                last_token=generation.last_token,
                max_tokens=min(max_tokens, generation.tokens_left),
                settings=generation.settings,
                number=generation.number,
                prompt_length=len(generation.prompt.token_ids),
                forbidden=generation.constraint.forbidden if generation.constraint else None,
            )
            for row, generation in self.running.items()
        }
        started = time.perf_counter()
        new_tokens = session.decode(requests, self._stop_ids)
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
