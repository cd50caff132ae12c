"""Any kind of tokenizer, as the files that transformers reads."""

import json
from collections.abc import Iterable
from typing import Any

from megarun.errors import CheckpointError
from megarun.text import tokenizer_json
from megarun.text.huggingface import Backend, HuggingFaceTokenizer
from megarun.text.sentencepiece import SentencePieceTokenizer, parse_model
from megarun.text.tiktoken import TiktokenTokenizer
from megarun.text.tokenizer import NullTokenizer, Tokenizer, sample_texts
from megarun.text.tokenizer_config import QWEN2, QWEN3_5, Companions, rebuilt
from megarun.text.tokenizer_json import BYTE_OF_LETTER, Definition

_PLAIN_CLASS = "PreTrainedTokenizerFast"
# For these models, transformers 5 splits text as Qwen does, whatever tokenizer.json says, unless
# the folder names a class of its own. It imports that module only under `trust_remote_code`.
_FORCED_CLASSES = {"qwen2": QWEN2, "qwen3_5_moe_text": QWEN3_5}
_OWN_CLASS = {"auto_map": {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}}
_OWN_MODULE = {
    "tokenization_plain.py": f"from transformers import {_PLAIN_CLASS}\n\n\n"
    f"class PlainTokenizer({_PLAIN_CLASS}):\n    pass\n"
}


def tokenizer_files(tokenizer: Tokenizer, model_type: str) -> dict[str, str]:
    """The text of each file, by name."""
    definition = _define(tokenizer)
    splits = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.splits_special_tokens
    opening = tokenizer.encode("", add_special_tokens=True)
    if Backend(json.dumps(definition)).encode("", add_special_tokens=True) != opening:
        pieces = [(tokenizer.piece(token_id), token_id) for token_id in opening]
        definition["post_processor"] = tokenizer_json.surrounding(pieces, [])
    files = {"tokenizer.json": json.dumps(definition, ensure_ascii=False)}
    backend = Backend(files["tokenizer.json"], splits)
    for text in sample_texts(tokenizer):
        if backend.encode(text, True) != tokenizer.encode(text, add_special_tokens=True):
            raise CheckpointError(
                f"{tokenizer.source} has no exact form as a tokenizer.json: the ids would differ "
                f"for {text!r}. Name one that is to be exported with --tokenizer"
            )

    optional = {
        "chat_template": _chat_templates(tokenizer),
        "split_special_tokens": splits,
        "sanitize_control_tokens": tokenizer.guards_special_tokens,
    }
    settings = {
        "tokenizer_class": _PLAIN_CLASS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **tokenizer.template_tokens,
        **{name: value for name, value in optional.items() if value},
    }
    if (forced := _FORCED_CLASSES.get(model_type)) and not _splits_as(forced, definition):
        settings, files = settings | _OWN_CLASS, files | _OWN_MODULE
    return {**files, "tokenizer_config.json": json.dumps(settings, indent=2)}


def _chat_templates(tokenizer: Tokenizer) -> object:
    if not tokenizer.tool_template:
        return tokenizer.chat_template
    named = {"default": tokenizer.chat_template, "tool_use": tokenizer.tool_template}
    return [{"name": name, "template": text} for name, text in named.items() if text]


def _splits_as(class_name: str, definition: Definition) -> bool:
    def splitting(each: Definition) -> object:
        steps = (each["pre_tokenizer"] or {}).get("pretokenizers", [])
        return each["normalizer"], [it.get("pattern") or it.get("add_prefix_space") for it in steps]

    empty = tokenizer_json.definition_of(tokenizer_json.bpe({}, []))
    return splitting(definition) == splitting(rebuilt(empty, class_name, Companions()))


def _define(tokenizer: Tokenizer) -> Definition:
    match tokenizer:
        case HuggingFaceTokenizer():
            return dict(json.loads(tokenizer.definition))
        case SentencePieceTokenizer():
            proto = parse_model(tokenizer.processor.serialized_model_proto())
            added = _added(tokenizer, {*tokenizer.special_ids, *tokenizer.appended})
            return tokenizer_json.from_sentencepiece(proto) | {"added_tokens": added}
        case TiktokenTokenizer():
            return _from_tiktoken(tokenizer)
    assert isinstance(tokenizer, NullTokenizer)
    numbers = {str(token_id): token_id for token_id in range(tokenizer.vocab_size)}
    return tokenizer_json.definition_of(
        {"type": "WordLevel", "vocab": numbers, "unk_token": "<unk>"},
        pre_tokenizer={"type": "WhitespaceSplit"},
        added_tokens=_added(tokenizer, tokenizer.end_ids, single_word=True),
    )


def _from_tiktoken(tokenizer: TiktokenTokenizer) -> Definition:
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    specials = {tokenizer.piece(token_id): token_id for token_id in sorted(tokenizer.special_ids)}
    ranks = {
        "".join(letters[byte] for byte in tokenizer.token_bytes(token_id)): token_id
        for token_id in range(len(specials), tokenizer.vocab_size)
    }
    return tokenizer_json.definition_of(
        tokenizer_json.bpe(
            ranks | specials, tokenizer_json.derive_merges(ranks), ignore_merges=True
        ),
        pre_tokenizer=tokenizer_json.split_into_bytes(tokenizer.pattern),
        decoder=tokenizer_json.byte_level(),
        added_tokens=_added(tokenizer, tokenizer.special_ids),
    )


def _added(tokenizer: Tokenizer, token_ids: Iterable[int], **flags: bool) -> list[Definition]:
    return [
        tokenizer_json.added_token(
            i,
            {"content": tokenizer.piece(i), "special": i in tokenizer.special_ids}
            | {"normalized": False, **flags},
        )
        for i in sorted(token_ids)
    ]


def generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """`_from_model_config` would tell transformers that it may discard the rest."""
    own = {name: v for name, v in tokenizer.generation_config.items() if name[:1] != "_"}
    return own | special_token_ids(tokenizer)


def special_token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """Nulls are written too, or the family's own defaults would take their place."""
    end_ids = sorted(tokenizer.end_ids)
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": end_ids[0] if len(end_ids) == 1 else end_ids or None,
        "pad_token_id": None,
    }
