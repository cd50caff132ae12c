"""Rewrites a JSON schema, as pydantic, zod and MCP servers write it, into what a grammar can say.

A rewrite never admits an instance that the schema did not. What is left is refused by name.
"""

import re
from typing import Any

Schema = dict[str, Any]

# llguidance reads a bound as a double and then as an int64. This is the largest that is both.
_MAX_BOUND = 2**63 - 1024

_ONE_SCHEMA = ("items", "additionalItems", "additionalProperties", "propertyNames")
_LISTS_OF_SCHEMAS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")

# Any other is a label, such as `path` or `password`.
_STANDARD_FORMATS = {
    *("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
    *("json-pointer", "relative-json-pointer", "uri-template", "regex"),
}
_NARROWER_FORMATS = {
    **dict.fromkeys(("uri-reference", "iri", "iri-reference", "url", "multi-host-uri"), "uri"),
    **dict.fromkeys(("idn-email", "name-email"), "email"),
    "idn-hostname": "hostname",
    "ipvanyaddress": "ipv4",
}
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_FORMAT_PATTERNS = {"base64": _BASE64, "byte": _BASE64}
_FORMAT_PATTERNS |= {f"uuid{version}": _UUID % version for version in range(1, 9)}
# zod's email and pydantic's Decimal look ahead, which llguidance cannot.
_DOMAIN = r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
_NARROWER_PATTERNS = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]" + _DOMAIN: (
        r"^([A-Za-z0-9_'+-]+\.)*[A-Za-z0-9_'+-]*[A-Za-z0-9_+-]" + _DOMAIN
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}

# For a string without quotes, which llguidance's own formats do not cover.
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"([1-9][0-9]{{3}}-({_DAY})|({_LEAP_YEAR})-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_URI_PART = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
_BARE_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "uri": rf"[a-z][a-z0-9+.-]*://({_LABEL}(\.{_LABEL})*(:[0-9]{{1,5}})?)?"
    rf"([/?]{_URI_PART})?(#{_URI_PART})?",
}

_TEXT_RULES = {"type", "enum", "const", "minLength", "maxLength", "pattern", "format"}
_RULES = {
    *_TEXT_RULES,
    *_ONE_SCHEMA,
    *_LISTS_OF_SCHEMAS,
    *("$ref", "$dynamicRef", "$recursiveRef", "not", "if", "then", "else", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minItems", "maxItems"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "required"),
    *("properties", "patternProperties", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_MAX_BRANCHES = 256  # references can lead in a circle


def enforceable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if schema.get("not") in ({}, True):  # zod's `undefined`
        return False
    schema = {keyword: _rewrite_inside(keyword, value) for keyword, value in schema.items()}
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if isinstance(schema.get("anyOf"), list) and any(each is not False for each in schema["anyOf"]):
        schema["anyOf"] = [each for each in schema["anyOf"] if each is not False]
    _rewrite_format(schema)
    _rewrite_bounds(schema)
    _rewrite_property_names(schema)
    _require_tag(schema)
    return schema


def _rewrite_inside(keyword: str, value: Any) -> Any:
    if keyword in _LISTS_OF_SCHEMAS and isinstance(value, list):
        return list(map(enforceable, value))
    if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
        return {name: enforceable(each) for name, each in value.items()}
    return enforceable(value) if keyword in _ONE_SCHEMA else value


def _rewrite_format(schema: dict[str, Any]) -> None:
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _NARROWER_PATTERNS.get(pattern, pattern)
    name = schema.get("format")
    if not isinstance(name, str) or name in _STANDARD_FORMATS:
        return
    del schema["format"]
    if name in _NARROWER_FORMATS:
        schema["format"] = _NARROWER_FORMATS[name]
    elif name in _FORMAT_PATTERNS:
        schema.setdefault("pattern", _FORMAT_PATTERNS[name])


def _rewrite_bounds(schema: dict[str, Any]) -> None:
    signs = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
    for keyword, sign in signs.items():
        if isinstance(bound := schema.get(keyword), int | float) and bound * sign > _MAX_BOUND:
            schema[keyword] = _MAX_BOUND * sign


def _rewrite_property_names(schema: dict[str, Any]) -> None:
    """zod's records, and pydantic's dicts."""
    names = {} if schema.get("propertyNames") is True else schema.get("propertyNames")
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = names.keys() - {"type", "title", "description"}
    if rules and schema.keys() & {"properties", "patternProperties"}:
        return
    values = schema.get("additionalProperties", True)
    if rules == {"pattern"} and isinstance(names["pattern"], str):
        schema |= {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    elif rules == {"enum"} and isinstance(names["enum"], list):
        keys = [key for key in names["enum"] if isinstance(key, str)]
        schema |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    elif rules:
        return
    del schema["propertyNames"]


def _require_tag(schema: dict[str, Any]) -> None:
    """A tag with a default is optional in its branch, but without it the branches overlap."""
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)}:
            tagged = {"type": "object", "required": [tag]}
            schema["oneOf"] = [{"allOf": [branch, tagged]} for branch in branches]


def rules_of(schema: Any) -> Schema:
    """Without the words that only describe, or that JSON Schema does not define."""
    if not isinstance(schema, dict):
        return {} if schema is True else {"not": {}}
    rules = {keyword: value for keyword, value in schema.items() if keyword in _RULES}
    _rewrite_format(rules)
    return rules


def branches(schema: Any, root: Schema, may_overlap: bool = False) -> list[Schema]:
    """Rules of one type each, as far as it can be taken apart. A value must fit one of them.

    With `may_overlap`, a `oneOf` is taken for an `anyOf`.
    """
    found, unseen = [], [rules_of(schema)]
    for _ in range(_MAX_BRANCHES):
        rules = unseen.pop()
        if parts := _parts(rules, root, may_overlap):
            unseen += reversed(parts)
        else:
            found.append(rules)
        if not unseen:
            return found
    return [schema]


def _parts(rules: Schema, root: Schema, may_overlap: bool) -> list[Schema]:
    options: list[Any]
    match rules:
        case {"$ref": str(pointer)} if pointer.startswith("#/"):
            target: Any = root
            for step in pointer.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            keyword, options = "$ref", [target] if isinstance(target, dict) else []
        case {"allOf": [only]}:
            keyword, options = "allOf", [only]
        case {"anyOf": list(given)}:
            keyword, options = "anyOf", [each for each in given if each != {"not": {}}]
        case {"oneOf": list(given)} if may_overlap or _are_distinct(given):
            keyword, options = "oneOf", given
        case {"type": list(kinds)} if "enum" not in rules:
            keyword, options = "type", [{"type": kind} for kind in kinds]
        case {"enum": list(values)} if None in values and _may_be_null(rules):
            others = [value for value in values if value is not None]
            return [{"enum": others}, {"type": "null"}] if others else [{"type": "null"}]
        case _:
            return []
    rest = {name: value for name, value in rules.items() if name != keyword}
    parts = list(map(rules_of, options))
    # Keywords for objects and arrays depend on their neighbours, so they are not merged.
    may_merge = keyword == "type" or rest.keys() <= _TEXT_RULES
    agree = all(part.get(name, value) == value for part in parts for name, value in rest.items())
    return [rest | part for part in parts] if may_merge and agree else []


def _may_be_null(rules: Schema) -> bool:
    kinds = rules.get("type", ["string", "null"])
    is_text = all(isinstance(value, str | None) for value in rules["enum"])
    return (
        rules.keys() <= {"type", "enum"}
        and is_text
        and kinds in (["string", "null"], ["null", "string"])
    )


def _are_distinct(options: list[Any]) -> bool:
    """By their constants, or else by their types."""
    every = list(map(rules_of, options))
    if all(isinstance(rules.get("const"), str) for rules in every):
        return len({rules["const"] for rules in every}) == len(every)
    kinds = [rules.get("type") for rules in every]
    named = {kind.replace("integer", "number") for kind in kinds if isinstance(kind, str)}
    return len(named) == len(kinds)


def choices_of(rules: Schema) -> list[str] | None:
    """If it lists its values, and all are strings."""
    choices = [rules["const"]] if "const" in rules else rules.get("enum")
    is_text = isinstance(choices, list) and all(isinstance(choice, str) for choice in choices)
    return choices if is_text and choices else None


def text_patterns(rules: Schema) -> list[str] | None:
    """What a string must match, whole, to fit. None if it is no string, or they cannot say."""
    choices, patterns = choices_of(rules), []
    if rules.get("type", choices and "string") != "string" or rules.keys() - _TEXT_RULES:
        return None
    if rules.keys() & {"enum", "const"}:
        if choices is None or rules.keys() >= {"enum", "const"}:
            return None
        patterns.append("|".join(map(escaped, choices)))
    lengths = rules.get("minLength", 0), rules.get("maxLength", 0)
    if not all(type(length) is int and length >= 0 for length in lengths):
        return None
    if rules.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.{{{lengths[0]},{rules.get('maxLength', '')}}})")
    if "format" in rules:
        if str(rules["format"]) not in _BARE_FORMATS:
            return None
        patterns.append(_BARE_FORMATS[rules["format"]])
    if "pattern" in rules:
        if not isinstance(pattern := rules["pattern"], str):
            return None
        start, end = pattern.startswith("^"), bool(re.search(r"(?<!\\)(\\\\)*\$\Z", pattern))
        inner = pattern[start : len(pattern) - end]
        if re.search(r"(?<![\\\[])[$^]", inner):  # an anchor further in
            return None
        patterns.append(f"{'' if start else '(?s:.*)'}(?:{inner}){'' if end else '(?s:.*)'}")
    return patterns


def escaped(text: str) -> str:
    """For Rust's regex, which takes fewer escapes than Python's."""
    return re.sub(r"[\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\x7f]", lambda c: f"\\x{ord(c[0]):02x}", text)
