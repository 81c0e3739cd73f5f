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
from jaxmodels.data.rows.turns import SEGMENTS, Turn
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
                prompt = [_unscored(self.with_decoded_media(turn)) for turn in turns]
                chosen, rejected = (self.of_conversation(row, prompt + reply) for reply in replies)
            else:
                chosen, rejected = (self.of_text(row.text(side)) for side in SIDES)
                self._unscore_common_prefix(chosen, rejected)
            if chosen.prompt.token_ids == rejected.prompt.token_ids:
                row.notes.add("The two replies are the same, so there is nothing to learn from them.")
            row.finish(learns_replies=True)
        return Pair(chosen, rejected)

    def _unscore_common_prefix(self, chosen: TokenExample, rejected: TokenExample) -> None:
        """Where two texts hold the prompt themselves, it is their common prefix."""
        shared = shared_length(chosen.prompt.token_ids[:-1], rejected.prompt.token_ids[:-1])
        bos_length = 0 if self.tokenizer.bos_id is None else 1
        if shared <= bos_length:
            raise InputError("there is no `prompt`, and `chosen` and `rejected` do not start with one. Add it.")
        chosen.scored[:shared] = False
        rejected.scored[:shared] = False


def _unscored(turn: Turn) -> Turn:
    """The prompt may hold earlier replies, which are the same on both sides."""
    return turn | {"weight": 0, SEGMENTS: []} if turn["role"] == "assistant" else turn


def paired(chosen: TokenBatch, rejected: TokenBatch) -> TokenBatch:
    """Gives each array an axis of two after its rows. The media stay as they are, since both sides have the same."""
    stacked = jax.tree.map(
        lambda *sides: np.stack(sides, axis=1), chosen._replace(media={}), rejected._replace(media={})
    )
    return stacked._replace(media=chosen.media)


class PreferencePairs(PackedSequences):
    """The `BatchSource` for preferences, whose rows are pairs of sequences."""

    def __str__(self) -> str:
        return f"{self.per_epoch} pairs of {self.length} tokens a side"

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> TokenBatch:
        pairs = self.examples_of(local_numbers(numbers, local))
        chosen = [pair.chosen if pair else None for pair in pairs]
        rejected = [pair.rejected if pair else None for pair in pairs]
        return paired(self.one_to_a_row(numbers, local, chosen), self.one_to_a_row(numbers, local, rejected))
