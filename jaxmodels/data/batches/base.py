"""What the training loop needs from a series of batches."""

import functools
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from jaxmodels.data.index import IndexedDataset


class BatchSource(Protocol):
    """An endless series of numbered rows, shuffled in each epoch. It keeps no position, so resuming needs none."""

    dataset: IndexedDataset
    unit: str
    """What a batch's `size` counts, for the logged speed."""

    @property
    def per_epoch(self) -> int: ...

    @property
    def idle_parts(self) -> Collection[str]:
        """The parts of the model for which the data has no input."""

    def seen_after(self, count: int) -> np.ndarray:
        """Returns the keys of the pieces that have come more often than the others in the series' first `count`."""

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> Any:
        """Collates the rows with these numbers into a named tuple of arrays. None gives a row of padding.

        A host that needs only some of them gives their indexes as `local`. The shapes are those of the whole batch.
        """


class EpochOrder:
    """Maps each number of an endless series to one of some items, which are shuffled anew in each epoch.

    `seen` tells for each item whether an earlier run has just trained on it. Those come last in the first epoch.
    """

    def __init__(self, seen: np.ndarray, seed: int, repeats: int = 1) -> None:
        self._seen = seen
        self._seed = seed
        self.repeats = repeats
        self._order = functools.lru_cache(2)(self._shuffled)

    def __getitem__(self, number: int) -> int:
        epoch, index = divmod(number // self.repeats, len(self._seen))
        return int(self._order(epoch)[index])

    def seen_after(self, count: int) -> np.ndarray:
        """Tells for each item whether it has come more often than some other, in this run and the earlier one."""
        epoch, offset = divmod(count // self.repeats, len(self._seen))
        visits = self._seen.astype(int)
        visits[self._order(epoch)[:offset]] += 1
        return visits > visits.min()

    def _shuffled(self, epoch: int) -> np.ndarray:
        order = np.random.default_rng([self._seed, epoch]).permutation(len(self._seen))
        return order if epoch else order[np.argsort(self._seen[order], kind="stable")]


def local_numbers(numbers: Sequence[int | None], local: Sequence[int] | None) -> Sequence[int | None]:
    return numbers if local is None else [numbers[index] for index in local]
