"""Writing to a terminal without letting text act on it."""

import logging
import re
import sys
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inert(text: str) -> str:
    """`text` with its control characters spelt out, apart from tabs and newlines."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str, stream: TextIO | None = None) -> None:
    """A pipe gets the exact text, and a terminal its inert form."""
    stream = stream or sys.stdout
    stream.write(inert(text) if stream.isatty() else text)
    stream.flush()


def note(message: str) -> None:
    print(inert(message), file=sys.stderr)


def report_error(error: BaseException) -> None:
    note(f"megarun: error: {error}")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"megarun: {self.format(record)}")


def log_to_stderr() -> None:
    logger = logging.getLogger("megarun")
    logger.handlers = [_Notes()]
    logger.setLevel(logging.INFO)
