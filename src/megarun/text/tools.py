"""The tools of a request, and what their schemas say of arguments that are written as text."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

from megarun.errors import OptionError, refuse_unknown
from megarun.fields import invalid

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    def property(self, key: str) -> dict[str, Any]:
        properties = self.parameters.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        return schema if isinstance(schema, dict) else {}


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


def with_call_ids(conversation: Any, layout: str) -> Any:
    """Each call, and each reply to one, gets an id in the `layout` that the model knows."""
    ids: dict[str, str] = {}
    numbers, messages = count(), []
    try:
        for message in conversation:
            calls = []
            for call in message.get("tool_calls") or ():
                new_id = layout.format(name=call.get("function", call)["name"], index=next(numbers))
                ids[call.get("id")] = new_id
                calls.append({**call, "id": new_id})
            changes: dict[str, Any] = {"tool_calls": calls} if calls else {}
            if (answered := message.get("tool_call_id")) and answered in ids:
                changes["tool_call_id"] = ids[answered]
            messages.append({**message, **changes})
    except (AttributeError, KeyError, TypeError):  # rendering says what is wrong with it
        return conversation
    return messages


def is_verbatim(schema: Mapping[str, Any]) -> bool:
    """Whether any text will do as its value, which models then write without quotes."""
    keywords = {key for branch in [schema, *_branches(schema)] for key in branch}
    return _types(schema) - {"null"} == {"string"} and keywords <= {"type", "anyOf", *ANNOTATIONS}


def string_choices(schema: Mapping[str, Any]) -> list[str]:
    """Its `enum`, if that is all that it says and it holds only strings."""
    choices = schema.get("enum")
    is_alone = set(schema) <= {"type", "enum", *ANNOTATIONS} and _types(schema) <= {"string"}
    is_text = isinstance(choices, list) and all(isinstance(c, str) and c for c in choices)
    return list(choices or []) if is_alone and is_text else []


def typed_value(text: str, schema: Mapping[str, Any]) -> Any:
    """Markup such as XML does not say whether `7` is a number or a string. The schema does."""
    types = _types(schema)
    if is_verbatim(schema) or text in string_choices(schema):
        return None if "null" in types and text in ("null", "None") else text
    # Templates write some values with Jinja's `string` filter, which spells them as Python does.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            kinds = _JSON_TYPES.get(type(value))
            if kinds and (not types or kinds & types):
                return value
    return text


def _branches(schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    branches = schema.get("anyOf")
    return (
        [b if isinstance(b, dict) else {} for b in branches] if isinstance(branches, list) else []
    )


def _types(schema: Mapping[str, Any]) -> set[str]:
    """Empty if it does not say."""
    if given := schema.get("type"):
        return set(map(str, given if isinstance(given, list) else [given]))
    each = list(map(_types, _branches(schema)))
    return set().union(*each) if all(each) else set()
