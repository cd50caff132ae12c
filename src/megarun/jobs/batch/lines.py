"""A line of the output: a row with its answer."""

import json
import re
from typing import Any, NamedTuple

from megarun.jobs.batch.openai_rows import is_request, reply_fields, request_id
from megarun.jobs.batch.rows import Fields, Row, kept_name

# JSON allows these bare, but they end a line for some readers, act on terminals, or have no UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Line(NamedTuple):
    position: int
    data: bytes  # with its newline
    error: str | None
    is_cut: bool


def to_line(row: Row, answer: Fields) -> Line:
    """The row's own fields, its index, and then the answer or `error`."""
    own = {kept_name(name, row.fields, answer): value for name, value in row.fields.items()}
    return _line_of({**own, "index": row.position, **answer})


def to_reply_line(row: Row, answer: Fields) -> Line:
    return _line_of(reply_fields(row, answer))


def _line_of(fields: Fields) -> Line:
    text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", _encode(fields))
    return Line(fields["index"], f"{text}\n".encode(), error_of(fields), is_cut(fields))


def parse_line(data: bytes) -> Fields | None:
    """None for what is not a JSON object."""
    try:
        fields = json.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None


def error_of(fields: Fields) -> str | None:
    error: Any = fields.get("error")
    return str(error.get("message")) if isinstance(error, dict) else error


def is_cut(fields: Fields) -> bool:
    """A field of the input that has one of these names comes before `index`."""
    names = list(fields)
    answer = {name: fields[name] for name in names[names.index("index") :]}
    if isinstance(response := answer.get("response"), dict):
        answer = response.get("body") or {}
    return any(each.get("finish_reason") == "length" for each in answer.get("choices") or [answer])


def answers_row(fields: Fields, row: Row) -> bool:
    if is_request(row.fields) and fields.get("id") == request_id(row):
        return True
    expected = [*row.fields.items(), ("index", row.position)]
    found = list(fields.items())[: len(expected)]
    # Compared as text, since NaN does not equal itself.
    return _encode([value for _, value in found]) == _encode([v for _, v in expected]) and all(
        kept == name or (kept not in row.fields and kept.endswith(f"input_{name}"))
        for (kept, _), (name, _) in zip(found, expected, strict=True)
    )
