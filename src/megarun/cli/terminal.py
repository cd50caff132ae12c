"""How every command starts and ends, reads text, and writes it safely to a terminal."""

import errno
import io
import json
import logging
import os
import re
import reprlib
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from megarun.engine.launch.roles import on_rank_0
from megarun.errors import EngineError, MegarunError, PromptError
from megarun.jobs.batch.readers import HEAD_BYTES, describe_binary
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

if TYPE_CHECKING:
    from megarun.engine.frontend.prompts import Prompt

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

AsIds = Annotated[
    bool,
    typer.Option("--ids", help="Read token ids, as in '1 2 3'. Implied if there is no tokenizer."),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one object a line. Implied by asking for log-probs.")
]
System = Annotated[str | None, typer.Option(help="A system message to start the conversation.")]

_IDS = re.compile(r"\s*\[?\s*\d{1,18}([\s,]+\d{1,18})*[\s,]*\]?\s*")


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


def run_program(program: Callable[[], object]) -> None:
    """Exits 2 if the input was at fault, and 1 if the engine was. In a job, only rank 0 runs it."""
    log_to_stderr()
    try:
        try:
            on_rank_0(program)
        finally:
            with suppress(BrokenPipeError):
                sys.stdout.flush()  # at exit, its failure would be a traceback
    except (MegarunError, EngineError) as error:
        report_error(error)
        sys.exit(2 if isinstance(error, MegarunError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # Python flushes again as it exits.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        where = error.filename or "the output"
        report_error(MegarunError(f"cannot write {where}: {error.strerror}"))
        sys.exit(2)


def to_prompt(text: str, as_ids: bool, tokenizer: Tokenizer) -> "Prompt":
    if (as_ids or isinstance(tokenizer, MissingTokenizer)) and _IDS.fullmatch(text):
        return list(map(int, re.findall(r"\d+", text)))
    if as_ids:
        raise PromptError(f"--ids takes token ids, as in '1 2 3', not {reprlib.repr(text)}")
    return text


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def opening_messages(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [message("system", system)]
