"""What a caller may ask a language model for."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from jaxmodels.data.rows.cells import listed
from jaxmodels.data.rows.tools import standard_tool
from jaxmodels.errors import InputError
from jaxmodels.inputs.audio.loading import AudioSource
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.pictures.image import ImageSource
from jaxmodels.inputs.pictures.video import VideoSource
from jaxmodels.inputs.prompt import Message, user_turn

Conversation = str | Sequence[Message]
"""One user turn, or messages in the transformers chat form."""


class Options(TypedDict, total=False):
    """Sampling defaults to the checkpoint's generation_config.json, and to greedy where that is silent."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    """The reply ends before the first of these strings in its answer."""
    system: str
    tools: Sequence[Mapping[str, Any]]
    """The JSON schemas of the functions that the model may call, as transformers and OpenAI take them."""
    tool_choice: str | Mapping[str, Any]
    """Either auto, none, required, or the one tool to call: its name, or OpenAI's form of that."""
    parallel_tool_calls: bool
    """If False, the reply ends with its first call."""
    schema: Mapping[str, Any] | type
    """A JSON schema or a pydantic class, which the answer meets. {"type": "object"} is JSON mode."""
    continue_final_message: bool
    """Whether the model goes on with the last message, which is the assistant's, and starts no new one."""
    thinking: bool
    """Whether the model reasons before it answers. The default is a fine-tune's own, or else the template's."""


class Request(Options, total=False):
    """Media to put before the text of a user turn: one of each kind, or a list."""

    image: ImageSource | list[ImageSource]
    audio: AudioSource | list[AudioSource]
    video: VideoSource | list[VideoSource]


def tools_of(request: Request) -> list[dict[str, Any]]:
    tools = None if request.get("tool_choice") == "none" else request.get("tools")
    schemas = tools if isinstance(tools, tuple) else listed(tools)
    return [standard_tool(schema) for schema in schemas]


def with_system(messages: Sequence[Message], system: str | None) -> list[Message]:
    if not system:
        return list(messages)
    if any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages):
        raise InputError("The conversation has a system message already. Give that or the option, not both.")
    return [{"role": "system", "content": system}, *messages]


def messages_of(prompt: Conversation, request: Request) -> Sequence[Message]:
    """Returns the prompt as messages, with the request's media in them."""
    sources: dict[str, Any] = {}
    for kind in TOWER_OF:
        source = request.get(kind)
        if source is not None:
            sources[kind] = source if isinstance(source, list) else [source]
    if isinstance(prompt, str):
        return [user_turn(prompt, **sources)]
    if sources:
        raise InputError("With a list of messages, put each image or clip inside its message's content.")
    return prompt
