"""Finds out how a chat template opens and closes what the model writes, by rendering a few small conversations."""

import contextlib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxmodels.errors import InputError
from jaxmodels.inputs.prompt import PromptBuilder
from jaxmodels.inputs.text.template import PROBE_CALL_ID, probe_call
from jaxmodels.inputs.text.tokenizer import shared_length

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_ASKED = "probeasked"
_SAID = "probesaid"
_CALLED = "probecalled"
_RETURNED = "probereturned"
_QUESTION = {"role": "user", "content": _ASKED}
_REPLY = {"role": "assistant", "content": _SAID}


@dataclass(frozen=True)
class ReplyBounds:
    opener: re.Pattern[str]
    """Matches the end of a prompt: a reply's header, or the end of a tool's result where the turn then goes on."""
    closer: re.Pattern[str]
    """Matches the last thing that the model writes before it hands over."""

    @classmethod
    def of(cls, builder: PromptBuilder, variables: Mapping[str, Any], stop_tokens: Collection[str]) -> Self:
        def after(word: str, turns: Sequence[Any], await_reply: bool = False) -> str:
            return builder.render(turns, await_reply, variables).partition(word)[2]

        asked = after(_ASKED, [_QUESTION])
        awaiting = after(_ASKED, [_QUESTION], True)
        # Some templates give the last reply a longer header than the earlier ones, which starts its reasoning.
        earlier = after(_ASKED, [_QUESTION, _REPLY, _QUESTION | {"content": "And?"}, _REPLY]).partition(_SAID)[0]
        shared = awaiting[: shared_length(awaiting, earlier)]
        header = shared.removeprefix(asked) or shared
        openers = {header: awaiting.removeprefix(shared)}
        closers = {*stop_tokens, *_TAG.findall(after(_SAID, [_QUESTION, _REPLY]))[:1]}

        call = probe_call(_CALLED)
        as_turn = [_QUESTION, call, {"role": "tool", "tool_call_id": PROBE_CALL_ID, "name": "f", "content": _RETURNED}]
        inside_call = [_QUESTION, call | {"tool_responses": [{"name": "f", "response": _RETURNED}]}]
        for turns in (as_turn, inside_call):
            with contextlib.suppress(InputError):  # Few templates know both forms, and some know neither.
                unanswered = after(_CALLED, [_QUESTION, call]).rstrip()
                answered = after(_CALLED, turns)
                rest = answered.removeprefix(_before_last_tag(unanswered))
                closers.update(_TAG.findall(unanswered)[-1:])
                if _RETURNED in rest and not answered.startswith(unanswered):
                    closers.update(_TAG.findall(rest)[:1])
                returned = after(_RETURNED, turns)
                awaiting = after(_RETURNED, turns, True)
                if header not in awaiting:
                    openers |= dict.fromkeys(_TAG.findall(returned)[-1:], awaiting.removeprefix(returned))
        patterns = (f"{re.escape(start)}(?:{re.escape(rest)})?" for start, rest in openers.items() if start)
        return cls(_any_of(patterns), _any_of(map(re.escape, closers)))


def _before_last_tag(text: str) -> str:
    return text[: max((tag.start() for tag in _TAG.finditer(text)), default=0)]


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(sorted(patterns, key=len, reverse=True)) or "(?!)")
