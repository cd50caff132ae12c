"""The file of lines, which alone says which rows are done."""

import fcntl
import gzip
import json
import logging
import os
import re
import shutil
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Self

from megarun.errors import MegarunError, OptionError, summarize
from megarun.jobs.batch.openai_rows import is_request, reply_fields, request_id
from megarun.jobs.batch.readers import require_pyarrow
from megarun.jobs.batch.record import ResumeError, replacing, writing
from megarun.jobs.batch.rows import Fields, Row, kept_name
from megarun.jobs.batch.source import Source

# JSON allows these bare, but they end a line for some readers, act on terminals, or have no UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode

logger = logging.getLogger(__name__)

_MISSING = -1

Container = Literal["parquet", "gzip"]

_CONTAINERS: dict[str, Container] = {".parquet": "parquet", ".pq": "parquet", ".gz": "gzip"}
_NOT_WRITTEN = {
    *(".csv", ".tsv", ".xls", ".xlsx", ".ods", ".arrow", ".feather", ".pkl", ".npy", ".db"),
    *(".sqlite", ".h5", ".yaml", ".yml", ".xml", ".zip", ".zst", ".bz2", ".xz", ".lz4", ".tar"),
}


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


@dataclass
class Tally:
    num_rows: int = 0
    num_kept: int = 0  # of those, from an earlier run
    num_errors: int = 0
    num_cut: int = 0  # whose answer reached a limit on its length
    first_error: tuple[int, str] | None = None  # a row's index, and its message

    def add(self, position: int, error: str | None, is_cut: bool) -> None:
        self.num_rows += 1
        self.num_cut += is_cut
        if error is not None:
            self.num_errors += 1
            self.first_error = min(self.first_error or (position, error), (position, error))


class Output:
    """Locked while open. Nothing in it changes before `start`.

    A row that is answered again is appended like any other, so that a kill does not lose it.
    `finish` then puts it in its place.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tally = Tally()
        self.is_new = not path.exists()
        if not (self.is_new or path.is_file()):
            raise MegarunError(f"{path} is a folder, pipe or device; the output must be a file")
        self._offsets = array("q")  # where each kept row's line starts
        self._size = 0  # of the whole lines
        self._last_position = -1
        self._is_ordered = True
        self._has_started = self._has_spoilt_lines = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._locked(path)

    @property
    def is_empty(self) -> bool:
        return os.fstat(self._file.fileno()).st_size == 0

    @property
    def first_unanswered(self) -> int:
        return self._offsets.index(_MISSING) if _MISSING in self._offsets else len(self._offsets)

    def keep_finished(self, rows: Iterable[Row], num_rows: int) -> None:
        """Keeps each whole line that answers its row. Only an answer to another row is refused."""
        if damaged := self._find_lines(num_rows):
            self._has_spoilt_lines = True
            logger.warning("Dropping damaged lines of %s: %s.", self.path, summarize(damaged))
        for row, offset in zip(rows, self._offsets, strict=False):
            if offset == _MISSING:
                continue
            fields = parse_line(self._line_at(offset)) or {}
            if answers_row(fields, row):
                self.tally.add(row.position, error_of(fields), is_cut(fields))
            elif error_of(fields) is not None:  # the row has been put right since
                self._offsets[row.position], self._has_spoilt_lines = _MISSING, True
            else:
                raise ResumeError(
                    self.path,
                    f"it was made from another input: its line with index {row.position} does not "
                    "answer that row. Restore the row, or delete the line to answer it again",
                )
        self.tally.num_kept = self.tally.num_rows

    def answered(self, rows: Iterable[Row]) -> Iterator[tuple[Row, bytes]]:
        """Those that were kept, each with its line."""
        for row, offset in zip(rows, self._offsets, strict=False):
            if offset != _MISSING:
                yield row, self._line_at(offset)

    def unanswered(self, rows: Iterable[Row]) -> Iterator[Row]:
        kept = self._offsets
        return (row for row in rows if row.position >= len(kept) or kept[row.position] == _MISSING)

    def start(self) -> None:
        """Drops all but the lines that were kept."""
        self._has_started = True
        if self._has_spoilt_lines:
            self._rewrite()
        elif os.fstat(self._file.fileno()).st_size != self._size:
            self._file.truncate(self._size)
            os.fsync(self._file.fileno())

    def append(self, line: Line) -> None:
        self._check_in_place()
        with writing(self.path):
            self._file.write(line.data)
            self._file.flush()
        self._note_line(line.position, line.data)
        self.tally.add(line.position, line.error, line.is_cut)

    def finish(self) -> None:
        self._check_in_place()
        if not self._is_ordered:
            self._find_lines(self.tally.num_rows)
            self._rewrite()

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise MegarunError(f"another run is writing {self.path}") from None
        except OSError:
            pass  # cluster file systems are often mounted without locks
        return file

    def _note_line(self, position: int, data: bytes) -> None:
        self._is_ordered &= position > self._last_position
        self._last_position = position
        self._size += len(data)

    def _find_lines(self, num_rows: int) -> list[int]:
        """Returns the numbers of the damaged ones. A kill can cut only the last short."""
        self._offsets, self._size, damaged, has_text = array("q"), 0, [], False
        self._file.seek(0)
        for number, data in enumerate(self._file, 1):
            if not data.endswith(b"\n"):
                break
            if (fields := parse_line(data)) is None:
                damaged.append(number)
                has_text |= b"\0" not in data and data.lstrip()[:1] not in b"{"
                self._size += len(data)
                continue
            position = self._position_of(fields.get("index"), number, num_rows)
            self._offsets[position] = self._size
            self._note_line(position, data)
        if has_text and not self._offsets:
            raise ResumeError(self.path, "it holds something other than rows")
        return damaged

    def _position_of(self, index: object, number: int, num_rows: int) -> int:
        if type(index) is not int or not 0 <= index < num_rows:
            cause = f"its line {number} answers none of the input's {num_rows} rows"
            raise ResumeError(self.path, f"it was made from another input: {cause}")
        self._offsets.extend([_MISSING] * (index + 1 - len(self._offsets)))
        if self._offsets[index] != _MISSING:
            raise ResumeError(self.path, f"its line {number} repeats row {index}. Delete that line")
        return index

    def _line_at(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _rewrite(self) -> None:
        """With the kept lines alone, in order."""
        self._size, self._last_position, self._is_ordered = 0, -1, True
        with replacing(self.path.resolve()) as draft:
            for position, offset in enumerate(self._offsets):
                if offset != _MISSING:
                    draft.write(data := self._line_at(offset))
                    self._note_line(position, data)
        self._file.close()
        self._file = self._locked(self.path)

    def _check_in_place(self) -> None:
        try:
            status = self.path.stat()
        except OSError:
            status = None
        own = os.fstat(self._file.fileno())
        if not (status and os.path.samestat(status, own) and own.st_size == self._size):
            raise MegarunError(
                f"{self.path} was deleted, moved or changed while it was being written; run the "
                "command again to answer the rows that it lacks"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with writing(self.path), self._file:
            if self._has_started:
                os.fsync(self._file.fileno())
            elif self.is_new:
                self.path.unlink(missing_ok=True)


def container_of(output: Path) -> Container | None:
    """By its name. None is plain JSON Lines."""
    container = _CONTAINERS.get(output.suffix.lower())
    inner = (output.with_suffix("") if container == "gzip" else output).suffix.lower()
    if inner in _NOT_WRITTEN or (container == "gzip" and inner in _CONTAINERS):
        raise OptionError(
            f"{output.name} is named for a format that batch does not write; end the name in "
            ".jsonl, .jsonl.gz or .parquet"
        )
    if container == "parquet":
        require_pyarrow()
    return container


def lines_path(output: Path, container: Container | None) -> Path:
    return output.with_name(f"{output.name}.jsonl") if container else output


def write_container(output: Path, container: Container, source: Source, mode: int | None) -> None:
    lines = lines_path(output, container)
    with replacing(output) as file:
        if mode is not None:
            os.fchmod(file.fileno(), mode)
        if container == "gzip":
            # With no name or time in its header, the same rows make the same file.
            with lines.open("rb") as plain, gzip.GzipFile("", "wb", 6, file, mtime=0) as packed:
                shutil.copyfileobj(plain, packed)
        else:
            from megarun.jobs.batch.parquet import write_parquet

            table = source.path if source.is_parquet else None
            write_parquet(file, lambda: _with_answers(source, lines), table)


def _with_answers(source: Source, lines: Path) -> Iterator[tuple[Fields, Fields]]:
    with lines.open("rb") as file:
        for row, data in zip(source.rows(), file, strict=True):
            items = list(json.loads(data).items())
            yield row.fields, dict(items[[name for name, _ in items].index("index") :])
