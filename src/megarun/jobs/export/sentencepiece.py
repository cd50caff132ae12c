"""A SentencePiece model, rebuilt from the parts of the `tokenizers` library."""

import re
from collections.abc import Iterator
from typing import Any

import tokenizers
from google.protobuf import descriptor_pb2, message_factory
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from megarun.errors import CheckpointError
from megarun.jobs.export.merges import derive_merges
from megarun.text.sentencepiece import SentencePieceTokenizer

_SPACE = "▁"
_NEVER = -1e4  # a score that keeps text from being read as a byte's or control token's name
_NORMAL, _UNKNOWN, _USER_DEFINED = 1, 2, 4
_UNIGRAM, _BPE = 1, 2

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


def from_sentencepiece(tokenizer: SentencePieceTokenizer) -> Any:
    proto = _parse(tokenizer.processor.serialized_model_proto())
    whole = [piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED]
    backend = tokenizers.Tokenizer(_to_model(proto, keeps_whole_pieces=bool(whole)))
    backend.normalizer = normalizers.Sequence(list(_normalizers(proto.normalizer_spec)))
    if whole:
        longest_first = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if proto.normalizer_spec.add_dummy_prefix else []
    backend.decoder = decoders.Sequence(steps + strip)
    backend.add_tokens(
        [
            AddedToken(tokenizer.piece(i), normalized=False, special=i in tokenizer.special_ids)
            for i in sorted({*tokenizer.special_ids, *tokenizer.appended})
        ]
    )
    return backend


def _to_model(proto: Any, keeps_whole_pieces: bool) -> Any:
    spec = proto.trainer_spec
    if spec.model_type not in (_UNIGRAM, _BPE) or spec.treat_whitespace_as_suffix:
        raise CheckpointError(
            "a SentencePiece model exports only if it is unigram or BPE, with spaces as prefixes"
        )
    unknown = next(i for i, piece in enumerate(proto.pieces) if piece.type == _UNKNOWN)
    if spec.model_type == _UNIGRAM:
        scores = [
            (p.piece, p.score if p.type in (_NORMAL, _USER_DEFINED) else _NEVER)
            for p in proto.pieces
        ]
        return models.Unigram(scores, unknown, spec.byte_fallback)
    return models.BPE(
        {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)},
        derive_merges({p.piece: -p.score for p in proto.pieces if p.type == _NORMAL}),
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=keeps_whole_pieces,
    )


def _normalizers(spec: Any) -> Iterator[Any]:
    if spec.precompiled_charsmap:
        yield normalizers.Precompiled(spec.precompiled_charsmap)
    if spec.remove_extra_whitespaces:
        yield normalizers.Replace(Regex(rf"\A +| (?= )|[ {_SPACE}]+\z"), "")
    if spec.add_dummy_prefix:
        yield normalizers.Prepend(_SPACE)
    yield normalizers.Replace(" ", _SPACE)


def _parse(model_file: bytes) -> Any:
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
