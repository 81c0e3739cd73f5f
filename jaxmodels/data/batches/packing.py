"""Packs examples into sequences of one length. A batch follows from the seed and the step alone."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from jaxmodels.data.batches.base import local_numbers
from jaxmodels.data.batches.bins import Piece
from jaxmodels.data.batches.layouts import IndexedLayout, Layout, MixedLayout, ShuffledLayout
from jaxmodels.data.batches.media_groups import kind_of
from jaxmodels.data.batches.token_batch import Span, TokenBatch, collate
from jaxmodels.data.examples.tokens import TokenExample
from jaxmodels.data.index import IndexedDataset
from jaxmodels.inputs.media import TOWER_OF, TOWERS


class PackedSequences:
    """The `BatchSource` for tokens. Its layout says what is in each sequence, and this makes the arrays."""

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
        kind = MixedLayout if dataset.mix else ShuffledLayout
        self.own_layout: IndexedLayout = kind(dataset, length, pack, seed, most_frames or {}, repeats)
        self._layout: Layout = self.own_layout

    def following(self, layout: Layout) -> Self:
        """Returns a source of the same kind whose sequences are another layout's, such as a stream's."""
        source = copy.copy(self)
        source._layout = layout
        return source

    def __str__(self) -> str:
        layout = self.own_layout
        real = layout.first_epoch.tokens / (self.per_epoch * self.length)
        media = zip(layout.groups.names, layout.most_frames, strict=True)
        frames = "".join(f", {name}: up to {count} in each" for name, count in media)
        return f"{self.per_epoch} sequences of {self.length} tokens, of which {real:.0%} are real{frames}"

    @property
    def idle_parts(self) -> set[str]:
        return set(TOWERS) - {TOWER_OF[kind_of(name)] for name in self.own_layout.groups.names}

    @property
    def per_epoch(self) -> int:
        return self.own_layout.per_epoch

    def __getitem__(self, number: int) -> list[Piece]:
        return self._layout.contents(number).pieces

    def seen_after(self, count: int) -> np.ndarray:
        return self.own_layout.seen_after(count)

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> TokenBatch:
        room = self._layout.room(numbers)
        spans = self._spans(local_numbers(numbers, local))
        return collate(spans, self.length, room.media, self._bos_id).with_target_places(room.targets)

    def examples_of(self, numbers: Sequence[int | None]) -> list[Any]:
        """Returns the one example of each sequence, where they are not packed, or None for padding."""
        return [spans[0].example if spans else None for spans in self._spans(numbers)]

    def one_to_a_row(
        self, numbers: Sequence[int | None], local: Sequence[int] | None, examples: Sequence[TokenExample | None]
    ) -> TokenBatch:
        """Makes the batch that `batch` would, of other tokens: an example for each local row, with its media."""
        room = self._layout.room(numbers)
        spans = [
            [Span.whole(example, self._layout.contents(number).groups[0])] if example and number is not None else []
            for number, example in zip(local_numbers(numbers, local), examples, strict=True)
        ]
        return collate(spans, self.length, room.media).with_target_places(room.targets)

    def _spans(self, numbers: Sequence[int | None]) -> list[list[Span]]:
        sequences = {number: self._layout.contents(number) for number in numbers if number is not None}
        spans: dict[int | None, list[Span]] = {None: []}
        # A stream's batch may hold the end of one window and the start of the next.
        for dataset, of_dataset in itertools.groupby(sequences, lambda number: sequences[number].dataset):
            wanted = list(of_dataset)
            examples = dataset.examples([piece.row for number in wanted for piece in sequences[number].pieces])
            for number in wanted:
                pieces = zip(sequences[number].pieces, sequences[number].groups, strict=True)
                spans[number] = [Span(examples[row], start, inputs, groups) for (row, start, inputs), groups in pieces]
        return [spans[number] for number in numbers]
