"""Rows whose replies the model writes itself while it trains."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jaxmodels.data.batches.packing import PackedSequences
from jaxmodels.data.examples.marked_chat import render_row
from jaxmodels.data.examples.tokens import TokenExample, TokenExampleMaker
from jaxmodels.data.rows.forms import holds_conversation, is_plain_text, plain_text, question_and_answers
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import Turn, text_of
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.prompt import Prompt, user_turn


@dataclass(frozen=True)
class Question:
    row: Row
    prompt: Prompt
    original_prompt: str | list[Turn]
    """The prompt in the row's own form: a text or a conversation."""
    answers: list[str]
    room: int
    """The most tokens that a reply may have."""
    thinks: bool | None = None
    has_text = False

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + self.room

    @property
    def most_targets(self) -> int:
        return self.room

    @property
    def media(self) -> tuple[Media, ...]:
        return self.prompt.media

    def without_media(self) -> "Question":
        return replace(self, prompt=Prompt(self.prompt.token_ids))

    def answered(self, reply: Sequence[int]) -> TokenExample:
        ids = (*self.prompt.token_ids, *reply)
        scored = np.arange(len(ids)) >= len(self.prompt.token_ids)
        return TokenExample(replace(self.prompt, token_ids=ids), scored, has_text=False)


class QuestionMaker(TokenExampleMaker):
    def question(self, row: Row, room: int, *, hands_on_columns: bool) -> Question:
        with row.blamed():
            is_text = is_plain_text(row)
            answers: list[str] = []
            if is_text:
                turns = [dict(user_turn(plain_text(row)))]
            else:
                turns, answers = question_and_answers(row)
            decoded = [self.with_decoded_media(turn) for turn in turns]
            if is_text or self.tokenizer.template is None:
                row.notes.add("The prompt is continued as it is, with no chat template.")
                prompt = self.builder.raw(decoded)
                thinks = None
            else:
                chat = render_row(self.builder, row, decoded)
                prompt = self.builder.chat(chat.messages, variables=chat.variables)
                thinks = chat.thinks
            self.check_vocabulary(prompt)
            row.finish(hands_on_columns=hands_on_columns)
        original = turns if holds_conversation(row) else text_of(turns[-1])
        return Question(row, prompt, original, answers, room, thinks)


class Questions(NamedTuple):
    """A batch that has no replies yet. Every host holds all of it, since they sample together."""

    numbers: Sequence[int | None]
    local: Sequence[int] | None
    questions: list[Question | None]


class RepeatedQuestions(PackedSequences):
    """The `BatchSource` in which each question comes several times in a row."""

    def __str__(self) -> str:
        repeats = self.own_layout.repeats
        return f"{self.per_epoch // repeats} prompts with {repeats} replies each, in {self.length} tokens"

    def batch(self, numbers: Sequence[int | None], local: Sequence[int] | None = None) -> Any:
        return Questions(numbers, local, self.examples_of(numbers))
