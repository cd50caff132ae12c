"""What every HTTP request passes through, before and around its route."""

import asyncio
import ipaddress
import socket
import time
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megarun.protocols.wire import CLIENT_LEFT, Problem, Refusal, explain
from megarun.server.bodies import JsonReply, read_body
from megarun.server.records import Lease, RequestRecord, current_record
from megarun.server.routes.model import refusal_page
from megarun.server.service import Service, current_service
from megarun.server.settings import Login

_HEALTH_PATHS = frozenset(
    ["/health", "/v1/health", "/v1/triton_health", "/v2/health/live", "/v2/health/ready"]
)

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="megarun", charset="UTF-8"'},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}
_PIECE_BYTES = 2**16
_LEAST_UPLOAD_BYTES_PER_SECOND = 4096
_SHUTTING_DOWN = "the server is shutting down"


def is_health_check(request: Request) -> bool:
    return request.scope["path"].rstrip("/") in _HEALTH_PATHS and request.method in ("GET", "HEAD")


def check_access(request: Request, login: Login, allowed_hosts: Collection[str]) -> None:
    if is_health_check(request):
        return
    allowed = {name.lower() for name in allowed_hosts}
    # Programs on a network know a server by any name, and a login keeps strangers' pages out.
    if is_loopback(request.scope["server"][0]) or (login.is_open and "origin" in request.headers):
        _check_host(request, allowed)
    _check_origin(request, allowed)
    # Anthropic's clients send their key in a header of their own.
    if not login.accepts(b"Bearer " + request.headers.get("x-api-key", "").encode("latin-1")):
        check_login(login, request.headers.get("authorization", "").encode("latin-1"))


def check_login(login: Login, authorization: bytes) -> None:
    if not login.accepts(authorization):
        raise Refusal(401, "a valid key or login is needed, in the Authorization header")


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


def _check_host(request: Request, allowed: set[str]) -> None:
    """A site can point its own name at this server's address, and so become its origin."""
    name = _hostname("//" + request.headers.get("host", "localhost"))
    own_names = {"localhost", socket.gethostname().lower(), *allowed}
    if not (name in own_names or name.endswith(".localhost") or _is_address(name)):
        raise Refusal(403, f"the host {name!r} is not this server's; allow it with --allow-host")


def _check_origin(request: Request, allowed: set[str]) -> None:
    """A browser names the page behind every request that could change something."""
    origin = request.headers.get("origin")
    if origin is None or _hostname(origin) in allowed:
        return
    if origin.partition("://")[2].lower() != request.headers.get("host", "").lower():
        raise Refusal(403, "pages of other sites may not call this server")


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


class _Sender:
    """Sends in pieces, so that an unread reply stays with its request, and inside the budget."""

    def __init__(self, send: Send, record: RequestRecord, unread_seconds: float) -> None:
        self._send, self._record, self._unread_seconds = send, record, unread_seconds
        self.status: int | None = None
        self.is_complete = False

    async def __call__(self, message: Message) -> None:
        if "status" in message:
            self.status = message["status"]
            await self._send_in_time(
                {**message, "headers": [*message["headers"], *self._headers()]}
            )
            return
        body, has_more = message.get("body", b""), message.get("more_body", False)
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            piece = {"body": body[start:end], "more_body": has_more or end < len(body)}
            await self._send_in_time({"type": message["type"], **piece})
        self.is_complete = not has_more

    def _headers(self) -> list[tuple[bytes, bytes]]:
        headers = [(b"x-request-id", self._record.id.encode())]
        if version := self._record.weights_version:
            headers.append((b"x-weights-version", quote(version, errors="replace").encode()))
        return headers

    async def _send_in_time(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._unread_seconds):
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnect from None


class Gate:
    """Checks access, reads the body, cancels the route if its client leaves, and words errors."""

    def __init__(self, app: ASGIApp, service: Service, logins: Mapping[int, Login]) -> None:
        self._app = app
        self._service = service
        self._logins = logins  # by port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        record = RequestRecord(Lease(service.budget), request.headers.get("x-request-id", ""))
        current_record.set(record)
        current_service.set(service)
        sender = _Sender(send, record, service.settings.unread_seconds)
        try:
            with service.connections.serving(scope):
                await self._answer(request, sender)
        except ClientDisconnect:
            pass
        finally:
            # The path as it was sent, in which the parser has allowed only visible ASCII.
            route = f"{request.method} {scope['raw_path'].decode('latin-1')}"
            service.note_end(
                record,
                request.client.host if request.client else "-",
                route,
                sender.status if sender.status and sender.is_complete else CLIENT_LEFT,
                is_routine=is_health_check(request) or route == "GET /metrics",
            )
        if not sender.is_complete:
            service.connections.close(scope)
            await asyncio.sleep(0)  # for uvicorn to hear of it, or it would log an error

    async def _answer(self, request: Request, sender: _Sender) -> None:
        try:
            login = self._logins[request.scope["server"][1]]
            check_access(request, login, self._service.settings.allowed_hosts)
            if not is_health_check(request):
                self._check_can_work()
                request.state.body = await self._upload(request)
                self._check_can_work()  # others may have finished their uploads meanwhile
            await self._run_while_connected(request.scope, request.receive, sender)
        except ClientDisconnect:
            raise
        except Exception as error:
            if sender.status:
                raise
            reply = await error_reply(request, error)
            await reply(request.scope, request.receive, sender)

    def _check_can_work(self) -> None:
        if self._service.is_draining:
            raise Refusal(503, _SHUTTING_DOWN)
        if not self._service.connections.has_room_for_work:
            raise Refusal(429, "the server's connections are all in use; try again soon")

    async def _upload(self, request: Request) -> bytes:
        service, loop = self._service, asyncio.get_running_loop()
        seconds, start = service.settings.stall_seconds, loop.time()

        def extend(num_bytes: int) -> None:
            earned = start + num_bytes / _LEAST_UPLOAD_BYTES_PER_SECOND
            if not (timeout.expired() or service.is_draining):
                timeout.reschedule(min(loop.time(), earned) + seconds)

        try:
            async with asyncio.timeout(seconds) as timeout:
                with service.connections.uploading(request.scope, timeout):
                    body = await read_body(request, extend)
        except TimeoutError:
            if service.is_draining:
                raise Refusal(503, _SHUTTING_DOWN) from None
            raise Refusal(408, f"the body has been {seconds:g} s late in arriving") from None
        current_record.get().arrival = time.monotonic()
        return body

    async def _run_while_connected(self, scope: Scope, receive: Receive, sender: _Sender) -> None:
        async def wait_for_departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        route = asyncio.ensure_future(self._app(scope, receive, sender))
        departure = asyncio.ensure_future(wait_for_departure())
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        await asyncio.wait([route])  # it may still use the request's lease
        if not route.cancelled():
            route.result()


async def error_reply(request: Request, error: Exception) -> Response:
    """In the form of the protocol that the path belongs to."""
    if isinstance(error, HTTPException):
        problem, headers = Problem(error.status_code, error.detail), error.headers
    else:
        problem = explain(error)
        headers = _ERROR_HEADERS.get(problem.status)
    is_page = request.method == "GET" and request.scope["path"] in ("/", "/index.html")
    if is_page and "text/html" in request.headers.get("accept", ""):
        return refusal_page(problem.status, problem.message, headers)
    match request.scope["path"].split("/")[1:]:
        case ["generate" | "api", *_]:
            content: dict[str, Any] = {"message": problem.message}
        case ["v2", *_]:
            content = {"error": problem.message}
        case ["v1", "messages", *_]:
            content = problem.for_anthropic()
        case _:
            content = problem.for_openai()
    return JsonReply(content, problem.status, headers)
