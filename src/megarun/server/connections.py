"""Bounds the number of connections, and how long one may wait without a request."""

import asyncio
import resource
import socket
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.h11_impl import H11Protocol

from megarun.errors import OptionError
from megarun.server.settings import ServerSettings

# A proxy's idle connections should expire before ours do.
KEEP_ALIVE_SECONDS = 75
# How many are accepted in one turn of the event loop, before any can be closed to make room.
ACCEPTED_AT_ONCE = 16
_OTHER_DESCRIPTORS = 256  # for those, and for files and ranks
_SHARE_FOR_REQUESTS = 0.9  # the rest is for health checks and refusals
_SHARE_FOR_GRPC = 0.25

_Key = tuple[Any, Any]  # the addresses of the client and the server

BACKLOG = 2048


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # where "unlimited" is more than the kernel allows
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@dataclass
class Connection:
    transport: asyncio.Transport
    num_requests: int = 0  # two overlap for a moment, if the client pipelines them


class Connections:
    """At the limit, the one that has waited longest for its client makes room for a new one."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.limit = settings.max_connections
        if soft != resource.RLIM_INFINITY:
            self.limit = min(self.limit, max(soft - _OTHER_DESCRIPTORS, soft // 2))
        self.grpc_limit = max(1, int(self.limit * _SHARE_FOR_GRPC))
        if settings.grpc_port is not None:
            self.limit -= self.grpc_limit
        self._open: dict[_Key, Connection] = {}
        # Both are in the order in which their waits began.
        self._idle_deadlines: dict[_Key, float] = {}
        self._uploads: dict[_Key, asyncio.Timeout] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def has_room_for_work(self) -> bool:
        num_working = len(self._open) - len(self._idle_deadlines) - len(self._uploads)
        return num_working <= _SHARE_FOR_REQUESTS * self.limit

    def protocol(self) -> type[H11Protocol]:
        """For uvicorn, which has no limit on a connection that has yet to send a request."""
        connections = self

        class Counted(H11Protocol):
            def connection_made(self, transport: asyncio.BaseTransport) -> None:
                super().connection_made(cast(asyncio.Transport, transport))
                connections._add((self.client, self.server), self.transport)

            def connection_lost(self, exc: Exception | None) -> None:
                super().connection_lost(exc)
                connections._forget((self.client, self.server))

        return Counted

    @contextmanager
    def serving(self, scope: Scope) -> Generator[None]:
        key = _key_of(scope)
        if (connection := self._open.get(key)) is None:  # the client has left already
            yield
            return
        self._idle_deadlines.pop(key, None)
        connection.num_requests += 1
        try:
            yield
        finally:
            connection.num_requests -= 1
            if key in self._open and not connection.num_requests:
                is_unread = connection.transport.get_write_buffer_size() > 0
                seconds = self._settings.unread_seconds if is_unread else KEEP_ALIVE_SECONDS
                self._idle_deadlines[key] = time.monotonic() + seconds

    @contextmanager
    def uploading(self, scope: Scope, timeout: asyncio.Timeout) -> Generator[None]:
        self._uploads[_key_of(scope)] = timeout
        try:
            yield
        finally:
            self._uploads.pop(_key_of(scope), None)

    def expire_uploads(self) -> None:
        for timeout in self._uploads.values():
            if not timeout.expired():
                timeout.reschedule(0)

    def close_expired(self) -> None:
        now = time.monotonic()
        for key in [key for key, deadline in self._idle_deadlines.items() if deadline < now]:
            self._close(key)

    def close(self, scope: Scope) -> None:
        self._close(_key_of(scope))

    def close_all(self) -> None:
        for key in list(self._open):
            self._close(key)

    def _add(self, key: _Key, transport: asyncio.Transport) -> None:
        if len(self._open) >= self.limit:
            # A recent arrival is idle too, and must last until its request has been read.
            has_many_idle = len(self._idle_deadlines) >= len(self._uploads)
            if not (waiting := self._idle_deadlines if has_many_idle else self._uploads):
                transport.abort()
                return
            self._close(next(iter(waiting)))
        self._open[key] = Connection(transport)
        self._idle_deadlines[key] = time.monotonic() + self._settings.stall_seconds

    def _close(self, key: _Key) -> None:
        if connection := self._open.get(key):
            connection.transport.abort()
            self._forget(key)

    def _forget(self, key: _Key) -> None:
        for table in (self._open, self._idle_deadlines, self._uploads):
            table.pop(key, None)


def _key_of(scope: Scope) -> _Key:
    return scope["client"], scope["server"]


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot listen on {join_address(host, port)}: {error}") from None
    # Connections inherit this. Without it, a small write can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check_can_listen(settings: ServerSettings) -> None:
    """Call it before loading a model, so that a mistake does not cost the wait."""
    if settings.grpc_port is not None and not (find_spec("grpc") and find_spec("tritonclient")):
        raise OptionError("gRPC needs an extra; add it with: pip install 'megarun[grpc]'")
    ports = [port for port in (settings.port, settings.page_port, settings.grpc_port) if port]
    if len(set(ports)) < len(ports):
        raise OptionError(f"port {max(ports, key=ports.count)} is given twice")
    for port in ports or [0]:
        listen(settings.host, port).close()
