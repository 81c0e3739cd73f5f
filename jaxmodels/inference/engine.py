"""Continuous batching: replies share one decoding step, and a waiting job takes the slot of one that has finished.

A job is prefilled apart from the batch, and its KV cache is then copied into a free row. Where the batch is split over
devices, a job keeps to one shard, so that no cache has to travel.
"""

import collections
import itertools
import math
import operator
import time
from collections.abc import Collection, Iterable, Iterator

from jaxmodels.inference.compilation import next_power_of_two
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inference.session import MAX_STEPS, DecodeSession, RowRequest, cache_length
from jaxmodels.inference.towers import not_finite
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices

DEFAULT_SLOTS = 8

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
"""A job with what its next token has added, or with an empty delta once it has failed."""


class Engine:
    def __init__(
        self, module: LanguageModel, devices: Devices, stop_ids: Collection[int], slots: int, *, streams: bool = True
    ) -> None:
        """Unless it `streams`, its calls do not depend on the clock, so that several hosts make the same ones."""
        self.slots = slots
        self._module = module
        self._devices = devices
        self._stop_ids = stop_ids
        self.waiting: collections.deque[Generation] = collections.deque()
        self.running: dict[int, Generation] = {}
        """The jobs by their rows of the batch."""
        self._batch: DecodeSession | None = None
        self._streams = streams
        self._tokens_per_call = 1 if streams else MAX_STEPS
        self._last_prefill: tuple[list[Prompt], DecodeSession] | None = None

    def run(self, jobs: Iterable[Generation]) -> Iterator[Event]:
        """Runs the jobs to their ends, and raises the first error. It asks for a job only once there is a slot."""
        jobs = iter(jobs)
        while True:
            self.waiting.extend(itertools.islice(jobs, self.slots - len(self.running)))
            if not (self.waiting or self.running):
                return
            for job, delta in self.step():
                if job.error:
                    raise job.error
                yield job, delta

    def finish(self, jobs: Iterable[Generation]) -> Iterator[Generation]:
        """Runs the jobs, and yields each as it finishes, which is not in their order."""
        return (job for job, delta in self.run(jobs) if delta.finish_reason)

    def step(self) -> Iterator[Event]:
        """Fills the free slots, and makes the next few tokens of every running job."""
        self._release()
        self.waiting = collections.deque(job for job in self.waiting if not job.cancelled)
        while self.waiting and len(self.running) < self.slots:
            yield from self._admit()
        self._last_prefill = None
        if self.running:
            yield from self._decode()
        self._release()

    def abandon(self) -> list[Generation]:
        """Drops every job and the KV cache, after a step has failed, and returns those that were unfinished."""
        jobs = [job for job in (*self.running.values(), *self.waiting) if not job.is_over]
        self.running = {}
        self.waiting = collections.deque()
        self._batch = None
        return jobs

    def _release(self) -> None:
        self.running = {row: job for row, job in self.running.items() if not job.is_over}
        if not self.running:
            self._batch = None

    def _admit(self) -> Iterator[Event]:
        """Starts waiting jobs: one for each of the shards that have the fewest."""
        loads = [len(rows) for rows in self._rows_by_shard()]
        joining = [*itertools.islice(self.waiting, self.slots - len(self.running))]
        # The batch gets its shape for all who are about to join, and not once for each.
        everyone = [*self.running.values(), *joining]
        room = _RESERVED_ALONE if len(everyone) == 1 else _RESERVED_IN_A_BATCH
        length = _cache_length_for(everyone, room)
        rows_per_shard = self._rows_per_shard(max(*loads, math.ceil(len(everyone) / len(loads))))
        group = dict(zip((shard for shard, load in enumerate(loads) if load == min(loads)), joining, strict=False))
        try:
            prefilled = self._prefill(group, room)
        except Exception as error:  # Such as a prompt that does not fit in memory. The batch has not been touched.
            for job in group.values():
                job.error = error
                yield job, Delta()
        else:
            self._join(prefilled, group, rows_per_shard, length)
        for _ in group:
            self.waiting.popleft()

    def _join(self, prefilled: DecodeSession, group: dict[int, Generation], rows_per_shard: int, length: int) -> None:
        if not self.running and rows_per_shard == 1:
            self._batch = prefilled
            self.running = group
            self._last_prefill = None
            return
        batch = self._batch_of(rows_per_shard, length)
        row_of = {row // rows_per_shard: row for row in range(batch.batch) if row not in self.running}
        batch.copy_rows(prefilled, {row_of[shard]: shard for shard in group})
        self.running |= {row_of[shard]: job for shard, job in group.items()}

    def _prefill(self, group: dict[int, Generation], room: int) -> DecodeSession:
        """Returns a session with one row for each shard, which holds all but the last token of its job's prompt."""
        prompts = [group[shard].prompt if shard in group else _NO_PROMPT for shard in range(self._devices.batch_shards)]
        # Several replies to one prompt join one after another, and share its prefill.
        if self._last_prefill and all(map(operator.is_, prompts, self._last_prefill[0])):
            return self._last_prefill[1]
        session = next(iter(group.values())).session or DecodeSession(self._module, 1, self._devices)
        session.reserve(_cache_length_for(group.values(), room))
        session.prefill(prompts, [max(len(prompt.token_ids) - 1, 0) for prompt in prompts])
        self._last_prefill = prompts, session
        return session

    def _rows_per_shard(self, jobs: int) -> int:
        most = next_power_of_two(math.ceil(self.slots / self._devices.batch_shards))
        return 1 if jobs == 1 else next_power_of_two(jobs, min(_SMALL_BATCH, most))

    def _rows_by_shard(self) -> list[list[int]]:
        shards = self._devices.batch_shards
        size = self._batch.batch // shards if self._batch else 1
        return [[row for row in self.running if row // size == shard] for shard in range(shards)]

    def _batch_of(self, rows_per_shard: int, length: int) -> DecodeSession:
        """Moves the running jobs to a batch of this shape, unless it has that already."""
        old = self._batch
        rows = rows_per_shard * self._devices.batch_shards
        if old and (old.batch, old.capacity) == (rows, length):
            return old
        old_row_of = {
            shard * rows_per_shard + index: row
            for shard, old_rows in enumerate(self._rows_by_shard())
            for index, row in enumerate(old_rows)
        }
        new = DecodeSession(self._module, rows, self._devices)
        new.reserve(length)
        if old:
            new.copy_rows(old, old_row_of)
        self._batch = new
        self.running = {row: self.running[old_row] for row, old_row in old_row_of.items()}
        return new

    def _decode(self) -> Iterator[Event]:
        assert self._batch
        requests = {
            row: RowRequest(
                job.last_token,
                min(self._tokens_per_call, job.tokens_left),
                job.settings,
                job.number,
                len(job.prompt.token_ids),
            )
            for row, job in self.running.items()
        }
        started = time.perf_counter()
        found = self._batch.decode(requests, self._stop_ids)
        if self._streams:
            steps = max(map(len, found.values()))
            self._tokens_per_call = max(1, int(_SECONDS_PER_CALL * steps / (time.perf_counter() - started)))
        for row, job in self.running.items():
            for token in found[row]:
                if not job.is_over:
                    job.error = None if math.isfinite(token.logprob) else not_finite("logits")
                    yield job, Delta() if job.error else job.extend(token, self._stop_ids)


def _cache_length_for(jobs: Iterable[Generation], room: int) -> int:
    """Returns a length that holds each job's tokens so far, and up to `room` more."""
    lengths = (len(job.prompt.token_ids) + len(job.reply.token_ids) + min(job.tokens_left, room) for job in jobs)
    return cache_length(max(lengths))
