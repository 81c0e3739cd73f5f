"""Cuts rows into pieces, and puts the pieces into bins, each of which becomes a sequence."""

import bisect
import collections
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError


class Piece(NamedTuple):
    """The numbers that stand for a `Span` until its row is tokenised."""

    row: int
    start: int
    inputs: int


def pieces_of(dataset: IndexedDataset, length: int) -> np.ndarray:
    """Returns an array of `Piece`s. Long text is split, and a long conversation is left out."""
    inputs = np.maximum(dataset.lengths - 1, 0)
    counts = np.where(dataset.has_text, divide_up(inputs, length), np.where(inputs <= length, 1, 0))
    if not counts.any():
        raise InputError(
            f"{dataset.source} has no row to learn from within {length} tokens; its longest has "
            f"{dataset.lengths.max()}. Raise --sequence-length, or give rows of at least two tokens."
        )
    rows = np.repeat(np.arange(len(inputs)), counts)
    first_piece_of_row = np.cumsum(counts) - counts
    starts = (np.arange(len(rows)) - first_piece_of_row[rows]) * length
    sizes = np.minimum(inputs[rows] - starts, length)
    return np.stack([rows, starts, sizes], axis=1)


def divide_up(counts: np.ndarray, divisor: np.ndarray | int) -> np.ndarray:
    return -(-counts // divisor)


def bins_by_best_fit(sizes: np.ndarray, frames: np.ndarray, length: int, capacity: np.ndarray) -> np.ndarray:
    """Returns each item's bin, by best fit decreasing, with a second limit on a bin's frames of media.

    `frames` is [items, groups], and `capacity` is how many of each group a bin holds.
    """
    bins = np.zeros(len(sizes), np.int64)
    new_bins = itertools.count()
    order = np.argsort(-sizes, kind="stable")
    has_media = frames.sum(axis=1)[order] > 0

    # Items with media go first, since they are the harder ones to place. The bins are kept by their free frames.
    by_free_frames: dict[tuple[int, ...], _OpenBins] = collections.defaultdict(_OpenBins)
    for item in order[has_media].tolist():
        size = int(sizes[item])
        needed = frames[item].tolist()
        fitting = [
            (room, free)
            for free, candidates in by_free_frames.items()
            if all(map(operator.ge, free, needed)) and (room := candidates.tightest(size))
        ]
        if fitting:
            room, free = min(fitting)
            number = by_free_frames[free].take(room)
        else:
            room = length
            free = tuple(capacity.tolist())
            number = next(new_bins)
        bins[item] = number
        still_free = tuple(map(operator.sub, free, needed))
        by_free_frames[still_free].add(number, room - size)

    open_bins = _OpenBins()
    for number, room in itertools.chain.from_iterable(by_free_frames.values()):
        open_bins.add(number, room)
    text_items = order[~has_media]
    text_bins = []
    for size in sizes[text_items].tolist():
        if tightest := open_bins.tightest(size):
            room = tightest
            number = open_bins.take(room)
        else:
            room = length
            number = next(new_bins)
        text_bins.append(number)
        open_bins.add(number, room - size)
    bins[text_items] = text_bins
    return bins


def bins_in_order(sizes: np.ndarray, frames: np.ndarray, length: int, capacity: np.ndarray) -> np.ndarray:
    """Returns each item's bin, where an item that does not fit into the last bin starts the next."""
    bins = []
    number = -1
    room = 0
    limits = capacity.tolist()
    free = limits
    for size, needed in zip(sizes.tolist(), frames.tolist(), strict=True):
        if size > room or any(map(operator.gt, needed, free)):
            number += 1
            room = length
            free = limits
        bins.append(number)
        room -= size
        free = list(map(operator.sub, free, needed))
    return np.array(bins, np.int64)


class _OpenBins:
    """Bins by the room that they have left. There are few different amounts of it, however many bins there are."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._bins: dict[int, list[int]] = {}

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((number, room) for room, numbers in self._bins.items() for number in numbers)

    def add(self, number: int, room: int) -> None:
        if room not in self._bins:
            bisect.insort(self._rooms, room)
        self._bins.setdefault(room, []).append(number)

    def tightest(self, size: int) -> int | None:
        """Returns the least room that holds this size."""
        index = bisect.bisect_left(self._rooms, size)
        return self._rooms[index] if index < len(self._rooms) else None

    def take(self, room: int) -> int:
        number = self._bins[room].pop()
        if not self._bins[room]:
            del self._bins[room]
            del self._rooms[bisect.bisect_left(self._rooms, room)]
        return number
