"""Any tokenizer as the tokenizer.json that gives the same ids in transformers."""

import json
import logging
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from megarun.jobs.export.merges import derive_merges
from megarun.jobs.export.sentencepiece import from_sentencepiece
from megarun.jobs.samples import sample_texts
from megarun.text.huggingface import BYTE_OF_LETTER, QWEN_PATTERN, HuggingFaceTokenizer
from megarun.text.null import NullTokenizer
from megarun.text.sentencepiece import SentencePieceTokenizer
from megarun.text.tiktoken import TiktokenTokenizer
from megarun.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_PLAIN_CLASS = "PreTrainedTokenizerFast"
# For a qwen2 model, transformers 5 splits text as Qwen does, whatever tokenizer.json says, unless
# the folder names a class of its own. It imports that module only under `trust_remote_code`.
_OWN_CLASS = {"auto_map": {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}}
_OWN_MODULE = {
    "tokenization_plain.py": f"from transformers import {_PLAIN_CLASS}\n\n\n"
    f"class PlainTokenizer({_PLAIN_CLASS}):\n    pass\n"
}


def tokenizer_files(tokenizer: Tokenizer, model_type: str) -> dict[str, str]:
    """The text of each file, by name."""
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
        "tokenizer_class": _PLAIN_CLASS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **tokenizer.template_tokens,
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }
    files = {"tokenizer.json": backend.to_str()}
    if model_type == "qwen2" and not _splits_as_qwen(json.loads(backend.to_str())):
        settings, files = settings | _OWN_CLASS, files | _OWN_MODULE
    return {**files, "tokenizer_config.json": json.dumps(settings, indent=2)}


def _splits_as_qwen(saved: dict[str, Any]) -> bool:
    steps = (saved["pre_tokenizer"] or {}).get("pretokenizers", [])
    patterns = [step.get("pattern") for step in steps]
    return saved["normalizer"] == {"type": "NFC"} and patterns == [{"Regex": QWEN_PATTERN}, None]


def _to_backend(tokenizer: Tokenizer) -> Any:
    match tokenizer:
        case HuggingFaceTokenizer():
            return tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        case SentencePieceTokenizer():
            return from_sentencepiece(tokenizer)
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
    model = models.BPE(ranks | specials, derive_merges(ranks), ignore_merges=True)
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
