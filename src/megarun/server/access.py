"""Who may call: the login, and the checks that keep other sites' pages out."""

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import Request

from megarun.protocols.errors import Refusal
from megarun.server.settings import Login

_HEALTH_PATHS = frozenset(
    ["/health", "/v1/health", "/v1/triton_health", "/v2/health/live", "/v2/health/ready"]
)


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
