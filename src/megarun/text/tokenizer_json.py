"""The content of a tokenizer.json, made from other kinds of file.

It is built as plain data, in the format that every version of `tokenizers` reads.
"""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megarun.errors import CheckpointError

Definition = dict[str, Any]

SPACE = "▁"
# Byte-level pieces spell a printable byte as itself, and the others as letters from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_NEVER = -1e4  # a score that keeps text from being read as a byte's or control token's name
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
UNIGRAM, BPE = 1, 2


def definition_of(model: Definition, **steps: Any) -> Definition:
    names = "truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(names), **steps, "model": model}


def bpe(vocabulary: Mapping[str, int], merges: Sequence[Any], **flags: Any) -> Definition:
    return {"type": "BPE", **flags, "vocab": vocabulary, "merges": merges}


def byte_level(adds_space: bool = False, splits: bool = True) -> Definition:
    flags = {"add_prefix_space": adds_space, "trim_offsets": True, "use_regex": splits}
    return {"type": "ByteLevel", **flags}


def split_into_bytes(pattern: str, adds_space: bool = False) -> Definition:
    steps = [_isolating(pattern), byte_level(adds_space, splits=False)]
    return {"type": "Sequence", "pretokenizers": steps}


def metaspace(scheme: str) -> Definition:
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def replacing(old: str, new: str, kind: str = "String") -> Definition:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def piece_decoder(strips_space: bool) -> Definition:
    strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if strips_space else []
    steps = [replacing(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    return {"type": "Sequence", "decoders": steps}


def added_token(token_id: int, token: Mapping[str, Any]) -> Definition:
    flags = {name: bool(token.get(name)) for name in ("single_word", "lstrip", "rstrip", "special")}
    is_normalized = bool(token.get("normalized", not flags["special"]))
    return {"id": token_id, "content": token["content"], **flags, "normalized": is_normalized}


def surrounding(before: Sequence[tuple[str, int]], after: Sequence[tuple[str, int]]) -> Definition:
    """The post-processor that puts these tokens, each a piece and its id, around a text."""
    first, last = (
        [{"SpecialToken": {"id": piece, "type_id": 0}} for piece, _ in side]
        for side in (before, after)
    )
    a, b = ({"Sequence": {"id": name, "type_id": i}} for i, name in enumerate("AB"))
    tokens = {text: {"id": text, "ids": [i], "tokens": [text]} for text, i in (*before, *after)}
    layouts = {"single": [*first, a, *last], "pair": [*first, a, b, *last]}
    return {"type": "TemplateProcessing", **layouts, "special_tokens": tokens}


def derive_merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece and tiktoken join whichever neighbours make the best piece, however split.

    Among equals they take the leftmost, which then keeps growing: so longer left parts go first.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))


def from_sentencepiece(proto: Any, prefixes_every_part: bool = True) -> Definition:
    """The library puts a space before every part between added tokens, not only the first."""
    rules = proto.normalizer_spec
    whole = sorted((p.piece for p in proto.pieces if p.type == USER_DEFINED), key=len, reverse=True)
    splitters = [metaspace("first")] if rules.add_dummy_prefix and not prefixes_every_part else []
    splitters += [_isolating("|".join(map(re.escape, whole)))] if whole else []
    return definition_of(
        _sentencepiece_model(proto, keeps_whole_pieces=bool(whole)),
        normalizer={"type": "Sequence", "normalizers": [*_normalizers(rules, prefixes_every_part)]},
        pre_tokenizer={"type": "Sequence", "pretokenizers": splitters} if splitters else None,
        decoder=piece_decoder(rules.add_dummy_prefix),
    )


def _isolating(pattern: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _sentencepiece_model(proto: Any, keeps_whole_pieces: bool) -> Definition:
    spec = proto.trainer_spec
    if spec.model_type not in (UNIGRAM, BPE) or spec.treat_whitespace_as_suffix:
        raise CheckpointError(
            "a SentencePiece model converts only if it is unigram or BPE, with spaces as prefixes"
        )
    unknown = next(i for i, piece in enumerate(proto.pieces) if piece.type == UNKNOWN)
    if spec.model_type == UNIGRAM:
        scores = [
            (p.piece, p.score if p.type in (NORMAL, USER_DEFINED) else _NEVER) for p in proto.pieces
        ]
        flags = {"unk_id": unknown, "byte_fallback": spec.byte_fallback}
        return {"type": "Unigram", **flags, "vocab": scores}
    return bpe(
        {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)},
        derive_merges({p.piece: -p.score for p in proto.pieces if p.type == NORMAL}),
        unk_token=proto.pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=keeps_whole_pieces,
    )


def _normalizers(rules: Any, prefixes: bool) -> Iterator[Definition]:
    if rules.precompiled_charsmap:
        table = b64encode(rules.precompiled_charsmap).decode()
        yield {"type": "Precompiled", "precompiled_charsmap": table}
    if rules.remove_extra_whitespaces:
        yield replacing(rf"\A +| (?= )|[ {SPACE}]+\z", "", "Regex")
    if rules.add_dummy_prefix and prefixes:
        yield {"type": "Prepend", "prepend": SPACE}
    yield replacing(" ", SPACE)
