"""A server around a loaded model, from its start to its end."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Self

import uvicorn
from fastapi import FastAPI
from starlette.exceptions import HTTPException

from megarun import __version__
from megarun.errors import EngineError
from megarun.llm import LLM
from megarun.server.bodies import JsonReply
from megarun.server.connections import (
    ACCEPTED_AT_ONCE,
    BACKLOG,
    KEEP_ALIVE_SECONDS,
    check_can_listen,
    join_address,
    listen,
)
from megarun.server.gate import Gate, error_reply, is_loopback
from megarun.server.routes import admin, model, nvidia, openai, pooling, trainers
from megarun.server.service import SHUT_DOWN, Service
from megarun.server.settings import Login, ServerSettings
from megarun.server.updates import follow_run

logger = logging.getLogger(__name__)


_POLL_SECONDS = 0.05
# After the engine fails, for health checks to say so; after a drain, for the errors to be sent.
_LINGER_SECONDS = 3
_SWEEP_SECONDS = 0.25


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Routes parse their own bodies, so the schemas that those refer to are gathered here."""
        document = super().openapi()
        shared = document.setdefault("components", {}).setdefault("schemas", {})
        for operations in document["paths"].values():
            for each in operations.values():
                for content in each.get("requestBody", {}).get("content", {}).values():
                    shared |= content["schema"].pop("$defs", {})
        return document


def build_app(service: Service, logins: Mapping[int, Login]) -> FastAPI:
    app = _App(
        title="megarun",
        version=__version__,
        # FastAPI's pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        default_response_class=JsonReply,
        exception_handlers={HTTPException: error_reply},
    )
    app.state.service = service
    for routes in (openai, nvidia, model, pooling, admin, trainers):
        app.include_router(routes.router)
    app.add_middleware(Gate, service=service, logins=logins)
    return app


class Server:
    """Runs in a thread of its own. The model stays usable meanwhile, and stays open afterwards.

    `serve()` blocks. `start()` and `stop()`, or `with`, run it in the background.
    """

    def __init__(self, llm: LLM, settings: ServerSettings) -> None:
        self.settings = settings
        self.service = Service(llm, settings)
        # Known once it has started.
        self.port: int | None = None
        self.page_port: int | None = None
        self.grpc_port: int | None = None
        self._started: Future[None] = Future()
        self._deadline: float | None = None  # for running requests, once a stop is asked for
        self._thread = threading.Thread(target=self._run, name="megarun-server", daemon=True)

    @property
    def url(self) -> str:
        return self._url(self.port or 0)

    def start(self) -> None:
        """Returns once requests are accepted."""
        if self._thread.ident is None:
            check_can_listen(self.settings)
            self._thread.start()
        self._started.result()

    def stop(self) -> None:
        """Returns once running requests have finished, or `shutdown_seconds` have passed."""
        self._ask_to_stop()
        if self._thread.ident is not None:
            self._thread.join()

    def serve(self) -> None:
        """Until SIGINT, SIGTERM or `stop()`. Raises EngineError if the engine fails first."""
        is_main = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self._on_signal) for number in signals}
        try:
            self.start()
            while self._thread.is_alive():
                self._thread.join(_POLL_SECONDS)
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
        if self._deadline is None:
            raise self.service.engine.failure or EngineError("the server has stopped")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _on_signal(self, *details: object) -> None:
        """A second signal ends the running requests at once."""
        if self._deadline is None:
            self._ask_to_stop()
        else:
            self._deadline = time.monotonic()

    def _ask_to_stop(self) -> None:
        self._deadline = self._deadline or time.monotonic() + self.settings.shutdown_seconds

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self) -> None:
        listeners = self._listen()
        logins = {each.getsockname()[1]: login for each, login in listeners.items()}
        http = uvicorn.Server(_configure(build_app(self.service, logins), self.service))
        grpc = await self._start_grpc()
        stepping = asyncio.create_task(self.service.engine.run())
        serving = asyncio.create_task(http.serve(list(listeners)))
        while not (http.started or serving.done()):
            await asyncio.sleep(0)
        for listener in listeners:
            listener.listen(BACKLOG)  # asyncio has set it to the number that it accepts at once
        chores = [asyncio.create_task(self._close_idle_connections())]
        if run := self.settings.follow:
            chores.append(asyncio.create_task(follow_run(self.service, run)))
        self._announce()
        self._started.set_result(None)

        while self._deadline is None and not (stepping.done() or serving.done()):
            await asyncio.sleep(_POLL_SECONDS)
        if stepping.done():
            await asyncio.sleep(_LINGER_SECONDS)
        self.service.is_draining = http.should_exit = True
        self.service.connections.expire_uploads()
        for chore in chores:
            chore.cancel()
        closing = [serving]
        if grpc:
            grace = self.settings.shutdown_seconds + _LINGER_SECONDS
            closing.append(asyncio.create_task(grpc.stop(grace)))
        await self._drain(closing)
        self.service.workers.close()
        stepping.cancel()

    async def _close_idle_connections(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.service.connections.close_expired()

    async def _drain(self, closing: list[asyncio.Task[None]]) -> None:
        if self._deadline:
            logger.info("Stopping. Running requests get %g s.", self.settings.shutdown_seconds)
        while time.monotonic() < (self._deadline or 0):
            _, pending = await asyncio.wait(closing, timeout=_POLL_SECONDS)
            if not pending:
                return
        self.service.engine.fail(EngineError(SHUT_DOWN))
        self.service.workers.close()
        await asyncio.wait(closing, timeout=_LINGER_SECONDS)
        self.service.connections.close_all()
        await asyncio.wait(closing, timeout=_LINGER_SECONDS)

    def _listen(self) -> dict[socket.socket, Login]:
        settings, listeners = self.settings, {}
        if settings.port is not None:
            listener = listen(settings.host, settings.port)
            listeners[listener], self.port = settings.login, listener.getsockname()[1]
        if settings.page_port is not None:
            listener = listen(settings.host, settings.page_port)
            listeners[listener] = settings.page_login or settings.login
            self.page_port = listener.getsockname()[1]
        return listeners

    async def _start_grpc(self) -> Any:
        if self.settings.grpc_port is None:
            return None
        from megarun.server.grpc_service import start_grpc

        address = join_address(self.settings.host, self.settings.grpc_port)
        server, self.grpc_port = await start_grpc(self.service, address)
        return server

    def _announce(self) -> None:
        settings = self.settings
        places = [self._url(port) for port in (self.port, self.page_port) if port]
        places += [self._url(self.grpc_port, "grpc")] if self.grpc_port else []
        logger.info("Serving %s at %s", settings.name, " and ".join(places))
        address = str(socket.getaddrinfo(settings.host, 0)[0][4][0])
        if settings.login.is_open and not is_loopback(address):
            logger.warning(
                "Warning: anybody who can reach %s can use this model, since it has no key. "
                "Set MEGARUN_API_KEY to require one.",
                settings.host,
            )

    def _url(self, port: int, scheme: str = "http") -> str:
        return f"{scheme}://{join_address(self.settings.host, port)}"


def _configure(app: Any, service: Service) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        http=service.connections.protocol(),
        backlog=ACCEPTED_AT_ONCE,
        ws="none",
        log_config=None,
        log_level="error",  # or each malformed request would get a line
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
