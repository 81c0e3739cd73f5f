"""Packs examples into sequences of one length. A batch follows from the seed and the step alone."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.batches.base import EpochOrder, local_numbers
from jaxmodels.data.batches.bins import assign_bins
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
        shape_ids = dataset.shape_ids[pieces[:, 0]]
        sizes = pieces[:, 2]
        self._groups = MediaGroups(dataset.index.shapes, shape_ids)
        frames = self._groups.frames[shape_ids]
        # An empty frame costs a tower as much as a full one, so a sequence has room for only an even share of them.
        even_share = -(-frames.sum(axis=0) // -(-sizes.sum() // length))
        limits = [(most_frames or {}).get(kind_of(name), length) for name in self._groups.names]
        capacity = np.maximum(np.minimum(even_share, limits), frames.max(axis=0)).astype(int)
        seen = np.isin(dataset.keys(pieces[:, 0], pieces[:, 1]), dataset.seen)
        bins = np.arange(len(pieces))
        if pack:  # What an earlier run has seen is packed apart, so that it can come last.
            bins[~seen] = assign_bins(sizes[~seen], frames[~seen], length, capacity)
            bins[seen] = assign_bins(sizes[seen], frames[seen], length, capacity) + bins[~seen].max(initial=-1) + 1
        order = np.argsort(bins, kind="stable")
        self._pieces = pieces[order]
        self._bounds = np.cumsum([0, *np.bincount(bins)])
        self._frames = np.add.reduceat(frames[order], self._bounds[:-1])
        targets = np.minimum(dataset.most_targets[pieces[:, 0]], sizes)
        self._target_counts = np.add.reduceat(targets[order], self._bounds[:-1])
        self._target_rooms = functools.cache(functools.partial(target_rooms, self._target_counts, length))
        self._order = EpochOrder(seen[order][self._bounds[:-1]], seed, repeats)

    def __str__(self) -> str:
        real = self._pieces[:, 2].sum() / (self.per_epoch * self.length)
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
        start, end = self._bounds[self._order[number] :][:2]
        return [Piece(*piece) for piece in self._pieces[start:end].tolist()]

    def seen_after(self, count: int) -> np.ndarray:
        pieces = self._pieces[np.repeat(self._order.seen_after(count), np.diff(self._bounds))]
        return self.dataset.keys(pieces[:, 0], pieces[:, 1])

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
        return collate(spans, self.length, self._media_shapes(numbers)).with_target_places(self._target_room(numbers))

    def _groups_of(self, row: int) -> dict[str, str]:
        return self._groups.groups_of(self.dataset.shape_ids[row])

    def _target_room(self, numbers: Sequence[int | None]) -> int:
        """Follows from the index and the whole batch's numbers, so that all hosts agree without communicating."""
        counts = self._target_counts[[self._order[number] for number in numbers if number is not None]]
        return next(room for room in self._target_rooms(len(numbers)) if room >= counts.max(initial=0))

    def _media_shapes(self, numbers: Sequence[int | None]) -> MediaShapes:
        frames = self._frames[[self._order[number] for number in numbers if number is not None]]
        has_outlier = bool(frames[:, self._groups.are_outliers].any())
        return self._groups.shapes(self._frames.max(axis=0), with_outliers=has_outlier)


def pieces_of(dataset: IndexedDataset, length: int) -> np.ndarray:
    """Returns an array of `Piece`s. Long text is split, and a long conversation is left out."""
    inputs = np.maximum(dataset.lengths - 1, 0)
    counts = np.where(dataset.has_text, -(-inputs // length), inputs <= length)
    if not counts.any():
        raise InputError(
            f"{dataset.source} has no row to learn from within {length} tokens; its longest has "
            f"{dataset.lengths.max()}. Raise --sequence-length, or give rows of at least two tokens."
        )
    rows = np.repeat(np.arange(len(inputs)), counts)
    starts = (np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)) * length
    return np.stack([rows, starts, np.minimum(inputs[rows] - starts, length)], axis=1)
