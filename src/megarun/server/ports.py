"""Listening sockets."""

import socket
from importlib.util import find_spec

from megarun.errors import OptionError
from megarun.server.settings import ServerSettings

BACKLOG = 2048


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
