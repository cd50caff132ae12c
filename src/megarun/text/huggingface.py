"""Tokenizers that run on the `tokenizers` library: tokenizer.json, and GPT-2's two files."""

import json
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from megarun.text.companions import Companions
from megarun.text.spec import TokenizerSpec
from megarun.text.tokenizer import Tokenizer

_END_OF_TEXT = "<|endoftext|>"
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level pieces spell a printable byte as itself, and the others as letters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, backend: Any, kind: str, spec: TokenizerSpec, saved: Companions) -> None:
        self.backend, self.kind = backend, kind
        backend.no_truncation()
        backend.no_padding()
        self._add_saved_tokens(saved)
        # GPT-2's own files name no token: its class in transformers does.
        named = saved.roles or dict.fromkeys(("bos_token", "eos_token"), _END_OF_TEXT)
        roles = {
            role: text for role, text in named.items() if backend.token_to_id(text) is not None
        }
        already = self._added_texts()
        wanted = [*roles.values(), *spec.all_added_tokens]
        backend.add_special_tokens([text for text in wanted if text not in already])

        added = backend.get_added_tokens_decoder()
        self._added_ids = frozenset(added)
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        roles.update(spec.roles)
        self._assign_roles({role: backend.token_to_id(text) for role, text in roles.items()})

    def _add_saved_tokens(self, saved: Companions) -> None:
        already = self._added_texts()
        lacking = {i: t for i, t in saved.added_tokens.items() if t["content"] not in already}
        for_library = [
            tokenizers.AddedToken(t["content"], **{f: t[f] for f in _TOKEN_FLAGS if f in t})
            for t in lacking.values()
        ]
        self.backend.add_tokens(for_library)
        for token_id, token in lacking.items():
            if self.backend.token_to_id(token["content"]) != token_id:
                raise ValueError(f"the added token {token['content']!r} cannot have id {token_id}")

    def _added_texts(self) -> set[str]:
        return {token.content for token in self.backend.get_added_tokens_decoder().values()}

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call, unlike the single one, lets other threads run meanwhile.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def _piece(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""

    def _bytes(self, token_id: int) -> bytes:
        piece = self._piece(token_id)
        if token_id in self._added_ids:
            return piece.encode()
        if self._is_byte_level and set(piece) <= BYTE_OF_LETTER.keys():
            return bytes(BYTE_OF_LETTER[letter] for letter in piece)
        return super()._bytes(token_id)


def read_tokenizer_json(data: bytes, spec: TokenizerSpec, saved: Companions) -> Tokenizer:
    backend = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
    return HuggingFaceTokenizer(backend, "Hugging Face", spec, saved)


def read_gpt2_bpe(
    vocabulary: bytes, merges: bytes, spec: TokenizerSpec, saved: Companions
) -> Tokenizer:
    lines = merges.decode("utf-8-sig").splitlines()
    pairs = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(json.loads(vocabulary), pairs))
    backend.decoder = tokenizers.decoders.ByteLevel()
    # How text is split into words is in neither file, but in the class that reads them.
    if saved.class_name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(QWEN_PATTERN), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif saved.class_name in ("", "GPT2Tokenizer"):
        adds_space = bool(saved.settings.get("add_prefix_space"))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=adds_space)
    else:
        raise ValueError(f"{saved.class_name} is supported only with its tokenizer.json")
    tokenizer = HuggingFaceTokenizer(backend, "GPT-2 BPE", spec, saved)
    tokenizer.adds_bos = saved.settings.get("add_bos_token")
    return tokenizer
