"""The grammar of a model's tool calls. A strict tool's schema is enforced."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from llguidance import regex_to_lark

from megarun.errors import OptionError, summarize
from megarun.text import markup
from megarun.text.grammars import ANY_TEXT, GrammarWriter
from megarun.text.markup import ARGUMENTS, KEY, NAME, VALUE, Markup, Tags
from megarun.text.schemas import Schema, choices_of, escaped, rules_of, text_patterns
from megarun.text.tools import Tool

_SLOTS = {
    markup.INDEX: "/[0-9]{1,4}/",
    markup.ID: r"/[A-Za-z0-9_\-]{1,40}/",
    KEY: r"/[A-Za-z0-9_.\-]{1,64}/",
}
_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_CONSTANTS = {"boolean": ["true", "false", "True", "False"], "null": ["null", "None"]}
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/"
_IN_QUOTES = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'|"([^"\\\x00-\x1f]|\\["\\nrt])*"/"""
_NO_ESCAPES = r"[^\\\x00-\x1f]*"
_MAX_ITEMS = 1000
_COMMA, _COLON = "/, ?/", "/: ?/"
_MAX_DEPTH, _MAX_LITERALS = 4, 500  # of lists and objects in a model's own spelling; then JSON


class CallGrammar:
    def __init__(
        self, writer: GrammarWriter, form: Markup, tools: Sequence[Tool], is_single: bool
    ) -> None:
        self._writer, self._form = writer, form
        self._is_single = is_single or form.between is None
        arguments = _TagGrammar(writer, form.tags).arguments if form.tags else self._json
        self._arguments = {tool.name: writer.rule(arguments(tool) or '""') for tool in tools}

    def calls(self, written: str = "") -> str:
        """`written` is the start of their markup, where a rule before this one has taken it."""
        form, literal = self._form, self._writer.literal
        opening = [(form.first + form.call).removeprefix(written)]
        if form.other_call:
            opening.append(form.other_call)
        more = "" if self._is_single else self._any_call([f"{form.between}{form.call}"]) + "*"
        last = literal(form.last.rstrip())
        # What closes nothing ends the turn, and the model has other tokens for that.
        if last and not form.first:
            last = f"({last})?"
        space = form.last.removeprefix(form.last.rstrip())
        return f"{self._any_call(opening)} {more} {last} {f'({literal(space)})?' if space else ''}"

    def text_or_calls(self) -> str:
        form, writer = self._form, self._writer
        if form.answer:
            return f'({writer.answer_in(form, ANY_TEXT)} | " "? {self.calls()})'
        if form.trigger:
            return f"({ANY_TEXT} | {writer.up_to(form.trigger)} {self.calls(form.trigger)})"
        return rf"(/\s*[^\s{{\[](?s:.*)/ | {self.calls()})"

    def _any_call(self, layouts: Sequence[str]) -> str:
        calls = []
        for layout in layouts:
            head, tail = layout.split(ARGUMENTS)
            for name, arguments in self._arguments.items():
                spelt = json.dumps(name, ensure_ascii=False)[1:-1]
                start = _filled(self._writer, head, NAME, spelt if self._form.object_keys else name)
                calls.append(f"{start} {arguments} {_filled(self._writer, tail)}")
        return self._writer.rule(" | ".join(calls))

    def _json(self, tool: Tool) -> str:
        schema = tool.parameters if tool.is_strict else {}
        if "properties" in schema:  # no function takes an argument that it does not declare
            schema = {"additionalProperties": False} | schema
        return self._writer.json(f"the tool {tool.name!r}", schema | {"type": "object"})


class _TagGrammar:
    def __init__(self, writer: GrammarWriter, tags: Tags) -> None:
        self._writer, self._tags = writer, tags
        self._num_literals = 0

    def arguments(self, tool: Tool) -> str:
        separator = self._writer.literal(self._tags.separator)
        if not tool.is_strict:
            return f"({self._any_tag} ({separator} {self._any_tag})*)?"
        self._writer.check_size(f"the tool {tool.name!r}", tool.parameters, is_counted=False)
        rules = rules_of(tool.parameters)
        properties, required = rules.get("properties"), rules.get("required")
        unknown = [key for key in rules if key not in _OBJECT_RULES]
        unknown += ["properties"] * (not isinstance(properties, dict | None))
        unknown += ["required"] * (not isinstance(required, list | None))
        if unknown:
            raise OptionError(
                f"the tool {tool.name!r} cannot be enforced: this model writes arguments one by "
                f"one, which does not work with its {summarize(unknown)}"
            )
        items = [(self._tag(tool, key), key in (required or ())) for key in self._keys(rules)]
        return self._in_order(items, separator)

    def _keys(self, rules: Schema) -> list[str]:
        properties, required = rules.get("properties") or {}, rules.get("required") or []
        keys = [key for key, schema in properties.items() if schema is not False or key in required]
        keys = list(dict.fromkeys([*keys, *map(str, required)]))
        return sorted(keys, key=str.lower) if self._tags.is_sorted else keys

    def _in_order(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each item says whether it is required."""
        if not separator:
            return " ".join(item if is_required else f"({item})?" for item, is_required in items)
        start = rest = '""'
        for item, is_required in reversed(items):
            start = self._writer.rule(f"{item} {rest}" + ("" if is_required else f" | {start}"))
            rest = self._writer.rule(f"({separator} {item}){'' if is_required else '?'} {rest}")
        return start

    @cached_property
    def _any_tag(self) -> str:
        options = []
        for layout in filter(None, dict.fromkeys([self._tags.string, self._tags.other])):
            head, tail = layout.split(VALUE)
            value = self._any_text(tail) if tail.strip() else self._any_literal
            options.append(f"{_filled(self._writer, head)} {value}")
        return self._writer.rule(" | ".join(options))

    def _tag(self, tool: Tool, key: str) -> str:
        tags, writer, options = self._tags, self._writer, []
        branches = tool.branches(tool.property(key))
        if tags.string and tool.is_bare(key):
            head, tail = tags.string.split(VALUE)
            texts = [self._text(each, tail) for each in branches if text_patterns(each) is not None]
            options.append(f"{_filled(writer, head, KEY, key)} ({' | '.join(texts)})")
            # Where any text will do, that may also spell a value of another type.
            covers_all = tags.string == tags.other and {"type": "string"} in branches
            branches = [each for each in branches if text_patterns(each) is None and not covers_all]
        if branches:
            head, tail = tags.other.split(VALUE)
            value = self._literal(tool, branches)
            options.append(f"{_filled(writer, head, KEY, key)} {value} {writer.literal(tail)}")
        return writer.rule(" | ".join(options))

    def _any_text(self, tail: str) -> str:
        marker = tail.strip()
        return f"{self._writer.up_to(marker)} {self._writer.literal(tail.partition(marker)[2])}"

    def _text(self, rules: Schema, tail: str, *more: str) -> str:
        """A string that stands bare, and the `tail` after it."""
        if not (patterns := [*(text_patterns(rules) or ()), *more]):
            return self._any_text(tail)
        fitting = [f"/{regex_to_lark(pattern, 'd')}/" for pattern in patterns]
        if choices_of(rules) is None:
            fitting.append(f"/{_lacking(tail.strip())}/")
        return self._writer.followed_by(" & ".join(fitting), tail)

    def _literal(self, tool: Tool, branches: list[Schema], depth: int = 0) -> str:
        """The spelling that the template gives to such a value, or else JSON."""
        self._num_literals += 1
        spelt = [(self._spelt(tool, rules, depth), rules) for rules in branches]
        options = [expression for expression, _ in spelt if expression]
        if others := [rules for expression, rules in spelt if not expression]:
            alone = _standing_alone({"anyOf": others}, tool.parameters)
            options.append(self._writer.json(f"the tool {tool.name!r}", alone))
        return self._writer.rule(" | ".join(options))

    def _spelt(self, tool: Tool, rules: Schema, depth: int) -> str | None:
        kind, writer, quote = rules.get("type"), self._writer, self._tags.quote

        def inner(schema: Any) -> str:
            return self._literal(tool, tool.branches(schema), depth + 1)

        if len(rules) == 1 and kind in ("boolean", "null"):
            return writer.one_of(_CONSTANTS[kind])
        if quote == '"' or depth >= _MAX_DEPTH or self._num_literals > _MAX_LITERALS:
            return None
        if rules == {"type": "string"}:
            return self._any_string
        if text_patterns(rules) is not None and quote != "'":
            return f"{writer.literal(quote)} {self._text(rules, quote)}"
        if text_patterns(rules) is not None:
            if choices := choices_of(rules):
                return writer.one_of([*map(repr, choices), *map(json.dumps, choices)])
            unescaped = f'"\'" {self._text(rules, quote, _NO_ESCAPES)}'
            return f"{unescaped} | {writer.json(f'the tool {tool.name!r}', rules)}"
        if kind == "array" and rules.keys() <= {"type", "items", "minItems", "maxItems"}:
            least, most = rules.get("minItems", 0), rules.get("maxItems", _MAX_ITEMS)
            are_counts = type(least) is type(most) is int and 0 <= least <= most <= _MAX_ITEMS
            if are_counts and most and isinstance(rules.get("items"), dict):
                item = inner(rules["items"])
                count = f"{{{max(least - 1, 0)},{most - 1 if 'maxItems' in rules else ''}}}"
                more = f"({_COMMA} {item}){count}" if most > 1 else ""
                return f'"[" ({item} {more}){"" if least else "?"} "]"'
        elif kind == "object" and rules.keys() <= _OBJECT_RULES:
            properties, required = rules.get("properties"), rules.get("required", [])
            is_plain = isinstance(properties, dict) and isinstance(required, list)
            if is_plain and properties and all(str(key) in properties for key in required):
                items = [
                    (f"{self._key(key)} {_COLON} {inner(properties[key])}", key in required)
                    for key in self._keys(rules)
                ]
                return f'"{{" {self._in_order(items, _COMMA)} "}}"'
        return None

    def _key(self, key: str) -> str:
        is_bare = self._tags.quote != "'" and key.isidentifier()
        return self._writer.one_of([key if is_bare else repr(key), json.dumps(key)])

    def _list(self, opening: str, item: str, closing: str) -> str:
        return f"{opening} ({item} ({_COMMA} {item})*)? {closing}"

    @cached_property
    def _any_string(self) -> str:
        if (quote := self._tags.quote) in "'\"":
            return _IN_QUOTES
        return self._writer.rule(f"{self._writer.literal(quote)} {self._writer.up_to(quote)}")

    @cached_property
    def _any_literal(self) -> str:
        writer = self._writer
        constants = writer.one_of([*_CONSTANTS["boolean"], *_CONSTANTS["null"]])
        member = f"({_IN_QUOTES} | /[A-Za-z_][A-Za-z0-9_]*/) {_COLON} any_literal"
        lists = [self._list('"["', "any_literal", '"]"'), self._list('"{"', member, '"}"')]
        body = " | ".join([self._any_string, _NUMBER, constants, *lists])
        return writer.rule(body, name="any_literal")


def _filled(writer: GrammarWriter, layout: str, slot: str = "", text: str = "") -> str:
    """With `text` in one slot, and whatever fits in the others."""
    expressions = []
    for number, run in enumerate(markup.OPTIONAL_ID.split(layout)):
        free = "|".join(each for each in _SLOTS if each != slot)
        pieces = [
            _SLOTS[piece] if place % 2 else writer.literal(piece.replace(slot, text))
            for place, piece in enumerate(re.split(f"({free})", run))
        ]
        expressions.append(f"({' '.join(pieces)})?" if number % 2 else " ".join(pieces))
    return " ".join(expressions)


def _lacking(marker: str) -> str:
    """A pattern for any text without it. With a negation, llguidance would run out of fuel."""
    start, rest = escaped(marker[0]), marker[1:].partition(marker[0])[0]
    other, after = f"[^{start}]*", ""
    for character in map(escaped, reversed(rest)):
        matching = f"|{character}{after}" if after else ""
        after = f"([^{start}{character}]{other}{matching})?"
    return f"{other}({start}{after})*" if rest else other


def _standing_alone(schema: Any, root: Schema) -> Any:
    """A property's schema, whose references still lead into the schema that held it."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    moved = json.dumps(schema | {"$defs": {"root": root}})
    return json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
