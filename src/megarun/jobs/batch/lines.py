"""The lines of the output."""

import json
import re
from typing import Any, NamedTuple

from megarun.jobs.batch.rows import Fields, Row

# Whatever the task, these names in the output are never the input's.
_RESERVED = frozenset({"index", "text", "error"})
# JSON allows these bare, but they end a line for some readers, act on terminals, or have no UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Line(NamedTuple):
    data: bytes  # with its newline
    error: str | None


def to_line(row: Row, answer: Fields) -> Line:
    """The row's own fields, its index, and then the answer or `error`."""
    own = {_kept_name(name, row.fields, answer): value for name, value in row.fields.items()}
    text = _encode({**own, "index": row.position, **answer})
    text = _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return Line(f"{text}\n".encode(), answer.get("error"))


def from_line(row: Row, data: bytes) -> Line | None:
    """None unless `data` is a line that answers `row`."""
    try:
        fields: Any = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    # Compared as text, since NaN does not equal itself.
    expected = [*row.fields.values(), row.position]
    if _encode(list(fields.values())[: len(expected)]) != _encode(expected):
        return None
    return Line(data, fields.get("error"))


def _kept_name(name: str, fields: Fields, answer: Fields) -> str:
    if name not in _RESERVED and name not in answer:
        return name
    while name in fields:
        name = f"input_{name}"
    return name
