"""New weights, for a trainer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field

from megarun.errors import OptionError
from megarun.protocols.wire import Wire
from megarun.server.routes.shared import documented, parse, service_of
from megarun.server.updates import confine, update

router = APIRouter(tags=["Operation"])


class WeightsRequest(Wire):
    path: str = Field(min_length=1, max_length=4096, description="Under --allow-updates.")
    version: str | None = Field(None, min_length=1, max_length=256)


@router.post("/v1/weights", openapi_extra=documented(WeightsRequest))
async def weights(request: Request) -> dict[str, Any]:
    """Answers once the new weights are in use."""
    service = service_of(request)
    body = await service.work(lambda: parse(WeightsRequest, request))
    allowed = service.settings.allow_updates
    path = await asyncio.to_thread(confine, body.path, allowed)
    if body.version and not body.version.isprintable():
        raise OptionError("version must be printable text")
    version = await update(service, path, body.version, allowed)
    return {"version": version, "weights_version": version}
