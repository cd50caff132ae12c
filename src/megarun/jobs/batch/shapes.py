"""The shapes in which data sets hold a prompt: ShareGPT, Alpaca, and a table's columns."""

import json
import reprlib
from functools import cache
from string import Formatter
from typing import Any

from megarun.errors import OptionError, PromptError
from megarun.jobs.batch.rows import Fields, find_field, parse_json, required_field, structured

Message = dict[str, Any]

_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "function_call": "assistant",
    "system": "system",
}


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
