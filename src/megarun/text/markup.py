"""How a model marks its reasoning and tool calls. One description drives parser and grammar.

A layout is the text that the model writes, with slots for what varies.
"""

import re
from dataclasses import dataclass

NAME, ARGUMENTS, KEY, VALUE = "«name»", "«arguments»", "«key»", "«value»"
ID, INDEX = "«id»", "«index»"
MARKER = re.compile(r"<[^<>\s«»]+>|\[/?[A-Z_]+\]")  # such as `<tool_call>` or `[TOOL_CALLS]`
# Templates show the id that a server gave to a call, and models may leave it out.
OPTIONAL_ID = re.compile(rf'(\[[A-Z_]+\]{ID}|, "id": "{ID}")')
NAME_PATTERN = r"(?P<name>[^\s<>\[\]]{1,200}?)"


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one. Both layouts have a key and a value."""

    string: str | None  # None if a string is quoted and escaped like any other literal
    other: str
    separator: str = ""
    quote: str = '"'  # around a string inside a literal: JSON's, Python's, or a marker
    is_sorted: bool = False


@dataclass(frozen=True)
class Markup:
    call: str  # with a name and arguments
    first: str = ""  # before the first call
    between: str | None = None  # None if a turn has one call at most
    last: str = ""
    tags: Tags | None = None  # None if the arguments are JSON
    # Where a whole call is a JSON object, its keys for the name and the arguments.
    object_keys: tuple[str, str] | None = None
    answer: str = ""  # before an answer that is no call
    answer_end: str = ""
    # Where models write more than their template shows: another layout, and patterns.
    other_call: str | None = None
    call_open: str | None = None
    ignored: str | None = None

    @property
    def trigger(self) -> str:
        """What tells a call from text. Empty if only its place and its form do."""
        opening = (self.first + self.call).lstrip()
        found = MARKER.match(opening) or re.match(r"(?:(?![«{]|\[\s*[«{]).)*", opening, re.DOTALL)
        return found[0].rstrip() if found else ""


THINK = Reasoning("<think>", "</think>")
CHANNELS = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")

_RECIPIENT = rf" ?to=functions\.{NAME_PATTERN} ?"
# gpt-oss's models order a header in another way than its template does.
HARMONY = Markup(
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}",
    last="<|call|>",
    answer="<|channel|>final<|message|>",
    other_call=f"to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}",
    call_open=rf"(?:<\|channel\|>\w+{_RECIPIENT}|{_RECIPIENT}<\|channel\|>\w+ ?)"
    r"(?:<\|constrain\|>)?(?:json|code)?<\|message\|>",
    ignored=r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|> ?\w+)?<\|message\|>"
    r"|<\|start\|>assistant|<\|end\|>",
)

_OBJECT, _KEYS = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}', ("name", "arguments")
# For a template that asks the model for this, and renders no call itself.
HERMES = Markup(f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n", object_keys=_KEYS)
# For a call that is required of a model whose own markup is not known.
PLAIN_JSON = Markup(_OBJECT, object_keys=_KEYS)
