"""Special tokens, where markup spells them out."""

import re

from megarun.text.tokenizer import Tokenizer


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        special = tokenizer.special_ids | tokenizer.end_ids
        self.end_ids = tokenizer.end_ids
        self._ids = {tokenizer.piece(i): i for i in special if i < tokenizer.vocab_size}
        self._ids.pop("", None)
        longest_first = sorted(self._ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, markup: str) -> list[str | int]:
        """Runs of plain text, and the ids between them."""
        parts = self.pattern.split(markup)
        return [self._ids[part] if i % 2 else part for i, part in enumerate(parts) if part]

    def within(self, markup: str) -> dict[int, str]:
        return {token_id: piece for piece, token_id in self._ids.items() if piece in markup}
