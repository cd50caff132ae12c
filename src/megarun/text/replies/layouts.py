"""From a family's layouts to the regions that parse its answers."""

import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from megarun.text.replies.families import CHANNELS, NAME, Family, Reasoning
from megarun.text.replies.parser import Region
from megarun.text.replies.tools import Tool, typed_value

BODY = re.compile(r"\{(?:arguments|object|list)\}")
# The first marker of a layout, such as `<tool_call>` or `[TOOL_CALLS]`.
MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_SPACE = r"\s{0,16}"
_SLOTS = {"{name}": NAME, "{index}": r"\d{1,9}", "{key}": r"(?P<key>[^<>\n]{1,200})"}
_SEPARATOR = re.compile(r"[\s;]*")


def reasoning_region(reasoning: Reasoning) -> Region:
    """Only channels may come back to reasoning: elsewhere, a later marker is text."""
    if reasoning is CHANNELS:
        return Region("reasoning", re.escape(reasoning.open), re.escape("<|end|>"))
    return Region("reasoning", rf"\A\s*{re.escape(reasoning.open)}", re.escape(reasoning.close))


def call_region(family: Family, tools: Mapping[str, Tool]) -> Region:
    head, tail = BODY.split(family.call)
    first = f"(?:{_pattern(family.first)}{_SPACE})?" if family.first else ""
    last = f"(?:{_SPACE}{_pattern(family.last)})?" if family.last else ""
    close = _pattern(tail) + last
    if not tail and (marker := MARKER.match(head)):
        close = f"(?={re.escape(marker[0])})"
    return Region(
        "calls",
        family.call_open or first + _pattern(head),
        close or None,
        partial(_read, family, tools),
        may_be_unclosed=family.argument is None,
    )


def _pattern(layout: str) -> str:
    """Models vary the white space around markers."""
    pieces = re.split(rf"(\{{\w+\}}|{MARKER.pattern}|\s+)", layout.strip())
    parts = [_SLOTS.get(piece) or re.escape(piece) for piece in pieces if piece.strip()]
    return re.sub(
        r"\\\{\w+\\\}", lambda slot: _SLOTS[slot[0].replace("\\", "")], _SPACE.join(parts)
    )


def _read(
    family: Family, tools: Mapping[str, Tool], body: str, groups: Mapping[str, str]
) -> list[Any]:
    if "{arguments}" not in family.call:
        return _json_values(body)
    name = groups["name"]
    if family.argument is None:
        return [{"name": name, "arguments": json.loads(body)}]
    tool = tools.get(name) or Tool(name, {})
    texts = _tagged_values(family.argument, body)
    arguments = {key: typed_value(text, tool.property(key)) for key, text in texts.items()}
    return [{"name": name, "arguments": arguments}]


def _json_values(body: str) -> list[Any]:
    """One value, several in a row, or a list of them."""
    values: list[Any] = []
    decode, position = json.JSONDecoder().raw_decode, 0
    while (gap := _SEPARATOR.match(body, position)) and gap.end() < len(body):
        value, position = decode(body, gap.end())
        values += value if isinstance(value, list) else [value]
    return values


def _tagged_values(layout: str, body: str) -> dict[str, str]:
    """A value loses only the line ends that the layout puts around it."""
    head, tail = layout.split("{value}")
    newline = "\n?" if head.endswith("\n") else ""
    start = _pattern(head)
    tag = re.compile(
        rf"\s*{start}{newline}(?P<value>.*?){newline}{_pattern(tail)}\s*"
        rf"(?=\Z|{start.replace('?P<key>', '')})",
        re.DOTALL,
    )
    values, position = {}, 0
    while position < len(body.rstrip()):
        if not (match := tag.match(body, position)):
            raise ValueError
        values[match["key"].strip()], position = match["value"], match.end()
    return values
