"""How each family of models marks its reasoning and tool calls. A family is one row.

A row's layouts give both the patterns that parse an answer and the grammar that enforces one.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from megarun.text.parser import Region
from megarun.text.tools import Tool, typed_value

BODY = re.compile(r"\{(?:arguments|object|list)\}")
# The first marker of a layout, such as `<tool_call>` or `[TOOL_CALLS]`.
MARKER = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")
_SPACE = r"\s{0,16}"


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


@dataclass(frozen=True)
class MarkupFamily:
    signs: tuple[str, ...]  # a chat template that holds all of these is this family's
    # With `{name}` and `{arguments}`, or a JSON `{object}` that has both, or a `{list}` of those.
    call: str
    argument: str | None = None  # with `{key}` and `{value}`; None if the arguments are JSON
    first: str = ""  # before the first call
    between: str | None = ""  # None if a turn has one call at most
    last: str = ""
    arguments_key: str = "arguments"  # in an `{object}`
    answer: str = ""  # before an answer that is no call
    call_id: str | None = None  # where the template writes a call's id in place of its name
    # Patterns, where models write more kinds of markup than the layouts show.
    call_open: str | None = None
    ignored: str | None = None


THINK = Reasoning("<think>", "</think>")
CHANNELS = Reasoning("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
# By what the chat template holds.
REASONINGS = {
    "<|channel|>analysis": CHANNELS,
    "think>": THINK,
    "[THINK]": Reasoning("[THINK]", "[/THINK]"),
}

NAME = r"(?P<name>[^\s<>\[\]]{1,200}?)"
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = {
    part: f"<{_BAR}tool▁{part.replace(' ', '▁')}{_BAR}>"
    for part in ("calls begin", "call begin", "sep", "call end", "calls end")
}
_RECIPIENT = rf" ?to=functions\.{NAME} ?"

# The first that fits is taken.
FAMILIES = {
    "gpt-oss": MarkupFamily(
        ("<|channel|>", "<|message|>"),
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>",
        between=None,
        answer="<|channel|>final<|message|>",
        call_open=rf"(?:<\|channel\|>\w+{_RECIPIENT}|{_RECIPIENT}<\|channel\|>\w+ ?)"
        r"(?:<\|constrain\|>)?(?:json|code)?<\|message\|>",
        ignored=r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|> ?\w+)?<\|message\|>"
        r"|<\|start\|>assistant|<\|end\|>",
    ),
    "Kimi": MarkupFamily(
        ("<|tool_call_argument_begin|>",),
        "<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}"
        "<|tool_call_end|>",
        first="<|tool_calls_section_begin|>",
        last="<|tool_calls_section_end|>",
        call_id="functions.{name}:{index}",
    ),
    "DeepSeek V3 and R1": MarkupFamily(
        (_DEEPSEEK["sep"], "```json"),
        f"{_DEEPSEEK['call begin']}function{_DEEPSEEK['sep']}{{name}}\n```json\n{{arguments}}\n```"
        f"{_DEEPSEEK['call end']}",
        first=_DEEPSEEK["calls begin"],
        between="\n",
        last=_DEEPSEEK["calls end"],
    ),
    "DeepSeek V3.1": MarkupFamily(
        (_DEEPSEEK["sep"],),
        f"{_DEEPSEEK['call begin']}{{name}}{_DEEPSEEK['sep']}{{arguments}}{_DEEPSEEK['call end']}",
        first=_DEEPSEEK["calls begin"],
        last=_DEEPSEEK["calls end"],
    ),
    "GLM": MarkupFamily(
        ("<tool_call>", "<arg_key>"),
        "<tool_call>{name}\n{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
        between="\n",
        call_open=rf"<tool_call>\s{{0,8}}{NAME}(?=[\s<])",
    ),
    "Qwen3-Coder and Nemotron 3": MarkupFamily(
        ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>",
        argument="<parameter={key}>\n{value}\n</parameter>\n",
        between="\n",
    ),
    "Hermes and Qwen": MarkupFamily(
        ("<tool_call>",), "<tool_call>\n{object}\n</tool_call>", between="\n"
    ),
    "Nemotron 2": MarkupFamily(("<TOOLCALL>",), "<TOOLCALL>{list}</TOOLCALL>"),
    "Mistral with [ARGS]": MarkupFamily(
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]{name}[ARGS]{arguments}",
        call_open=rf"\[TOOL_CALLS\] ?{NAME}(?:\[CALL_ID\]\w{{0,64}})?\[ARGS\]",
    ),
    "Mistral": MarkupFamily(("[TOOL_CALLS]",), "[TOOL_CALLS]{list}"),
    "Llama 3": MarkupFamily(
        ("<|start_header_id|>", "parameters"),
        "{object}",
        between=None,
        arguments_key="parameters",
        call_open=r"<\|python_tag\|>|\A\s*(?=\{)",
    ),
}
# For a call that is required of a model whose own markup is not known.
PLAIN_JSON = MarkupFamily((), "{object}", between=None, call_open=r"\A\s*(?=\{)")


def family_of(template: str) -> MarkupFamily | None:
    fitting = (each for each in FAMILIES.values() if all(sign in template for sign in each.signs))
    return next(fitting, None)


def reasoning_of(template: str) -> Reasoning | None:
    return next((each for sign, each in REASONINGS.items() if sign in template), None)


_SLOTS = {"{name}": NAME, "{index}": r"\d{1,9}", "{key}": r"(?P<key>[^<>\n]{1,200})"}
_SEPARATOR = re.compile(r"[\s;]*")


def reasoning_region(reasoning: Reasoning) -> Region:
    """Only channels may come back to reasoning: elsewhere, a later marker is text."""
    if reasoning is CHANNELS:
        return Region("reasoning", re.escape(reasoning.open), re.escape("<|end|>"))
    return Region("reasoning", rf"\A\s*{re.escape(reasoning.open)}", re.escape(reasoning.close))


def call_region(family: MarkupFamily, tools: Mapping[str, Tool]) -> Region:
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
    family: MarkupFamily, tools: Mapping[str, Tool], body: str, groups: Mapping[str, str]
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
