"""Finds where each part of a conversation lands in its rendered text, and notices a part that the template drops.

The conversation is rendered twice: as it is, and with a numbered mark in each part. So the work grows only with its
length, and it does not matter that a template rewrites earlier turns.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmodels.data.rows.forms import template_variables
from jaxmodels.data.rows.row import Row
from jaxmodels.data.rows.turns import INLINE_THOUGHT, KNOWN_KEYS, Turn, text_of
from jaxmodels.errors import InputError
from jaxmodels.inputs.prompt import PromptBuilder, content_parts
from jaxmodels.inputs.text.template import ChatTemplate

MARK = "zqxmark{}xqz"
"""Letters and digits, since they come unchanged through any quoting that a template may do."""
_MARKS = re.compile(MARK.format(r"(\d+)"))
# A template may look for tags and for switches such as /no_think, so a mark goes into a plain word if there is one.
_MARK_PLACES = (re.compile(r"""(?<![^\s">])\w"""), re.compile(r"^\s*[^\s/]"))


@dataclass
class ChatPiece:
    turn: int
    kind: str
    """Either "reply", "reasoning" or "call", which the model writes, or "context", which it only reads."""
    start: int = -1
    """Where its first mark is in the rendered text, or -1 if the template has dropped it."""
    end: int = -1
    text: str = ""


def with_reasoning_apart(turn: Turn, template: ChatTemplate) -> Turn:
    """Moves a thought that opens a reply to `reasoning_content`, for a template that has its own syntax for one."""
    if turn["role"] != "assistant" or turn.get("reasoning_content"):
        return turn
    text = text_of(turn)
    is_text = all(part["type"] == "text" for part in content_parts(turn))
    # Where the prompt opens the thought, a recorded reply has only its end.
    if is_text and "</think>" in template.text and "</think>" in text and "<think>" not in text:
        text = f"<think>\n{text}"
        turn = turn | {"content": text}
    knows_reasoning = "reasoning" in template.text or "<|channel>" in template.text
    thought = INLINE_THOUGHT.fullmatch(text)
    if is_text and knows_reasoning and thought:
        return turn | {"reasoning_content": thought[1].strip(), "content": thought[2].lstrip()}
    return turn


def _has_reasoning(turn: Turn) -> bool:
    thought = INLINE_THOUGHT.fullmatch(text_of(turn)) if turn["role"] == "assistant" else None
    return bool(turn.get("reasoning_content") or (thought and thought[1].strip()))


def locate_pieces(
    builder: PromptBuilder, turns: Sequence[Turn], variables: Mapping[str, Any]
) -> tuple[str, list[ChatPiece]]:
    """Renders the turns of `builder.turns`. It refuses them if the template drops anything but reasoning.

    Templates customarily drop the reasoning of earlier turns.
    """
    marker = _Marker()
    marked = builder.render([marker.turn(number, turn) for number, turn in enumerate(turns)], False, variables)
    text = builder.render(turns, False, variables)
    source = builder.template.source
    if _MARKS.sub("", marked) != text:
        raise InputError(
            f"the chat template in {source} changes with the wording of a turn, so the replies cannot be found in its "
            "text. Render the row yourself, and give it as `text`."
        )
    removed = 0
    places = dict[int, int]()
    for mark in _MARKS.finditer(marked):
        places.setdefault(int(mark[1]), mark.start() - removed)  # A result may repeat its call's name.
        removed += len(mark[0])
    for number, piece in enumerate(marker.pieces):
        piece.start = places.get(2 * number, -1)
        piece.end = places.get(2 * number + 1, piece.start)
        if piece.start < 0 and piece.kind != "reasoning":
            what = "call" if piece.kind == "call" else "text"
            raise InputError(
                f"the chat template in {source} leaves out the {what} of message {piece.turn + 1} "
                f"({turns[piece.turn]['role']}). Move or remove it, or give another template with --tokenizer."
            )
    return text, marker.pieces


class _Marker:
    """Piece number n starts at mark 2n, and ends at mark 2n + 1."""

    def __init__(self) -> None:
        self.pieces: list[ChatPiece] = []

    def turn(self, number: int, turn: Turn) -> Turn:
        marked = dict(turn)
        content = turn["content"]
        mark = functools.partial(self._reply if turn["role"] == "assistant" else self._context, number)
        if isinstance(content, list):
            marked["content"] = [part | {"text": mark(part["text"])} if "text" in part else part for part in content]
        else:
            marked["content"] = mark(content)
        if str(turn.get("reasoning_content", "")).strip():
            marked["reasoning_content"] = self._enclosed(number, "reasoning", str(turn["reasoning_content"]))
        if calls := turn.get("tool_calls"):
            marked["tool_calls"] = [self._call(number, call) for call in calls]
        if results := turn.get("tool_responses"):
            marked["tool_responses"] = [
                result | {"response": self._context(number, result.get("response"))} for result in results
            ]
        is_blank = isinstance(content, str) and not content.strip()
        if turn["role"] == "assistant" and is_blank and not calls and not results:
            marked["content"] += self._start_mark(number, "reply")  # An empty reply still has its end to learn.
        return marked

    def _add_piece(self, number: int, kind: str, text: str) -> tuple[str, str]:
        """Returns the marks of the piece's start and end."""
        first = 2 * len(self.pieces)
        self.pieces.append(ChatPiece(number, kind, text=text))
        return MARK.format(first), MARK.format(first + 1)

    def _start_mark(self, number: int, kind: str, text: str = "") -> str:
        """Adds a piece whose end is not marked."""
        start, _ = self._add_piece(number, kind, text)
        return start

    def _enclosed(self, number: int, kind: str, text: str) -> str:
        """Puts the marks inside the white space, which the template may trim."""
        if not (core := text.strip()):
            return text
        start, end = self._add_piece(number, kind, core)
        return text.replace(core, start + core + end, 1)

    def _reply(self, number: int, text: str) -> str:
        if not (thought := INLINE_THOUGHT.fullmatch(text)):
            return self._enclosed(number, "reply", text)
        opening = text[: thought.start(1)]
        closing = text[thought.end(1) : thought.start(2)]
        reasoning = self._enclosed(number, "reasoning", thought[1])
        return opening + reasoning + closing + self._enclosed(number, "reply", thought[2])

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        name = self._start_mark(number, "call") + function["name"]
        return call | {"function": function | {"name": name}}

    def _context(self, number: int, value: Any) -> Any:
        if isinstance(value, Mapping) and value:
            # An object's values may all be numbers, so a key is marked. The last stays last if the template sorts them.
            last_key = max(value, key=lambda key: str(key).lower())
            marked_key = f"{last_key}{self._start_mark(number, 'context')}"
            return {marked_key if key == last_key else key: value[key] for key in value}
        if isinstance(value, str):
            for pattern in _MARK_PLACES:
                if place := pattern.search(value):
                    mark = self._start_mark(number, "context", value.strip())
                    return value[: place.end()] + mark + value[place.end() :]
        return value


class ChatRendering(NamedTuple):
    messages: list[Turn]
    variables: dict[str, Any]
    text: str
    pieces: list[ChatPiece]
    thinks: bool | None
    """The template's switch for thinking, if it has one."""


def render_row(builder: PromptBuilder, row: Row, messages: list[Turn]) -> ChatRendering:
    """Renders a row's conversation, under the thinking prompt if it has reasoning, and notes what is not used."""
    template = builder.template
    variables = template_variables(row)
    messages = [with_reasoning_apart(turn, template) for turn in messages]
    turns = builder.turns(messages)
    has_reasoning = any(map(_has_reasoning, messages))
    switch = None
    if template.can_think:
        switch = bool(variables.setdefault("enable_thinking", has_reasoning))
        if has_reasoning and not switch:
            raise InputError("it has reasoning, but its `enable_thinking` is false. Remove one of the two.")
    text, pieces = locate_pieces(builder, turns, variables)
    row.notes |= {f"The template argument `{name}` is not used." for name in variables if not template.mentions(name)}
    extra_items = {(key, str(turn[key])) for turn in turns for key in turn if key not in KNOWN_KEYS}
    for key, value in extra_items:
        if not template.mentions(key) or (key == "name" and value not in text):
            row.notes.add(f"The key `{key}` of a message is not used.")
    return ChatRendering(messages, variables, text, pieces, switch)
