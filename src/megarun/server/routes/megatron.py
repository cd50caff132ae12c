"""The routes of NeMo's and Megatron-LM's own servers."""

from fastapi import APIRouter, Request, Response

from megarun.protocols import megatron, nemo
from megarun.protocols.megatron import MegatronBody
from megarun.protocols.nemo import NemoBody
from megarun.server.bodies import JsonReply
from megarun.server.routes.shared import documented, parse, service_of

router = APIRouter(tags=["NeMo and Megatron-LM"])


@router.put("/generate", openapi_extra=documented(NemoBody))
@router.post("/generate", openapi_extra=documented(NemoBody))
async def nemo_generate(request: Request) -> Response:
    service = service_of(request)
    return await service.answer(
        lambda: nemo.translate(service.llm, parse(NemoBody, request)).then(JsonReply)
    )


@router.put("/api", openapi_extra=documented(MegatronBody))
@router.post("/api", openapi_extra=documented(MegatronBody))
async def megatron_generate(request: Request) -> Response:
    service = service_of(request)
    return await service.answer(
        lambda: megatron.translate(service.llm, parse(MegatronBody, request)).then(JsonReply)
    )
