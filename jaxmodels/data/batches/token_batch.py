"""A batch of token sequences with their media, and how examples are laid into one."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmodels.data.batches.media_groups import kind_of
from jaxmodels.data.examples.shapes import MediaShapes
from jaxmodels.data.examples.tokens import TokenExample

LENGTH_MULTIPLE = 128
"""What a row that is longer than this is padded to a multiple of."""


class TokenBatch(NamedTuple):
    """A batch of sequences. Each row holds up to M frames of each group of media.

    The arrays are NumPy's on the host, and JAX's inside the step.
    """

    tokens: Any  # [B, T]
    positions: Any  # [B, T], -1 on padding
    targets: Any  # [B, T], the next token, or -1 where it is not scored
    media: dict[str, tuple[Any, ...]]  # the towers' arguments for each group of media, [B, M, ...]
    soft_token_indices: dict[str, Any]  # [B, T, 2], the frame and the soft token that fill a position, or -1
    rope_offsets: Any = None  # [B, T, 3], if there are media
    target_places: Any = None  # [B, S], the places of each row's targets and then of other tokens, if S is known

    @property
    def size(self) -> Any:
        """The count of real tokens."""
        return (self.positions >= 0).sum()

    @property
    def mask(self) -> Any:
        """True at each position whose next token is a target."""
        return self.targets >= 0

    @property
    def media_kinds(self) -> dict[str, str]:
        """The kind of each group of media."""
        return {group: kind_of(group) for group in self.media}

    def with_target_places(self, room: int) -> Self:
        """Lists `room` places of each row, which cover its targets. The model's last layers compute only those."""
        assert self.mask.sum(axis=-1).max(initial=0) <= room
        places = np.argsort(~self.mask, axis=-1, kind="stable")[..., :room]
        return self._replace(target_places=places.astype(np.int32))


class Span(NamedTuple):
    """Some of an example's tokens. It has `inputs` + 1 of them, since the last is only a target."""

    example: TokenExample
    start: int
    inputs: int
    groups: Mapping[str, str]
    """The group of the batch's media that each kind goes into."""

    @classmethod
    def whole(cls, example: TokenExample, groups: Mapping[str, str]) -> Self:
        return cls(example, 0, example.length - 1, groups)


def padded_length(inputs: int) -> int:
    """Rounds a length up to a multiple that the attention kernels take."""
    multiple = LENGTH_MULTIPLE if inputs > LENGTH_MULTIPLE else 16
    return max(math.ceil(inputs / multiple), 1) * multiple


def empty_batch(rows: int, length: int, media: MediaShapes) -> TokenBatch:
    def filled(value: int, *trailing_shape: int) -> np.ndarray:
        return np.full((rows, length, *trailing_shape), value, np.int32)

    def zeros(group: str) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros((rows, *shape), dtype) for shape, dtype in media[group])

    return TokenBatch(
        tokens=filled(0),
        positions=filled(-1),
        targets=filled(-1),
        media={group: zeros(group) for group in media},
        soft_token_indices={group: filled(-1, 2) for group in media},
        rope_offsets=filled(0, 3) if media else None,
    )


def collate(
    sequences: Sequence[Sequence[Span]], length: int, media: MediaShapes, bos_id: int | None = None
) -> TokenBatch:
    """Lays each sequence's spans one after another. `bos_id` starts a span that is not its example's first."""
    batch = empty_batch(len(sequences), length, media)
    for row, spans in enumerate(sequences):
        column = 0
        frames = collections.Counter[str]()
        for span in spans:
            _place_tokens(batch, row, column, span, bos_id)
            _place_media(batch, row, column, span, frames)
            column += span.inputs
    return batch


def _place_tokens(batch: TokenBatch, row: int, column: int, span: Span, bos_id: int | None) -> None:
    in_example = slice(span.start, span.start + span.inputs + 1)
    in_batch = (row, slice(column, column + span.inputs))
    ids = np.array(span.example.prompt.token_ids[in_example])
    if span.start and bos_id is not None:
        ids[0] = bos_id  # The token that it replaces was the last target of the span before.
    batch.tokens[in_batch] = ids[:-1]
    batch.positions[in_batch] = np.arange(span.inputs)
    batch.targets[in_batch] = np.where(span.example.scored[in_example], ids, -1)[1:]
    if span.example.media:
        batch.rope_offsets[in_batch] = span.example.prompt.rope_offsets()[: span.inputs]


def _place_media(batch: TokenBatch, row: int, column: int, span: Span, frames: dict[str, int]) -> None:
    """`frames` counts those of each group that the row already holds."""
    for item, placeholders in span.example.prompt.placed_media():
        group = span.groups[item.kind]
        first = frames[group]
        count = len(item.arrays[0])
        for target, values in zip(batch.media[group], item.arrays, strict=True):
            unpadded = [slice(size) for size in values.shape[1:]]
            target[row, first : first + count, *unpadded] = values
        frame_and_token = np.indices((count, item.placeholder_count)).reshape(2, -1).T
        frame_and_token[:, 0] += first
        batch.soft_token_indices[group][row, np.add(placeholders, column)] = frame_and_token
        frames[group] += count
