"""One row of an input file, and finding things in it."""

import json
import reprlib
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache
from string import Formatter
from typing import Any, NamedTuple

from megarun.errors import OptionError, PromptError, summarize

Fields = dict[str, Any]

PROMPT_FIELDS = ("prompt", "query", "input", "text", "messages")
# ShareGPT's and Alpaca's.
DATA_SET_FIELDS = ("conversations", "instruction")
# Whatever the task, these names in the output are never the input's.
_RESERVED = frozenset({"index", "text", "error"})

_MAX_DEPTH = 100  # well short of where writing a row back would overflow the stack

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "function_call": "assistant",
    "system": "system",
}


class Row(NamedTuple):
    position: int  # from 0; headers and blank lines do not count
    fields: Fields
    problem: str | None = None  # why it cannot be answered


def find_field(names: Collection[str], wanted: Sequence[str]) -> str | None:
    """The first of `wanted` that is in `names`, whatever its case and the spaces around it."""
    for name in wanted:
        if name in names:
            return name
        alike = [each for each in names if each.strip().casefold() == name.casefold()]
        if len(alike) > 1:
            raise PromptError(f"the fields {alike} could each be {name!r}; keep one")
        if alike:
            return alike[0]
    return None


def required_field(fields: Fields, wanted: Sequence[str]) -> str:
    name = find_field(fields, wanted)
    if name is None:
        raise PromptError(
            f"the row has no field {' or '.join(wanted)}; it has {summarize(fields) or 'none'}"
        )
    return name


def structured(fields: Fields, name: str) -> Any:
    """A table's cell holds an object or a list as JSON text."""
    value = fields[name]
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except PromptError as error:
        raise PromptError(f"in the field {name!r}: {error}") from None


def given_values(options: Fields) -> Fields:
    """A table with gaps fills them with nulls, and makes floats of the integers beside them."""
    return {name: _whole(value) for name, value in options.items() if value is not None}


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_whole, value))
    # Past 2**53, digits have been lost.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
    return int(value) if is_whole else value


def kept_name(name: str, own: Collection[str], answered: Collection[str]) -> str:
    """What the output calls a field of the input."""
    if name not in _RESERVED and name not in answered:
        return name
    while name in own:
        name = f"input_{name}"
    return name


def size_of(row: Row) -> int:
    """Roughly, in characters."""
    return len(repr(row.fields))


def repeated(names: Sequence[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def parse_json(text: str) -> Any:
    """Raises PromptError for what is not JSON, and for JSON that could not be written back."""
    try:
        value = _DECODER.decode(text)
        if text.count("[") + text.count("{") <= _MAX_DEPTH or _fits(value, _MAX_DEPTH):
            return value
    except json.JSONDecodeError as error:
        raise PromptError(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
    except ValueError as error:
        raise PromptError(str(error)) from None
    except RecursionError:
        pass
    raise PromptError(f"the JSON is nested more than {_MAX_DEPTH} deep")


def _fits(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_fits(item, depth - 1) for item in items)


def _to_object(pairs: list[tuple[str, Any]]) -> Fields:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"the key {repeated([key for key, _ in pairs])[0]!r} appears twice")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_to_object)


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """A conversation's own system message wins."""
    if system is None or messages[0].get("role") == "system":
        return messages
    return [_message("system", system), *messages]


def from_sharegpt(fields: Fields, name: str, with_answer: bool) -> list[Message]:
    """Without `with_answer`, it ends where the assistant's last turn would begin."""
    turns = structured(fields, name)
    if not is_conversation(turns) or not all(isinstance(turn, dict) for turn in turns):
        raise PromptError(f"{name!r} must be a list of turns, each with 'from' and 'value'")
    messages = [turn if "role" in turn else _from_turn(turn) for turn in turns]
    while not with_answer and messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages:
        raise PromptError(f"{name!r} has no turn to answer")
    return with_system(messages, _text_of(fields, "system") or None)


def from_sharegpt_tool(tool: Any) -> Any:
    is_bare = isinstance(tool, dict) and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool


def _from_turn(turn: Fields) -> Message:
    speaker, value = str(turn.get("from")).lower(), turn.get("value")
    if speaker not in _SHAREGPT_ROLES:
        raise PromptError(
            f"a turn is from {reprlib.repr(turn.get('from'))}, which is none of "
            f"{', '.join(_SHAREGPT_ROLES)}"
        )
    if speaker != "function_call":
        return _message(_SHAREGPT_ROLES[speaker], value)
    calls = parse_json(value) if isinstance(value, str) else value
    functions = calls if isinstance(calls, list) else [calls]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return _message("assistant", "") | {"tool_calls": tool_calls}


def from_alpaca(fields: Fields, with_answer: bool) -> list[Message]:
    parts = _text_of(fields, "instruction"), _text_of(fields, "input", "context")
    if not any(parts):
        raise PromptError("the instruction is empty")
    name = find_field(fields, ["history"])
    history = (structured(fields, name) if name else None) or []
    if not isinstance(history, list) or any(type(p) is not list or len(p) != 2 for p in history):
        raise PromptError("'history' must be a list of [question, answer] pairs")
    texts = [*(text for pair in history for text in pair), "\n\n".join(filter(None, parts))]
    if with_answer and (answer := _text_of(fields, "output", "response")):
        texts.append(answer)
    messages = [_message("assistant" if i % 2 else "user", text) for i, text in enumerate(texts)]
    return with_system(messages, _text_of(fields, "system") or None)


def as_plain_text(messages: list[Message]) -> str:
    return "\n\n".join(_as_text(message["content"]) for message in messages)


def template_columns(template: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(column for _, column in _parse_template(template) if column))


def fill_template(template: str, fields: Fields) -> str:
    return "".join(
        text + (_as_text(fields[required_field(fields, [column])]) if column else "")
        for text, column in _parse_template(template)
    )


@cache
def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Runs of text, each with the column that follows it."""
    advice = "write a column as {name}, and a brace itself as {{ or }}"
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise OptionError(f"--template has a stray brace; {advice}") from error
    if any(column == "" or layout or conversion for _, column, layout, conversion in parts):
        raise OptionError(f"--template has braces around what is not a column's name; {advice}")
    if not any(column for _, column, _, _ in parts):
        raise OptionError(f"--template names no column; {advice}")
    return [(text, column and column.strip()) for text, column, _, _ in parts]


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _text_of(fields: Fields, *names: str) -> str:
    name = find_field(fields, names)
    return _as_text(fields[name]) if name else ""


def _as_text(value: Any) -> str:
    # pandas writes an empty cell as NaN, the one value that does not equal itself.
    if value is None or value != value:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
