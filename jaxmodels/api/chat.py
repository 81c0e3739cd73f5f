"""A conversation."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Unpack

from jaxmodels.api.requests import Request, messages_of
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.reader import Reader
from jaxmodels.inputs.media import Media
from jaxmodels.inputs.prompt import Message, Prompt

if TYPE_CHECKING:
    from jaxmodels.api.model import Model


class Chat:
    """A conversation that keeps its cache between turns. `Model.chat` makes one."""

    def __init__(self, model: "Model", messages: list[Message]) -> None:
        self.messages = messages
        self._model = model
        self._read: tuple[Reader, Prompt] | None = None

    def send(self, text: str, **request: Unpack[Request]) -> Reply:
        *_, (_, reply) = self._turn(text, request)
        return reply

    def stream(self, text: str, **request: Unpack[Request]) -> Iterator[str]:
        """A turn joins `messages` only once its reply is whole."""
        return (piece for piece, _ in self._turn(text, request) if piece)

    def _turn(self, text: str, request: Request) -> Iterator[tuple[str, Reply]]:
        turn = messages_of(text, request)
        switches = Request(thinking=request["thinking"]) if "thinking" in request else None
        generator, prompt = (
            self._model._generator(request),
            self._model._prompt([*self.messages, *turn], False, switches),
        )
        reader = self._reader_for(prompt)
        self._read = None  # An interrupted turn leaves the cache in no known state.
        for piece, reply in generator.stream(reader, prompt):
            if reply.finish_reason:
                self.messages += [*turn, {"role": "assistant", "content": reply.text}]
                self._read = reader, prompt
            yield piece, reply

    def _reader_for(self, prompt: Prompt) -> Reader:
        """Templates and users may rewrite earlier turns, and a sliding cache cannot be wound back."""
        if self._read:
            reader, earlier = self._read
            same_tokens = list(prompt.token_ids[:-1][: len(reader.history[0])]) == reader.history[0]
            if same_tokens and all(map(Media.same_content, earlier.media, prompt.media)):
                return reader
        return self._model._reader(1)
