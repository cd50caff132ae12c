"""SentencePiece models."""

import re
from itertools import groupby

from sentencepiece import SentencePieceProcessor

from megarun.text.tokenizer import Tokenizer


class SentencePieceTokenizer(Tokenizer):
    kind = "SentencePiece"

    def __init__(self, model: bytes, source: str, adds_bos: bool) -> None:
        self._model = processor = SentencePieceProcessor(model_proto=model)
        self._adds_bos = adds_bos
        self.source = source
        self.vocab_size = processor.get_piece_size()
        self.bos_id, self.eos_id = (
            None if i < 0 else i for i in (processor.bos_id(), processor.eos_id())
        )
        self.end_ids = frozenset() if self.eos_id is None else frozenset([self.eos_id])
        self.special_ids = frozenset(
            i for i in range(self.vocab_size) if processor.is_control(i) or processor.is_unknown(i)
        )
        self._specials = {self._piece(i): i for i in self.special_ids}
        longest_first = sorted(self._specials, key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        wants_bos = add_special_tokens and self._adds_bos
        ids = [self.bos_id] if wants_bos and self.bos_id is not None else []
        for part in self._special_pattern.split(text):
            ids += [self._specials[part]] if part in self._specials else self._model.encode(part)
        return ids

    def _decode(self, token_ids: list[int]) -> str:
        # The library drops control tokens, so they are spelt out here.
        return "".join(
            "".join(map(self._piece, run)) if is_special else self._model.decode(list(run))
            for is_special, run in groupby(token_ids, self.special_ids.__contains__)
        )

    def _piece(self, token_id: int) -> str:
        return str(self._model.id_to_piece(token_id))
