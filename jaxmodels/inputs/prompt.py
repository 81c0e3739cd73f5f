"""Builds the token ids that a model reads from text, messages and media."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxmodels.errors import InputError
from jaxmodels.inputs.embedded import unwrapped
from jaxmodels.inputs.media import TOWER_OF, Media, Processor
from jaxmodels.inputs.text.template import ChatTemplate
from jaxmodels.inputs.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_TOOL_KEYS = ("tools", "tool_calls", "tool_responses")


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    media: tuple[Media, ...] = ()
    placeholders: tuple[int, ...] = ()
    """The positions that the media's soft tokens fill, in order."""

    def placed_media(self) -> Iterator[tuple[Media, tuple[int, ...]]]:
        placeholders = iter(self.placeholders)
        return ((item, tuple(itertools.islice(placeholders, item.total_placeholders))) for item in self.media)

    @cached_property
    def identity(self) -> np.ndarray:
        """What the model reads in each position: a token's id, or for a soft token a negative hash of its medium."""
        identity = np.array(self.token_ids, np.int64)
        for medium, placeholders in self.placed_media():
            identity[list(placeholders)] = -1 - (int.from_bytes(medium.digest[:8]) >> 1)
        return identity

    def reads_as(self, other: "Prompt") -> bool:
        return np.array_equal(self.identity, other.identity)

    def rope_offsets(self) -> np.ndarray:
        """Returns what M-RoPE adds to each position for its time, row and column, as [length + 1, 3].

        The last entry holds for all later positions. A frame with a grid starts where the text has got to, and the text
        goes on from the end of its longer side.
        """
        shape = (len(self.token_ids) + 1, 3)
        within = np.zeros(shape, np.int32)
        jumps = np.zeros(shape, np.int32)
        for item, placeholders in self.placed_media():
            if not item.grid_width:
                continue
            count = item.placeholder_count
            indexes = np.arange(count)
            rows, columns = np.divmod(indexes, item.grid_width)
            grid = np.stack([np.zeros_like(indexes), rows, columns], axis=1)
            for first in placeholders[::count]:
                within[first : first + count] = grid - indexes[:, None]
                jumps[first + count] = grid.max() + 1 - count
        return within + np.cumsum(jumps, axis=0, dtype=np.int32)


NO_PROMPT = Prompt(())
"""For a row of a batch that has nothing to read."""


def user_turn(text: str, **sources: Sequence[Any]) -> Message:
    """Returns a message of the given media, keyed by kind, and then the text."""
    media = [{"type": kind, kind: source} for kind, several in sources.items() for source in several]
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


def content_parts(message: Message) -> list[Mapping[str, Any]]:
    """Checks a message in the transformers chat form, and returns its content as a list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError('A message must be an object such as {"role": "user", "content": "Hello"}.')
    content = message.get("content")
    if content is None and (message.get("tool_calls") or message.get("tool_responses")):
        return []
    if isinstance(content, Mapping) and message["role"] == "tool":
        content = json.dumps(content, ensure_ascii=False, default=str)
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple):
        raise InputError("A message's `content` must be a string or a list of parts.")
    parts = [standard_part(part) for part in parts]
    for part in parts:
        kind = part["type"]
        if part[kind] is None:
            raise InputError(f'A part of type {kind} needs its content: {{"type": "{kind}", "{kind}": "..."}}.')
    return parts


def standard_part(part: Any) -> dict[str, Any]:
    """Takes transformers' or OpenAI's spelling of a part. A medium that is only a placeholder is None."""
    spelt = part.get("type") if isinstance(part, Mapping) else None
    kind = re.sub("^(input|output)_|_url$", "", spelt) if isinstance(spelt, str) else None
    if kind == "text":
        return {"type": kind, kind: part["text"] if isinstance(part.get("text"), str) else None}
    if kind not in TOWER_OF:
        raise InputError(f"A message part has the type {spelt!r}. Use text, {', '.join(TOWER_OF)}.")
    sources = (part.get(key) for key in (kind, spelt, f"{kind}_url", "url", "path", "base64"))
    source = next((source for source in sources if source is not None), None)
    return {"type": kind, kind: unwrapped(source)}


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of a JSON value in which every string, keys included, is changed."""
    if isinstance(value, Mapping):
        return {with_strings(key, change): with_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    processor: Processor

    @property
    def template(self) -> ChatTemplate:
        if self.tokenizer.template is None:
            raise InputError(
                f"There is no chat template beside {self.tokenizer.file}, as is usual for a base model. "
                "Use --raw (raw=True in Python), or give a folder that has one with --tokenizer."
            )
        return self.tokenizer.template

    def chat(
        self,
        messages: Sequence[Message],
        *,
        await_reply: bool = True,
        thinking: bool | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Renders the conversation through the chat template, which also gets the `variables`, such as `tools`."""
        if thinking is not None and not self.template.can_think:
            raise InputError(f"The chat template in {self.template.source} has no switch for thinking. Leave it out.")
        switches = {} if thinking is None else {"enable_thinking": thinking}
        text = self.render(self.turns(messages), await_reply, switches | dict(variables or {}))
        return self.tokenize(*self.expand(text, self.media(messages)))

    def turns(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Returns the messages as the template gets them, in which a user's or a tool's control tokens are text."""
        turns = []
        for message in messages:
            content = self._content(message)  # This also checks that the message is an object.
            turn = {**message, "content": content}
            if turn["role"] in ("user", "tool"):
                turn["content"] = with_strings(turn["content"], self.tokenizer.as_plain_text)
            if "tool_responses" in turn:
                turn["tool_responses"] = with_strings(turn["tool_responses"], self.tokenizer.as_plain_text)
            turns.append(turn)
        return turns

    def render(self, turns: Sequence[Message], await_reply: bool, variables: Mapping[str, Any]) -> str:
        template = self.template
        if not turns:
            raise InputError("The conversation is empty. Give at least one message.")
        needed = {key for turn in (*turns, variables) for key in _TOOL_KEYS if turn.get(key)}
        if lacking := sorted(key for key in needed if not template.mentions(key)):
            raise InputError(
                f"The chat template in {template.source} cannot show {' or '.join(lacking)}. Give a folder with one "
                "that can with --tokenizer, or use a model that calls tools."
            )
        defaults = {"tools": None, "documents": None, **self.tokenizer.special_tokens}
        arguments = {**defaults, **variables, "add_generation_prompt": await_reply}
        return template.render(turns, **arguments)

    def _content(self, message: Message) -> Any:
        """Keeps the content's own form where the template takes it. Media stay outside the sandbox."""
        parts = content_parts(message)
        content = message.get("content")
        if any(part["type"] != "text" for part in parts):
            return [part if part["type"] == "text" else {"type": part["type"]} for part in parts]
        if isinstance(content, Mapping) and self.template.takes_content(message["role"], dict):
            return content
        if isinstance(content, list | tuple) and parts and self.template.takes_content(message["role"], list):
            return parts
        return "".join(part["text"] for part in parts)

    def raw(self, messages: Sequence[Message]) -> Prompt:
        """Joins the messages' text as it is. Media go where the text marks them, or else in front of it."""
        parts = [part for message in messages for part in content_parts(message)]
        text = "".join(part["text"] for part in parts if part["type"] == "text")
        media = self.media(messages)
        markers = [self.tokenizer.token(item.token) for item in media]
        bos = "" if self.tokenizer.bos_id is None else self.tokenizer.token(self.tokenizer.bos_id)
        if unmarked := "".join(marker for marker in markers if marker not in text):
            text = unmarked + text.removeprefix(bos)
        return self.tokenize(*self.expand(text, media))

    def media(self, messages: Sequence[Message]) -> list[Media]:
        parts = [part for message in messages for part in content_parts(message) if part["type"] != "text"]
        return [self.processor.prepare(part["type"], part[part["type"]]) for part in parts]

    def expand(self, text: str, media: list[Media]) -> tuple[str, list[Media]]:
        """Expands each medium's placeholder before tokenising, since neighbouring newlines fuse into one token."""
        if not media:
            return text, []
        spell = self.tokenizer.token
        waiting: dict[str, list[Media]] = {}
        for item in media:
            waiting.setdefault(spell(item.token), []).append(item)
        for marker, items in waiting.items():
            if text.count(marker) != len(items):
                raise InputError(
                    f"The prompt holds {marker} {text.count(marker)} times for {len(items)} {items[0].kind} inputs. "
                    f"Keep that token out of the text, and use a chat template that writes it for each {items[0].kind}."
                )
        for marker, items in waiting.items():
            if enclosure := items[0].enclosure:
                opening, closing = enclosure
                text = text.replace(spell(opening) + marker + spell(closing), marker)
        placed: list[Media] = []

        def expansion(match: re.Match[str]) -> str:
            item = waiting[match[0]].pop(0)
            placed.append(item)
            return "".join(piece if isinstance(piece, str) else spell(piece) for piece in item.expansion)

        any_marker = "|".join(map(re.escape, waiting))
        return re.sub(any_marker, expansion, text), placed

    def tokenize(self, text: str, media: list[Media]) -> Prompt:
        """Takes what `expand` returns."""
        ids = self.tokenizer.encode(text)
        if not ids:
            raise InputError("The prompt is empty. Give some text.")
        placeholder_ids = {item.token for item in media}
        placeholders = tuple(position for position, token in enumerate(ids) if token in placeholder_ids)
        if len(placeholders) != sum(item.total_placeholders for item in media):
            raise InputError(f"{self.tokenizer.file} splits the model's media tokens. Give the model's own tokenizer.")
        return Prompt(tuple(ids), tuple(media), placeholders)
