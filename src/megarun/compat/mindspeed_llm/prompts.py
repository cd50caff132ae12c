"""From what MindSpeed's callers pass as `input_ids` to rows of token ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from megarun.errors import OptionError, PromptError
from megarun.frontend.prompts import as_prompts, to_token_ids
from megarun.text.chat import render_chat
from megarun.text.tokenizer import Tokenizer


class NamedTemplate(NamedTuple):
    opening: str  # of a turn
    end_token: str  # closes a turn, and so an answer
    separator: str = ""
    default_system: str = ""
    has_bos: bool = False


_CHATML = NamedTemplate("<|im_start|>{role}\n", "<|im_end|>", "\n")
_TEMPLATES = {
    "chatml": _CHATML,
    "qwen": _CHATML._replace(default_system="You are a helpful assistant."),
    "llama3": NamedTemplate(
        "<|start_header_id|>{role}<|end_header_id|>\n\n", "<|eot_id|>", has_bos=True
    ),
}


class TransformersView:
    """A megarun tokenizer, with the members of transformers' that MindSpeed's callers use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, tokenizer.eos_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return to_token_ids(self._tokenizer, text, add_bos=None if add_special_tokens else False)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(token_ids, skip_special_tokens)

    def apply_chat_template(
        self, conversation: Any, tokenize: bool = True, add_generation_prompt: bool = False
    ) -> str | list[int]:
        tokenizer = self._tokenizer
        text = render_chat(tokenizer, conversation, add_generation_prompt=add_generation_prompt)
        return tokenizer.encode(text) if tokenize else text


class Prompter:
    """One call's way of tokenizing. `tokenizer` is transformers', or looks like it."""

    def __init__(
        self, tokenizer: Any, hf_chat_template: bool, prompt_type: str | None, bos_ids: list[int]
    ) -> None:
        if prompt_type and prompt_type not in _TEMPLATES and not hf_chat_template:
            raise OptionError(
                f"prompt_type={prompt_type!r} is not supported; choose from "
                f"{', '.join(_TEMPLATES)}, or use the tokenizer's template with hf_chat_template"
            )
        self._tokenizer = tokenizer
        self._is_chat = hf_chat_template
        self._template = None if hf_chat_template else _TEMPLATES.get(prompt_type or "")
        self._bos_ids = bos_ids

    @property
    def template_end_ids(self) -> list[int]:
        if self._template is None:
            return []
        token_ids = self._plain(self._template.end_token)
        if len(token_ids) != 1:
            raise OptionError(f"prompt_type needs a tokenizer that has {self._template.end_token}")
        return token_ids

    def rows(self, inputs: Any) -> list[Any]:
        """Ids pass as they are, for the model to check."""
        if inputs is None:
            raise PromptError("input_ids is required")
        rows = as_prompts(inputs)
        if not rows:
            raise PromptError("input_ids is empty")
        return [self._encode(row) for row in ([rows] if _is_conversation(rows) else rows)]

    def _encode(self, row: Any) -> Any:
        if not (isinstance(row, str) or _is_conversation(row)):
            return row
        messages = [{"role": "user", "content": row}] if isinstance(row, str) else row
        if self._is_chat:
            render = self._tokenizer.apply_chat_template
            return self._plain(render(messages, tokenize=False, add_generation_prompt=True))
        if self._template:
            bos = [self._tokenizer.bos_token_id] if self._template.has_bos else []
            return self._with_chosen_bos(bos + self._plain(_render(self._template, messages)))
        if not isinstance(row, str):
            raise PromptError("a list of messages needs hf_chat_template or prompt_type")
        return self._with_chosen_bos(list(self._tokenizer.encode(row)))

    def _plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def _with_chosen_bos(self, token_ids: list[int]) -> list[int]:
        has_bos = token_ids[:1] == [self._tokenizer.bos_token_id]
        return self._bos_ids + token_ids[1:] if has_bos and self._bos_ids else token_ids


def _is_conversation(row: Any) -> bool:
    return isinstance(row, list | tuple) and bool(row) and isinstance(row[0], Mapping)


def _render(template: NamedTemplate, messages: Sequence[Any]) -> str:
    turns = [(message.get("role"), message.get("content")) for message in messages]
    if not all(isinstance(part, str) for turn in turns for part in turn):
        raise PromptError("a message needs a role, and text as its content")
    if template.default_system and turns[0][0] != "system":
        turns.insert(0, ("system", template.default_system))
    ending = template.end_token + template.separator
    history = (template.opening.format(role=role) + content + ending for role, content in turns)
    return "".join(history) + template.opening.format(role="assistant")
