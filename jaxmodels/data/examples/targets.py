"""Splits a rendered conversation into what the model reads and what it would itself write."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmodels.data.examples.marked_chat import ChatPiece, ChatRendering
from jaxmodels.data.examples.reply_bounds import ReplyBounds
from jaxmodels.data.rows.turns import SEGMENTS
from jaxmodels.errors import InputError
from jaxmodels.inputs.text.template import ChatTemplate

# How a model writes a thought, by a tag that its template then has.
_THOUGHTS = {"<|channel>": "<|channel>thought\n{}\n<channel|>", "</think>": "<think>\n{}\n</think>\n\n"}


class _Span(NamedTuple):
    turn: int
    start: int
    end: int


def split_targets(chat: ChatRendering, bounds: ReplyBounds, template: ChatTemplate, notes: set[str]) -> list[str]:
    """Returns the text in stretches, of which every second one is scored, starting with the second."""
    spans = list(_written_spans(chat, bounds))
    scored = np.zeros(len(chat.text), bool)
    for turn, start, end in spans:
        # A greeting that opens the conversation answers nothing.
        scored[start:end] = bool(turn and chat.messages[turn].get("weight", 1))
    _mark_segments(chat, bounds, scored)

    text = chat.text
    first_spans = {span.turn: span for span in reversed(spans)}
    for turn, thought in sorted(_thoughts_to_restore(chat, template, notes).items(), reverse=True):
        if turn in first_spans:
            _, start, end = first_spans[turn]
            rest = end - len(text[start:end].lstrip("\n"))
            is_scored = bool(turn and chat.messages[turn].get("weight", 1))
            text = text[:start] + thought + text[rest:]
            scored = np.concatenate([scored[:start], np.full(len(thought), is_scored), scored[rest:]])
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).tolist()
    return [text[start:end] for start, end in itertools.pairwise([0, *edges, len(text)])]


def _mark_segments(chat: ChatRendering, bounds: ReplyBounds, scored: np.ndarray) -> None:
    """Follows the marks of the turns in which only some of the text is learnt, and of a user's turn that is."""
    searched: dict[int, int] = {}
    for piece in chat.pieces:
        segments = chat.messages[piece.turn].get(SEGMENTS)
        if not segments or not piece.text or piece.start < 0:
            continue
        whole = "".join(text for text, _ in segments)
        marks = np.repeat([is_learnt for _, is_learnt in segments], [len(text) for text, _ in segments])
        # The marks are put into a turn's text before its reasoning, and the segments list the reasoning first.
        is_field = piece.kind == "reasoning" and "reasoning_content" in chat.messages[piece.turn]
        offset = whole.find(piece.text, 0 if is_field else searched.get(piece.turn, _reasoning_length(chat, piece)))
        start = chat.text.find(
            piece.text, max(piece.start - len(piece.text), 0) if piece.kind == "context" else piece.start
        )
        if offset < 0 or start < 0:
            raise InputError(
                f"the chat template rewrites message {piece.turn + 1}, so its marked parts cannot be found. Give the "
                "whole message one mark."
            )
        end = start + len(piece.text)
        scored[start:end] = marks[offset : offset + len(piece.text)]
        if not is_field:
            searched[piece.turn] = offset + len(piece.text)
        if piece.kind == "context" and scored[end - 1] and (closer := bounds.closer.match(chat.text, end)):
            scored[end : closer.end()] = True


def _reasoning_length(chat: ChatRendering, piece: ChatPiece) -> int:
    return len(str(chat.messages[piece.turn].get("reasoning_content", "")))


def _written_spans(chat: ChatRendering, bounds: ReplyBounds) -> Iterator[_Span]:
    """Widens each piece that the model writes, back to where its prompt ends and on to where the model stops."""
    text = chat.text
    pieces = sorted((each for each in chat.pieces if each.start >= 0), key=lambda each: each.start)
    done = 0
    previous = None
    closer = None
    for piece, following in itertools.zip_longest(pieces, pieces[1:]):
        if piece.kind == "context":
            done = piece.start
            previous = None
            closer = None
            continue
        if previous and piece.turn > previous.turn + 1:  # What lies between is another's, even if it had no mark.
            previous = None
        goes_on = previous is not None and previous.turn == piece.turn and not closer
        ends_of_prompts = [] if goes_on else [found.end() for found in bounds.opener.finditer(text, done, piece.start)]
        if closer:  # White space after the end of a turn is the template's.
            done = piece.start - len(text[done : piece.start].lstrip())
        start = max(ends_of_prompts, default=done if previous else piece.start)
        closer = bounds.closer.search(text, piece.end, following.start if following else len(text))
        # A call's mark is in its name, so unlike a reply's, the marks alone do not cover it.
        has_start = ends_of_prompts or previous
        has_end = closer or (following and following.kind != "context")
        if piece.kind == "call" and not (has_start and has_end):
            raise InputError(
                "the chat template does not show where a call starts and ends. Give another one with --tokenizer."
            )
        done = closer.end() if closer else piece.end
        previous = piece
        yield _Span(piece.turn, start, done)


def _thoughts_to_restore(chat: ChatRendering, template: ChatTemplate, notes: set[str]) -> dict[int, str]:
    """Returns the reasoning that the template has dropped from the turns after the user's last.

    Some, such as Gemma 4's older ones, were written for prompts alone, and drop it although the model writes it.
    """
    last_question = max((number for number, turn in enumerate(chat.messages) if turn["role"] == "user"), default=-1)
    thoughts = {}
    for turn, thought in ((piece.turn, piece.text) for piece in chat.pieces if piece.start < 0):
        if turn < last_question and (template.can_think or "think>" in template.text):
            notes.add(
                "The chat template leaves out the reasoning of earlier turns. To train on that too, give each such "
                "reply a row that ends with it."
            )
        elif syntax := next((each for sign, each in _THOUGHTS.items() if sign in template.text), None):
            notes.add(
                "The chat template leaves out the last reply's reasoning, so it is put in as the model writes it."
            )
            thoughts[turn] = syntax.format(thought)
        else:
            raise InputError(
                f"the chat template in {template.source} cannot show reasoning. Write it into the reply, or leave "
                "it out by the name that it has in the data, as in --columns ignore=reasoning_content."
            )
    return thoughts
