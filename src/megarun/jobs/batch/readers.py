"""Reads JSON Lines, CSV and plain lines as rows, one at a time."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Literal, TextIO

from megarun.errors import MegarunError, PromptError
from megarun.jobs.batch.rows import PROMPT_FIELDS, Fields, Row, find_field, parse_json, repeated

Format = Literal["jsonl", "csv", "lines"]
# A row's fields, and its problem.
_Parsed = tuple[Fields, str | None]

_SEPARATORS = ",;\t|"
# Above a header: a row of empty cells, or Excel's note of the separator.
_FILLER = re.compile(rf"(sep=)?[{_SEPARATORS}\s]*")
_MAX_CELL_CHARACTERS = 1 << 26
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "the row is not UTF-8 text; save the file as UTF-8"


def read_rows(
    path: Path, file_format: Format | None = None, prompt_fields: Sequence[str] = PROMPT_FIELDS
) -> Generator[Row]:
    """A fault in one row is that row's `problem`. One that spoils the whole file is raised.

    A table must have one of `prompt_fields` as a column. A plain line becomes the field `prompt`.
    """
    try:
        if path.exists() and not path.is_file():
            raise MegarunError(f"{path} is a folder or a pipe; the input must be a file")
        # A stray byte is escaped rather than raised, so that it spoils its own row only.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            first = next(_filled_lines(file), None)
            if first is None:
                return
            if "\0" in first:
                raise MegarunError(f"{path} is UTF-16, or not text; save it as UTF-8 text")
            file.seek(0)
            parsed: Iterator[_Parsed]
            match file_format or _format_of(path, first):
                case "csv":
                    parsed = _table_rows(file, prompt_fields)
                case "jsonl":
                    if first.strip() in ("[", "{", "[{"):
                        raise MegarunError(f"{path} is one JSON document; put one object a line")
                    parsed = map(_json_row, _filled_lines(file))
                case "lines":
                    parsed = (_text_row({"prompt": line}) for line in _filled_lines(file))
            for position, (fields, problem) in enumerate(parsed):
                yield Row(position, fields, problem)
    except OSError as error:
        raise MegarunError(f"cannot read {path}: {error.strerror}") from error


def _format_of(path: Path, first_line: str) -> Format:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json"):
        return "jsonl"
    if suffix in (".csv", ".tsv"):
        return "csv"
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
