"""Health and metrics."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from megarun.server.bodies import JsonReply
from megarun.server.routes.shared import service_of

router = APIRouter(tags=["Operation"])


@router.get("/health")
@router.get("/v1/health")
@router.get("/v1/triton_health")
@router.head("/health", include_in_schema=False)
async def health(request: Request) -> Response:
    """503 if the engine or its weights have failed, or the server is shutting down."""
    service = service_of(request)
    # Anybody may ask, so the cause of a failure goes only to the log.
    status = "ok" if service.is_ready else "shutting down" if service.is_draining else "failed"
    return JsonReply({"status": status}, 200 if service.is_ready else 503)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    registry = service_of(request).pump.metrics.registry
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
