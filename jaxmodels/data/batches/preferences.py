"""Rows that hold a chosen and a rejected reply to one prompt, and the batches of such pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxmodels.data.batches.base import local_numbers
from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.batches.token_batch import TokenBatch
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.rows.forms import SIDES, preference
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import SEGMENTS
from jaxmodels.errors import InputError
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.text.tokenizer import shared_length


class Pair(NamedTuple):
    chosen: TokenExample
    rejected: TokenExample

    @property
    def length(self) -> int:
        return max(self.chosen.length, self.rejected.length)

    @property
    def most_targets(self) -> int:
        return max(self.chosen.most_targets, self.rejected.most_targets)

    @property
    def thinks(self) -> bool | None:
        return self.chosen.thinks

    @property
    def has_text(self) -> bool:
        return False

    @property
    def media(self) -> tuple[Media, ...]:
        return self.chosen.media


class PairMaker(TokenExampleMaker):
    def pair(self, row: Row) -> Pair:
        with row.blamed():
            turns, replies = preference(row)
            if turns:
                # The prompt may hold earlier replies, which are the same on both sides.
                turns = [self.with_decoded_media(turn) for turn in turns]
                turns = [turn | {"weight": 0, SEGMENTS: []} if turn["role"] == "assistant" else turn for turn in turns]
                pair = Pair(*(self.of_conversation(row, turns + reply) for reply in replies))
            else:
                pair = self._after_their_common_start(*(self.of_text(row.text(side)) for side in SIDES))
            if pair.chosen.prompt.token_ids == pair.rejected.prompt.token_ids:
                row.notes.add("The two replies are the same, so there is nothing to learn from them.")
            row.finish(learns_replies=True)
        return pair

    def _after_their_common_start(self, *texts: TokenExample) -> Pair:
        """Where two texts hold the prompt themselves, it is what they start with alike."""
        shared = shared_length(*(each.prompt.token_ids[:-1] for each in texts))
        if shared <= (self.tokenizer.bos_id is not None):
            raise InputError("there is no `prompt`, and `chosen` and `rejected` do not start with one. Add it.")
        for each in texts:
            each.scored[:shared] = False
        return Pair(*texts)


def paired(chosen: TokenBatch, rejected: TokenBatch) -> TokenBatch:
    """Gives each array an axis of two after its rows. The media stay as they are, since both sides have the same."""
    sides = (each._replace(media={}) for each in (chosen, rejected))
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=1), *sides)._replace(media=chosen.media)


class PreferencePairs(PackedSequences):
    """The `BatchSource` for preferences, whose rows are pairs of sequences."""

    def __str__(self) -> str:
        return f"{self.per_epoch} pairs of {self.length} tokens a side"

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> TokenBatch:
        pairs = self.examples_of(local_numbers(numbers, local))
        return paired(*(self.one_to_a_row(numbers, local, [each and each[side] for each in pairs]) for side in (0, 1)))
