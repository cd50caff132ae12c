"""Prompts as they are typed on a command line."""

import re
import reprlib
from typing import TYPE_CHECKING, Annotated

import typer

from megarun.errors import PromptError
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

if TYPE_CHECKING:
    from megarun.frontend.prompts import Prompt

AsIds = Annotated[
    bool,
    typer.Option("--ids", help="Read token ids, as in '1 2 3'. Implied if there is no tokenizer."),
]
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one object a line. Implied by asking for log-probs.")
]
System = Annotated[str | None, typer.Option(help="A system message to start the conversation.")]

_IDS = re.compile(r"\s*\[?\s*\d{1,18}([\s,]+\d{1,18})*[\s,]*\]?\s*")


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
