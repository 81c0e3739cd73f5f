"""Turns a checked request into generations for the engine."""

import functools
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.data.rows.turns import standard_turn
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.options import SEED_LIMIT
from jaxmodels.inference.replies.syntax import Syntax, syntax_of
from jaxmodels.inference.requests import Request
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.sampling import Sampling
from jaxmodels.inputs.prompt import Prompt
from jaxmodels.progress import log
from jaxmodels.serving.errors import ApiError
from jaxmodels.serving.schema import ChatRequest, CompletionRequest, GenerationRequest

# Few tokens are longer, so a longer text is refused before time and memory go into tokenising it.
_MAX_CHARACTERS_PER_TOKEN = 32
_SET_BY_THE_SERVER = ("messages", "tools", "add_generation_prompt", "self")


@dataclass(frozen=True)
class GenerationMaker:
    runner: Runner
    context: int
    """The most tokens that a prompt and its reply may have together."""

    def chat(self, body: ChatRequest) -> list[Generation]:
        for name in body.without_effect():
            _notice(name)
        turns = [standard_turn(message.as_turn()) for message in body.messages]
        # `strict` is for the grammar, and the model is not shown it.
        tools = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools]
        variables = self._template_variables(body)
        self._check_characters([turns, tools, variables], "messages")
        options = Request(
            tools=tools,
            tool_choice=body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(),
            parallel_tool_calls=body.parallel_tool_calls,
            continue_final_message=body.continue_final_message,
        )
        if (schema := body.response_format.as_schema()) is not None:
            options["schema"] = schema
        if body.reasoning_effort:
            options["thinking"] = body.reasoning_effort != "none"
        prompt = self.runner.prompt(turns, False, options, variables=variables)
        options["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
        if body.max_completion_tokens:
            options["max_new_tokens"] = body.max_completion_tokens
        generations = self._generations(prompt, body, options, body.top_logprobs, "messages")
        for generation in generations:
            generation.in_conversation = True
        return generations

    def completions(self, body: CompletionRequest) -> list[Generation]:
        generations = []
        syntax = syntax_of(self.runner.tokenizer, has_tools=False).unparsed()
        for text_or_ids in body.prompt:
            self._check_characters(text_or_ids, "prompt")
            if isinstance(text_or_ids, str):
                prompt = self.runner.prompt(text_or_ids, raw=True)
            else:
                prompt = Prompt(tuple(text_or_ids))
            generations += self._generations(prompt, body, Request(), body.logprobs or 0, "prompt", syntax)
        for generation in generations:
            generation.ranks_prompt = body.echo and body.logprobs is not None
            if body.max_tokens == 0:
                generation.settings = replace(generation.settings, max_new_tokens=0)
        return generations

    def _template_variables(self, body: ChatRequest) -> dict[str, Any]:
        template = self.runner.tokenizer.template
        variables = dict(body.chat_template_kwargs)
        for name in variables:
            if name in _SET_BY_THE_SERVER or not (template and template.mentions(name)):
                raise ApiError(400, f"The chat template takes no `{name:.80}`. Leave it out.", "chat_template_kwargs")
        if body.reasoning_effort not in (None, "none") and template and template.mentions("reasoning_effort"):
            variables["reasoning_effort"] = body.reasoning_effort
        return variables

    def _check_characters(self, value: Any, param: str) -> None:
        count = len(json.dumps(value, ensure_ascii=False, default=lambda medium: ""))
        if count > _MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self._too_long(f"{count:,} characters", param)

    def _too_long(self, size: str, param: str) -> ApiError:
        message = f"The prompt has {size}, and the server's context is {self.context:,} tokens. Shorten it."
        return ApiError(400, message, param, "context_length_exceeded")

    def _generations(
        self,
        prompt: Prompt,
        body: GenerationRequest,
        route_options: Request,
        top_logprobs: int,
        param: str,
        syntax: Syntax | None = None,
    ) -> list[Generation]:
        """Makes the `n` generations of one prompt. An error names `param` as the field that the prompt came from."""
        if len(prompt.token_ids) >= self.context:
            raise self._too_long(f"{len(prompt.token_ids):,} tokens", param)
        self._check_token_ids(body.logit_bias, "logit_bias")
        self._check_token_ids(prompt.token_ids, param)
        options = self._common_options(body) | route_options
        generations = [self.runner.generation(prompt, options, number, syntax) for number in range(body.n)]
        for generation in generations:
            bias = {**body.logit_bias, **generation.settings.logit_bias}
            generation.settings = replace(generation.settings, logit_bias=bias, top_logprobs=top_logprobs)
            generation.context = self.context
        return generations

    def _check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        vocab_size = self.runner.module.decoder_config.vocab_size
        if not all(0 <= token_id < vocab_size for token_id in token_ids):
            raise ApiError(400, f"Give `{param}` token ids from 0 to {vocab_size - 1}.", param)

    def _common_options(self, body: GenerationRequest) -> Request:
        """Returns the options that both routes take. One that is None keeps the checkpoint's default."""
        options: Any = body.model_dump(include={*Sampling._fields, "stop"})
        if body.top_k == -1:
            options["top_k"] = 0
        options["seed"] = secrets.randbelow(SEED_LIMIT) if body.seed is None else body.seed % SEED_LIMIT
        options["max_new_tokens"] = body.max_tokens or None
        if body.max_tokens is None and not self.runner.has_length_limit:
            options["max_new_tokens"] = self.context
        return options


@functools.cache
def _notice(name: str) -> None:
    log.warning("%s has no effect on this server.", name)
