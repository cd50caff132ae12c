"""What the routes share."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from megarun.engine.frontend.async_engine import RowDelta
from megarun.protocols.replies import Event, Reply, Served
from megarun.protocols.wire import Wire, explain
from megarun.server.bodies import JsonReply, dump_json, parse_json
from megarun.server.service import Service, current_service

Body = TypeVar("Body", bound=Wire)

# A reader that has fallen further behind than this is caught up in a thread.
_MAX_DELTAS_IN_LOOP = 32


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def served_of(request: Request) -> Served:
    return service_of(request).served


def parse(kind: type[Body], request: Request) -> Body:
    return kind.parse(parse_json(request.state.body))


def documented(kind: type[Wire]) -> dict[str, Any]:
    """For a route's `openapi_extra`."""
    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def reply_with(make_content: Callable[[], Any]) -> Response:
    """Built and encoded in a thread, since it may be large."""
    return await current_service.get().work(lambda: JsonReply(make_content()))


async def answer(request: Request, start: Callable[[], Reply]) -> Response:
    """`start` parses and tokenises."""
    service = service_of(request)
    reply = await service.prepare(start)
    if reply.is_streamed:
        return _EventStream(service, reply)
    await service.finish(reply.tasks, reply.tells_abort)
    return await reply_with(reply.whole)


def encode_events(events: Iterable[Event]) -> bytes:
    return b"".join(
        (b"event: %s\n" % name.encode() if name else b"")
        + b"data: %s\n\n" % (data.encode() if isinstance(data, str) else dump_json(data))
        for name, data in events
    )


class _EventStream(Response):
    """A full queue is still an error status, since admission comes first."""

    def __init__(self, service: Service, reply: Reply) -> None:
        super().__init__(media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        del self.headers["content-length"]
        self._service, self._reply = service, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": not is_last})

        with self._service.admit(self._reply.tasks, True, self._reply.tells_abort) as call:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async for batch in call.batches():
                    await write(await self._encode(batch))
                ending = self._reply.last_events()
            except ClientDisconnect:
                raise
            except Exception as error:
                ending = self._reply.failure_events(explain(error))
        await write(encode_events(ending), is_last=True)

    async def _encode(self, batch: list[RowDelta]) -> bytes:
        def encode() -> bytes:
            return encode_events(e for row, delta in batch for e in self._reply.events(row, delta))

        is_large = self._reply.repeats_prompt or len(batch) > _MAX_DELTAS_IN_LOOP
        # Its size is that of the batch or of the prompt, however long the answer has become.
        return await self._service.workers.run(encode, lease_bytes=0) if is_large else encode()
