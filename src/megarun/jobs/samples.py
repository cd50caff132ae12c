"""Texts on which tokenizers with one vocabulary tend to disagree."""

from megarun.text.null import NullTokenizer
from megarun.text.tokenizer import Tokenizer

_TEXTS = (
    "The river's boats DON'T carry 1234567 apples, do they?",
    " two  spaces,\ta tab,\r\na new line\n\n\nand a trailing space ",
    "def f(x):\n        return {'a': x ** 2}  # camelCase/snake_case",
    "Café déjà vu: Ａ ﬁne 你好, мир 🙂",
    "Steps:\n\n1. Mix.\n\n2. Bake.\n    31  42\ne\u0301 नमस्ते",
)


def sample_texts(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, NullTokenizer):
        return [f"0 {tokenizer.vocab_size // 2} {tokenizer.vocab_size - 1}"]
    specials = sorted(tokenizer.special_ids)
    marks = [tokenizer.piece(token_id) for token_id in specials[:2] + specials[-2:]]
    return [*_TEXTS, *(f"Before{mark}after {mark} 1{mark}" for mark in marks)]
