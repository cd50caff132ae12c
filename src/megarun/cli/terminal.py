"""Reading text, and writing it to a terminal without letting it act on it."""

import io
import json
import logging
import re
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

from megarun.errors import PromptError
from megarun.jobs.batch.file_kinds import HEAD_BYTES, describe_binary

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def read_text(path: str) -> str:
    """A file, or stdin for `-`."""
    name = "standard input" if path == "-" else path
    if path == "-" and sys.stdin.isatty():
        note("Type the text, then Enter and Ctrl-D.")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            head = file.read(HEAD_BYTES)
            if kind := describe_binary(name, head):
                raise PromptError(kind)
            data = head + file.read()
    except OSError as error:
        raise PromptError(f"cannot read {name}: {error.strerror}") from error
    return decode_text(data, name)


def decode_text(data: bytes, name: str) -> str:
    """The same whatever its line endings, and without the last of them."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise PromptError(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def inert(text: str) -> str:
    """`text` with its control characters spelt out, apart from tabs and newlines."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, stream: TextIO | None = None) -> None:
    """A pipe gets the exact text, and a terminal its inert form."""
    stream = stream or sys.stdout
    stream.write(inert(text) if stream.isatty() else text)
    stream.flush()


def write_faint(text: str) -> None:
    """For a terminal alone: a pipe gets nothing but results."""
    if text and sys.stdout.isatty():
        sys.stdout.write(f"\x1b[2m{inert(text)}\x1b[0m")
        sys.stdout.flush()


def write_json(fields: dict[str, Any]) -> None:
    write(json.dumps(fields) + "\n")


def note(message: str) -> None:
    print(inert(message), file=sys.stderr)


def speed(num_tokens: int, seconds: float) -> str:
    return f"{num_tokens} tokens in {seconds:.1f} s: {num_tokens / seconds:.1f} tokens/s"


def report_error(error: BaseException) -> None:
    note(f"megarun: error: {error}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"megarun: {self.format(record)}")


def log_to_stderr() -> None:
    logger = logging.getLogger("megarun")
    logger.handlers = [_Notes()]
    logger.setLevel(logging.INFO)
