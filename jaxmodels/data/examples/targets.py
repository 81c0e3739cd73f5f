"""Splits a rendered conversation into what the model reads and what it would itself write."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from jaxmodels.data.examples.marked_chat import ChatPiece, ChatRendering
from jaxmodels.data.rows.turns import SEGMENTS
from jaxmodels.errors import InputError
from jaxmodels.inputs.prompt import Message, PromptBuilder
from jaxmodels.inputs.text.template import PROBE_CALL_ID, ChatTemplate, probe_call
from jaxmodels.inputs.text.tokenizer import shared_length

# How a model writes a thought, by a tag that its template then has.
_THOUGHTS = {"<|channel>": "<|channel>thought\n{}\n<channel|>", "</think>": "<think>\n{}\n</think>\n\n"}


_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
# The words and turns of the small conversations with which a template is probed.
_ASKED = "probeasked"
_SAID = "probesaid"
_CALLED = "probecalled"
_RETURNED = "probereturned"
_QUESTION = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _SAID}


@dataclass(frozen=True)
class ReplyBounds:
    """How a chat template opens and closes what the model writes."""

    opener: re.Pattern[str]
    """Matches the end of a prompt: a reply's header, or the end of a tool's result where the turn then goes on."""
    closer: re.Pattern[str]
    """Matches the last thing that the model writes before it hands over."""

    @classmethod
    def of(cls, builder: PromptBuilder, variables: Mapping[str, Any], stop_tokens: Collection[str]) -> Self:
        """Finds them out by rendering a few small conversations."""

        def text_after(word: str, turns: Sequence[Message], await_reply: bool = False) -> str:
            return builder.render(turns, await_reply, variables).partition(word)[2]

        asked = text_after(_ASKED, [_QUESTION])
        awaiting = text_after(_ASKED, [_QUESTION], await_reply=True)
        # Some templates give the last reply a longer header than the earlier ones, which starts its reasoning.
        two_exchanges = text_after(_ASKED, [_QUESTION, _REPLY, _QUESTION | {"content": "And?"}, _REPLY])
        before_earlier_reply = two_exchanges.partition(_SAID)[0]
        shared = awaiting[: shared_length(awaiting, before_earlier_reply)]
        header = shared.removeprefix(asked) or shared
        # Each opener maps to the text that may follow it and is still the prompt's.
        openers = {header: awaiting.removeprefix(shared)}
        closers = set(stop_tokens)
        if end_of_turn := _TAG.search(text_after(_SAID, [_QUESTION, _REPLY])):
            closers.add(end_of_turn[0])

        call = probe_call(_CALLED)
        result = {"role": "tool", "tool_call_id": PROBE_CALL_ID, "name": "f", "content": _RETURNED}
        as_turn: list[Message] = [_QUESTION, call, result]
        inside_call: list[Message] = [_QUESTION, call | {"tool_responses": [{"name": "f", "response": _RETURNED}]}]
        for turns in (as_turn, inside_call):
            with contextlib.suppress(InputError):  # Few templates know both forms, and some know neither.
                unanswered = text_after(_CALLED, [_QUESTION, call]).rstrip()
                answered = text_after(_CALLED, turns)
                rest = answered.removeprefix(_before_last_tag(unanswered))
                closers.update(_TAG.findall(unanswered)[-1:])
                if _RETURNED in rest and not answered.startswith(unanswered):
                    closers.update(_TAG.findall(rest)[:1])
                returned = text_after(_RETURNED, turns)
                awaiting = text_after(_RETURNED, turns, await_reply=True)
                tags_after_result = _TAG.findall(returned)
                if header not in awaiting and tags_after_result:
                    openers[tags_after_result[-1]] = awaiting.removeprefix(returned)
        patterns = (f"{re.escape(start)}(?:{re.escape(rest)})?" for start, rest in openers.items() if start)
        return cls(_any_of(patterns), _any_of(map(re.escape, closers)))


def _before_last_tag(text: str) -> str:
    return text[: max((tag.start() for tag in _TAG.finditer(text)), default=0)]


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """Prefers the longest of the patterns. Without any, it matches nothing."""
    return re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")


class _Span(NamedTuple):
    turn: int
    start: int
    end: int


def split_targets(chat: ChatRendering, bounds: ReplyBounds, template: ChatTemplate, notes: set[str]) -> list[str]:
    """Returns the text in stretches, of which every second one is scored, starting with the second."""
    spans = list(_written_spans(chat, bounds))
    scored = np.zeros(len(chat.text), bool)
    for turn, start, end in spans:
        scored[start:end] = _is_scored(chat, turn)
    _mark_segments(chat, bounds, scored)

    text = chat.text
    first_spans = {span.turn: span for span in reversed(spans)}
    for turn, thought in sorted(_thoughts_to_restore(chat, template, notes).items(), reverse=True):
        if turn in first_spans:
            _, start, end = first_spans[turn]
            rest = end - len(text[start:end].lstrip("\n"))
            text = text[:start] + thought + text[rest:]
            scored = np.concatenate([scored[:start], np.full(len(thought), _is_scored(chat, turn)), scored[rest:]])
    edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).tolist()
    return [text[start:end] for start, end in itertools.pairwise([0, *edges, len(text)])]


def _is_scored(chat: ChatRendering, turn: int) -> bool:
    # A greeting that opens the conversation answers nothing.
    return turn > 0 and bool(chat.messages[turn].get("weight", 1))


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
        segments_from = 0 if is_field else searched.get(piece.turn, _reasoning_length(chat, piece))
        offset = whole.find(piece.text, segments_from)
        # The mark of a piece of context is inside its text, and not before it.
        text_from = max(piece.start - len(piece.text), 0) if piece.kind == "context" else piece.start
        start = chat.text.find(piece.text, text_from)
        if offset < 0 or start < 0:
            raise InputError(
                f"the chat template rewrites message {piece.turn + 1}, so its marked parts cannot be found. Give the "
                "whole message one mark."
            )
        end = start + len(piece.text)
        scored[start:end] = marks[offset : offset + len(piece.text)]
        if not is_field:
            searched[piece.turn] = offset + len(piece.text)
        closer = bounds.closer.match(chat.text, end)
        if piece.kind == "context" and scored[end - 1] and closer:
            scored[end : closer.end()] = True


def _reasoning_length(chat: ChatRendering, piece: ChatPiece) -> int:
    return len(str(chat.messages[piece.turn].get("reasoning_content", "")))


def _written_spans(chat: ChatRendering, bounds: ReplyBounds) -> Iterator[_Span]:
    """Widens each piece that the model writes, back to where its prompt ends and on to where the model stops."""
    text = chat.text
    pieces = sorted((piece for piece in chat.pieces if piece.start >= 0), key=lambda piece: piece.start)
    done = 0
    previous = None
    closer = None
    for piece, following in itertools.zip_longest(pieces, pieces[1:]):
        if piece.kind == "context":
            done = piece.start
            previous = None
            closer = None
            continue
        if previous and piece.turn > previous.turn + 1:  # Another turn lies between, even if it had no mark.
            previous = None
        goes_on = previous is not None and previous.turn == piece.turn and not closer
        ends_of_prompts = (
            [] if goes_on else [opener.end() for opener in bounds.opener.finditer(text, done, piece.start)]
        )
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

    Some templates, such as Gemma 4's older ones, were written for prompts alone, and drop it although the model
    writes it.
    """
    last_question = max((number for number, turn in enumerate(chat.messages) if turn["role"] == "user"), default=-1)
    thoughts = {}
    syntax = next((pattern for tag, pattern in _THOUGHTS.items() if tag in template.text), None)
    dropped = [piece for piece in chat.pieces if piece.start < 0]
    for piece in dropped:
        if piece.turn < last_question and (template.can_think or "think>" in template.text):
            notes.add(
                "The chat template leaves out the reasoning of earlier turns. To train on that too, give each such "
                "reply a row that ends with it."
            )
        elif syntax:
            notes.add(
                "The chat template leaves out the last reply's reasoning, so it is put in as the model writes it."
            )
            thoughts[piece.turn] = syntax.format(piece.text)
        else:
            raise InputError(
                f"the chat template in {template.source} cannot show reasoning. Write it into the reply, or leave "
                "it out by the name that it has in the data, as in --columns ignore=reasoning_content."
            )
    return thoughts
