"""What every HTTP request passes through, before and around its route."""

import asyncio
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from megarun.protocols.errors import CLIENT_LEFT, explain, openai_error
from megarun.server.access import check_access
from megarun.server.bodies import JsonReply, read_body
from megarun.server.service import Service
from megarun.server.settings import Login

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": 'Basic realm="megarun", charset="UTF-8"'},
    429: {"Retry-After": "1"},
}


class Gate:
    """Checks access, reads the body, cancels the route if its client leaves, and words errors."""

    def __init__(self, app: ASGIApp, service: Service, logins: Mapping[int, Login]) -> None:
        self._app = app
        self._service = service
        self._logins = logins  # by port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, is_complete = None, False

        async def send_noting_status(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = "body" in message and not message.get("more_body")
            await send(message)

        request = Request(scope, receive)
        try:
            login = self._logins[scope["server"][1]]
            check_access(request, login, self._service.settings.allowed_hosts)
            request.state.body = await read_body(request)
            await self._run_while_connected(scope, receive, send_noting_status)
        except ClientDisconnect:
            pass
        except Exception as error:
            if status:
                raise
            reply = await error_reply(request, error)
            await reply(scope, receive, send_noting_status)
        finally:
            self._service.pump.metrics.requests.labels(status if is_complete else CLIENT_LEFT).inc()

    async def _run_while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left is that the client has gone.
        route = asyncio.ensure_future(self._app(scope, receive, send))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            departure.cancel()


async def error_reply(request: Request, error: Exception) -> Response:
    """In the form of the protocol that the path belongs to."""
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    else:
        status, message = explain(error)
        headers = _ERROR_HEADERS.get(status)
    match request.scope["path"].split("/")[1:2]:
        case ["generate" | "api"]:
            content: dict[str, Any] = {"message": message}
        case ["v2"]:
            content = {"error": message}
        case _:
            content = openai_error(status, message)
    return JsonReply(content, status, headers)
