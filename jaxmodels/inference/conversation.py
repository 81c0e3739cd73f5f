"""Fits a client's conversation to what a chat template can render."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxmodels.data.rows.turns import text_of
from jaxmodels.errors import InputError
from jaxmodels.inputs.prompt import Message, PromptBuilder, content_parts
from jaxmodels.inputs.text.template import ChatTemplate

_END_MARK = "\ufdd1"
"""A character that Unicode keeps for a program's own use."""


def with_renderable_system(messages: Sequence[Message], template: ChatTemplate) -> list[Message]:
    """Joins all system messages into an opening one, if the template takes no other, as Qwen3.5's does not."""
    if not any(message["role"] == "system" for message in messages[1:]) or _shows_a_late_system_message(template):
        return list(messages)
    system_messages = [message for message in messages if message["role"] == "system"]
    if any(part["type"] != "text" for message in system_messages for part in content_parts(message)):
        raise InputError("A system message holds a picture or a clip. Put it into a user's message.")
    joined = {"role": "system", "content": "\n\n".join(map(text_of, system_messages))}
    return [joined, *(message for message in messages if message["role"] != "system")]


@functools.cache
def _shows_a_late_system_message(template: ChatTemplate) -> bool:
    messages = [{"role": role, "content": "Hi"} for role in ("system", "user", "assistant", "system", "user")]
    messages[3]["content"] = "lateword"
    with contextlib.suppress(InputError):
        return "lateword" in template.render(messages, bos_token="", eos_token="")
    return False


class ContinuingBuilder(PromptBuilder):
    """Renders a conversation up to the end of its last message's text, so that the model goes on with that."""

    def render(self, turns: Sequence[Message], await_reply: bool, variables: Mapping[str, Any]) -> str:
        if not turns or turns[-1]["role"] != "assistant" or turns[-1].get("tool_calls"):
            raise InputError("`continue_final_message` needs an assistant's text as the last message. Add one.")
        *earlier, last = turns
        marked = {**last, "content": text_of(last) + _END_MARK}
        unfinished, mark, _ = super().render([*earlier, marked], False, variables).rpartition(_END_MARK)
        if not mark:
            raise InputError("The chat template drops the last message's end. Leave out `continue_final_message`.")
        return unfinished
