"""Splits a reply into its answer, reasoning and tool calls while it is being written."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from jaxmodels.inference.replies.detokenizer import Detokenizer
from jaxmodels.inference.replies.syntax import Syntax, Tools
from jaxmodels.inputs.text.tokenizer import Tokenizer

_Section = Literal["answer", "thought", "call"]
_PROMPT_EDGE = 32


@dataclass
class Delta:
    """What one token adds to the fields of a `Reply`. A tool call comes whole, once its last token is known."""

    text: str = ""
    answer: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "context"] | None = None


class ReplyParser:
    """Holds back text that may yet prove to be a marker or a stop string, so nothing has to be taken back."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        tools: Tools = (),
        *,
        is_json: bool = False,
        single_call: bool = False,
    ) -> None:
        """An answer that `is_json` has no markers, whatever its strings hold. A `single_call` ends the reply."""
        self.syntax = syntax
        self._prompt = prompt
        self._stop = stop
        self._tools = tools
        self._is_json = is_json
        self._single_call = single_call
        self._detokenizer = Detokenizer(tokenizer, (*syntax.markers, *stop))
        prompt_head = tokenizer.spell(prompt[:_PROMPT_EDGE])
        prompt_tail = tokenizer.spell(prompt[-_PROMPT_EDGE:])
        self.thought = syntax.thought_after(prompt_head, prompt_tail)
        self.opens_thought = self.thought == "open"
        self._section: _Section = "thought" if self.opens_thought else "answer"
        self._unread = ""
        self._call_text = ""
        self._space: str | None = None if self.opens_thought else ""
        """White space that is dropped if a marker follows it. It is None after a marker, where all is dropped."""
        self._has_answer = False
        self._call_count = 0
        self.has_stopped = False

    def read(self, token: int | None, *, is_last: bool) -> Delta:
        if token is not None:
            self._unread += self._detokenizer.add(token)
        if is_last:
            self._unread += self._detokenizer.flush()
        delta = Delta()
        while not self.has_stopped:
            if self._space is None:  # The white space after a marker is not the answer's, so it matches no stop string.
                rest = self._unread.lstrip()
                self._write(self._unread.removesuffix(rest), delta)
                self._unread = rest
            text, marker, self._unread = _split(self._unread, self._markers(), is_last)
            self._write(text, delta)
            if not marker:
                break
            self._handle_marker(marker, delta)
        if is_last or self.has_stopped:
            if self._section == "call":
                self._end_call("", delta)
            if self._section == "answer":
                self._add_to_answer(self._space or "", delta)
        return delta

    def _markers(self) -> list[str]:
        syntax = self.syntax
        if self._section == "thought":
            markers = [syntax.thought_end]
        elif self._section == "call":
            markers = [syntax.call_end]
        elif self._is_json and self._has_answer:
            markers = []
        elif syntax.is_plain_text:
            markers = [*syntax.thought_starts, syntax.call_start, *self._stop]
        else:
            markers = [*syntax.markers, *self._stop]
        return [marker for marker in markers if marker]

    def _write(self, text: str, delta: Delta) -> None:
        if self._section == "call":
            self._call_text += text
            return
        text = text.lstrip() if self._space is None else self._space + text
        if not text:
            return
        stripped = text.rstrip()
        self._space = text[len(stripped) :]
        if self._section == "thought":
            delta.reasoning += stripped
        else:
            if stripped:
                self._has_answer = True
            self._add_to_answer(stripped, delta)

    def _add_to_answer(self, text: str, delta: Delta) -> None:
        delta.answer += text
        delta.text += text

    def _handle_marker(self, marker: str, delta: Delta) -> None:
        """Acts on a marker that the text has reached."""
        syntax = self.syntax
        is_only_mentioned = syntax.is_plain_text and self._has_answer
        if self._section == "call":
            self._end_call(marker, delta)
        elif self._section == "thought":
            self._section = "answer"
            self._space = "" if self._has_answer else None
        elif marker in (*self._stop, syntax.turn_end):
            self.has_stopped = True
        elif marker == syntax.call_start and (syntax.call_end or not is_only_mentioned):
            self._section = "call"
            self._call_text = marker
        elif marker in syntax.thought_starts and not is_only_mentioned:
            if self._has_answer:
                self._add_to_answer(self._space or "", delta)
            self._section = "thought"
            self._space = None
        elif syntax.is_plain_text:
            self._write(marker, delta)

    def _end_call(self, marker: str, delta: Delta) -> None:
        syntax = self.syntax
        self._section = "answer"
        body = self._call_text.removeprefix(syntax.call_start) if syntax.call_end else self._call_text
        if not (call := syntax.read_call(body, self._tools)):
            # A call that is cut off or malformed stays in the answer as it was written.
            self._write(self._call_text + marker, delta)
            return
        self._call_count += 1
        if self._single_call and marker:
            self.has_stopped = True
        self._space = "" if self._has_answer and not syntax.is_plain_text else None
        # From the prompt, so that ids differ within a conversation, and a command still repeats its reply.
        digest = hashlib.sha256(repr((self._prompt, self._call_count, call)).encode()).hexdigest()
        name, arguments = call
        function = {"name": name, "arguments": arguments}
        delta.tool_calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})


def _split(text: str, markers: Sequence[str], is_whole: bool) -> tuple[str, str, str]:
    """Returns the text before the first marker, the marker or "", and the rest.

    Unless the text is whole, an end that could grow into a marker is left in the rest.
    """
    for start in range(len(text)):
        rest = text[start:]
        if not is_whole and any(marker.startswith(rest) and marker != rest for marker in markers):
            return text[:start], "", rest
        if marker := max(filter(rest.startswith, markers), key=len, default=""):
            return text[:start], marker, rest[len(marker) :]
    return text, "", ""
