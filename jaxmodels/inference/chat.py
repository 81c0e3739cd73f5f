"""A conversation that keeps its KV cache between turns."""

from collections.abc import Iterator
from typing import Any

from jaxmodels.data.rows.turns import text_of
from jaxmodels.inference.engine import Event
from jaxmodels.inference.requests import Conversation, Request, messages_of
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.session import DecodeSession
from jaxmodels.inputs.media import TOWER_OF, Media
from jaxmodels.inputs.prompt import Message, Prompt


class ChatSession:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._last_turn: tuple[DecodeSession, Prompt] | None = None

    def turn(self, messages: list[Message], new: Conversation, request: Request) -> Iterator[Event]:
        """Answers the new text or messages, token by token. They join `messages` once the reply is whole."""
        turn = messages_of(new, request)
        options: Any = {name: value for name, value in request.items() if name not in TOWER_OF}
        prompt = self._runner.prompt([*messages, *turn], False, options)
        generation = self._runner.generation(prompt, options)
        generation.session = self._session_for(generation.prompt)
        self._last_turn = None  # An interrupted turn leaves the cache in no known state.
        for _, delta in self._runner.engine(1).run([generation]):
            if delta.finish_reason:
                messages += turn
                message = generation.reply.message
                if request.get("continue_final_message"):
                    begun = messages.pop()
                    message = {**begun, **message, "content": text_of(begun) + message["content"]}
                messages.append(message)
                self._last_turn = generation.session, generation.prompt
            yield generation, delta

    def _session_for(self, prompt: Prompt) -> DecodeSession:
        """Starts afresh if the template or the user rewrote an earlier turn, since a sliding cache cannot rewind."""
        if self._last_turn:
            session, earlier_prompt = self._last_turn
            cached_ids = session.history[0]
            prefill_ids = prompt.token_ids[:-1]
            same_tokens = list(prefill_ids[: len(cached_ids)]) == cached_ids
            if same_tokens and all(map(Media.same_content, earlier_prompt.media, prompt.media)):
                return session
        return self._runner.session(1)
