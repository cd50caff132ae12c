"""The tokenizer of models that were trained on bare ids."""

import re

from megarun.errors import CheckpointError, PromptError
from megarun.text.tokenizer import Tokenizer


class NullTokenizer(Tokenizer):
    """Text is ids with spaces between them. The last id ends a document."""

    kind, source = "null", "built in"

    def __init__(self, vocab_size: int) -> None:
        if vocab_size < 1:
            raise CheckpointError(f"a null tokenizer cannot have {vocab_size} tokens")
        self.vocab_size = vocab_size
        self._assign_roles({"eos_token": vocab_size - 1})

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        words = text.split()
        for word in words:
            if not re.fullmatch(r"[0-9]{1,18}", word):
                raise PromptError(
                    f"this model's text is token ids with spaces between them, not {word[:40]!r}"
                )
        return [self._checked(int(word)) for word in words]

    def _decode(self, token_ids: list[int]) -> str:
        return " ".join(map(str, token_ids))

    def _piece(self, token_id: int) -> str:
        return str(token_id)
