"""A decoding batch whose KV cache takes memory by each row's own length."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxmodels.inference import cache_passes
from jaxmodels.inference.passes import DecodeInputs
from jaxmodels.inference.session import MAX_STEPS, DecodeSession, RowRequest, page_count
from jaxmodels.layers.attention.cache import PAGE_SIZE
from jaxmodels.layers.backend import PageTable
from jaxmodels.models.common.language_model import LanguageModel
from jaxmodels.parallel.sharding import Devices

# The table has room for a row of this many times the average length, so that its width seldom makes a new program.
_LONGEST_TO_AVERAGE = 8


class PagedSession(DecodeSession):
    """After `allocate`, its rows are copied in, and not prefilled. It cannot grow, so ask `has_room` before each step.

    Each shard has a pool of its own, and no row may outgrow `capacity`.
    """

    def __init__(self, module: LanguageModel, rows: int, devices: Devices, capacity: int, pages_per_shard: int) -> None:
        super().__init__(module, rows, devices)
        self.capacity = capacity
        self._pages_per_shard = pages_per_shard
        self._rows_per_shard = self.batch // devices.batch_shards
        roomy_width = min(_LONGEST_TO_AVERAGE * pages_per_shard // self._rows_per_shard, pages_per_shard)
        self._row_pages = np.full((self.batch, max(page_count(capacity), roomy_width)), -1, np.int32)
        self._steps = 0

    @property
    def pool_size(self) -> int:
        return self._pages_per_shard * self.devices.batch_shards

    @property
    def _pages(self) -> np.ndarray:
        return self._row_pages

    def allocate(self) -> None:
        self._run(cache_passes.empty_pools, self._table(), None, self.capacity)

    def has_room(self, rows: Collection[int], steps: int = 1) -> bool:
        """Tells whether these rows can each take so many more tokens."""
        lengths = self._lengths_after(rows, steps)
        pages_by_shard = np.reshape([page_count(length) for length in lengths], (-1, self._rows_per_shard)).sum(axis=1)
        return max(lengths) <= self.capacity and pages_by_shard.max() <= self._pages_per_shard

    def decode_inputs(self, requests: Mapping[int, RowRequest]) -> DecodeInputs:
        return super().decode_inputs(requests)._replace(page_table=self._table())

    def _make_room(self, rows: Collection[int]) -> None:
        # All rows get room for the same number of steps, so the pool runs out at the same token whatever their counts.
        self._steps = next(steps for steps in range(MAX_STEPS, 0, -1) if self.has_room(rows, steps))
        self._allot(self._lengths_after(rows, self._steps))

    def _make_room_for_history(self) -> None:
        self._allot(self._lengths_after((), 0))

    def _room(self, row: int) -> int:
        return self._steps

    def _lengths_after(self, rows: Collection[int], steps: int) -> list[int]:
        return [len(tokens) + (steps if row in rows else 0) for row, tokens in enumerate(self.history)]

    def _allot(self, lengths: Sequence[int]) -> None:
        """Gives each row the pages for this length, and takes back any others."""
        counts = np.array([page_count(length) for length in lengths])
        is_needed = np.arange(self._row_pages.shape[1]) < counts[:, None]
        self._row_pages[~is_needed] = -1
        for shard in range(self.devices.batch_shards):
            rows = slice(shard * self._rows_per_shard, (shard + 1) * self._rows_per_shard)
            pages = self._row_pages[rows]
            pool = shard * self._pages_per_shard + np.arange(self._pages_per_shard)
            is_missing = is_needed[rows] & (pages < 0)
            pages[is_missing] = np.setdiff1d(pool, pages)[: is_missing.sum()]

    def _table(self) -> PageTable:
        rows, columns = np.nonzero(self._row_pages >= 0)
        pages = self._row_pages[rows, columns]
        owners, starts = np.zeros((2, self.pool_size), np.int32)
        owners[pages] = rows
        starts[pages] = columns * PAGE_SIZE
        return PageTable(self._row_pages.copy(), owners, starts)
