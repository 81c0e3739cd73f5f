"""OpenAI's form of an error."""

import re
from pathlib import Path
from typing import Any

import pydantic
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxmodels.checkpoint.read.checkpoint import Checkpoint
from jaxmodels.errors import InputError
from jaxmodels.progress import log
from jaxmodels.serving.responses import json_response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def without_paths(message: str, checkpoint: Checkpoint) -> str:
    """Rewrites a message that was meant for the model's owner, so that a client learns nothing of the server's disk."""
    files = (Path(checkpoint.settings.source), checkpoint.tokenizer.file)
    folders = {checkpoint.sidecars.folder, *(file.parent for file in files)}
    places = {checkpoint.name, checkpoint.origin, *map(str, folders)}
    for place in sorted((place for place in places if "/" in place.strip("/")), key=len, reverse=True):
        message = re.sub(rf"{re.escape(place.rstrip('/'))}/(?=\w)", "", message).replace(place, "the model")
    return message[:1].upper() + message[1:] if message.startswith("the model") else message


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, pydantic.ValidationError):
        # A field that takes several forms has an error for each. The deepest is about the form that was meant.
        fault = max(error.errors(), key=lambda each: len(each["loc"]))
        param = ".".join(str(step) for step in fault["loc"] if isinstance(step, int) or step.isidentifier())
        unknown = fault["type"] == "extra_forbidden"
        reason = (
            "This server does not support it. Leave it out" if unknown else fault["msg"].removeprefix("Value error, ")
        )
        return ApiError(400, f"{f'`{param:.200}`' if param else 'The body'}: {reason:.300}.", param[:200] or None)
    log.error("A request failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")
