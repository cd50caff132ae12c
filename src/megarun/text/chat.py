"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import os
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import TemplateError

from megarun.errors import OptionError, PromptError
from megarun.fields import invalid
from megarun.text import sandbox
from megarun.text.history import REASONING_FIELDS, fit_history, fit_tools
from megarun.text.probes import tokens_of
from megarun.text.tokenizer import MissingTokenizer, Tokenizer
from megarun.urls import as_path

Conversation = Sequence[Mapping[str, Any]]

_LOOP_OVER_PARTS = re.compile(r"for \w+ in message(\.content|\[.content.\])")
_END_MARK = "END_OF_THE_MESSAGE_TO_CONTINUE "


def render_chat(tokenizer: Tokenizer, conversation: Conversation, /, **variables: Any) -> str:
    """The prompt for the assistant's next turn, with its special tokens written out.

    With `continue_final_message`, the prompt stops inside the last message instead.
    """
    if not isinstance(conversation, list | tuple) or not conversation:
        raise PromptError("a conversation is a list of messages, each with a role and content")
    template = template_of(tokenizer, has_tools=variables.get("tools") is not None)
    takes_parts = bool(_LOOP_OVER_PARTS.search(template))
    messages = [_checked_message(message, takes_parts) for message in conversation]
    tools = variables.get("tools")
    if isinstance(tools, list | tuple) and any(map(callable, tools)):
        raise PromptError("a tool is a mapping that describes a function, and not the function")
    if tokenizer.guards_special_tokens:
        _refuse_special_tokens(tokenizer, [messages, variables])
    field = variables.pop("continue_final_message", None)
    if field:
        if variables.get("add_generation_prompt"):
            raise PromptError("continue_final_message does not work with add_generation_prompt")
        messages[-1] = _with_end_mark(messages[-1], field if isinstance(field, str) else "content")
    defaults = {"add_generation_prompt": not field, "documents": None}
    try:
        tokens = tokens_of(tokenizer)
        fitted = {
            "messages": fit_history(messages, template, tokens),
            "tools": fit_tools(tools, template, tokens),
        }
        text = sandbox.render(
            template, {**tokenizer.template_tokens, **defaults, **variables} | fitted
        )
    except Exception as error:  # a template can fail in any way that an expression can
        raise PromptError(f"the chat template refused the conversation: {error}") from error
    return _cut_at_end_mark(text) if field else text


def template_of(tokenizer: Tokenizer, has_tools: bool = False) -> str:
    if isinstance(tokenizer, MissingTokenizer):
        raise PromptError(f"a conversation needs text, but there is {tokenizer.problem}")
    template = (has_tools and tokenizer.tool_template) or tokenizer.chat_template
    if template is None:
        raise PromptError(
            "the tokenizer has no chat template; give one with chat_template, or continue plain "
            "text with generate"
        )
    return template


def check_template(source: str) -> None:
    try:
        sandbox.compile_template(source)
    except TemplateError as error:
        raise OptionError(f"chat_template is not a valid Jinja template: {error}") from error


def _checked_message(message: Any, takes_parts: bool) -> dict[str, Any]:
    """A template prints whatever it is given, so anything but text must not reach it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _bad_message(message)
    given = {key: value for key, value in message.items() if value is not None}
    if not (calls := given.get("tool_calls")):
        given.pop("tool_calls", None)  # some templates ask only whether it is there
    elif not (isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)):
        raise PromptError(f"tool_calls must be a list of calls, not {reprlib.repr(calls)}")
    if message["role"] == "assistant" and "content" in message:
        given.setdefault("content", "")  # null, after an answer that was all reasoning
    content = given.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        given["content"] = content if takes_parts else "".join(part["text"] for part in content)
    elif not isinstance(content, str) and (content is not None or not given.get("tool_calls")):
        raise _bad_message(message)
    if reasoning := [given[name] for name in REASONING_FIELDS if name in given]:
        given = {"thinking": reasoning[0], **given, "reasoning_content": reasoning[0]}
    return given


def _bad_message(message: Any) -> PromptError:
    return PromptError(f"a message needs a role, and text as its content: {reprlib.repr(message)}")


def _with_end_mark(message: dict[str, Any], field: str) -> dict[str, Any]:
    if isinstance(parts := message.get(field), list) and parts:
        return message | {
            field: [*parts[:-1], {**parts[-1], "text": parts[-1]["text"] + _END_MARK}]
        }
    if not isinstance(text := message.get(field), str):
        raise PromptError(f"continue_final_message needs text in the last message's {field}")
    spellings = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
    return message | {name: text + _END_MARK for name in spellings if message.get(name) == text}


def _cut_at_end_mark(text: str) -> str:
    """The mark ends with a space, to show whether the template trims the message."""
    before, found, after = text.rpartition(_END_MARK.strip())
    if not found:
        raise PromptError("continue_final_message is set, but the template drops that message")
    return before if after.startswith(" ") else before.rstrip()


def _refuse_special_tokens(tokenizer: Tokenizer, inputs: Any) -> None:
    text = json.dumps(inputs, ensure_ascii=False, default=str)
    if found := next((p for p in map(tokenizer.piece, tokenizer.special_ids) if p in text), None):
        raise PromptError(
            f"the conversation holds the special token {found!r}, which the tokenizer's "
            "sanitize_control_tokens would spell out as text; that is not supported"
        )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


class ChatFormat(NamedTuple):
    template: str
    end_of_answer: str | None = None  # ends an answer too, if it is one token


def _by_role(text: str, system: str, user: str, assistant: str) -> str:
    """Each role's layout is a format for the message's `text`. Other roles are left out."""
    layouts = {"system": system, "user": user, "assistant": assistant}
    return (
        f"{{%- set layouts = {layouts!r} %}}"
        "{%- for message in messages if message.role in layouts %}"
        f"{{{{- layouts[message.role] | format({text}) }}}}"
        "{%- endfor %}"
    )


_WITHOUT_SWITCHES = "(message.content if message.role == 'assistant' else message.content"
_WITHOUT_SWITCHES += ".replace('/think', '').replace('/no_think', '')).strip()"
# By Megatron-LM's --sft-tokenizer-prompt-format. None of them adds a prompt for the next turn.
SFT_FORMATS = {
    "identity": ChatFormat("{{- messages | map(attribute='content') | join }}"),
    "nemotron-h-aligned": ChatFormat(
        _by_role(
            "message.content.strip()",
            system="<SPECIAL_10>System\n%s\n",
            user="<SPECIAL_11>User\n%s\n<SPECIAL_11>Assistant\n",
            assistant="%s\n",
        ),
        end_of_answer="<SPECIAL_11>",
    ),
    "nemotron-nano-v2": ChatFormat(
        _by_role(
            _WITHOUT_SWITCHES,
            system="<SPECIAL_10>System\n%s\n",
            user="<SPECIAL_11>User\n%s\n",
            assistant="<SPECIAL_11>Assistant\n%s\n<SPECIAL_12>\n",
        ),
        end_of_answer="<SPECIAL_12>",
    ),
}


def use_format(tokenizer: Tokenizer, chosen: ChatFormat) -> None:
    tokenizer.chat_template, tokenizer.tool_template = chosen.template, None
    if chosen.end_of_answer and not isinstance(tokenizer, MissingTokenizer):
        last_ids = tokenizer.encode(chosen.end_of_answer)[-1:]
        tokenizer.end_ids |= {i for i in last_ids if tokenizer.piece(i) == chosen.end_of_answer}


def read_chat_template(given: object) -> str:
    """From a file, or the text itself. Text with no Jinja in it is a mistyped path."""
    if not isinstance(given, str | os.PathLike):
        raise invalid("chat_template", given, "a file, or a template's text")
    text = str(given)
    if "{{" not in text and "{%" not in text:
        try:
            text = as_path(text).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(
                f"chat_template is not a template's text, nor a readable UTF-8 file: {error}"
            ) from error

    check_template(text)
    return text
