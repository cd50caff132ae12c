"""OpenAI's routes, with and without the trailing slash that NeMo's front end has."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from megarun.protocols.errors import explain, openai_error
from megarun.protocols.openai import ChatRequest, CompletionRequest
from megarun.protocols.openai_replies import ChatReply, CompletionReply, Reply
from megarun.protocols.translation import named_as
from megarun.server.bodies import dump_json
from megarun.server.pump import RowDelta
from megarun.server.routes.shared import documented, parse, reply_with, service_of
from megarun.server.service import Service

router = APIRouter(tags=["OpenAI"])

_STARTED = int(time.time())
# A reader that has fallen further behind than this is caught up in a thread.
_MAX_DELTAS_IN_LOOP = 32


@router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
@router.post("/v1/completions/", include_in_schema=False)
@router.post("/completions", include_in_schema=False)
async def completions(request: Request) -> Response:
    return await _generate(request, CompletionRequest)


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest))
@router.post("/v1/chat/completions/", include_in_schema=False)
async def chat_completions(request: Request) -> Response:
    return await _generate(request, ChatRequest)


@router.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_describe(service_of(request))]}


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    service_of(request).model.check(name)
    return _describe(service_of(request))


def _describe(service: Service) -> dict[str, Any]:
    identity = {"id": service.model.name, "object": "model", "owned_by": "megarun"}
    llm = service.llm
    return identity | {"created": _STARTED, "max_model_len": llm.max_length, "version": llm.version}


async def _generate(request: Request, kind: type[CompletionRequest | ChatRequest]) -> Response:
    service = service_of(request)
    name, tokenizer = service.model.name, service.llm.tokenizer

    def prepare() -> tuple[CompletionRequest | ChatRequest, Reply]:
        body = parse(kind, request)
        with named_as(body.field_names):
            prompts, options = body.translate(service.llm)
            tasks = service.generations(prompts, [options] * len(prompts))
        if isinstance(body, ChatRequest):
            return body, ChatReply(name, tokenizer, tasks)
        return body, CompletionReply(name, tokenizer, tasks, body.echo)

    body, reply = await service.prepare(prepare)
    if body.stream:
        return _EventStream(service, reply, body)
    await service.finish(reply.tasks)
    return await reply_with(reply.whole)


class _EventStream(Response):
    """Server-sent events. A full queue is still an error status, since admission comes first."""

    def __init__(self, service: Service, reply: Reply, body: CompletionRequest | ChatRequest):
        super().__init__(media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        del self.headers["content-length"]
        self._service, self._reply = service, reply
        self._sends_usage = body.stream_options.get("include_usage")
        self._echoes = isinstance(body, CompletionRequest) and body.echo

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        with self._service.admit(self._reply.tasks, streams=True) as job:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async for batch in job.batches():
                    if self._echoes or len(batch) > _MAX_DELTAS_IN_LOOP:
                        await write(await asyncio.to_thread(self._encode, batch))
                    else:
                        await write(self._encode(batch))
                ending = _event(self._reply.usage_chunk()) if self._sends_usage else b""
            except Exception as error:
                ending = _event(openai_error(*explain(error)))
        await write(ending + b"data: [DONE]\n\n", is_last=True)

    def _encode(self, batch: list[RowDelta]) -> bytes:
        return b"".join(_event(self._reply.chunk(row, delta)) for row, delta in batch)


def _event(content: Any) -> bytes:
    return b"data: " + dump_json(content) + b"\n\n"
