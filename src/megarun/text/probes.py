"""Turns whose names and values can be found again in what a chat template makes of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from megarun.text import sandbox
from megarun.text.tokenizer import Tokenizer

Message = dict[str, Any]
Call = tuple[str, Any]  # a name and its arguments
Tokens = tuple[tuple[str, str], ...]  # a template's variables for special tokens, as a cache's key

QUESTION, CONTENT, THOUGHT, RESULT = "ProbeQuestion", "ProbeContent", "ProbeThought", "ProbeResult"
NAMES = ("probe_one", "probe_two")
IDS = ("probeid0a", "probeid0b")  # Mistral's templates take nothing but nine letters or digits
KEYS = ("key_b", "key_a")  # out of order, to show whether a template sorts them
VALUES = ("ProbeValue", "ProbeOther")
CALLS: list[Call] = [(name, {KEYS[0]: VALUES[0]}) for name in NAMES]
USER: Message = {"role": "user", "content": QUESTION}
REASONING: Message = {"reasoning_content": THOUGHT, "thinking": THOUGHT}

_PROPERTIES = {
    **{key: {"type": "string", "description": "Text."} for key in KEYS},
    "count": {"type": "integer", "description": "A number."},
    "flag": {"type": "boolean", "description": "A flag."},
    "words": {"type": "array", "items": {"type": "string"}, "description": "A list."},
}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS},
    }
    for name in NAMES
]


def tokens_of(tokenizer: Tokenizer) -> Tokens:
    return tuple(pair for pair in tokenizer.template_tokens.items() if isinstance(pair[1], str))


class Prober:
    """All of its probes share the time that one rendering may take."""

    def __init__(self, template: str, tokens: Tokens) -> None:
        self._template = template
        self._context = {**dict(tokens), "documents": None, "add_generation_prompt": False}
        sandbox.compile_template(template)
        self._deadline = sandbox.new_deadline()

    def render(self, messages: Sequence[Message], tools: Any = TOOLS, **variables: Any) -> str:
        """Empty if the template refuses."""
        context = {**self._context, "messages": messages, "tools": tools, **variables}
        try:
            return sandbox.render(self._template, context, self._deadline)
        except Exception:
            return ""

    def after_question(self, *messages: Message, **variables: Any) -> str:
        return self.render([USER, *messages], **variables).partition(QUESTION)[2]


def assistant(calls: Sequence[Call] = (), ids: Sequence[str] = IDS, **fields: Any) -> Message:
    listed: list[Mapping[str, Any]] = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, (name, arguments) in zip(ids, calls, strict=False)
    ]
    return {"role": "assistant", **fields} | ({"tool_calls": listed} if listed else {})
