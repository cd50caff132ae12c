"""Reading the body of an HTTP request, within its limit, and writing that of a reply."""

import asyncio
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from io import BytesIO
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response

from megarun.errors import OptionError
from megarun.protocols.translation import (
    MAX_BODY_BYTES,
    MAX_JSON_BRACKETS,
    MAX_JSON_STRINGS_AND_CONTAINERS,
    MAX_JSON_VALUES,
    check_limit,
)
from megarun.protocols.wire import Refusal
from megarun.server.records import BYTES_PER_BODY_BYTE, current_record

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INFLATED_PIECE_BYTES = 2**18
_NOT_MARKS = bytes(set(range(256)) - set(b'",[{'))


async def read_body(request: Request, on_progress: Callable[[int], None]) -> bytes:
    """Decompressed. `on_progress` is told how many bytes have come."""
    lease, announced = current_record.get().lease, int(request.headers.get("content-length", 0))
    _check_size(announced)
    lease.check_room(BYTES_PER_BODY_BYTE * announced)
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip", "deflate"):
        raise Refusal(415, f"Content-Encoding must be gzip or deflate, not {encoding[:64]!r}")
    inflater = None if encoding == "identity" else zlib.decompressobj(_GZIP_OR_ZLIB)
    body, num_received = BytesIO(), 0
    async for chunk in request.stream():
        num_received += len(chunk)
        _check_size(num_received)
        on_progress(num_received)
        for piece in _inflate(inflater, chunk) if inflater else [chunk]:
            _check_size(body.tell() + len(piece))
            lease.grow(BYTES_PER_BODY_BYTE * len(piece))
            body.write(piece)
            if inflater:
                await asyncio.sleep(0)  # a small chunk can hold much work
    if inflater and (not inflater.eof or inflater.unused_data):
        raise OptionError("the body is not one whole compressed stream")
    return body.getvalue()


def parse_json(data: bytes) -> Any:
    """Whatever the Content-Type says. The parser refuses nesting deeper than 200."""
    if len(data) > MAX_JSON_STRINGS_AND_CONTAINERS:
        _check_num_values(data)
    try:
        return from_json(data.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise OptionError(f"the body is not valid JSON in UTF-8: {error}") from None


def _check_num_values(data: bytes) -> None:
    """Parsed, two bytes of JSON can become sixty. So values are counted first."""
    # Some strings, such as a schema or a call's arguments, are parsed in their turn.
    num_brackets = data.count(b"[") + data.count(b"{")
    check_limit("the number of opening brackets in the body", num_brackets, MAX_JSON_BRACKETS)
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_MARKS), np.uint8)
    is_quote = marks == ord('"')
    outside = marks[~np.logical_xor.accumulate(is_quote)]  # which keeps each closing quote
    num_commas = int(np.count_nonzero(outside == ord(",")))
    check_limit("the number of values in the body", num_commas, MAX_JSON_VALUES)
    what = "the number of strings, lists and objects in the body"
    check_limit(what, len(outside) - num_commas, MAX_JSON_STRINGS_AND_CONTAINERS)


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


def _inflate(inflater: Any, chunk: bytes) -> Iterator[bytes]:
    try:
        while piece := inflater.decompress(chunk, _INFLATED_PIECE_BYTES):
            chunk = inflater.unconsumed_tail
            yield piece
    except zlib.error as error:
        raise OptionError(f"the body cannot be decompressed: {error}") from None


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise Refusal(413, f"the body is over the limit of {MAX_BODY_BYTES // 2**20} MiB")
