"""The order of a mixture's rows, in which the sources take turns by their weights."""

import functools
from collections.abc import Sequence

import numpy as np

from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError

# Keeps these random numbers apart from those of an epoch's order and of augmentation.
_STREAM_ID = 2


def turns(weights: Sequence[float], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source that gives each of these rows of the mixture, and how many it has given before.

    The heaviest source takes a row whenever its rounded share of the rows so far goes up. The next does the same with
    the rows that are left, and so on. No turn depends on an earlier one, and the rounding errors never add up.
    """
    sources = np.full(len(numbers), -1)
    given_before = np.zeros(len(numbers), np.int64)
    heaviest_first = sorted(range(len(weights)), key=lambda source: -weights[source])
    for rank, source in enumerate(heaviest_first):
        share = weights[source] / sum(weights[other] for other in heaviest_first[rank:])
        before = np.floor(numbers * share + 0.5).astype(np.int64)
        after = np.floor((numbers + 1) * share + 0.5).astype(np.int64)
        is_its_turn = (sources < 0) & (after > before)
        sources[is_its_turn] = source
        given_before[is_its_turn] = before[is_its_turn]
        numbers = numbers - before
    return sources, given_before


class MixedOrder:
    """An endless series of a data set's `usable` rows. Each source is shuffled anew whenever it has given them all.

    An epoch of the mixture has as many rows as the sources have together.
    """

    def __init__(self, dataset: IndexedDataset, usable: np.ndarray, seed: int) -> None:
        self._weights = dataset.mix
        self._seed = seed
        self._per_epoch = len(usable)
        origin_ids = dataset.origin_ids[usable]
        self._rows_by_source = [usable[origin_ids == source] for source in range(len(dataset.mix))]
        for origin, rows in zip(dataset.rows.origins, self._rows_by_source, strict=True):
            if not len(rows):
                raise InputError(
                    f"{origin.name} has no row to learn from, and --mix needs some. Mend its rows, raise "
                    "--sequence-length, or leave it out."
                )
        self.rows_of_epoch = functools.lru_cache(2)(self._rows_of_epoch)

    def __getitem__(self, number: int) -> int:
        epoch, index = divmod(number, self._per_epoch)
        return int(self.rows_of_epoch(epoch)[index])

    def _rows_of_epoch(self, epoch: int) -> np.ndarray:
        sources, given_before = turns(self._weights, np.arange(self._per_epoch) + epoch * self._per_epoch)
        rows = np.zeros(self._per_epoch, np.int64)
        for source in np.unique(sources).tolist():
            size = len(self._rows_by_source[source])
            places = given_before[sources == source]
            passes = range(places[0] // size, places[-1] // size + 1)
            shuffled = np.concatenate([self._shuffled(source, number) for number in passes])
            rows[sources == source] = shuffled[places - passes[0] * size]
        return rows

    def _shuffled(self, source: int, pass_number: int) -> np.ndarray:
        rng = np.random.default_rng([self._seed, pass_number, _STREAM_ID, source])
        return rng.permutation(self._rows_by_source[source])
