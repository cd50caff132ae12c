"""Writes llguidance's grammars, and refuses what it could not compile quickly."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from megarun.errors import OptionError, summarize
from megarun.options import Options
from megarun.text.markup import BODY, MARKER, MarkupFamily
from megarun.text.tokenizer import SpecialTokens
from megarun.text.tools import ANNOTATIONS, Tool, is_verbatim, string_choices

MAX_SUBSCHEMAS = 5000
MAX_RULES = 1000
MAX_MULTIPLE = 10_000  # of its digits as a whole number: each remainder is a state

ANY_TEXT = "/(?s:.*)/"
# With free white space, a weak model can write it for ever. This also keeps out `lenient`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_RULE = re.compile(r"^[ \t]*[?!]?[A-Za-z_][^:\n]*:", re.MULTILINE)

_TAGGED_KEYWORDS = {"type", "properties", "required", "additionalProperties", *ANNOTATIONS}


class GrammarWriter:
    """Each method gives an expression in Lark, and keeps the rules that it refers to."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special = special
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._num_subschemas = 0

    def source(self, start: str) -> str:
        # Forcing needs the model's own way to tokenise, which the engine does not have.
        lark = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def literal(self, markup: str) -> str:
        """An end token is left out, since the engine ends the answer itself."""
        return " ".join(
            _quoted(part) if isinstance(part, str) else f"<[{part}]>"
            for part in self._special.split(markup)
            if part not in self._special.end_ids
        )

    def up_to(self, markup: str, text: str = ANY_TEXT) -> str:
        """`text` as far as the first `markup`, and that too."""
        first, *others = self._special.split(markup)
        if isinstance(first, int):
            return f"{text} {self.literal(markup)}"
        rest = self.literal(markup.removeprefix(first)) if others else ""
        return f"{self.rule(f'{text} {_quoted(first)}', '[lazy]')} {rest}"

    def one_of(self, texts: Any) -> str:
        name = f"CHOICE{len(self._rules)}"
        self._rules.append(f"{name}: {' | '.join(map(_quoted, texts))}")
        return name

    def json(self, name: str, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise OptionError(f"{name} has a schema that is not an object")
        self._check_size(name, schema)
        return self._part(json_schema=schema | {"x-guidance": _JSON_STYLE})

    def answer(self, options: Options) -> str:
        """For the one constraint that `options` have."""
        if options.json_schema:
            return self.json("json_schema", json.loads(options.json_schema))
        if options.regex:
            return self._part(lark_grammar=f"start: /{regex_to_lark(options.regex, 'd')}/")
        return self._lark(options.grammar) if options.grammar else self.one_of(options.one_of)

    def _lark(self, grammar: str) -> str:
        if (count := len(_RULE.findall(grammar))) > MAX_RULES:
            raise OptionError(f"grammar has {count:,} rules, and the most is {MAX_RULES:,}")
        try:
            lark = any_to_lark(grammar)
            decode = json.JSONDecoder().raw_decode
            schemas = [decode(lark, at.end())[0] for at in re.finditer(r"%json\s*(?=\{)", lark)]
        except Exception as error:  # the converter raises bare exceptions
            raise OptionError(f"grammar is neither Lark nor GBNF: {str(error)[:200]}") from error
        for schema in schemas:
            self._check_size("grammar", schema)
        return self._part(lark_grammar=lark)

    def _part(self, **grammar: Any) -> str:
        self._parts.append({"name": f"part{len(self._parts)}", **grammar})
        return f"@{self._parts[-1]['name']}"

    def _check_size(self, name: str, schema: Any) -> None:
        unseen = [schema]
        while unseen:
            value = unseen.pop()
            self._num_subschemas += isinstance(value, dict | bool)
            if self._num_subschemas > MAX_SUBSCHEMAS:
                raise OptionError(
                    f"{name} is too large: it has over {MAX_SUBSCHEMAS:,} properties and other "
                    "subschemas"
                )
            if isinstance(value, dict):
                _check_multiple(name, value.get("multipleOf"))
                flags = ("additionalProperties", "nullable", "default")
                unseen += [v for k, v in value.items() if k not in flags or type(v) is not bool]
            elif isinstance(value, list):
                unseen += value


def _check_multiple(name: str, multiple: Any) -> None:
    if type(multiple) in (int, float):
        digits = format(Decimal(repr(abs(multiple))).normalize(), "f").replace(".", "")
        if int(digits) > MAX_MULTIPLE:
            raise OptionError(
                f"{name} cannot be enforced: multipleOf is {multiple}, and its digits may come "
                f"to {MAX_MULTIPLE:,} at most"
            )


def _quoted(text: str) -> str:
    return json.dumps(text)


class CallGrammar:
    """A tool's schema is enforced if it is strict; any other takes any arguments."""

    def __init__(
        self, writer: GrammarWriter, family: MarkupFamily, tools: Sequence[Tool], is_single: bool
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
