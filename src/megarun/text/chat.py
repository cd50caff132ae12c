"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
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
from megarun.text.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and here changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def render_chat(tokenizer: Tokenizer, conversation: Conversation, **variables: Any) -> str:
    """The prompt for the assistant's next turn, with its special tokens written out."""
    is_list = isinstance(conversation, list | tuple) and len(conversation) > 0
    if not is_list or not all(isinstance(m, Mapping) and "role" in m for m in conversation):
        raise PromptError("a conversation is a list of messages, each with a role and content")
    if tokenizer.chat_template is None:
        raise PromptError("the tokenizer has no chat template; continue plain text instead")
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    context = {**tokenizer.template_tokens, **defaults, **variables, "messages": conversation}
    try:
        return _compile(tokenizer.chat_template).render(context)
    except Exception as error:  # a template can fail in any way that an expression can
        raise PromptError(f"the chat template refused the conversation: {error}") from error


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
