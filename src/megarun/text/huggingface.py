"""Tokenizers that run on the `tokenizers` library: tokenizer.json, and GPT-2's two files."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from megarun.text.tokenizer import Tokenizer

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token")
_END_OF_TEXT = "<|endoftext|>"


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, backend: Any, named: dict[str, str], kind: str, source: Path) -> None:
        backend.no_truncation()
        backend.no_padding()
        known = {
            role: text for role, text in named.items() if backend.token_to_id(text) is not None
        }
        added = backend.get_added_tokens_decoder()
        already = {token.content for token in added.values()}
        backend.add_special_tokens([text for text in known.values() if text not in already])
        ids = {role: backend.token_to_id(text) for role, text in known.items()}

        self.backend = backend
        self.kind, self.source = kind, str(source)
        self.vocab_size = max(backend.get_vocab().values()) + 1
        self.bos_id, self.eos_id = ids.get("bos_token"), ids.get("eos_token")
        self.end_ids = frozenset() if self.eos_id is None else frozenset([self.eos_id])
        self.special_ids = frozenset([*ids.values(), *(i for i in added if added[i].special)])
        self.template_tokens = known

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call, unlike the single one, lets other threads run meanwhile.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=False))

    def _piece(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""


def read_tokenizer_json(path: Path) -> Tokenizer:
    settings: dict[str, Any] = {}
    for name in ("special_tokens_map.json", "tokenizer_config.json"):
        if path.with_name(name).is_file():
            settings |= json.loads(path.with_name(name).read_bytes())
    named = {
        role: token["content"] if isinstance(token, dict) else token
        for role in _NAMED_TOKENS
        if (token := settings.get(role))
    }
    backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    # GPT-2's own files name no token: its class in transformers does.
    named = named or dict.fromkeys(("bos_token", "eos_token"), _END_OF_TEXT)
    tokenizer = HuggingFaceTokenizer(backend, named, "Hugging Face", path)

    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if (template_file := path.with_name("chat_template.jinja")).is_file():
        template = template_file.read_text(encoding="utf-8-sig")
    tokenizer.chat_template = template
    return tokenizer


def read_gpt2_bpe(vocabulary: Path, merges: Path) -> Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    named = dict.fromkeys(("bos_token", "eos_token"), _END_OF_TEXT)
    return HuggingFaceTokenizer(backend, named, "GPT-2 BPE", vocabulary)
