"""The routes."""

import contextlib
import dataclasses
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import anyio
from starlette.applications import Starlette
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from jaxmodels.errors import InputError
from jaxmodels.inference import requests
from jaxmodels.inference.generation import Reply
from jaxmodels.inference.prefix_cache import SERVED_PREFIXES
from jaxmodels.inference.runner import Runner
from jaxmodels.inference.transcription import Recording, joined
from jaxmodels.inputs.media import TRANSCRIPTION_PROMPT
from jaxmodels.serving.errors import ApiError, as_api_error, without_paths
from jaxmodels.serving.generations import GenerationMaker
from jaxmodels.serving.guard import Access, Guard
from jaxmodels.serving.responses import ChatCompletion, Completion, Json, TextCompletion, json_response
from jaxmodels.serving.schema import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    TranscriptionRequest,
    read_body,
)
from jaxmodels.serving.worker import Worker

MAX_RECORDING_SECONDS = 1800

# Decoding media takes memory, so few requests do it at once, and only those that will soon have a slot.
_PREPARING_AT_ONCE = 2

Result = TypeVar("Result")


def make_app(
    runner: Runner, name: str, *, slots: int, max_queue: int, context: int, api_key: str | None, is_public: bool = False
) -> Starlette:
    api = _Api(runner, name, slots, context)

    @contextlib.asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        with api.worker.running():
            yield

    routes = [
        Route("/health", api.health),
        Route("/v1/models", api.models),
        Route("/v1/models/{name:path}", api.model),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.completions, methods=["POST"]),
        Route("/v1/audio/transcriptions", api.transcriptions, methods=["POST"]),
    ]

    def refuse(request: Request, error: Any) -> Response:
        message = f"{error.detail.rstrip('.')}."
        if error.status_code in (404, 405):
            api_routes = [_describe(route) for route in routes if route.path != "/health"]
            message += f" The routes are {', '.join(api_routes)}."
        return ApiError(error.status_code, message).response()

    guard = Middleware(Guard, Access(api_key, is_public), slots + max_queue)
    return Starlette(routes=routes, middleware=[guard], exception_handlers={HTTPException: refuse}, lifespan=lifespan)


def _describe(route: Route) -> str:
    method = "POST" if "POST" in (route.methods or ()) else "GET"
    return f"{method} {route.path.replace(':path', '')}"


class _Api:
    def __init__(self, runner: Runner, name: str, slots: int, context: int) -> None:
        self.worker = Worker(runner.engine(slots, runner.prefix_cache(most=SERVED_PREFIXES)))
        self._runner = runner
        self._name = name
        self._maker = GenerationMaker(runner, context)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "jaxmodels"}
        self._turn_semaphore = anyio.Semaphore(slots + _PREPARING_AT_ONCE)
        self._threads = anyio.CapacityLimiter(_PREPARING_AT_ONCE)

    async def health(self, _: Request) -> Response:
        engine = self.worker.engine
        waiting = len(engine.waiting) + self._turn_semaphore.statistics().tasks_waiting
        return json_response({"status": "ok", "running": len(engine.running), "waiting": waiting})

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return json_response(self._card)

    async def chat(self, request: Request) -> Response:
        body = await self._in_thread(read_body, ChatRequest, await request.body(), self._maker.context)
        await self._await_turn(request, body.model)
        generations = await self._in_thread(self._maker.chat, body)
        completion = ChatCompletion(generations, body.n, self._name, self._runner.tokenizer, logprobs=body.logprobs)
        return await self._respond(request, body, completion)

    async def completions(self, request: Request) -> Response:
        tokens = MAX_CHOICES * self._maker.context
        body = await self._in_thread(read_body, CompletionRequest, await request.body(), tokens)
        await self._await_turn(request, body.model)
        generations = await self._in_thread(self._maker.completions, body)
        logprobs = body.logprobs is not None
        completion = TextCompletion(generations, body.n, self._name, self._runner.tokenizer, logprobs=logprobs)
        if body.echo:
            completion.echo(body.prompt)
        return await self._respond(request, body, completion)

    async def transcriptions(self, request: Request) -> Response:
        async with request.form(max_files=1) as form:
            fields = {
                key: await value.read() if isinstance(value, UploadFile) else value for key, value in form.items()
            }
        body = TranscriptionRequest.model_validate(fields)
        await self._await_turn(request, body.model)
        recording = await self._in_thread(Recording, self._runner, body.file, MAX_RECORDING_SECONDS)
        options = requests.Request(temperature=body.temperature or 0)
        generations = recording.generations(_transcription_prompt(body), options)
        replies: list[Reply] = []
        while group := await self._in_thread(lambda: list(itertools.islice(generations, self.worker.engine.slots))):
            with self.worker.events(group) as events:
                async for _ in events:
                    pass
            replies += [generation.reply for generation in group]
        segments = recording.segments(replies)
        if body.response_format == "text":
            return PlainTextResponse(joined(segments) + "\n")
        result: Json = {"text": joined(segments)}
        if body.response_format == "verbose_json":
            result["language"] = body.language
            result["duration"] = segments[-1].end
            result["segments"] = [
                {"id": number, **dataclasses.asdict(segment)} for number, segment in enumerate(segments)
            ]
        return json_response(result)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(404, f"There is no model '{name:.200}'. Give '{self._name}'.", "model", "model_not_found")

    async def _await_turn(self, request: Request, model: str | None) -> None:
        self._check_name(model)
        await request.state.held.enter_async_context(self._turn_semaphore)

    async def _in_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await anyio.to_thread.run_sync(function, *arguments, limiter=self._threads)
        except InputError as error:
            raise ApiError(400, without_paths(str(error), self._runner.checkpoint)) from error

    async def _respond(self, request: Request, body: GenerationRequest, completion: Completion) -> Response:
        events = request.state.held.enter_context(self.worker.events(completion.generations))
        if not body.stream:
            return json_response(await completion.whole(events))
        chunks = completion.chunks(events, with_usage=body.stream_options.include_usage)
        return StreamingResponse(_server_sent(chunks), media_type="text/event-stream")


def _transcription_prompt(body: TranscriptionRequest) -> str:
    prompt = TRANSCRIPTION_PROMPT
    if body.language:
        prompt += f" Its language is {body.language}."
    # As OpenAI defines it, `prompt` is a hint of names and style, and not an instruction.
    if body.prompt:
        prompt += f" For context, this came before it: {body.prompt}"
    return prompt


async def _server_sent(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except Exception as error:  # The status has been sent, so the error becomes the last event.
        yield f"data: {json.dumps(as_api_error(error).body)}\n\n"
    yield "data: [DONE]\n\n"
