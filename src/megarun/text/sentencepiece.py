"""SentencePiece models, and the tokens that trainers append to them."""

import re
from itertools import groupby
from typing import Any

from sentencepiece import SentencePieceProcessor

from megarun.text.tokenizer import Tokenizer, TokenizerSpec
from megarun.text.tokenizer_config import Companions

_CLASSES_THAT_ADD_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
# The fields of a model file that matter here: number, type and default. sentencepiece ships
# generated classes for them, but they refuse to load with any protobuf older than their own.
_SCHEMA: dict[str, dict[str, tuple[int, str, str | None]]] = {
    "Model": {
        "pieces": (1, "Piece", None),
        "trainer_spec": (2, "Trainer", None),
        "normalizer_spec": (3, "Normalizer", None),
    },
    "Piece": {"piece": (1, "string", ""), "score": (2, "float", "0"), "type": (3, "int32", "1")},
    "Trainer": {
        "model_type": (3, "int32", "1"),
        "treat_whitespace_as_suffix": (24, "bool", "false"),
        "byte_fallback": (35, "bool", "false"),
    },
    "Normalizer": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
}


class SentencePieceTokenizer(Tokenizer):
    kind = "SentencePiece"

    def __init__(self, model: bytes, spec: TokenizerSpec, saved: Companions) -> None:
        self.processor = processor = SentencePieceProcessor(model_proto=model)
        self.vocab_size = processor.get_piece_size()
        self.appended: dict[int, str] = {}  # the tokens after the model's last piece
        self.adds_bos = saved.settings.get(
            "add_bos_token", saved.class_name in _CLASSES_THAT_ADD_BOS
        )
        self._separator = processor.piece_to_id("▁") if spec.trims_separator else None

        ids = list(range(self.vocab_size))
        marks = zip(ids, processor.is_control(ids), processor.is_unknown(ids), strict=True)
        controls = [i for i, is_control, is_unknown in marks if is_control or is_unknown]
        self._unsplit = {self._piece(i): i for i in controls}  # found before the model sees text
        for token_id, token in saved.added_tokens.items():
            if self._add(token["content"]) != token_id:
                raise ValueError(f"the added token {token['content']!r} cannot have id {token_id}")
        for text in [*saved.roles.values(), *spec.all_added_tokens]:
            self._add(text)
        longest_first = sorted(self._unsplit, key=len, reverse=True)
        self._unsplit_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

        self._spelt_out = frozenset([*controls, *self.appended])
        flags = {i: token.get("special") for i, token in saved.added_tokens.items()}
        self.special_ids = frozenset(i for i in {*self._spelt_out, *flags} if flags.get(i, True))
        own = {
            "unk_token": processor.unk_id(),
            "bos_token": processor.bos_id(),
            "eos_token": processor.eos_id(),
            "pad_token": processor.pad_id(),
        }
        named = {role: self._unsplit[text] for role, text in {**saved.roles, **spec.roles}.items()}
        self._assign_roles({role: i for role, i in own.items() if i >= 0} | named)

    def _add(self, text: str) -> int:
        if text not in self._unsplit:
            token_id = self.processor.piece_to_id(text)
            if token_id == self.processor.unk_id():
                token_id, self.vocab_size = self.vocab_size, self.vocab_size + 1
                self.appended[token_id] = text
            self._unsplit[text] = token_id
        return self._unsplit[text]

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        parts = self._unsplit_pattern.split(text)  # plain text and tokens take turns
        token_ids: list[int] = []
        for index, part in enumerate(parts):
            run = [self._unsplit[part]] if index % 2 else self.processor.encode(part)
            is_trimmed = 0 < index < len(parts) - 1 and run[:1] == [self._separator]
            token_ids += run[1:] if is_trimmed else run
        return token_ids

    def _decode(self, token_ids: list[int]) -> str:
        # The library drops control tokens, and knows nothing of appended ones.
        return "".join(
            "".join(map(self._piece, run)) if is_spelt else self.processor.decode(list(run))
            for is_spelt, run in groupby(token_ids, self._spelt_out.__contains__)
        )

    def _piece(self, token_id: int) -> str:
        return self.appended.get(token_id) or str(self.processor.id_to_piece(token_id))

    def _bytes(self, token_id: int) -> bytes:
        if token_id not in self.appended and self.processor.is_byte(token_id):
            return super()._bytes(token_id)
        return self._piece(token_id).replace("▁", " ").encode()


def parse_model(model_file: bytes) -> Any:
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind, default) in fields.items():
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            if kind in _SCHEMA:
                details = {"type": "TYPE_MESSAGE", "type_name": kind}
            else:
                details = {"type": f"TYPE_{kind.upper()}", "default_value": default or ""}
            message.field.add(name=name, number=number, label=label, **details)
    return message_factory.GetMessages([file])["Model"].FromString(model_file)
