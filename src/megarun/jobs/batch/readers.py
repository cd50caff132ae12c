"""Reads JSON Lines, a JSON array, CSV, Parquet and plain lines as rows, one at a time."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any, Literal, TextIO

from megarun.errors import MegarunError, OptionError, PromptError
from megarun.jobs.batch.rows import PROMPT_FIELDS, Fields, Row, find_field, parse_json, repeated
from megarun.urls import Url, as_path

GZIP = b"\x1f\x8b"
PARQUET = b"PAR1\x15"
HEAD_BYTES = 16

_TOKENISED = "Megatron's tokenised data; for its loss, run: megarun eval MODEL --data {prefix}"
_UNPACK = "compressed with {}; unpack it first"
_KINDS = {
    GZIP: "compressed with gzip; unpack it, or give it to megarun batch",
    PARQUET: "a Parquet table; give it to megarun batch",
    b"MMIDIDX\0": _TOKENISED,
    b"PK\3\4": "a ZIP archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV or text",
    b"ARROW1": "an Arrow table; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow table; save it as Parquet",
    b"\x28\xb5\x2f\xfd": _UNPACK.format("zstd"),
    b"\xfd7zXZ": _UNPACK.format("xz"),
    b"BZh91AY": _UNPACK.format("bzip2"),
    b"%PDF-": "a PDF document; save its text as UTF-8",
}

Format = Literal["jsonl", "csv", "lines", "parquet"]
# A row's fields, and its problem.
_Parsed = tuple[Fields, str | None]

_CHUNK_CHARACTERS = 1 << 16
_ARRAY_OF_OBJECTS = re.compile(r'\[\s*\{\s*"')
_FILLED = re.compile(r"\S")
_SEPARATORS = ",;\t|"
# Above a header: a row of empty cells, or Excel's note of the separator.
_FILLER = re.compile(rf"(sep=)?[{_SEPARATORS}\s]*")
_MAX_CELL_CHARACTERS = 1 << 26
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the row is not UTF-8 text; save the file as UTF-8"


def describe_binary(name: str, head: bytes) -> str | None:
    """`NAME is ...; do this`, going by a file's first bytes. None for what may be text."""
    prefix = name.removesuffix(".bin").removesuffix(".idx")
    kind = next((kind for start, kind in _KINDS.items() if head.startswith(start)), None)
    if name.endswith(".bin") and (b"\0" in head or Path(f"{prefix}.idx").is_file()):
        kind = kind or _TOKENISED
    return kind and f"{name} is {kind.format(prefix=prefix)}"


def read_rows(
    path: Path, file_format: Format | None = None, prompt_fields: Sequence[str] = PROMPT_FIELDS
) -> Generator[Row]:
    """A fault in one row is that row's `problem`. One that spoils the whole file is raised.

    A table must have one of `prompt_fields` as a column. A plain line becomes the field `prompt`.
    """
    path = as_path(path)
    try:
        if path.exists() and not path.is_file():
            raise MegarunError(f"{path} is a folder or a pipe; the input must be a file")
        parsed: Iterator[_Parsed]
        if file_format == "parquet" or is_parquet(path):
            require_pyarrow()
            parsed = _parquet_rows(path)
        else:
            parsed = _text_rows(path, file_format, prompt_fields)
        for position, (fields, problem) in enumerate(parsed):
            yield Row(position, fields, problem)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise MegarunError(f"{path} is not a whole gzip file: {error}") from error
    except OSError as error:
        kind = describe_binary(f"{path}.bin", b"")  # a data prefix names no file
        raise MegarunError(kind or f"cannot read {path}: {error.strerror}") from error


def is_parquet(path: Path) -> bool:
    return _head(path).startswith(PARQUET)


def require_pyarrow() -> None:
    if not find_spec("pyarrow"):
        raise OptionError("Parquet needs pyarrow; add it with: pip install 'megarun[parquet]'")


def _parquet_rows(path: Path) -> Iterator[_Parsed]:
    from megarun.jobs.batch.parquet import read_parquet

    # Given a URL, pyarrow would use a client and credentials of its own.
    source: Any = path.open("rb") if isinstance(path, Url) else path
    return ((fields, None) for fields in read_parquet(source))


@contextmanager
def _opened(path: Path, is_packed: bool) -> Iterator[Any]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if is_packed else file


def _head(path: Path, is_packed: bool = False) -> bytes:
    with _opened(path, is_packed) as file:
        return bytes(file.read(HEAD_BYTES))


def _text_rows(
    path: Path, file_format: Format | None, prompt_fields: Sequence[str]
) -> Iterator[_Parsed]:
    is_packed = _head(path).startswith(GZIP)
    head = _head(path, is_packed)
    if is_packed and head.startswith((GZIP, PARQUET)):
        raise MegarunError(f"{path} holds a file that is itself packed; unpack it first")
    if kind := describe_binary(str(path), head):
        raise MegarunError(kind)
    # A stray byte is escaped rather than raised, so that it spoils its own row only.
    with (
        _opened(path, is_packed) as data,
        io.TextIOWrapper(data, "utf-8-sig", errors="surrogateescape") as file,
    ):
        while (chunk := file.read(_CHUNK_CHARACTERS)).isspace():
            pass
        start = (chunk + file.read(_CHUNK_CHARACTERS)).lstrip()
        first, _, rest = start.partition("\n")
        if "\0" in first:
            raise MegarunError(f"{path} is UTF-16, or not text; save it as UTF-8 text")
        file.seek(0)
        match file_format or _format_of(path, start, file):
            case _ if not start:
                return
            case "csv":
                yield from _table_rows(file, prompt_fields)
            case "lines":
                yield from (_text_row({"prompt": line}) for line in _filled_lines(file))
            # A whole list with more below it is a bad row of JSON Lines.
            case _ if first.startswith("[") and not (rest.strip() and _is_json(first)):
                yield from _array_rows(file)
            case _ if first.strip() == "{":
                raise MegarunError(f"{path} is one JSON object; give an array, or one a line")
            case _:
                yield from map(_json_row, _filled_lines(file))


def _format_of(path: Path, start: str, file: TextIO) -> Format:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    if suffix in (".csv", ".tsv"):
        return "csv"
    if not _ARRAY_OF_OBJECTS.match(start):
        first_line = next(_filled_lines(file), "")
        file.seek(0)
        if _json_row(first_line)[1]:
            return "lines"
    if suffix == ".txt":
        raise MegarunError(f"{path} starts with a JSON object; pass --format jsonl or lines")
    return "jsonl"


def _filled_lines(file: TextIO) -> Iterator[str]:
    # Files that were joined end to end keep their byte-order marks.
    lines = (line.removeprefix("\ufeff").removesuffix("\n") for line in file)
    return filter(str.strip, lines)


def _text_row(fields: dict[str, str], problem: str | None = None) -> _Parsed:
    if not any(map(_UNDECODED_BYTE.search, fields.values())):
        return fields, problem
    return {name: _UNDECODED_BYTE.sub("\ufffd", text) for name, text in fields.items()}, _NOT_UTF8


def _json_row(line: str) -> _Parsed:
    """A line that is no object is kept whole, as the field `line`."""
    try:
        value = None if _UNDECODED_BYTE.search(line) else parse_json(line)
    except PromptError as error:
        return {"line": line}, str(error)
    if isinstance(value, dict):
        return value, None
    return _text_row({"line": line}, 'a row must be one JSON object, such as {"prompt": "Hello"}')


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except PromptError:
        return False
    return True


def _array_rows(file: TextIO) -> Iterator[_Parsed]:
    """An item is an object, or the text of a prompt."""
    array = _JsonText(file)
    array.take("[")
    for position in count():
        if array.take("]"):
            break
        try:
            item = array.take_value()
            if not (array.take(",") or array.peek() == "]"):
                raise ValueError("a comma or ] must follow it")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise MegarunError(f"{file.name}, item {position} of the array: {cause}") from None
        yield _json_row(f'{{"prompt": {item}}}' if item.startswith('"') else item)
    if array.peek():
        raise MegarunError(f"{file.name} goes on after the end of its array")


class _JsonText:
    """Holds little more of a file than the value that is being read."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at = file, "", 0
        self._decoder = json.JSONDecoder(parse_int=str)  # it only finds where a value ends

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            if found := _FILLED.search(self._text, self._at):
                self._at = found.start()
                return found[0]
            self._at = len(self._text)
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        is_next = self.peek() == character
        self._at += is_next
        return is_next

    def take_value(self) -> str:
        self.peek()
        while True:
            try:
                _, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = "Unterminated" in error.msg or self._is_near_end(error.pos)
                if may_be_cut and self._read_more():
                    continue
                raise
            if not (self._is_near_end(end) and self._read_more()):
                start, self._at = self._at, end
                return self._text[start:end]

    def _is_near_end(self, offset: int) -> bool:
        """Within the longest word or escape that the end of a chunk could have cut."""
        return len(self._text) - offset < 16

    def _read_more(self) -> bool:
        # Doubling keeps the work on a long value linear.
        more = self._file.read(max(_CHUNK_CHARACTERS, len(self._text) - self._at))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _table_rows(file: TextIO, prompt_fields: Sequence[str]) -> Iterator[_Parsed]:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    lines = enumerate(file, 1)
    number, header = next((each for each in lines if not _FILLER.fullmatch(each[1])), (0, ""))
    dialect = _dialect(file.name, header.rstrip("\n"), prompt_fields)
    records = _filled_records(file.name, chain([header], file), number, dialect)
    names = [name.strip() for name in next(records)]
    if twice := repeated(list(filter(None, names))):
        raise MegarunError(f"{file.name} has two columns named {twice[0]!r}")
    for cells in records:
        fields = {
            name or f"column_{number}": cell
            for number, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1)
            if name or cell
        }
        problem = None
        if any(cells[len(names) :]):
            problem = (
                f"the row has {len(cells)} cells, but the header has {len(names)}; "
                "put quotes around a cell that holds the separator"
            )
        yield _text_row(fields, problem)


def _dialect(file_name: str, header: str, prompt_fields: Sequence[str]) -> dict[str, Any]:
    """The separator is the one that makes a prompt's column appear in the header."""
    if _UNDECODED_BYTE.search(header):
        raise MegarunError(f"the header of {file_name} is not UTF-8 text; save it as UTF-8")
    for separator in sorted(_SEPARATORS, key=header.count, reverse=True):
        # A prompt's own leading space matters, so only a padded header makes it padding.
        is_padded = 0 < header.count(separator) == header.count(f"{separator} ")
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": is_padded}
        if find_field(next(csv.reader([header], **dialect)), prompt_fields):
            return dialect
    raise MegarunError(
        f"{file_name} must start with a header that has the column {' or '.join(prompt_fields)}, "
        f"but starts with {header[:80]!r}; name the column with --field, or delete what is above it"
    )


def _filled_records(
    file_name: str, lines: Iterator[str], first_number: int, dialect: dict[str, Any]
) -> Iterator[list[str]]:
    reader = csv.reader(lines, strict=True, **dialect)
    start = first_number
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield cells
            start = first_number + reader.line_num
    except csv.Error as error:
        # After a stray quote, there is no telling where the next row starts.
        raise MegarunError(
            f"{file_name}, line {start}: {error}; a quoted cell must end with its quote, and a "
            "quote inside it must be doubled"
        ) from error
