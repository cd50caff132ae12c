"""From what MindSpeed's callers pass as `input_ids` to rows of token ids."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from megarun.compat.mindspeed_llm.templates import TEMPLATES
from megarun.errors import OptionError, PromptError
from megarun.frontend.prompts import as_prompts, to_token_ids
from megarun.text.chat import render_chat
from megarun.text.tokenizer import Tokenizer


class TransformersView:
    """A megarun tokenizer, with the members of transformers' that MindSpeed's callers use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.bos_token_id, self.eos_token_id = tokenizer.bos_id, tokenizer.eos_id

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return to_token_ids(self._tokenizer, text, add_bos=None if add_special_tokens else False)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        return self._ids_by_piece.get(token)

    @cached_property
    def _ids_by_piece(self) -> dict[str, int]:
        tokenizer = self._tokenizer
        return {tokenizer.piece(token_id): token_id for token_id in range(tokenizer.vocab_size)}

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
        self,
        tokenizer: Any,
        hf_chat_template: bool,
        prompt_type: str | None,
        bos_ids: list[int],
        enable_thinking: bool = False,
    ) -> None:
        if prompt_type and prompt_type not in TEMPLATES and not hf_chat_template:
            raise OptionError(
                f"prompt_type={prompt_type!r} is not supported; choose from "
                f"{', '.join(TEMPLATES)}, or use the tokenizer's template with hf_chat_template"
            )
        self._tokenizer = tokenizer
        self._is_chat = hf_chat_template
        self._template = None if hf_chat_template else TEMPLATES.get(prompt_type or "")
        self._bos_ids, self._enable_thinking = bos_ids, enable_thinking

    @property
    def template_end_ids(self) -> list[int]:
        return self._template.end_ids(self._tokenizer) if self._template else []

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
            token_ids = self._template.encode(self._tokenizer, messages, self._enable_thinking)
            return self._with_chosen_bos(token_ids)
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
