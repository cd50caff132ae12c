"""Anthropic's routes."""

from fastapi import APIRouter, Request, Response

from megarun.protocols.anthropic import MessagesReply, MessagesRequest
from megarun.server.routes.shared import documented, parse, reply_with, served_of
from megarun.server.routes.streams import answer

router = APIRouter(tags=["Anthropic"])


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
