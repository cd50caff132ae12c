"""The web page, and what it needs to know of the model."""

from collections.abc import Mapping
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response

from megarun.jobs.inspect import summarize_checkpoint
from megarun.protocols.errors import Refusal
from megarun.server.routes.shared import reply_with, service_of

router = APIRouter(tags=["Page"])

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Nothing from other hosts, no inline script, and no framing by another site.
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/", include_in_schema=False)
@router.get("/index.html", include_in_schema=False)
async def index() -> Response:
    return await asset("index.html")


@router.get("/web/{name}", include_in_schema=False)
async def asset(name: str) -> Response:
    if name not in _read_assets():
        raise Refusal(404, "Not Found")
    media_type = _TYPES.get(name.rpartition(".")[2])
    return Response(_read_assets()[name], headers=_HEADERS, media_type=media_type)


@router.get("/info")
async def info(request: Request) -> Response:
    """The served model, with the summary that `megarun inspect --json` prints."""
    service = service_of(request)

    def describe() -> dict[str, Any]:
        return {
            "name": service.model.name,
            "version": service.llm.version,
            "adapters": list(service.llm.frontend.adapters),
            "max_length": service.llm.max_length,
            "page": service.settings.page,
            "summary": summarize_checkpoint(service.llm.checkpoint),
        }

    return await reply_with(describe)


def refusal_page(status: int, message: str, headers: Mapping[str, str] | None) -> Response:
    """For a person who opened the page and was turned away, as by cancelling its login."""
    if status == 401:
        message = "This page needs a login: a name and password, or any name with the API key"
    body = (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>megarun</title>'
        '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
        f'content="light dark"><h1>megarun</h1><p>{escape(message[:1].upper() + message[1:])}.</p>'
        '<p><a href="">Try again</a></p></html>'
    )
    return Response(body, status, {**_HEADERS, **(headers or {})}, "text/html")


@cache
def _read_assets() -> dict[str, bytes]:
    return {each.name: each.read_bytes() for each in (files("megarun.server") / "web").iterdir()}
