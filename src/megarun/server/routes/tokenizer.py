"""The tokenizer routes that lm-evaluation-harness calls."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from megarun.protocols.limits import MAX_TOKENIZE_CHARACTERS
from megarun.protocols.wire import Wire
from megarun.server.routes.shared import documented, parse, reply_with, service_of

router = APIRouter(tags=["Tokenizer"])


class TokenizeRequest(Wire):
    model: str = ""
    prompt: str = Field(max_length=MAX_TOKENIZE_CHARACTERS)
    add_special_tokens: bool = False


class DetokenizeRequest(Wire):
    model: str = ""
    tokens: list[int] = Field(max_length=MAX_TOKENIZE_CHARACTERS, fail_fast=True)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> dict[str, Any]:
    tokenizer = service_of(request).llm.tokenizer
    ids = {"eos_token": tokenizer.eos_id, "bos_token": tokenizer.bos_id}
    return {
        "pad_token": tokenizer.template_tokens.get("pad_token"),
        **{role: None if i is None else tokenizer.decode([i]) for role, i in ids.items()},
        "chat_template": tokenizer.chat_template,
    }


@router.post("/tokenize", openapi_extra=documented(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    def work() -> dict[str, Any]:
        body = parse(TokenizeRequest, request)
        tokens = service_of(request).llm.tokenizer.encode(body.prompt, body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens)}

    return await reply_with(work)


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    decode = service_of(request).llm.tokenizer.decode
    return await reply_with(lambda: {"prompt": decode(parse(DetokenizeRequest, request).tokens)})
