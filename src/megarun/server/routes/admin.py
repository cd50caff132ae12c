"""Health, metrics, and new weights from a trainer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field

from megarun.errors import OptionError
from megarun.protocols.wire import Wire
from megarun.server.bodies import JsonReply
from megarun.server.routes.shared import documented, parse, service_of
from megarun.server.service import Service
from megarun.server.updates import confine, update

router = APIRouter(tags=["Operation"])


@router.get("/health")
@router.get("/v1/health")
@router.get("/v1/triton_health")
@router.get("/health_generate")
@router.get("/liveness")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """503 if the engine or its weights have failed, or the server is shutting down."""
    service = service_of(request)
    if service.llm.driver.is_asleep and not (service.engine.failure or service.is_draining):
        return JsonReply({"status": "asleep"})  # as its trainer asked, so nobody should restart it
    # Anybody may ask, so the cause of a failure goes only to the log.
    status = "ok" if service.is_ready else "shutting down" if service.is_draining else "failed"
    return JsonReply({"status": status}, 200 if service.is_ready else 503)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    registry = service_of(request).metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class WeightsRequest(Wire):
    path: str = Field(min_length=1, max_length=4096, description="Under --allow-updates.")
    version: str | None = Field(None, min_length=1, max_length=256)


@router.post("/v1/weights", openapi_extra=documented(WeightsRequest))
async def weights(request: Request) -> dict[str, Any]:
    """Answers once the new weights are in use."""
    service = service_of(request)
    body = await service.work(lambda: parse(WeightsRequest, request))
    version = await take_weights(service, body.path, body.version)
    return {"version": version, "weights_version": version}


async def take_weights(service: Service, given_path: str, version: str | None) -> str:
    """From a path that a client has named. Gives their version."""
    allowed = service.settings.allow_updates
    path = await asyncio.to_thread(confine, given_path, allowed)
    if version and not version.isprintable():
        raise OptionError("version must be printable text")
    return await update(service, path, version, allowed)
