"""The JSON list of ranks that Megatron and NeMo give to tiktoken."""

import json
from base64 import b64decode

import tiktoken

from megarun.text.tokenizer import TiktokenSettings, Tokenizer

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SIGN = r"[^\r\n\p{L}\p{N}]?", r"[^\s\p{L}\p{N}]"
_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}| ?{_SIGN}++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?{_SIGN}+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}
_USUAL_TOKENS = {
    "unk_token": "<unk>",
    "bos_token": "<s>",
    "eos_token": "</s>",
    "mask_token": "<mask>",
    "pad_token": "<pad>",
    "cls_token": "<cls>",
    "sep_token": "<sep>",
}
_USUAL_SIZE = 2**17


class TiktokenTokenizer(Tokenizer):
    """The special tokens take the first ids, and the ranks follow."""

    is_byte_level = True
    kind = "tiktoken"

    def __init__(self, data: bytes, settings: TiktokenSettings) -> None:
        named = list(settings.special_tokens or _USUAL_TOKENS.values())
        num_special, size = settings.num_special_tokens, settings.vocab_size or _USUAL_SIZE
        if not len(named) <= num_special < min(size, _USUAL_SIZE):
            raise ValueError(f"it cannot have {num_special} special tokens")
        entries = json.loads(data)[: size - num_special]
        if [entry["rank"] for entry in entries] != list(range(len(entries))):
            raise ValueError("its ranks do not count up from 0")
        ranks = {b64decode(entry["token_bytes"]): entry["rank"] + num_special for entry in entries}
        # Either would make the library panic, on some later text.
        if len(ranks) < len(entries) or any(bytes([byte]) not in ranks for byte in range(256)):
            raise ValueError("it repeats a token, or lacks a single byte")

        fillers = (f"<SPECIAL_{i}>" for i in range(len(named), num_special))
        specials = {text: i for i, text in enumerate([*named, *fillers])}
        if len(specials) < num_special:
            raise ValueError("it repeats a special token")
        self.pattern = _PATTERNS.get(settings.pattern, settings.pattern)
        self.encoding = tiktoken.Encoding(
            "megarun", pat_str=self.pattern, mergeable_ranks=ranks, special_tokens=specials
        )
        self.vocab_size = num_special + len(ranks)
        self.special_ids = frozenset(specials.values())
        roles = {role: specials[text] for role, text in _USUAL_TOKENS.items() if text in specials}
        self._assign_roles(roles)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")

    def _decode(self, token_ids: list[int]) -> str:
        return self.encoding.decode(token_ids)

    def _piece(self, token_id: int) -> str:
        return self._bytes(token_id).decode(errors="backslashreplace")

    def _bytes(self, token_id: int) -> bytes:
        return self.encoding.decode_single_token_bytes(token_id)
