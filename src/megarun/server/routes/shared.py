"""What the routes share."""

from collections.abc import Callable
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from megarun.protocols.replies import Served
from megarun.protocols.wire import Wire
from megarun.server.bodies import JsonReply, parse_json
from megarun.server.service import Service, current_service

Body = TypeVar("Body", bound=Wire)


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def served_of(request: Request) -> Served:
    return service_of(request).served


def parse(kind: type[Body], request: Request) -> Body:
    return kind.parse(parse_json(request.state.body))


def documented(kind: type[Wire]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def reply_with(make_content: Callable[[], Any]) -> Response:
    """Built and encoded in a thread, since it may be large."""
    return await current_service.get().work(lambda: JsonReply(make_content()))
