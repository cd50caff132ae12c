"""The grammar of a family's tool calls, from its layouts and the tools' schemas."""

import json
from collections.abc import Sequence
from typing import Any

from megarun.errors import OptionError, summarize
from megarun.text.constraints.grammars import ANY_TEXT, GrammarWriter
from megarun.text.replies.families import Family
from megarun.text.replies.layouts import BODY, MARKER
from megarun.text.replies.tools import ANNOTATIONS, Tool, is_verbatim, string_choices

_TAGGED_KEYWORDS = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}


class CallGrammar:
    """A tool's schema is enforced if it is strict; any other takes any arguments."""

    def __init__(
        self, writer: GrammarWriter, family: Family, tools: Sequence[Tool], is_single: bool
    ) -> None:
        self._writer, self._family = writer, family
        self._head, self._tail = BODY.split(family.call)
        # What tells a call from text. The rule for the calls begins just after it.
        marker = None if family.answer else MARKER.match(family.first + self._head)
        self._trigger = marker[0] if marker else ""
        lead = "" if family.first else self._trigger
        self._head = self._head.removeprefix(lead)
        call = writer.rule(" | ".join(map(self._call, tools)))

        opening, between, closing = family.first.removeprefix(self._trigger), None, family.last
        if "{list}" in family.call:
            opening, between, closing = f"{self._head}[", ", ", f"]{self._tail}"
        elif family.between is not None:
            between = family.between + lead
        more = "" if is_single or between is None else f"({writer.literal(between)} {call})*"
        self._calls = writer.rule(
            f"{writer.literal(opening)} {call} {more} {writer.literal(closing)}"
        )

    def calls(self) -> str:
        return f"{self._writer.literal(self._trigger)} {self._calls}"

    def text_or_calls(self) -> str:
        if self._trigger:
            return f"({ANY_TEXT} | {self._writer.up_to(self._trigger)} {self._calls})"
        if self._family.answer:
            return f"({self._writer.literal(self._family.answer)} {ANY_TEXT} | {self._calls})"
        return rf"(/\s*[^\s{{](?s:.*)/ | {self._calls})"

    def _call(self, tool: Tool) -> str:
        family, literal = self._family, self._writer.literal
        head, tail = ("", "") if "{list}" in family.call else (self._head, self._tail)
        if "{arguments}" not in family.call:
            name = json.dumps(tool.name, ensure_ascii=False)
            head, tail = f'{head}{{"name": {name}, "{family.arguments_key}": ', f"}}{tail}"
        heads = [literal(each.replace("{name}", tool.name)) for each in head.split("{index}")]
        arguments = self._tags(tool, family.argument) if family.argument else self._json(tool)
        return f"{' /[0-9]{1,4}/ '.join(heads)} {arguments} {literal(tail)}"

    def _json(self, tool: Tool) -> str:
        schema = tool.parameters if tool.is_strict else {}
        if "properties" in schema:  # no function takes an argument that it does not declare
            schema = {"additionalProperties": False} | schema
        return self._writer.json(f"the tool {tool.name!r}", schema | {"type": "object"})

    def _tags(self, tool: Tool, layout: str) -> str:
        writer, (head, tail) = self._writer, layout.split("{value}")
        marker = tail.strip()
        any_value = f"{writer.up_to(marker)} {writer.literal(tail.partition(marker)[2])}"
        if not tool.is_strict:
            before, after = map(writer.literal, head.split("{key}"))
            return rf"({before} /[A-Za-z0-9_.\-]{{1,64}}/ {after} {any_value})*"
        properties, required = (tool.parameters.get(key) for key in ("properties", "required"))
        unknown = [key for key in tool.parameters if key not in _TAGGED_KEYWORDS]
        unknown += ["properties"] * (not isinstance(properties, dict | None))
        unknown += ["required"] * (not isinstance(required, list | None))
        if unknown:
            raise OptionError(
                f"the tool {tool.name!r} cannot be enforced: this model writes arguments one by "
                f"one, which does not work with its {summarize(unknown)}"
            )
        tags = []
        for key in dict.fromkeys([*(properties or {}), *map(str, required or [])]):
            schema, value = tool.property(key), any_value
            if choices := string_choices(schema):
                value = f"{writer.one_of(choices)} {writer.literal(tail)}"
            elif not is_verbatim(schema):
                alone = _standing_alone(schema, tool.parameters)
                value = f"{writer.json(f'the tool {tool.name!r}', alone)} {writer.literal(tail)}"
            tag = f"{writer.literal(head.replace('{key}', key))} {value}"
            tags.append(tag if key in (required or []) else f"({tag})?")
        return " ".join(tags)


def _standing_alone(schema: dict[str, Any], root: dict[str, Any]) -> Any:
    """A property's schema, whose references still lead into the schema that held it."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    moved = json.dumps(schema | {"$defs": {"root": root}})
    return json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
