"""What every request passes first: the check of who may ask, and the limits on the queue and on the body."""

import contextlib
import secrets
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxmodels.serving.errors import ApiError, as_api_error

MAX_BODY_BYTES = 32 << 20
BODY_SECONDS = 120

# Uploads hold no place in the queue, so they share a limit on memory. Small ones are exempt, and always get through.
_MAX_ARRIVING_BYTES = 8 * MAX_BODY_BYTES
_SMALL_BODY_BYTES = 1 << 18
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    is_public: bool = False
    """Whether the user has asked to serve other machines without a key, which may know this one by any name."""

    def check(self, request: Request) -> None:
        if self.api_key:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self.api_key.encode()):
                raise ApiError(401, "The API key is wrong or missing. Give the server's.", code="invalid_api_key")
            return
        # A browser lets any page send requests to this machine, and says which page it is in `Origin`.
        origin = request.headers.get("origin")
        if origin is not None and not _is_loopback(_host_of(origin)):
            raise ApiError(403, "A web page may not use a server that has no key. Start the server with --api-key.")
        if not self.is_public and _is_public_name(_host_of("//" + request.headers.get("host", ""))):
            raise ApiError(403, "A server that has no key answers to no public name. Start the server with --api-key.")


class Guard:
    """ASGI middleware. It also cancels the work of a client that leaves, and gives every error OpenAI's form.

    A route puts what it holds, such as its slots, on `request.state.held`, which is closed however the request ends.
    """

    def __init__(self, app: ASGIApp, access: Access, max_requests: int) -> None:
        self._app = app
        self._access = access
        self._max_requests = max_requests
        self._requests = 0
        self._arriving_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)
        try:
            async with contextlib.AsyncExitStack() as request.state.held:
                self._access.check(request)
                body = await self._body(request)
                if request.method == "POST":
                    self._take_place()
                    request.state.held.callback(self._leave_place)
                await self._until_disconnect(scope, body, receive, send)
        except* ClientDisconnect:
            pass
        except* Exception as errors:
            await as_api_error(errors.exceptions[0]).response()(scope, receive, send)

    async def _body(self, request: Request) -> bytes:
        body = bytearray()
        try:
            with anyio.move_on_after(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._arriving_bytes += len(chunk)
                    self._check_size(len(body))
                return bytes(body)
        finally:
            self._arriving_bytes -= len(body)
        raise ApiError(408, f"The body took over {BODY_SECONDS} s to arrive. Send it again.")

    def _check_size(self, size: int) -> None:
        if size > MAX_BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send smaller media.")
        if size > _SMALL_BODY_BYTES and self._arriving_bytes > _MAX_ARRIVING_BYTES:
            raise ApiError(429, "Too many large requests are arriving at once. Try again soon.")

    def _take_place(self) -> None:
        if self._requests >= self._max_requests:
            raise ApiError(429, f"The server has {self._requests} requests, which fill its queue. Try again soon.")
        self._requests += 1

    def _leave_place(self) -> None:
        self._requests -= 1

    async def _until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread = [body]

        async def receive_again() -> Message:
            if not unread:
                await anyio.sleep_forever()
            return {"type": "http.request", "body": unread.pop()}

        async def watch() -> None:
            await receive()  # After the body, the only message is that the connection or the response has ended.
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await self._app(scope, receive_again, send)
            tasks.cancel_scope.cancel()


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        raise ApiError(400, "The `Host` or `Origin` header names no host. Check the client's base URL.") from None


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost" or host.endswith(".localhost")


def _is_public_name(host: str) -> bool:
    """Whoever owns such a name can point it at this machine, and so make their page count as the server's own."""
    with contextlib.suppress(ValueError):
        ip_address(host)
        return False
    return "." in host and not host.endswith(_LOCAL_DOMAINS)
