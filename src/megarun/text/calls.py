"""The parser's regions for a model's markup, and how the calls in them are read."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from pydantic_core import from_json

from megarun.text import markup
from megarun.text.markup import ARGUMENTS, KEY, MARKER, NAME, VALUE, Markup, Reasoning, Tags
from megarun.text.parser import Region, compile_pattern
from megarun.text.tools import Tool, literal_end, read_literal

_SPACE = r"\s{0,16}"
_SLOTS = {NAME: markup.NAME_PATTERN, markup.INDEX: r"\d{1,9}", markup.ID: r"[\w-]{0,64}"}
_BEGUN_STRING = re.compile(r"""(['"])(?:(?!\1)[^\\]|\\['"\\nrt]|\\u[0-9a-fA-F]{4})*+""")
_SEPARATOR = re.compile(r"[\s;]*")


def reasoning_region(reasoning: Reasoning) -> Region:
    """Only channels may come back to reasoning: elsewhere, a later marker is text."""
    if reasoning is markup.CHANNELS:
        return Region("reasoning", re.escape(reasoning.open), re.escape("<|end|>"))
    return Region("reasoning", rf"\A\s*{re.escape(reasoning.open)}", re.escape(reasoning.close))


def call_region(form: Markup, tools: Mapping[str, Tool]) -> Region:
    opening, closing, following = _object_patterns(form) if form.object_keys else _patterns(form)
    opening = form.call_open or opening
    openings = [compile_pattern(each)[0] for each in (opening, following) if each]

    def preview(text: str, _: Mapping[str, str]) -> list[Any]:
        for pattern in openings:
            if start := pattern.match(text):
                return _read(form, tools, True, text[start.end() :], start.groupdict())
        return []

    return Region(
        "calls",
        opening,
        closing or None,
        partial(_read, form, tools, False),
        may_be_unclosed=form.tags is None,
        preview=preview,
        open_next=following,
    )


def _object_patterns(form: Markup) -> tuple[str, str, None]:
    """The body is all of the JSON, so that its keys may come in any order."""
    head, tail = form.call.partition("{")[0], form.call.rpartition("}")[2]
    first, last = form.first, form.last
    if (first + head).rstrip().endswith("["):
        head, tail = (first + head).rpartition("[")[0], (tail + last).partition("]")[2]
        first = last = ""
    elif not head.strip():
        head, tail, first, last = first, last, "", ""
    if not head.strip():  # Llama 3's models may write a tag that its template does not
        return r"<\|python_tag\|>|\A\s*(?=\{|\[\s*\{)", _closing("", tail, last), None
    return _optional(first) + _pattern(head), _closing(head, tail, last), None


def _patterns(form: Markup) -> tuple[str, str, str | None]:
    """For the start of a call, its end, and the start of one that only another can precede."""
    head, tail = form.call.split(ARGUMENTS)
    start = _pattern(head) + (r"(?=[\s<])" if head.rstrip().endswith(NAME) else "")
    if not head.startswith(NAME):
        return _optional(form.first) + start, _closing(head, tail, form.last), None
    start += "" if form.tags else rf"(?={_SPACE}\{{)"
    following = _SPACE.join(["", _pattern(form.between or ""), start])
    last = _pattern(form.last) or r"\Z"
    closing = f"{_pattern(tail)}(?:{_SPACE}{last}|(?={following.replace('?P<name>', '?:')}))"
    return (_pattern(form.first) or r"\A") + _SPACE + start, closing, following


def _optional(first: str) -> str:
    return f"(?:{_pattern(first)}{_SPACE})?" if first.strip() else ""


def _closing(head: str, tail: str, last: str) -> str:
    if tail.strip():
        return _pattern(tail) + (f"(?:{_SPACE}{_pattern(last)})?" if last.strip() else "")
    next_call = [f"(?={re.escape(marker[0])})"] if (marker := MARKER.match(head.lstrip())) else []
    return "|".join(filter(None, [_pattern(last), *next_call]))


@lru_cache(maxsize=256)
def _pattern(layout: str) -> str:
    """Models vary the white space around markers."""
    # A key that no marker sets off ends at the first punctuation.
    key = r"""[^\s<>"':=,]{1,200}""" if layout.startswith(KEY) else r"[^<>\n]{1,200}?"
    slots, parts = _SLOTS | {KEY: f"(?P<key>{key})"}, []
    for number, run in enumerate(markup.OPTIONAL_ID.split(layout)):
        pieces = filter(str.strip, re.split(rf"({MARKER.pattern}|\s+)", run))
        pattern = re.sub(r"«\w+»", lambda s: slots[s[0]], _SPACE.join(map(re.escape, pieces)))
        parts.append(f"(?:{pattern})?" if number % 2 else pattern)
    return _SPACE.join(parts)


def _read(
    form: Markup, tools: Mapping[str, Tool], is_partial: bool, body: str, groups: Mapping[str, str]
) -> list[Any]:
    """Of a body that is still growing, gives only what more text cannot change."""
    if form.object_keys:
        objects = _json_values(body, is_partial)
        calls = [_named(form.object_keys, each, is_partial) for each in objects]
    else:
        name = groups["name"]
        if form.tags:
            arguments = _tagged(form.tags, tools.get(name) or Tool(name, {}), body, is_partial)
        else:
            arguments = _partial_json(body) if is_partial else json.loads(body)
        calls = [{"name": name, "arguments": arguments}]
    if is_partial:
        offered = list(takewhile(lambda call: call.get("name") in tools, calls))
        return offered if offered and offered[-1].get("arguments") else offered[:-1]
    # With no marker to say so, only its name tells a call from an answer in JSON.
    if not (form.trigger or all(call["name"] in tools for call in calls)):
        raise ValueError
    return calls


def _named(keys: tuple[str, str], written: Any, is_partial: bool) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise ValueError
    if keys[0] == NAME:  # the name is the key of the arguments
        ((name, arguments),) = written.items() or [(None, None)]
        return {"name": name, "arguments": arguments}
    if isinstance(written.get("function"), dict):
        written = written["function"]
    if is_partial and list(written)[-1:] == [keys[0]]:
        return {}
    usual = dict(zip(keys, ("name", "arguments"), strict=True))
    return {usual.get(key, key): value for key, value in written.items()}


def _partial_json(text: str) -> Any:
    return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)


def _json_values(body: str, is_partial: bool) -> list[Any]:
    """One value, several in a row, or a list of them."""
    found = [_partial_json(body)] if is_partial else []
    decode, position = json.JSONDecoder().raw_decode, len(body) * is_partial
    while (gap := _SEPARATOR.match(body, position)) and gap.end() < len(body):
        value, position = decode(body, gap.end())
        found.append(value)
    return [each for value in found for each in (value if isinstance(value, list) else [value])]


def _tagged(tags: Tags, tool: Tool, body: str, is_partial: bool) -> dict[str, Any]:
    """A value loses only the line ends that the layout puts around it."""
    layouts = [layout for layout in dict.fromkeys([tags.string, tags.other]) if layout]
    separator = f"(?:{_pattern(tags.separator)})?"
    heads = {layout: _pattern(layout.split(VALUE)[0]) for layout in layouts}
    any_head = "|".join(heads.values()).replace("?P<key>", "?:")
    at_end = "" if is_partial else r"\Z|"
    follows = rf"(?=\s*(?:{at_end}{_pattern(tags.separator)}{_SPACE}(?:{any_head})))"

    arguments: dict[str, Any] = {}
    position, length = 0, len(body.rstrip())
    while position < length:
        for layout, head in heads.items():
            newline = "\n?" if f"\n{VALUE}" in layout else ""
            if opening := re.compile(rf"\s*{separator}{_SPACE}{head}{newline}").match(
                body, position
            ):
                break
        else:
            if is_partial:
                break
            raise ValueError
        key, start, tail = opening["key"].strip(), opening.end(), layout.split(VALUE)[1]
        is_marked_text = layout == tags.string != tags.other
        if not tail.strip():
            position = literal_end(body, start, tags.quote)
            if is_partial and position == len(body):
                if begun := _BEGUN_STRING.match(body, start):
                    arguments[key] = read_literal(begun[0] + begun[1])
                break
            arguments[key] = read_literal(body[start:position], tags.quote)
        elif closing := re.compile(newline + _pattern(tail) + follows).search(body, start):
            text, position = body[start : closing.start()], closing.end()
            may_be_text = tags.string == tags.other
            arguments[key] = text if is_marked_text else tool.typed_value(key, text, may_be_text)
        elif is_partial:
            text = re.split(newline + _pattern(tail), body[start:], maxsplit=1)[0][: -len(tail)]
            if is_marked_text or tool.takes_only_text(key):
                arguments |= {key: text} if len(text) > len("null") else {}
            elif text.startswith(("[", "{")) and tool.types(key) & {"array", "object"}:
                with suppress(ValueError):
                    arguments[key] = _partial_json(text)
            break
        else:
            raise ValueError
    return arguments
