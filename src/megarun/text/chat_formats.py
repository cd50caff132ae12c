"""Chat templates that come from elsewhere than the tokenizer: a trainer's code, or the user."""

import os
from pathlib import Path
from typing import NamedTuple

from megarun.errors import OptionError
from megarun.text.tokenizer import MissingTokenizer, Tokenizer
from megarun.util.fields import invalid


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
            text = Path(text).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise OptionError(
                f"chat_template is not a template's text, nor a readable UTF-8 file: {error}"
            ) from error
    from megarun.text.chat import check_template  # Jinja is slow to import

    check_template(text)
    return text
