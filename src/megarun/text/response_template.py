"""The `response_template` of a tokenizer_config.json, as transformers defines it."""

import ast
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import regex

from megarun.errors import CheckpointError
from megarun.text.history import REASONING_FIELDS
from megarun.text.markup import Reasoning
from megarun.text.parser import Region, compile_pattern
from megarun.text.tools import Tool

Spec = Mapping[str, Any]

_CONSTANTS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class ResponseTemplate:
    anchor: str  # a pattern: the assistant's turn starts after its last match
    text_regions: list[Region]
    reasoning: Reasoning | None  # if its markers are plain text, which a grammar can spell
    calls: Spec | None

    @classmethod
    def read(cls, spec: Any) -> "ResponseTemplate":
        try:
            return cls._read(spec)
        except (ValueError, TypeError, LookupError, AttributeError, regex.error) as error:
            raise CheckpointError(f"the response_template is not usable: {error!r}") from error

    @classmethod
    def _read(cls, spec: Spec) -> "ResponseTemplate":
        if spec.get("version", 1) != 1:
            raise ValueError(f"version {spec['version']} is not supported")
        regions, reasoning, fields = [], None, spec["fields"]
        for name, field in fields.items():
            opening, closing = _pattern(field, "open"), _pattern(field, "close")
            if field.get("content", "text") not in _PARSERS:
                raise ValueError(f"the content parser {field['content']} is not supported")
            if name == "content" and (opening or closing):
                marked = (opening, closing) if opening else (str(closing), "")
                regions.append(Region("content", *marked))
            elif name in (*REASONING_FIELDS, "tool_calls") and opening is None:
                raise ValueError(f"{name} has no opening")
            elif name in REASONING_FIELDS:
                regions.append(Region("reasoning", str(opening), closing))
                if isinstance(field.get("open"), str) and isinstance(field.get("close"), str):
                    reasoning = Reasoning(field["open"], field["close"])
        if (anchor := _pattern(spec, "start_anchor")) is None:
            raise ValueError("it has no start_anchor")
        return cls(anchor, regions, reasoning, fields.get("tool_calls"))

    def prefill(self, prompt: str) -> str:
        ends = [match.end() for match in compile_pattern(self.anchor)[0].finditer(prompt)]
        return prompt[ends[-1] :] if ends else ""

    def call_region(self, tools: Mapping[str, Tool]) -> Region:
        assert self.calls
        return Region(
            "calls",
            str(_pattern(self.calls, "open")),
            _pattern(self.calls, "close"),
            partial(_read_calls, self.calls, tools),
            may_be_unclosed=self.calls.get("content") in ("json", "python-call-list")
            or _pattern(self.calls, "close") is None,
        )


def _pattern(spec: Spec, key: str) -> str | None:
    pattern: str | None = spec.get(f"{key}_pattern")
    if literals := spec.get(key):
        literals = [literals] if isinstance(literals, str) else literals
        pattern = "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
    if pattern is not None:
        compile_pattern(pattern)
    return pattern


def _read_calls(
    field: Spec, tools: Mapping[str, Tool], body: str, groups: Mapping[str, str]
) -> list[Any]:
    value = _parse(body, {"name": field.get("content"), "args": field.get("content_args")})
    if transform := field.get("transform"):
        scopes = value if field.get("transform_each") else [{"content": value}]
        value = [_filled(transform, {**groups, **scope}) for scope in scopes]
    calls = [call for each in _as_list(value) for call in _as_list(each)]
    return [_with_types(dict(call).get("function", call), tools) for call in calls]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class _Untyped:
    """A value in markup that has no types, where a tool's schema has the last word."""

    text: str
    parsed: Any


def _with_types(function: Any, tools: Mapping[str, Tool]) -> Any:
    if not isinstance(function, dict) or not isinstance(function.get("arguments"), dict):
        return function
    tool, arguments = tools.get(function["name"]) or Tool("", {}), dict(function["arguments"])
    for key, value in arguments.items():
        if isinstance(value, _Untyped):
            # A parser that only changed the text, as by unquoting it, has the better text.
            text = value.parsed if isinstance(value.parsed, str) else value.text
            arguments[key] = tool.typed_value(key, text) if tool.property(key) else value.parsed
    return function | {"arguments": arguments}


def _filled(transform: Any, scope: Spec) -> Any:
    if isinstance(transform, dict):
        return {key: _filled(each, scope) for key, each in transform.items()}
    if isinstance(transform, list):
        return [_filled(each, scope) for each in transform]
    if not isinstance(transform, str) or not regex.fullmatch(r"\{[\w.]+\}", transform):
        return transform
    value: Any = scope
    for key in transform[1:-1].split("."):
        value = value[key]
    return value


def _parse(text: str, parser: Spec | None) -> Any:
    return (
        _PARSERS[parser.get("name") or "text"](text, parser.get("args") or {}) if parser else text
    )


def _stripped(text: str, arguments: Spec) -> str:
    return text.strip() if arguments.get("strip", True) else text


def _json(text: str, arguments: Spec) -> Any:
    """One pass turns the dialect into JSON, so that nothing inside a string is rewritten."""
    delimiters = [map(regex.escape, pair) for pair in arguments.get("string_delims", [])]
    kinds = [f"{opening}(?P<text>.*?){closing}" for opening, closing in delimiters]
    kinds.append(r'"(?:[^"\\]|\\.)*"')
    if arguments.get("unquoted_keys"):
        kinds.append(r"(?<=[{,]\s*)(?P<text>\w+)(?=\s*:)")

    def quoted(match: "regex.Match[str]") -> str:
        found = match.groupdict().get("text")
        return match[0] if found is None else json.dumps(found)

    try:
        return json.loads(regex.sub("|".join(kinds), quoted, text, flags=regex.DOTALL))
    except ValueError:
        if arguments.get("allow_non_json"):
            return _stripped(text, arguments)
        raise


def _tags(text: str, arguments: Spec) -> dict[str, Any]:
    by, found = arguments.get("value_parser_by"), dict[str, list[_Untyped]]()
    for match in regex.finditer(arguments["tag_pattern"], text, flags=regex.DOTALL):
        parser = by and by["parsers"].get(match[by["group"]])
        value = match.groupdict().get("value") or ""
        parsed = _parse(value, parser or arguments.get("value_parser"))
        found.setdefault(match["key"], []).append(_Untyped(value, parsed))
    merges = arguments.get("merge_duplicates")
    return {
        key: [each.parsed for each in values] if merges and len(values) > 1 else values[-1]
        for key, values in found.items()
    }


def _lines(text: str, arguments: Spec) -> dict[str, Any]:
    values = {}
    for line in text.split(arguments.get("line_sep", "\n")):
        key, separator, value = line.partition(arguments.get("kv_sep", ":"))
        if separator:
            value = _stripped(value, arguments)
            parsed = _parse(value, arguments.get("value_parser"))
            values[_stripped(key, arguments)] = _Untyped(value, parsed)
    return values


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id])


def _python_calls(text: str, arguments: Spec) -> list[Any]:
    calls, listed = [], ast.parse(text.strip(), mode="eval").body
    if not isinstance(listed, ast.List):
        raise ValueError
    for call in listed.elts:
        if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
            raise ValueError
        values = {k.arg: ast.literal_eval(_JsonConstants().visit(k.value)) for k in call.keywords}
        calls.append({"name": ast.unparse(call.func).replace(" ", ""), "arguments": values})
    return calls


_PARSERS: dict[str, Callable[[str, Spec], Any]] = {
    "text": _stripped,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
