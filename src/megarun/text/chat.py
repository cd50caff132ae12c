"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megarun.errors import PromptError
from megarun.text.tokenizer import MissingTokenizer, Tokenizer

Conversation = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(tokenizer: Tokenizer, conversation: Conversation, /, **variables: Any) -> str:
    """The prompt for the assistant's next turn, with its special tokens written out."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise PromptError("a conversation is a list of messages, each with a role and content")
    messages, template = list(map(_checked_message, conversation)), template_of(tokenizer)
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    context = {**tokenizer.template_tokens, **defaults, **variables, "messages": messages}
    try:
        return _compile(template).render(context)
    except Exception as error:  # a template can fail in any way that an expression can
        raise PromptError(f"the chat template refused the conversation: {error}") from error


def template_of(tokenizer: Tokenizer) -> str:
    if isinstance(tokenizer, MissingTokenizer):
        raise PromptError(f"a conversation needs text, but there is {tokenizer.problem}")
    if tokenizer.chat_template is None:
        raise PromptError("the tokenizer has no chat template; continue plain text with generate")
    return tokenizer.chat_template


def _checked_message(message: Any) -> Mapping[str, Any]:
    """A template prints whatever it is given, so anything but text must not reach it."""
    if isinstance(message, Mapping) and isinstance(message.get("role"), str):
        content = message.get("content")
        if isinstance(content, str) or (content is None and message.get("tool_calls")):
            return message
        if isinstance(content, list) and all(map(_is_text_part, content)):
            return {**message, "content": "".join(part["text"] for part in content)}
    raise PromptError(f"a message needs a role, and text as its content: {reprlib.repr(message)}")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


@lru_cache(maxsize=8)
def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which the model never saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)
