"""A conversation that keeps its KV cache between turns."""

from collections.abc import Iterator
from typing import Any

from jaxmodels.data.rows.turns import text_of
from jaxmodels.inference.engine import Event
from jaxmodels.inference.prefix_cache import FEW_PREFIXES, PrefixCache
from jaxmodels.inference.requests import Conversation, Request, messages_of
from jaxmodels.inference.runner import Runner
from jaxmodels.inputs.media import TOWER_OF
from jaxmodels.inputs.prompt import Message


class ChatSession:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._prefixes: PrefixCache | None = None

    def turn(self, messages: list[Message], new: Conversation, request: Request) -> Iterator[Event]:
        """Answers the new text or messages, token by token. They join `messages` once the reply is whole."""
        turn = messages_of(new, request)
        options: Any = {name: value for name, value in request.items() if name not in TOWER_OF}
        prompt = self._runner.prompt([*messages, *turn], False, options)
        generation = self._runner.generation(prompt, options)
        generation.in_conversation = True
        self._prefixes = self._runner.prefix_cache(self._prefixes, FEW_PREFIXES, keeps_newest=True)
        for _, delta in self._runner.engine(1, self._prefixes).run([generation]):
            if delta.finish_reason:
                messages += turn
                message = generation.reply.message
                if request.get("continue_final_message"):
                    begun = messages.pop()
                    message = {**begun, **message, "content": text_of(begun) + message["content"]}
                messages.append(message)
            yield generation, delta
