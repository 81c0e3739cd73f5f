"""Packs examples into sequences of one length. A batch follows from the seed and the step alone."""

import bisect
import collections
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.batches.base import EpochOrder, local_numbers
from jaxmodels.data.batches.media_groups import MediaGroups, kind_of
from jaxmodels.data.batches.target_room import target_rooms
from jaxmodels.data.batches.token_batch import Span, TokenBatch, collate
from jaxmodels.data.examples.shapes import MediaShapes
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.index import IndexedDataset
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import TOWER_OF, TOWERS


class Piece(NamedTuple):
    """The numbers that stand for a `Span` until its row is tokenised."""

    row: int
    start: int
    inputs: int


class PackedSequences:
    """The `BatchSource` for tokens. The pieces are packed once, and each epoch shuffles the sequences."""

    unit = "tokens"

    def __init__(
        self,
        dataset: IndexedDataset,
        length: int,
        pack: bool,
        seed: int,
        bos_id: int | None = None,
        most_frames: Mapping[str, int] | None = None,
        repeats: int = 1,
    ) -> None:
        """`bos_id` starts the later pieces of a long text. `most_frames` limits a sequence's media, by their kind.

        Each sequence comes `repeats` times in a row.
        """
        self.dataset = dataset
        self.length = length
        self._bos_id = bos_id
        pieces = np.random.default_rng(seed).permutation(pieces_of(dataset, length))
        rows, starts, sizes = pieces.T
        shape_ids = dataset.shape_ids[rows]
        self._groups = MediaGroups(dataset.index.shapes, shape_ids)
        frames = self._groups.frames[shape_ids]
        seen = np.isin(dataset.keys(rows, starts), dataset.seen)
        bins = np.arange(len(pieces))
        if pack:
            capacity = self._frame_capacity(sizes, frames, most_frames or {})
            # What an earlier run has seen is packed apart, so that it can come last.
            bins[~seen] = _assign_bins(sizes[~seen], frames[~seen], length, capacity)
            unseen_bins = bins[~seen].max(initial=-1) + 1
            bins[seen] = unseen_bins + _assign_bins(sizes[seen], frames[seen], length, capacity)

        order = np.argsort(bins, kind="stable")
        self._pieces = pieces[order]
        self._bounds = np.cumsum([0, *np.bincount(bins)])
        """Where each sequence starts among the pieces, and where the last ends."""
        first_pieces = self._bounds[:-1]
        self._frames = np.add.reduceat(frames[order], first_pieces)
        """[sequences, groups], the count of frames."""
        targets = np.minimum(dataset.most_targets[rows], sizes)
        self._target_counts = np.add.reduceat(targets[order], first_pieces)
        self._target_rooms = functools.cache(functools.partial(target_rooms, self._target_counts, length))
        self._order = EpochOrder(seen[order][first_pieces], seed, repeats)

    def _frame_capacity(self, sizes: np.ndarray, frames: np.ndarray, most_frames: Mapping[str, int]) -> np.ndarray:
        """Returns how many frames of each group a sequence holds.

        An empty frame costs a tower as much as a full one, so a sequence has room for only an even share of them.
        """
        fewest_sequences = _divide_up(sizes.sum(), self.length)
        even_share = _divide_up(frames.sum(axis=0), fewest_sequences)
        limits = [most_frames.get(kind_of(name), self.length) for name in self._groups.names]
        return np.maximum(np.minimum(even_share, limits), frames.max(axis=0)).astype(int)

    def __str__(self) -> str:
        _, _, sizes = self._pieces.T
        real = sizes.sum() / (self.per_epoch * self.length)
        media = zip(self._groups.names, self._frames.max(axis=0), strict=True)
        frames = "".join(f", {name}: up to {count} in each" for name, count in media)
        return f"{self.per_epoch} sequences of {self.length} tokens, of which {real:.0%} are real{frames}"

    @property
    def idle_parts(self) -> set[str]:
        return set(TOWERS) - {TOWER_OF[kind_of(name)] for name in self._groups.names}

    @property
    def per_epoch(self) -> int:
        return len(self._frames) * self._order.repeats

    def __getitem__(self, number: int) -> list[Piece]:
        sequence = self._order[number]
        pieces = self._pieces[self._bounds[sequence] : self._bounds[sequence + 1]]
        return [Piece(*piece) for piece in pieces.tolist()]

    def seen_after(self, count: int) -> np.ndarray:
        is_seen = np.repeat(self._order.seen_after(count), np.diff(self._bounds))
        rows, starts, _ = self._pieces[is_seen].T
        return self.dataset.keys(rows, starts)

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> TokenBatch:
        sequences = [[] if number is None else self[number] for number in local_numbers(numbers, local)]
        examples = self.dataset.examples([piece.row for pieces in sequences for piece in pieces])
        spans = [
            [Span(examples[row], start, inputs, self._groups_of(row)) for row, start, inputs in pieces]
            for pieces in sequences
        ]
        batch = collate(spans, self.length, self._media_shapes(numbers), self._bos_id)
        return batch.with_target_places(self._target_room(numbers))

    def examples_of(self, numbers: Sequence[int | None]) -> list[Any]:
        """Returns the one example of each sequence, where they are not packed, or None for padding."""
        rows = [None if number is None else self[number][0].row for number in numbers]
        examples = self.dataset.examples([row for row in rows if row is not None])
        return [None if row is None else examples[row] for row in rows]

    def one_to_a_row(
        self, numbers: Sequence[int | None], local: Sequence[int] | None, examples: Sequence[TokenExample | None]
    ) -> TokenBatch:
        """Makes the batch that `batch` would, of other tokens: an example for each local row, with its media."""
        spans = [
            [Span.whole(example, self._groups_of(self[number][0].row))] if example and number is not None else []
            for number, example in zip(local_numbers(numbers, local), examples, strict=True)
        ]
        batch = collate(spans, self.length, self._media_shapes(numbers))
        return batch.with_target_places(self._target_room(numbers))

    def _groups_of(self, row: int) -> dict[str, str]:
        return self._groups.groups_of(self.dataset.shape_ids[row])

    def _sequences_of(self, numbers: Sequence[int | None]) -> list[int]:
        return [self._order[number] for number in numbers if number is not None]

    def _target_room(self, numbers: Sequence[int | None]) -> int:
        """Follows from the index and the whole batch's numbers, so that all hosts agree without communicating."""
        counts = self._target_counts[self._sequences_of(numbers)]
        return next(room for room in self._target_rooms(len(numbers)) if room >= counts.max(initial=0))

    def _media_shapes(self, numbers: Sequence[int | None]) -> MediaShapes:
        frames = self._frames[self._sequences_of(numbers)]
        has_outlier = bool(frames[:, self._groups.are_outliers].any())
        return self._groups.shapes(self._frames.max(axis=0), with_outliers=has_outlier)


def pieces_of(dataset: IndexedDataset, length: int) -> np.ndarray:
    """Returns an array of `Piece`s. Long text is split, and a long conversation is left out."""
    inputs = np.maximum(dataset.lengths - 1, 0)
    counts = np.where(dataset.has_text, _divide_up(inputs, length), np.where(inputs <= length, 1, 0))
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


def _divide_up(counts: np.ndarray, divisor: np.ndarray | int) -> np.ndarray:
    return -(-counts // divisor)


def _assign_bins(sizes: np.ndarray, frames: np.ndarray, length: int, capacity: np.ndarray) -> np.ndarray:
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
