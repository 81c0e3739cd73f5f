"""A reply, and the generation that builds it token by token."""

import json
from collections.abc import Collection
from dataclasses import InitVar, dataclass, field
from typing import Any, Literal

from jaxmodels.errors import InputError
from jaxmodels.inference.passes import Token
from jaxmodels.inference.replies.parser import Delta, ReplyParser
from jaxmodels.inference.settings import GenerationSettings
from jaxmodels.inference.structured.constraint import Constraint
from jaxmodels.inference.structured.structure import Structure
from jaxmodels.inputs.prompt import Prompt


@dataclass
class Reply:
    prompt_token_ids: list[int]
    text: str = ""
    """The answer, without the reasoning and the tool calls."""
    token_ids: list[int] = field(default_factory=list)
    """The generated ids, with the stop token if one was reached."""
    logprobs: list[float] = field(default_factory=list)
    """The model's own log-probability of each new token, before temperature and penalties."""
    finish_reason: Literal["stop", "length", "context"] | None = None
    answer: str = ""
    """The same as `text`."""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """In the transformers chat form, whose `arguments` are a dictionary."""
    structure: InitVar[Structure | None] = None

    def __post_init__(self, structure: Structure | None) -> None:
        self._structure = structure or Structure()

    @property
    def parsed(self) -> Any:
        """The answer to a `schema`: an instance of its pydantic class, or the JSON's value. None for a tool's call."""
        if self._structure.schema is None:
            raise InputError("The reply was not held to a schema. Give `schema=`, or read `text`.")
        if self.finish_reason != "stop":
            cure = "Shorten the prompt" if self.finish_reason == "context" else "Raise `max_new_tokens`"
            raise InputError(f"The reply was cut short after {len(self.token_ids)} tokens, so it is not valid. {cure}.")
        if self.tool_calls:
            return None
        schema_class = self._structure.schema_class
        return schema_class.model_validate_json(self.text) if schema_class else json.loads(self.text)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.answer}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


@dataclass(eq=False)
class Generation:
    """One reply that an `Engine` is asked for."""

    prompt: Prompt
    settings: GenerationSettings
    parser: ReplyParser
    context: int
    """The most tokens that the prompt and the reply may have together."""
    number: int = 0
    """Seeds the sampling beside the seed, so that equal prompts of one batch get different replies."""
    constraint: Constraint | None = None
    ranks_prompt: bool = False
    """Whether the engine is to fill `ranked_prompt`."""
    in_conversation: bool = False
    """Whether later prompts may repeat its messages and its reply, so that their KV cache is worth keeping."""
    cancelled: bool = False
    """Any thread may set this, to free the generation's slot."""
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.reply = Reply(list(self.prompt.token_ids), structure=self.settings.structure)
        self.cached_tokens = 0
        """How many of the prompt's tokens came from the prefix cache."""
        self.ranked_prompt: list[Token] = []
        """The prompt's tokens after its first, with their log-probabilities."""
        self.top_logprobs: list[list[tuple[int, float]]] = []

    @property
    def is_over(self) -> bool:
        return bool(self.reply.finish_reason or self.error or self.cancelled)

    @property
    def last_token(self) -> int:
        token_ids = self.reply.token_ids or self.prompt.token_ids
        return token_ids[-1]

    @property
    def tokens_left(self) -> int:
        longest_reply = min(self.settings.max_new_tokens, self.context - len(self.prompt.token_ids))
        return longest_reply - len(self.reply.token_ids)

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids) + len(self.reply.token_ids)

    def extend(self, token: Token, stop_ids: Collection[int]) -> Delta:
        if self.constraint:
            self.constraint.advance(token.id)
        reply = self.reply
        is_stop = token.id in stop_ids
        reply.token_ids.append(token.id)
        reply.logprobs.append(token.logprob)
        self.top_logprobs.append(token.likeliest)
        delta = self.parser.read(None if is_stop else token.id, is_last=is_stop or not self.tokens_left)
        reply.text += delta.text
        reply.answer += delta.answer
        reply.reasoning += delta.reasoning
        reply.tool_calls += delta.tool_calls
        if is_stop or self.parser.has_stopped:
            delta.finish_reason = "stop"
        elif not self.tokens_left:
            delta.finish_reason = "length" if len(reply.token_ids) == self.settings.max_new_tokens else "context"
        reply.finish_reason = delta.finish_reason
        return delta
