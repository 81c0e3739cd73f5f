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
    names = {checkpoint.name, checkpoint.origin, *map(str, folders)}
    paths = [name for name in names if "/" in name.strip("/")]
    for path in sorted(paths, key=len, reverse=True):
        # A file inside the folder keeps its bare name.
        message = re.sub(rf"{re.escape(path.rstrip('/'))}/(?=\w)", "", message)
        message = message.replace(path, "the model")
    if message.startswith("the model"):
        return message[0].upper() + message[1:]
    return message


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, InputError):
        return ApiError(400, str(error))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, pydantic.ValidationError):
        return _invalid_body(error)
    log.error("A request failed.", exc_info=error)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the details.")


def _invalid_body(error: pydantic.ValidationError) -> ApiError:
    # A field that takes several forms has an error for each. The deepest is about the form that was meant.
    fault = max(error.errors(), key=lambda details: len(details["loc"]))
    param = ".".join(str(step) for step in fault["loc"] if isinstance(step, int) or step.isidentifier())[:200]
    if fault["type"] == "extra_forbidden":
        reason = "This server does not support it. Leave it out"
    else:
        reason = fault["msg"].removeprefix("Value error, ")
    subject = f"`{param}`" if param else "The body"
    return ApiError(400, f"{subject}: {reason:.300}.", param or None)
