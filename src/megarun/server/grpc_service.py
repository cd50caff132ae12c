"""Triton's gRPC service, on the message classes that tritonclient ships."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as messages

from megarun.errors import OptionError
from megarun.protocols import kserve, triton
from megarun.protocols.kserve import InferRequest
from megarun.protocols.translation import MAX_BODY_BYTES, Translation
from megarun.protocols.wire import CLIENT_LEFT, Refusal, explain
from megarun.server.connections import KEEP_ALIVE_SECONDS
from megarun.server.gate import check_login
from megarun.server.records import BYTES_PER_BODY_BYTE, Lease, RequestRecord, current_record
from megarun.server.service import Service

_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
_HEALTH_METHODS = ("ServerLive", "ServerReady")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
]


async def start_grpc(service: Service, address: str) -> tuple[Any, int]:
    """A running `grpc.aio.Server`, and its port."""
    limits = [
        ("grpc.max_allowed_incoming_connections", service.connections.grpc_limit),
        ("grpc.server_handshake_timeout_ms", int(1000 * service.settings.stall_seconds)),
        ("grpc.max_connection_idle_ms", 1000 * KEEP_ALIVE_SECONDS),
    ]
    server = grpc.aio.server(options=_OPTIONS + limits)
    handlers = {name: _handler(service, name, method) for name, method in _METHODS.items()}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("inference.GRPCInferenceService", handlers)]
    )
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise OptionError(f"cannot listen for gRPC on {address}") from None
    await server.start()
    return server, port


def _handler(service: Service, name: str, method: Callable[[Service, Any], Awaitable[Any]]) -> Any:
    async def handle(data: bytes, context: Any) -> Any:
        status, record = CLIENT_LEFT, RequestRecord(Lease(service.budget))
        current_record.set(record)
        try:
            if name not in _HEALTH_METHODS:
                metadata = dict(context.invocation_metadata())
                check_login(service.settings.login, metadata.get("authorization", "").encode())
                record.lease.grow(BYTES_PER_BODY_BYTE * len(data))
            status, reply = 200, await method(service, _parse(f"{name}Request", data))
            return reply.SerializeToString()
        except Exception as error:
            status, message, _ = explain(error)
            # Clients take 8 kB of headers, in which each byte of UTF-8 may need three.
            await context.abort(_CODES[status], message.encode()[:2000].decode(errors="ignore"))
        finally:
            is_routine = name in _HEALTH_METHODS
            service.note_end(record, context.peer(), f"gRPC {name}", status, is_routine)

    return grpc.unary_unary_rpc_method_handler(handle)


def _parse(kind: str, data: bytes) -> Any:
    """gRPC would do this before the login is checked, and blame a bad message on the server."""
    try:
        return getattr(messages, kind).FromString(data)
    except DecodeError:
        raise OptionError(f"the message is not a {kind}") from None


async def _server_live(service: Service, request: Any) -> Any:
    return messages.ServerLiveResponse(live=service.engine.failure is None)


async def _server_ready(service: Service, request: Any) -> Any:
    return messages.ServerReadyResponse(ready=service.is_ready)


async def _server_metadata(service: Service, request: Any) -> Any:
    return messages.ServerMetadataResponse(**kserve.SERVER_METADATA)


async def _model_ready(service: Service, request: Any) -> Any:
    try:
        service.model.check(request.name, request.version)
    except Refusal:
        return messages.ModelReadyResponse(ready=False)
    return messages.ModelReadyResponse(ready=service.is_ready)


async def _model_metadata(service: Service, request: Any) -> Any:
    service.model.check(request.name, request.version)
    return messages.ModelMetadataResponse(**service.model.metadata())


async def _model_config(service: Service, request: Any) -> Any:
    service.model.check(request.name, request.version)
    return messages.ModelConfigResponse(config=service.model.config())


async def _model_infer(service: Service, request: Any) -> Any:
    service.model.check(request.model_name, request.model_version)

    def translate() -> Translation[Any]:
        body = _as_http_request(request)
        raw = list(request.raw_input_contents) or [None] * len(body.inputs)
        if len(raw) != len(body.inputs):
            raise OptionError("raw_input_contents must have one entry for each input")
        inputs = {t.name: t.read(data) for t, data in zip(body.inputs, raw, strict=True)}
        return triton.translate(service.llm, inputs).then(body.select).then(reply)

    def reply(outputs: triton.Arrays) -> Any:
        return messages.ModelInferResponse(
            model_name=service.model.name,
            model_version=service.model.version,
            id=request.id,
            outputs=[kserve.describe(name, array) for name, array in outputs.items()],
            raw_output_contents=[kserve.to_bytes(array) for array in outputs.values()],
        )

    return await service.answer(translate)


def _as_http_request(request: Any) -> InferRequest:
    """So that the same code checks both. Of a parameter, only the name matters."""

    def named(part: Any) -> dict[str, Any]:
        return {"name": part.name, "parameters": dict.fromkeys(part.parameters, True)}

    inputs = [
        named(tensor)
        | {
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "data": [value for _, values in tensor.contents.ListFields() for value in values],
        }
        for tensor in request.inputs
    ]
    parameters = dict.fromkeys(request.parameters, True)
    outputs = list(map(named, request.outputs))
    return InferRequest.parse({"inputs": inputs, "outputs": outputs, "parameters": parameters})


_METHODS = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelInfer": _model_infer,
}
