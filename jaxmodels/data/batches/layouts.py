"""Which pieces of which rows are in each sequence of a run, and how much room a batch of those needs."""

import abc
import bisect
import functools
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxmodels.data.batches.base import EpochOrder
from jaxmodels.data.batches.bins import Piece, bins_by_best_fit, bins_in_order, divide_up, pieces_of
from jaxmodels.data.batches.media_groups import MediaGroups, kind_of
from jaxmodels.data.batches.mixture import MixedOrder
from jaxmodels.data.batches.target_room import room_for, target_rooms
from jaxmodels.data.examples.shapes import MediaShapes
from jaxmodels.data.index import IndexedDataset


class Contents(NamedTuple):
    """What one sequence holds."""

    dataset: IndexedDataset
    pieces: list[Piece]
    groups: list[dict[str, str]]
    """For each piece, the group of the batch's media that each kind goes into."""


class Room(NamedTuple):
    """What each sequence of a batch is padded to."""

    media: MediaShapes
    targets: int


class Layout(Protocol):
    def contents(self, number: int) -> Contents: ...

    def room(self, numbers: Sequence[int | None]) -> Room:
        """Follows from the whole batch's numbers, so that all hosts agree without communicating."""


class Packing:
    """Pieces that have been put into sequences."""

    def __init__(self, pieces: np.ndarray, bins: np.ndarray, frames: np.ndarray, targets: np.ndarray) -> None:
        """Each argument has a row for each piece."""
        order = np.argsort(bins, kind="stable")
        self.pieces = pieces[order]
        self.bounds = np.cumsum([0, *np.bincount(bins)])
        """Where each sequence starts among the pieces, and where the last ends."""
        self.frames = np.add.reduceat(frames[order], self.bounds[:-1])
        """[sequences, groups], the count of frames."""
        self.target_counts = np.add.reduceat(targets[order], self.bounds[:-1])

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def tokens(self) -> int:
        _, _, sizes = self.pieces.T
        return int(sizes.sum())


class IndexedLayout(abc.ABC):
    """The `Layout` of rows that have been checked. Each sequence comes `repeats` times in a row."""

    first_epoch: Packing
    most_frames: np.ndarray
    """Of each group, in any sequence of any epoch."""

    def __init__(
        self, dataset: IndexedDataset, length: int, pack: bool, seed: int, limits: Mapping[str, int], repeats: int
    ) -> None:
        """`limits` bounds the frames in a sequence, by their kind."""
        self.repeats = repeats
        self._dataset = dataset
        self._length = length
        self._pack = pack
        self._limits = limits
        self._most_targets = dataset.most_targets
        pieces = pieces_of(dataset, length)
        rows, _, _ = pieces.T
        self.groups = MediaGroups(dataset.index.shapes, dataset.shape_ids[rows])
        self._arrange(pieces, seed)
        self._target_rooms = functools.cache(functools.partial(target_rooms, self.first_epoch.target_counts, length))

    @abc.abstractmethod
    def _arrange(self, pieces: np.ndarray, seed: int) -> None:
        """Sets `first_epoch` and `most_frames`."""

    @abc.abstractmethod
    def _find(self, number: int) -> tuple[Packing, int]:
        """Returns the packing that has this sequence of the series, and its place there."""

    @abc.abstractmethod
    def seen_after(self, count: int) -> np.ndarray:
        """See `BatchSource`."""

    @property
    def per_epoch(self) -> int:
        return len(self.first_epoch) * self.repeats

    @property
    def largest_room(self) -> Room:
        """Holds any sequence of the first epoch."""
        media = self.groups.shapes(self.most_frames, with_outliers=True)
        return Room(media, room_for(int(self.first_epoch.target_counts.max()), self._length))

    def contents(self, number: int) -> Contents:
        packing, sequence = self._find(number)
        start, stop = packing.bounds[sequence : sequence + 2]
        pieces = [Piece(*piece) for piece in packing.pieces[start:stop].tolist()]
        groups = [self.groups.groups_of(self._dataset.shape_ids[piece.row]) for piece in pieces]
        return Contents(self._dataset, pieces, groups)

    def room(self, numbers: Sequence[int | None]) -> Room:
        found = [self._find(number) for number in numbers if number is not None]
        has_outlier = any(packing.frames[sequence, self.groups.are_outliers].any() for packing, sequence in found)
        targets = max((packing.target_counts[sequence] for packing, sequence in found), default=0)
        # A later epoch of a mixture may have a sequence with more targets than any of the first.
        target_room = next((room for room in self._target_rooms(len(numbers)) if room >= targets), self._length)
        return Room(self.groups.shapes(self.most_frames, with_outliers=has_outlier), target_room)

    def _frames_of(self, pieces: np.ndarray) -> np.ndarray:
        rows, _, _ = pieces.T
        return self.groups.frames[self._dataset.shape_ids[rows]]

    def _packing(self, pieces: np.ndarray, bins: np.ndarray) -> Packing:
        rows, _, sizes = pieces.T
        return Packing(pieces, bins, self._frames_of(pieces), np.minimum(self._most_targets[rows], sizes))

    def _even_share(self, pieces: np.ndarray) -> np.ndarray:
        """Returns how many frames of each group a sequence holds, unless one row has more.

        An empty frame costs a tower as much as a full one, so a sequence has room for only an even share of them.
        """
        _, _, sizes = pieces.T
        fewest_sequences = divide_up(sizes.sum(), self._length)
        even_share = divide_up(self._frames_of(pieces).sum(axis=0), fewest_sequences)
        limits = [self._limits.get(kind_of(name), self._length) for name in self.groups.names]
        return np.minimum(even_share, limits).astype(int)


class ShuffledLayout(IndexedLayout):
    """The pieces are packed once, and each epoch shuffles the sequences."""

    def _arrange(self, pieces: np.ndarray, seed: int) -> None:
        pieces = np.random.default_rng(seed).permutation(pieces)
        _, _, sizes = pieces.T
        frames = self._frames_of(pieces)
        seen = self._are_seen(pieces)
        bins = np.arange(len(pieces))
        if self._pack:
            capacity = np.maximum(self._even_share(pieces), frames.max(axis=0))
            # What an earlier run has seen is packed apart, so that it can come last.
            bins[~seen] = bins_by_best_fit(sizes[~seen], frames[~seen], self._length, capacity)
            unseen_bins = bins[~seen].max(initial=-1) + 1
            bins[seen] = unseen_bins + bins_by_best_fit(sizes[seen], frames[seen], self._length, capacity)
        self.first_epoch = self._packing(pieces, bins)
        self.most_frames = self.first_epoch.frames.max(axis=0)
        first_pieces = self.first_epoch.pieces[self.first_epoch.bounds[:-1]]
        self._order = EpochOrder(self._are_seen(first_pieces), seed, self.repeats)

    def _find(self, number: int) -> tuple[Packing, int]:
        return self.first_epoch, self._order[number]

    def seen_after(self, count: int) -> np.ndarray:
        is_seen = np.repeat(self._order.seen_after(count), np.diff(self.first_epoch.bounds))
        rows, starts, _ = self.first_epoch.pieces[is_seen].T
        return self._dataset.keys(rows, starts)

    def _are_seen(self, pieces: np.ndarray) -> np.ndarray:
        rows, starts, _ = pieces.T
        return np.isin(self._dataset.keys(rows, starts), self._dataset.seen)


class MixedLayout(IndexedLayout):
    """Each epoch packs its rows in the order of their turns, since a tighter packing would sort them by length."""

    def _arrange(self, pieces: np.ndarray, seed: int) -> None:
        rows, _, _ = pieces.T
        self._pieces = pieces
        self._piece_counts = np.bincount(rows)
        self._usable = np.unique(rows)
        self._order = None if self._dataset.is_window else MixedOrder(self._dataset, self._usable, seed)
        self.most_frames = self._frames_of(pieces).max(axis=0)
        if self._pack:
            self.most_frames = np.maximum(self.most_frames, self._even_share(self._pieces_of_epoch(0)))
        self._packing_of = functools.lru_cache(3)(self._pack_epoch)
        self.first_epoch = self._packing_of(0)
        self._epoch_starts = [0, len(self.first_epoch)]
        self._lock = threading.Lock()

    def _find(self, number: int) -> tuple[Packing, int]:
        sequence = number // self.repeats
        starts = self._epoch_starts
        with self._lock:
            while sequence >= starts[-1]:
                starts.append(starts[-1] + len(self._packing_of(len(starts) - 1)))
            epoch = bisect.bisect_right(starts, sequence) - 1
            return self._packing_of(epoch), sequence - starts[epoch]

    def seen_after(self, count: int) -> np.ndarray:
        """The sources have no pass in common, so no row is ahead of the others."""
        return np.zeros(0, np.int64)

    def _pieces_of_epoch(self, epoch: int) -> np.ndarray:
        rows = self._order.rows_of_epoch(epoch) if self._order else self._usable
        counts = self._piece_counts[rows]
        first_pieces = (np.cumsum(self._piece_counts) - self._piece_counts)[rows]
        first_places = np.cumsum(counts) - counts
        return self._pieces[np.arange(counts.sum()) + np.repeat(first_pieces - first_places, counts)]

    def _pack_epoch(self, epoch: int) -> Packing:
        pieces = self._pieces_of_epoch(epoch)
        if not self._pack:
            return self._packing(pieces, np.arange(len(pieces)))
        _, _, sizes = pieces.T
        return self._packing(pieces, bins_in_order(sizes, self._frames_of(pieces), self._length, self.most_frames))
