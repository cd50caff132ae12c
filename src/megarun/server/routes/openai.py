"""OpenAI's routes, with and without the trailing slash that NeMo's front end has."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from megarun.protocols.openai import ChatRequest, CompletionRequest
from megarun.protocols.openai_replies import ChatReply, CompletionReply
from megarun.protocols.responses import ResponsesReply, ResponsesRequest
from megarun.server.routes.shared import documented, parse, served_of, service_of
from megarun.server.routes.streams import answer
from megarun.server.service import Service

router = APIRouter(tags=["OpenAI"])

_STARTED = int(time.time())


@router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
@router.post("/v1/completions/", include_in_schema=False)
@router.post("/completions", include_in_schema=False)
async def completions(request: Request) -> Response:
    return await answer(
        request, lambda: CompletionReply(served_of(request), parse(CompletionRequest, request))
    )


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest))
@router.post("/v1/chat/completions/", include_in_schema=False)
async def chat_completions(request: Request) -> Response:
    return await answer(request, lambda: ChatReply(served_of(request), parse(ChatRequest, request)))


@router.post("/v1/responses", openapi_extra=documented(ResponsesRequest))
async def responses(request: Request) -> Response:
    return await answer(
        request, lambda: ResponsesReply(served_of(request), parse(ResponsesRequest, request))
    )


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": list(_describe(service_of(request)).values())}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    service = service_of(request)
    if name not in (described := _describe(service)):
        service.model.check(name)
    return described[name]


def _describe(service: Service) -> dict[str, dict[str, Any]]:
    """The model and its adapters, by name."""
    llm, name = service.llm, service.model.name
    base = {"id": name, "object": "model", "owned_by": "megarun", "created": _STARTED}
    base |= {"max_model_len": llm.max_length, "version": llm.version}
    adapters = {each: base | {"id": each, "parent": name} for each in service.served.adapters}
    return {name: base} | adapters
