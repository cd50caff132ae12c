"""OpenAI's routes, and Anthropic's, which translate onto them."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response

from megarun.protocols.anthropic import MessagesReply, MessagesRequest
from megarun.protocols.openai import ChatRequest, CompletionRequest
from megarun.protocols.openai_replies import ChatReply, CompletionReply
from megarun.protocols.responses import ResponsesReply, ResponsesRequest
from megarun.server.routes.shared import (
    answer,
    documented,
    parse,
    reply_with,
    served_of,
    service_of,
)
from megarun.server.service import Service

router = APIRouter(tags=["OpenAI and Anthropic"])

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


@router.post("/v1/messages", openapi_extra=documented(MessagesRequest))
async def messages(request: Request) -> Response:
    return await answer(
        request, lambda: MessagesReply(served_of(request), parse(MessagesRequest, request))
    )


@router.post("/v1/messages/count_tokens", openapi_extra=documented(MessagesRequest))
async def count_tokens(request: Request) -> Response:
    def count() -> dict[str, int]:
        chat = parse(MessagesRequest, request).as_chat()
        return {"input_tokens": len(chat.token_ids(served_of(request).llm.tokenizer))}

    return await reply_with(count)
