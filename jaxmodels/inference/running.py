"""The generations that share a decoding step, and the shape of their KV cache.

Where the batch is sharded over devices, a generation stays on one shard, so that no KV cache has to travel.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxmodels.inference.compilation import next_power_of_two
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.paged_session import PagedSession
from jaxmodels.inference.session import DecodeSession, cache_length, page_count
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices

# The cache's whole size costs time in every step, and each new size is compiled. So a lone reply gets room to spare,
# and a batch grows its cache only when some reply gets there.
RESERVED_ALONE = 256
RESERVED_IN_A_BATCH = 32
# A step for this many rows costs little more than one for two, so the sizes between are not worth compiling.
_SMALL_BATCH = 8

Group = Mapping[int, Sequence[Generation]]
"""Generations that are prefilled together, by shard. Those of one shard have the same prompt."""


class _Shape(NamedTuple):
    rows: int
    capacity: int
    pool_size: int


class RunningBatch:
    def __init__(self, module: LanguageModel, devices: Devices, slots: int) -> None:
        self._module = module
        self._devices = devices
        self._slots = slots
        self._last_shape: _Shape | None = None
        self._most_rows_per_shard = next_power_of_two(math.ceil(slots / devices.batch_shards))
        self.generations: dict[int, Generation] = {}
        """The generations by their rows."""
        self.session: DecodeSession | None = None

    def by_shard(self) -> list[list[Generation]]:
        shards: list[list[Generation]] = [[] for _ in range(self._devices.batch_shards)]
        for row, generation in self.generations.items():
            assert self.session
            shards[self.session.shard_of(row)].append(generation)
        return shards

    def join(self, prefilled: DecodeSession, group: Group, expected: Sequence[Generation]) -> None:
        """Moves a prefilled group in. The batch takes its shape for the `expected` too, and not once for each."""
        shards = [[*running, *group.get(shard, ())] for shard, running in enumerate(self.by_shard())]
        shape = self._shape_for(shards, expected)
        if not self.generations and shape.rows == prefilled.batch:
            self.session = prefilled
            self.generations = {shard: generation for shard, (generation,) in group.items()}
            return
        session = self._reshaped(shape)
        joining: dict[int, Generation] = {}
        for shard, generations in group.items():
            rows = (row for row in range(shape.rows) if session.shard_of(row) == shard)
            free_rows = (row for row in rows if row not in self.generations)
            joining |= zip(free_rows, generations, strict=False)
        session.copy_rows(prefilled.snapshot(), {row: session.shard_of(row) for row in joining})
        self.generations = self.generations | joining

    def with_room(self) -> DecodeSession:
        """Returns the session, in which each row has room for another token."""
        assert self.session
        if isinstance(self.session, PagedSession) and not self.session.has_room(self.generations):
            return self._reshaped(self._shape_for(self.by_shard()))
        return self.session

    def remove(self, row: int) -> None:
        assert self.session
        self.generations = {other: generation for other, generation in self.generations.items() if other != row}
        if not self.generations:
            self.session = None
        elif isinstance(self.session, PagedSession):
            self.session.history[row] = []

    def copy_of(self, row: int) -> DecodeSession:
        """Returns a session with one row for each shard, of which this row's shard has a copy of it."""
        assert self.session
        copy = DecodeSession(self._module, 1, self._devices)
        copy.copy_rows(self.session.snapshot(), {self.session.shard_of(row): row})
        return copy

    def _shape_for(self, shards: Sequence[Sequence[Generation]], expected: Sequence[Generation] = ()) -> _Shape:
        everyone = [*(generation for shard in shards for generation in shard), *expected]
        load = max(*map(len, shards), math.ceil(len(everyone) / len(shards)))
        capacity = cache_length(max(lengths_with_room(everyone, RESERVED_IN_A_BATCH)))
        if load == 1:
            return _Shape(len(shards), capacity, len(shards) * page_count(capacity))

        def pages_for(generations: Iterable[Generation]) -> int:
            return sum(map(page_count, lengths_with_room(generations, RESERVED_IN_A_BATCH)))

        rows = next_power_of_two(load, min(_SMALL_BATCH, self._most_rows_per_shard))
        pages = max(*map(pages_for, shards), math.ceil(pages_for(everyone) / len(shards)), page_count(capacity))
        shape = _Shape(len(shards) * rows, capacity, len(shards) * next_power_of_two(pages, rows))
        # Slots stay free only for a while, such as at a job's end, which is not worth compiling a smaller step for.
        doubled = shape._replace(pool_size=2 * shape.pool_size)
        return doubled if len(everyone) < self._slots and doubled == self._last_shape else shape

    def _reshaped(self, shape: _Shape) -> DecodeSession:
        """Moves the running generations to a session of this shape, unless theirs has it already."""
        old = self.session
        if old and (old.batch, old.capacity, old.pool_size) == shape:
            return old
        shards = self._devices.batch_shards
        if shape.rows == shards:
            new = DecodeSession(self._module, shape.rows, self._devices)
            new.reserve(shape.capacity)
        else:
            new = PagedSession(self._module, shape.rows, self._devices, shape.capacity, shape.pool_size // shards)
            new.allocate()
        row_of = {generation: row for row, generation in self.generations.items()}
        generations = {
            shard * shape.rows // shards + index: generation
            for shard, running in enumerate(self.by_shard())
            for index, generation in enumerate(running)
        }
        if old:
            new.copy_rows(old.snapshot(), {row: row_of[generation] for row, generation in generations.items()})
        self.session = new
        self._last_shape = shape
        self.generations = generations
        return new


def lengths_with_room(generations: Iterable[Generation], room: int) -> list[int]:
    """Returns each generation's tokens so far, and up to `room` more."""
    return [generation.length + min(generation.tokens_left, room) for generation in generations]
