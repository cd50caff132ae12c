"""The output file, which alone says which rows are done."""

import fcntl
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from megarun.errors import MegarunError
from megarun.jobs.batch.record import ResumeError, writing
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


@dataclass
class Tally:
    num_rows: int = 0
    num_kept: int = 0  # of those, from an earlier run
    num_errors: int = 0
    first_error: tuple[int, str] | None = None  # a row's index, and its message

    def add(self, line: Line) -> None:
        if line.error is not None:
            self.num_errors += 1
            self.first_error = self.first_error or (self.num_rows, line.error)
        self.num_rows += 1


class Output:
    """Locked while open. Nothing in it changes before `start`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tally = Tally()
        self.is_new = not path.exists()
        if not (self.is_new or path.is_file()):
            raise MegarunError(f"{path} is a folder, pipe or device; the output must be a file")
        self._kept_bytes = 0
        self._has_started = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise MegarunError(f"another run is writing {path}") from None
        except OSError:
            pass  # cluster file systems are often mounted without locks

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    def keep_finished(self, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that have a whole line. A kill can cut only the last short."""
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not data.endswith(b"\n"):
                break
            row = next(rows, None)
            line = None if row is None else from_line(row, data)
            if line is None:
                raise ResumeError(self.path, f"its line {number} does not answer row {number - 1}")
            self.tally.add(line)
            self._kept_bytes += len(data)
        self.tally.num_kept = self.tally.num_rows

    def start(self) -> None:
        """Drops all but the lines that were kept."""
        self._has_started = True
        if os.fstat(self._file.fileno()).st_size != self._kept_bytes:
            self._file.truncate(self._kept_bytes)
            os.fsync(self._file.fileno())

    def append(self, line: Line) -> None:
        with writing(self.path):
            self._file.write(line.data)
            self._file.flush()
        self.tally.add(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with writing(self.path), self._file:
            if self._has_started:
                os.fsync(self._file.fileno())
            elif self.is_new:
                self.path.unlink(missing_ok=True)
