"""Turns a checked request into jobs for the engine."""

import functools
import json
import secrets
from dataclasses import dataclass, replace
from typing import Any

from jaxmodels.data.rows.turns import standard_turn
from jaxmodels.inference.generation import Generation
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
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools if body.tool_choice != "none"]
        variables = self._template_variables(body)
        self._check_characters([turns, tools, variables], "messages")
        options = Request(tools=tools)
        if body.reasoning_effort:
            options["thinking"] = body.reasoning_effort != "none"
        prompt = self.runner.prompt(turns, False, options, variables=variables)
        if wanted := body.max_completion_tokens:
            options["max_new_tokens"] = wanted
        return self._jobs(prompt, body, options, body.top_logprobs, "messages")

    def completions(self, body: CompletionRequest) -> list[Generation]:
        jobs = []
        syntax = syntax_of(self.runner.tokenizer, has_tools=False).unparsed()
        for given in body.prompt:
            self._check_characters(given, "prompt")
            prompt = self.runner.prompt(given, raw=True) if isinstance(given, str) else Prompt(tuple(given))
            jobs += self._jobs(prompt, body, Request(), body.logprobs or 0, "prompt", syntax)
        return jobs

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

    def _jobs(
        self, prompt: Prompt, body: GenerationRequest, own: Request, top: int, param: str, syntax: Syntax | None = None
    ) -> list[Generation]:
        if len(prompt.token_ids) >= self.context:
            raise self._too_long(f"{len(prompt.token_ids):,} tokens", param)
        vocabulary = self.runner.module.decoder_config.vocab_size
        for name, tokens in (("logit_bias", body.logit_bias), (param, prompt.token_ids)):
            if not all(0 <= token < vocabulary for token in tokens):
                raise ApiError(400, f"Give `{name}` token ids from 0 to {vocabulary - 1}.", name)
        options: Any = body.model_dump(include={*Sampling._fields, "stop"}) | {
            "top_k": body.top_k and max(body.top_k, 0),
            "seed": secrets.randbits(31) if body.seed is None else body.seed % 2**31,
            "max_new_tokens": body.max_tokens or (None if self.runner.has_own_limit else self.context),
        }
        jobs = [self.runner.job(prompt, options | own, number, syntax) for number in range(body.n)]
        for job in jobs:
            bias = {**body.logit_bias, **job.settings.logit_bias}
            job.settings = replace(job.settings, logit_bias=bias, top_logprobs=top)
            job.context = self.context
        return jobs


@functools.cache
def _notice(name: str) -> None:
    log.warning("%s has no effect on this server.", name)
