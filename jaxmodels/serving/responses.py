"""Writes replies in OpenAI's forms, whole or as the chunks of a stream."""

import abc
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response

from jaxmodels.inference.engine import Event
from jaxmodels.inference.generation import Generation
from jaxmodels.inference.replies.parser import Delta
from jaxmodels.inputs.text.tokenizer import Tokenizer

Json = dict[str, Any]


def json_response(body: Json, status: int = 200) -> Response:
    """Escapes all but ASCII, since an error may quote a broken character that UTF-8 cannot hold."""
    return Response(json.dumps(body), status, media_type="application/json")


class Completion(abc.ABC):
    """The response to one request, which has a choice for each job."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, jobs: Sequence[Generation], n: int, model: str, tokenizer: Tokenizer, *, logprobs: bool) -> None:
        self.jobs = jobs
        self._n = n
        self._tokenizer = tokenizer
        self._wants_logprobs = logprobs
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, events: AsyncIterator[Event]) -> Json:
        async for _ in events:
            pass
        choices = [self._choice(job, range(len(job.reply.token_ids)), self.content(job), True) for job in self.jobs]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def chunks(self, events: AsyncIterator[Event], *, with_usage: bool) -> AsyncIterator[Json]:
        # The engine's thread runs ahead of the events, so they are counted here.
        head = self._head | {"object": self.chunk_object}
        tokens_sent = dict.fromkeys(self.jobs, 0)
        async for job, delta in events:
            place = tokens_sent[job]
            tokens_sent[job] = tokens_sent[job] + 1
            if not place or self._wants_logprobs or delta != Delta():
                content = self.addition(job, delta, is_first=not place)
                yield head | {"choices": [self._choice(job, [place], content, bool(delta.finish_reason))]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    def _choice(self, job: Generation, places: Sequence[int], content: Json, is_last: bool) -> Json:
        logprobs = self.logprobs(job, places) if self._wants_logprobs else None
        reason = self.finish_reason(job) if is_last else None
        return {"index": self.jobs.index(job), **content, "logprobs": logprobs, "finish_reason": reason}

    def _usage(self) -> Json:
        read = sum(len(job.prompt.token_ids) for job in self.jobs[:: self._n])
        written = sum(len(job.reply.token_ids) for job in self.jobs)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def spelt(self, token: int) -> str:
        return self._tokenizer.spell([token])

    def finish_reason(self, job: Generation) -> str:
        return "stop" if job.reply.finish_reason == "stop" else "length"

    @abc.abstractmethod
    def content(self, job: Generation) -> Json: ...

    @abc.abstractmethod
    def addition(self, job: Generation, delta: Delta, *, is_first: bool) -> Json: ...

    @abc.abstractmethod
    def logprobs(self, job: Generation, places: Sequence[int]) -> Json: ...


class ChatCompletion(Completion):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def finish_reason(self, job: Generation) -> str:
        reason = super().finish_reason(job)
        return "tool_calls" if reason == "stop" and job.reply.tool_calls else reason

    def content(self, job: Generation) -> Json:
        reply = job.reply
        content = None if reply.tool_calls and not reply.answer else reply.answer
        parts = _filled(reasoning_content=reply.reasoning, tool_calls=[*map(_call, reply.tool_calls)])
        return {"message": {"role": "assistant", "content": content, **parts}}

    def addition(self, job: Generation, delta: Delta, *, is_first: bool) -> Json:
        calls = [_call(call) | {"index": job.reply.tool_calls.index(call)} for call in delta.tool_calls]
        parts = _filled(content=delta.answer, reasoning_content=delta.reasoning, tool_calls=calls)
        return {"delta": {"role": "assistant", "content": "", **parts} if is_first else parts}

    def logprobs(self, job: Generation, places: Sequence[int]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = self.spelt(token)
            # A token that is only part of a character has no text to take the bytes from.
            return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else [*text.encode()]}

        return {
            "content": [
                entry(job.reply.token_ids[place], job.reply.logprobs[place])
                | {"top_logprobs": [entry(*each) for each in job.top_logprobs[place]]}
                for place in places
            ]
        }


class TextCompletion(Completion):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def content(self, job: Generation) -> Json:
        return {"text": job.reply.text}

    def addition(self, job: Generation, delta: Delta, *, is_first: bool) -> Json:
        return {"text": delta.text}

    def logprobs(self, job: Generation, places: Sequence[int]) -> Json:
        return {
            "tokens": [self.spelt(job.reply.token_ids[place]) for place in places],
            "token_logprobs": [job.reply.logprobs[place] for place in places],
            # Tokens may share a spelling, which then keeps the likeliest one's value.
            "top_logprobs": [
                {self.spelt(token): logprob for token, logprob in reversed(job.top_logprobs[place])} for place in places
            ],
        }


def _filled(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _call(call: Json) -> Json:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
