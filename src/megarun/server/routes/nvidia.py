"""The routes of NeMo's, Megatron-LM's and Triton's own servers."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, Request, Response

from megarun.errors import OptionError
from megarun.protocols import kserve, megatron, nemo, triton
from megarun.protocols.kserve import InferRequest
from megarun.protocols.megatron import MegatronBody
from megarun.protocols.nemo import NemoBody
from megarun.protocols.replies import Event
from megarun.protocols.sglang import SglangReply, SglangRequest, is_sglang
from megarun.protocols.translation import Translation
from megarun.protocols.triton import Arrays
from megarun.protocols.triton_text import TextReply, TextRequest
from megarun.server.bodies import JsonReply, dump_json, parse_json
from megarun.server.routes.shared import answer, documented, encode_events, parse, service_of

router = APIRouter(tags=["NeMo, Megatron-LM and Triton"])
_model_router = APIRouter()

_JSON_LENGTH = "Inference-Header-Content-Length"
_PLAIN_BODY = {"content": {"application/json": {"schema": {"type": "object"}}}}


@router.put("/generate", openapi_extra=documented(NemoBody))
@router.post("/generate", openapi_extra=documented(NemoBody))
async def nemo_generate(request: Request) -> Response:
    """Also SGLang's, for a body with `input_ids` or `text` in place of `sentences`."""
    service = service_of(request)
    values = await service.prepare(lambda: parse_json(request.state.body))

    def start_sglang() -> SglangReply:
        reply = SglangReply(service.served, SglangRequest.parse(values))
        service.tasks_by_rid[reply.id] = reply.tasks[0]
        return reply

    if is_sglang(values):
        return await answer(request, start_sglang)
    return await service.answer(
        lambda: nemo.translate(service.llm, NemoBody.parse(values)).then(JsonReply)
    )


@router.put("/api", openapi_extra=documented(MegatronBody))
@router.post("/api", openapi_extra=documented(MegatronBody))
async def megatron_generate(request: Request) -> Response:
    service = service_of(request)
    return await service.answer(
        lambda: megatron.translate(service.llm, parse(MegatronBody, request)).then(JsonReply)
    )


@router.get("/v2")
async def server_metadata() -> dict[str, Any]:
    return kserve.SERVER_METADATA


@router.get("/v2/health/live")
async def live(request: Request) -> Response:
    return Response(status_code=503 if service_of(request).engine.failure else 200)


@router.get("/v2/health/ready")
@_model_router.get("/ready")
async def ready(request: Request) -> Response:
    return Response(status_code=200 if service_of(request).is_ready else 503)


@_model_router.get("/config")
async def config(request: Request) -> dict[str, Any]:
    return service_of(request).model.config()


@_model_router.post("/infer", openapi_extra=documented(InferRequest))
async def infer(request: Request) -> Response:
    service = service_of(request)

    def translate() -> Translation[Response]:
        header, binary = _split_body(request)
        body = InferRequest.parse(parse_json(header))
        translation = triton.translate(service.llm, body.read_inputs(binary))
        return translation.then(partial(_infer_reply, request, body))

    return await service.answer(translate)


@_model_router.post("/generate", openapi_extra={"requestBody": _PLAIN_BODY})
@_model_router.post("/generate_stream", openapi_extra={"requestBody": _PLAIN_BODY})
async def generate(request: Request) -> Response:
    """Takes `text_input`, or else the inputs of `infer` as plain JSON values."""
    service, as_events = service_of(request), request.scope["path"].endswith("_stream")
    values = await service.prepare(lambda: parse_json(request.state.body))
    if isinstance(values, dict) and values.get("text_input") is not None:
        start = partial(TextReply, service.served, identity=_identity(request), as_events=as_events)
        return await answer(request, lambda: start(TextRequest.from_body(values)))

    def translate() -> Translation[Response]:
        translation = triton.translate(service.llm, kserve.read_plain_inputs(values))
        return translation.then(partial(_plain_reply, request, as_events))

    return await service.answer(translate)


@_model_router.get("")
async def model_metadata(request: Request) -> dict[str, Any]:
    return service_of(request).model.metadata()


def _split_body(request: Request) -> tuple[bytes, bytes]:
    body: bytes = request.state.body
    length = request.headers.get(_JSON_LENGTH, str(len(body)))
    if not (length.isdecimal() and len(length) < 16 and int(length) <= len(body)):
        raise OptionError(f"{_JSON_LENGTH} must be a number from 0 to {len(body)}")
    return body[: int(length)], body[int(length) :]


def _infer_reply(request: Request, body: InferRequest, outputs: Arrays) -> Response:
    described, blobs = [], []
    for name, array in body.select(outputs).items():
        if body.wants_binary(name):
            blobs.append(kserve.to_bytes(array))
            content: dict[str, Any] = {"parameters": {"binary_data_size": len(blobs[-1])}}
        else:
            content = {"data": kserve.to_data(array)}
        described.append(kserve.describe(name, array) | content)
    fields = ({} if body.id is None else {"id": body.id}) | _identity(request)
    if not blobs:
        return JsonReply(fields | {"outputs": described})
    header = dump_json(fields | {"outputs": described})
    return Response(
        b"".join([header, *blobs]),
        headers={_JSON_LENGTH: str(len(header))},
        media_type="application/octet-stream",
    )


def _plain_reply(request: Request, as_event: bool, outputs: Arrays) -> Response:
    fields = _identity(request)
    for name, array in outputs.items():
        data = kserve.to_data(array)
        fields[name] = data[0] if array.dtype == object and len(data) == 1 else data
    if as_event:
        return Response(encode_events([Event(None, fields)]), media_type="text/event-stream")
    return JsonReply(fields)


def _identity(request: Request) -> dict[str, Any]:
    model = service_of(request).model
    return {"model_name": model.name, "model_version": model.version}


async def _check_version(request: Request, name: str, version: str) -> None:
    # Triton answers a readiness check for an unknown model with 400.
    status = 400 if request.scope["path"].endswith("/ready") else 404
    service_of(request).model.check(name, version, status)


async def _check_name(request: Request, name: str) -> None:
    await _check_version(request, name, "")


# A name may hold slashes, as a hub id does, so the longer form is tried first.
for _suffix, _check in (("/versions/{version}", _check_version), ("", _check_name)):
    router.include_router(
        _model_router, prefix="/v2/models/{name:path}" + _suffix, dependencies=[Depends(_check)]
    )
