"""Writes replies in OpenAI's forms, whole or as the chunks of a stream."""

import abc
import json
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from starlette.responses import Response

from jaxmodels.inference.engine import Event
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.passes import Token
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inputs.text.tokenizer import Tokenizer

Json = dict[str, Any]


def json_response(body: Json, status: int = 200) -> Response:
    """Escapes all but ASCII, since an error may quote a broken character that UTF-8 cannot hold."""
    return Response(json.dumps(body), status, media_type="application/json")


class Completion(abc.ABC):
    """The response to one request, which has a choice for each generation."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, generations: Sequence[Generation], n: int, model: str, tokenizer: Tokenizer, *, logprobs: bool
    ) -> None:
        self.generations = generations
        self._n = n
        self._tokenizer = tokenizer
        self._wants_logprobs = logprobs
        self._header = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for _ in events:
            pass
        choices = []
        for generation in self.generations:
            indices = range(len(generation.reply.token_ids))
            choices.append(self._choice(generation, indices, self.content(generation), is_last=True))
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def chunks(self, events: AsyncIterator[Event], *, with_usage: bool) -> AsyncIterator[Json]:
        # The engine's thread runs ahead of the events, so they are counted here.
        header = self._header | {"object": self.chunk_object}
        tokens_sent = dict.fromkeys(self.generations, 0)
        async for generation, delta in events:
            index = tokens_sent[generation]
            tokens_sent[generation] += 1
            is_first = index == 0
            if is_first or self._wants_logprobs or delta != Delta():
                content = self.addition(generation, delta, is_first=is_first)
                indices = range(len(generation.reply.token_ids))[index : index + 1]
                choice = self._choice(generation, indices, content, is_last=bool(delta.finish_reason))
                yield header | {"choices": [choice]}
        if with_usage:
            yield header | {"choices": [], "usage": self._usage()}

    def _choice(self, generation: Generation, indices: range, content: Json, is_last: bool) -> Json:
        logprobs = self.logprobs(generation, indices) if self._wants_logprobs else None
        reason = self.finish_reason(generation) if is_last else None
        return {"index": self.generations.index(generation), **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        # A prompt counts once, however many choices answer it.
        prompt_tokens = sum(len(generation.prompt.token_ids) for generation in self.generations[:: self._n])
        cached_tokens = sum(generation.cached_tokens for generation in self.generations[:: self._n])
        completion_tokens = sum(len(generation.reply.token_ids) for generation in self.generations)
        return {
            "prompt_tokens": prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def spelt(self, token: int) -> str:
        return self._tokenizer.spell([token])

    def finish_reason(self, generation: Generation) -> str:
        return "stop" if generation.reply.finish_reason == "stop" else "length"

    @abc.abstractmethod
    def content(self, generation: Generation) -> Json: ...

    @abc.abstractmethod
    def addition(self, generation: Generation, delta: Delta, *, is_first: bool) -> Json: ...

    @abc.abstractmethod
    def logprobs(self, generation: Generation, indices: range) -> Json: ...


class ChatCompletion(Completion):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def finish_reason(self, generation: Generation) -> str:
        reason = super().finish_reason(generation)
        return "tool_calls" if reason == "stop" and generation.reply.tool_calls else reason

    def content(self, generation: Generation) -> Json:
        reply = generation.reply
        content = None if reply.tool_calls and not reply.answer else reply.answer
        calls = [_openai_call(call) for call in reply.tool_calls]
        parts = _non_empty(reasoning_content=reply.reasoning, tool_calls=calls)
        return {"message": {"role": "assistant", "content": content, **parts}}

    def addition(self, generation: Generation, delta: Delta, *, is_first: bool) -> Json:
        calls = [_openai_call(call) | {"index": generation.reply.tool_calls.index(call)} for call in delta.tool_calls]
        parts = _non_empty(content=delta.answer, reasoning_content=delta.reasoning, tool_calls=calls)
        return {"delta": {"role": "assistant", "content": "", **parts} if is_first else parts}

    def logprobs(self, generation: Generation, indices: range) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self.spelt(token)
            # A token that is only part of a character has no text to take the bytes from.
            encoded = None if "\ufffd" in text else list(text.encode())
            return {"token": text, "logprob": logprob, "bytes": encoded}

        content = []
        for index in indices:
            chosen = entry(generation.reply.token_ids[index], generation.reply.logprobs[index])
            likeliest = [entry(token, logprob) for token, logprob in generation.top_logprobs[index]]
            content.append(chosen | {"top_logprobs": likeliest})
        return {"content": content}


class TextCompletion(Completion):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _echoed: Mapping[Generation, str] = {}

    def echo(self, prompts: Sequence[str | list[int]]) -> None:
        """Makes each choice start with its prompt."""
        texts = [prompt if isinstance(prompt, str) else self._tokenizer.spell(prompt) for prompt in prompts]
        self._echoed = {generation: texts[index // self._n] for index, generation in enumerate(self.generations)}

    def content(self, generation: Generation) -> Json:
        return {"text": self._echoed.get(generation, "") + generation.reply.text}

    def addition(self, generation: Generation, delta: Delta, *, is_first: bool) -> Json:
        prompt = self._echoed.get(generation, "") if is_first else ""
        return {"text": prompt + delta.text}

    def logprobs(self, generation: Generation, indices: range) -> Json:
        reply = generation.reply
        tokens = [Token(reply.token_ids[i], reply.logprobs[i], generation.top_logprobs[i]) for i in indices]
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        if generation.ranks_prompt and indices.start == 0:
            # Nothing predicts a prompt's first token.
            first = self.spelt(generation.prompt.token_ids[0])
            columns = {"tokens": [first], "token_logprobs": [None], "top_logprobs": [None]}
            tokens = generation.ranked_prompt + tokens
        for token in tokens:
            likeliest = token.likeliest[: generation.settings.top_logprobs]
            columns["tokens"].append(self.spelt(token.id))
            columns["token_logprobs"].append(token.logprob)
            # Tokens may share a spelling, which then keeps the likeliest one's value.
            columns["top_logprobs"].append({self.spelt(other): logprob for other, logprob in reversed(likeliest)})
        return columns


def _non_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _openai_call(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
