"""Reading the body of an HTTP request, within its limit, and writing that of a reply."""

import asyncio
import zlib
from typing import Any

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response

from megarun.errors import OptionError
from megarun.protocols.errors import Refusal
from megarun.protocols.limits import MAX_BODY_BYTES

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: Request) -> bytes:
    """Decompressed."""
    _check_size(int(request.headers.get("content-length", 0)))
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refusal(415, f"Content-Encoding must be gzip or deflate, not {encoding[:64]!r}")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return bytes(body) if encoding == "identity" else await asyncio.to_thread(_decompress, body)


def parse_json(data: bytes) -> Any:
    """Whatever the Content-Type says. The parser refuses nesting deeper than 200."""
    try:
        return from_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise OptionError(f"the body is not valid JSON in UTF-8: {error}") from None


def dump_json(value: Any) -> bytes:
    # An array goes row by row, so that only one row at a time is held as Python floats.
    return to_json(
        value,
        inf_nan_mode="null",
        fallback=lambda array: list(array) if array.ndim > 1 else array.tolist(),
    )


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return dump_json(content)


def _decompress(data: bytearray) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = inflater.decompress(data, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise OptionError(f"the body cannot be decompressed: {error}") from None
    _check_size(len(body))
    if not inflater.eof or inflater.unused_data:
        raise OptionError("the body is not one whole compressed stream")
    return body


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
