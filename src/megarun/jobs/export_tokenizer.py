"""Any tokenizer as the tokenizer.json that gives the same ids in transformers."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from megarun.errors import CheckpointError
from megarun.jobs.samples import sample_texts
from megarun.text.huggingface import BYTE_OF_LETTER, HuggingFaceTokenizer
from megarun.text.null import NullTokenizer
from megarun.text.sentencepiece import SentencePieceTokenizer
from megarun.text.tiktoken import TiktokenTokenizer
from megarun.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SPACE = "▁"
_NEVER = -1e4  # a score that keeps text from being read as a byte's or control token's name


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, Any]:
    """The content of each JSON file, by name."""
    backend = _to_backend(tokenizer)
    if backend.encode("").ids != (opening := tokenizer.encode("", add_special_tokens=True)):
        names = [tokenizer.piece(token_id) for token_id in opening]
        backend.post_processor = processors.TemplateProcessing(
            single=[*["start"] * len(names), "$A"],
            pair=[*["start"] * len(names), "$A", "$B:1"],
            special_tokens=[{"id": "start", "ids": opening, "tokens": names}] if names else [],
        )
    for text in sample_texts(tokenizer):
        if backend.encode(text).ids != tokenizer.encode(text, add_special_tokens=True):
            logger.warning(
                "The exported tokenizer gives other ids for some text, such as %r.", text
            )
            break
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **tokenizer.template_tokens,
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }
    return {"tokenizer.json": json.loads(backend.to_str()), "tokenizer_config.json": settings}


def _to_backend(tokenizer: Tokenizer) -> Any:
    match tokenizer:
        case HuggingFaceTokenizer():
            return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        case SentencePieceTokenizer():
            return _from_sentencepiece(tokenizer)
        case TiktokenTokenizer():
            return _from_tiktoken(tokenizer)
    assert isinstance(tokenizer, NullTokenizer)
    numbers = {str(token_id): token_id for token_id in range(tokenizer.vocab_size)}
    backend = tokenizers.Tokenizer(models.WordLevel(numbers))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([AddedToken(str(tokenizer.eos_id), single_word=True)])
    return backend


def _from_tiktoken(tokenizer: TiktokenTokenizer) -> Any:
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    specials = {tokenizer.piece(token_id): token_id for token_id in sorted(tokenizer.special_ids)}
    ranks = {
        "".join(letters[byte] for byte in tokenizer.token_bytes(token_id)): token_id
        for token_id in range(len(specials), tokenizer.vocab_size)
    }
    model = models.BPE(ranks | specials, _merges(ranks), ignore_merges=True)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(tokenizer.pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return backend


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    proto = ModelProto.FromString(tokenizer.processor.serialized_model_proto())
    kinds = ModelProto.SentencePiece
    whole = [piece.piece for piece in proto.pieces if piece.type == kinds.USER_DEFINED]
    backend = tokenizers.Tokenizer(_sentencepiece_model(proto, keeps_whole_pieces=bool(whole)))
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


def _sentencepiece_model(proto: Any, keeps_whole_pieces: bool) -> Any:
    spec, kinds = proto.trainer_spec, proto.SentencePiece
    if spec.model_type not in (spec.UNIGRAM, spec.BPE) or spec.treat_whitespace_as_suffix:
        raise CheckpointError(
            "a SentencePiece model exports only if it is unigram or BPE, with spaces as prefixes"
        )
    unknown = next(i for i, piece in enumerate(proto.pieces) if piece.type == kinds.UNKNOWN)
    if spec.model_type == spec.UNIGRAM:
        scores = [
            (p.piece, p.score if p.type in (kinds.NORMAL, kinds.USER_DEFINED) else _NEVER)
            for p in proto.pieces
        ]
        return models.Unigram(scores, unknown, spec.byte_fallback)
    return models.BPE(
        {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)},
        _merges({p.piece: -p.score for p in proto.pieces if p.type == kinds.NORMAL}),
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


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both libraries join whichever neighbours make the best piece, however it is split.

    Among equals they take the leftmost, which then keeps growing: so longer left parts go first.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in ranks
        for cut in range(1, len(piece))
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))
