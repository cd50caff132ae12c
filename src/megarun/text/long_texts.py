"""Tokenises a long text a part at a time, which bounds the memory that the tokenizer needs."""

import re

from megarun.text.tokenizer import Tokenizer

_PART_CHARACTERS = 2**15
_CONTEXT_CHARACTERS = 512
_END_OF_WORD = re.compile(r"(?<=\w)\W")


def encode_in_parts(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """The ids of `tokenizer.encode`.

    A part ends where a word does, if the text that follows leaves the tokens before it as they are.
    It is encoded after some of the text before it, since a text's start may gain a space.
    """
    ends = _special_ends(tokenizer) if add_special_tokens else ([], [])
    if len(text) <= _PART_CHARACTERS or ends is None:
        return tokenizer.encode(text, add_special_tokens)
    token_ids, start = list(ends[0]), 0
    context_ids: list[int] = []
    while start < len(text):
        end = _next_cut(tokenizer, text, start + _PART_CHARACTERS)
        part = tokenizer.encode(text[max(0, start - _CONTEXT_CHARACTERS) : end])
        token_ids += part[len(context_ids) :]
        context_ids, start = tokenizer.encode(text[end - _CONTEXT_CHARACTERS : end]), end
    return token_ids + ends[1]


def _next_cut(tokenizer: Tokenizer, text: str, earliest: int) -> int:
    while found := _END_OF_WORD.search(text, earliest):
        cut = found.start()
        before = tokenizer.encode(text[cut - _CONTEXT_CHARACTERS : cut])
        across = tokenizer.encode(text[cut - _CONTEXT_CHARACTERS : cut + _CONTEXT_CHARACTERS])
        if across[: len(before)] == before:
            return cut
        earliest = cut + _CONTEXT_CHARACTERS
    return len(text)


def _special_ends(tokenizer: Tokenizer) -> tuple[list[int], list[int]] | None:
    """What `add_special_tokens` puts before and after a text, if that is all it does."""
    bare, framed = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=True)
    for start in range(len(framed)):
        if bare and framed[start : start + len(bare)] == bare:
            return framed[:start], framed[start + len(bare) :]
    return None
