"""The tools of a request, and what their schemas say of arguments that are written as text."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from megarun.errors import OptionError, refuse_unknown
from megarun.fields import invalid
from megarun.text import schemas
from megarun.text.schemas import Schema

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    def property(self, key: str) -> Any:
        properties = self.parameters.get("properties")
        return properties.get(key, {}) if isinstance(properties, dict) else {}

    def branches(self, schema: Any) -> list[Schema]:
        return schemas.branches(schema, self.parameters)

    def types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        found = set()
        for rules in schemas.branches(self.property(key), self.parameters, may_overlap=True):
            kind = rules.get("type", schemas.choices_of(rules) and "string")
            if not kind:
                return set()
            found |= set(map(str, kind if isinstance(kind, list) else [kind]))
        return found

    def is_bare(self, key: str) -> bool:
        """Whether a grammar can hold its strings to the schema with no quotes around them."""
        every = self.branches(self.property(key))
        others = [rules for rules in every if schemas.text_patterns(rules) is None]
        if {"type": "string"} in every and all(rules.keys() == {"type"} for rules in others):
            return True
        return others != every and all(rules.get("type") == "null" for rules in others)

    def takes_only_text(self, key: str) -> bool:
        is_text = self.types(key) - {"null"} == {"string"}
        return is_text and (not self.is_strict or self.is_bare(key))

    def typed_value(self, key: str, text: str, may_be_text: bool = True) -> Any:
        """Markup such as XML does not say whether `7` is a number or a string. The schema does."""
        types = self.types(key)
        if may_be_text and self.takes_only_text(key):
            return None if "null" in types and text in ("null", "None") else text
        # Quotes are the string's own, unless the markup or a grammar called for a literal.
        is_literal = not may_be_text or (self.is_strict and not self.is_bare(key))
        with suppress(ValueError, SyntaxError, RecursionError):
            value = read_literal(text)
            kinds = _JSON_TYPES[type(value)]
            if isinstance(value, float) and value.is_integer():
                kinds = _JSON_TYPES[int]
            if is_literal or (kinds != {"string"} and (not types or kinds & types)):
                return value
        return text


def read_tools(tools: Any) -> dict[str, Tool]:
    """From OpenAI's form, or the bare functions."""
    if not isinstance(tools, list | tuple):
        raise invalid("tools", tools, "a list of functions, each with a name and parameters")
    by_name: dict[str, Tool] = {}
    for given in tools:
        function = given.get("function", given) if isinstance(given, Mapping) else None
        name = function.get("name") if isinstance(function, Mapping) else None
        if function is None or not isinstance(name, str) or not name:
            raise invalid("each of tools", given, "a function with a name")
        if name in by_name:
            raise OptionError(f"tools has two functions named {name!r}")
        parameters = function.get("parameters") or {"properties": {}}
        if not isinstance(parameters, dict):
            raise invalid(f"the parameters of {name!r} in tools", parameters, "a JSON schema")
        by_name[name] = Tool(name, parameters, bool(function.get("strict", given.get("strict"))))
    return by_name


def read_choice(choice: Any, tools: Mapping[str, Tool]) -> str | Tool:
    """`auto`, `none`, `required`, or the tool that must be called."""
    if choice == "required" and not tools:
        raise OptionError("tool_choice is 'required', but there are no tools")
    if choice in ("auto", "none", "required"):
        return str(choice)
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else choice
    if not isinstance(name, str):
        raise invalid("tool_choice", choice, "auto, none, required, or one tool by its name")
    refuse_unknown("tool_choice", [name[:200]], [*tools, "auto", "none", "required"])
    return tools[name]


def read_literal(text: str, quote: str = '"') -> Any:
    """JSON, or a value as Python or a template spells it, with `quote` around its strings."""

    def to_json(match: re.Match[str]) -> str:
        if match["marked"] is not None or match["key"]:
            return json.dumps(match["key"] or match["marked"])
        if match[0] in _CONSTANTS:
            return _CONSTANTS[match[0]]
        with suppress(ValueError):
            return json.dumps(json.loads(match[0]))
        return json.dumps(ast.literal_eval(match[0].replace("\n", "\\n")))

    with suppress(ValueError):
        return json.loads(text)
    words = r"(?<=[{,])\s*+(?P<key>[^\W\d]\w*+)(?=\s*:)|\b(?:True|False|None)\b"
    return json.loads(re.sub(f"{_strings(quote)}|{words}", to_json, text, flags=re.DOTALL))


def literal_end(text: str, start: int, quote: str) -> int:
    """Where the first comma outside its strings and brackets is, or else the end of `text`."""
    depth = 0
    tokens = re.compile(rf"{_strings(quote)}|{re.escape(quote)}|[][{{}},\"']", re.DOTALL)
    for token in tokens.finditer(text, start):
        if token[0] in (quote, '"', "'"):  # a string that is not closed
            break
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and not depth:
            return token.start()
    return len(text)


def _strings(quote: str) -> str:
    marker = re.escape(quote) if len(quote) > 1 else "(?!)"
    return f"{marker}(?P<marked>.*?){marker}|{_STRING}"
