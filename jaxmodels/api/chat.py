"""The public `Chat`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack

from jaxmodels.inference.chat import ChatSession
from jaxmodels.inference.engine import Event, final_reply
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inference.requests import Conversation, Request, with_system
from jaxmodels.inference.runner import Runner


class Chat:
    """A conversation that keeps its KV cache between turns. `Model.chat` makes one."""

    def __init__(self, runner: Runner, system: str | None, tools: Sequence[Mapping[str, Any]] | None = None) -> None:
        self.messages = with_system([], system)
        self._session = ChatSession(runner)
        self._defaults = Request(tools=tools) if tools else Request()

    def send(self, text: Conversation, **request: Unpack[Request]) -> Reply:
        """Answers a user's text, or a list of messages such as the results of the last reply's tool calls."""
        return final_reply(self._turn(text, request))

    def stream(self, text: Conversation, **request: Unpack[Request]) -> Iterator[str]:
        """Yields the reply's text as it comes. The turn joins `messages` only once its reply is whole."""
        return (delta.text for _, delta in self._turn(text, request) if delta.text)

    def stream_deltas(self, text: Conversation, **request: Unpack[Request]) -> Iterator[Delta]:
        """Streams as `stream` does, and yields what each token adds to the answer, the reasoning and the calls."""
        return (delta for _, delta in self._turn(text, request))

    def _turn(self, text: Conversation, request: Request) -> Iterator[Event]:
        return self._session.turn(self.messages, text, self._defaults | request)
