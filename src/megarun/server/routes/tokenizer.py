"""The tokenizer routes that lm-evaluation-harness and vLLM's clients call."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from megarun.errors import OptionError
from megarun.protocols.limits import MAX_TOKENIZE_CHARACTERS
from megarun.protocols.openai import ChatFields
from megarun.protocols.wire import Wire
from megarun.server.routes.shared import documented, parse, reply_with, service_of
from megarun.text.parts import encode_in_parts

router = APIRouter(tags=["Tokenizer"])


class TokenizeRequest(ChatFields):
    model: str = ""
    prompt: str | None = Field(None, max_length=MAX_TOKENIZE_CHARACTERS)
    messages: list[dict[str, Any]] = Field([], fail_fast=True, description="In place of prompt.")
    add_special_tokens: bool = False
    return_token_strs: bool = False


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
    llm = service_of(request).llm

    def work() -> dict[str, Any]:
        body = parse(TokenizeRequest, request)
        if (body.prompt is None) != bool(body.messages):
            raise OptionError("either prompt or messages is required, and not both")
        if body.prompt is None:
            tokens = body.token_ids(llm.tokenizer, body.add_special_tokens)
        else:
            tokens = encode_in_parts(llm.tokenizer, body.prompt, body.add_special_tokens)
        fields = {"tokens": tokens, "count": len(tokens), "max_model_len": llm.max_length}
        if body.return_token_strs:
            pieces = {token_id: llm.tokenizer.piece(token_id) for token_id in set(tokens)}
            fields["token_strs"] = [pieces[token_id] for token_id in tokens]
        return fields

    return await reply_with(work)


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    decode = service_of(request).llm.tokenizer.decode
    return await reply_with(lambda: {"prompt": decode(parse(DetokenizeRequest, request).tokens)})
