"""Tells a tokenizer's kind from its bytes, since archives and users rename the files."""

import re
from collections.abc import Callable

from megarun.errors import CheckpointError, MegarunError
from megarun.text.companions import Companions
from megarun.text.huggingface import read_gpt2_bpe, read_sentencepiece, read_tokenizer_json
from megarun.text.spec import TokenizerSpec
from megarun.text.tokenizer import Tokenizer

_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:(?P<list>\[\s*\{)|\{\s*\")")
_HAS_MODEL = re.compile(rb'"model"\s*:\s*\{')


def read_tokenizer(
    data: bytes,
    source: str,
    spec: TokenizerSpec,
    merges: Callable[[], bytes],
    companions: Callable[[], Companions] = Companions,
) -> Tokenizer:
    """`data` is the main file. `merges` is called only if that turns out to be a vocabulary."""
    try:
        saved = companions()
        tokenizer = _read(data, spec, merges, saved)
        templates = {"default": spec.chat_template} if spec.chat_template else saved.chat_templates
        tokenizer.chat_template = templates.get("default")
        tokenizer.tool_template = templates.get("tool_use")
        tokenizer.response_template = saved.settings.get("response_template")
        tokenizer.guards_special_tokens = bool(saved.settings.get("sanitize_control_tokens"))
    except MegarunError:
        raise
    except Exception as error:  # the libraries raise bare exceptions
        raise CheckpointError(f"{source} is not a usable tokenizer: {str(error)[:200]}") from error
    tokenizer.source = source
    if spec.adds_bos is not None:
        tokenizer.adds_bos = spec.adds_bos
    return tokenizer


def _read(
    data: bytes, spec: TokenizerSpec, merges: Callable[[], bytes], saved: Companions
) -> Tokenizer:
    start = _JSON_START.match(data)
    if start and start["list"]:
        from megarun.text.tiktoken import TiktokenTokenizer

        return TiktokenTokenizer(data, spec.tiktoken)
    if start and _HAS_MODEL.search(data):
        return read_tokenizer_json(data, spec, saved)
    if start:
        return read_gpt2_bpe(data, merges(), spec, saved)
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
    if not data.startswith(b"\n"):  # the tag of a model's first piece
        raise ValueError("it is neither JSON in UTF-8 nor a SentencePiece model")
    return read_sentencepiece(data, spec, saved)
