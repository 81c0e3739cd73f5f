"""Bin packing, by best fit decreasing, with a second limit on each bin's frames of media."""

import bisect
import collections
import itertools
from collections.abc import Iterator

import numpy as np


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
            del self._bins[room], self._rooms[bisect.bisect_left(self._rooms, room)]
        return number


def assign_bins(sizes: np.ndarray, frames: np.ndarray, length: int, capacity: np.ndarray) -> np.ndarray:
    """Returns each item's bin. `frames` is [items, groups], and `capacity` is how many of each group a bin holds."""
    bins = np.zeros(len(sizes), np.int64)
    new_bins = itertools.count()
    order = np.argsort(-sizes, kind="stable")
    has_media = frames.sum(axis=1)[order] > 0

    # Items with media go first, since they are the harder ones to place. The bins are kept by their free frames.
    by_free_frames: dict[tuple[int, ...], _OpenBins] = collections.defaultdict(_OpenBins)
    for item in order[has_media].tolist():
        size = int(sizes[item])
        wanted = frames[item].tolist()
        fitting = [
            (room, free)
            for free, each in by_free_frames.items()
            if all(map(int.__ge__, free, wanted)) and (room := each.tightest(size))
        ]
        room, free = min(fitting, default=(length, tuple(capacity.tolist())))
        bins[item] = number = by_free_frames[free].take(room) if fitting else next(new_bins)
        by_free_frames[tuple(map(int.__sub__, free, wanted))].add(number, room - size)

    open_bins = _OpenBins()
    numbers = []
    for number, room in itertools.chain.from_iterable(by_free_frames.values()):
        open_bins.add(number, room)
    for size in sizes[order[~has_media]].tolist():
        tightest = open_bins.tightest(size)
        numbers.append(open_bins.take(tightest) if tightest else next(new_bins))
        open_bins.add(numbers[-1], (tightest or length) - size)
    bins[order[~has_media]] = numbers
    return bins
