"""The tokenizer that a NeMo config describes."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from megarun.checkpoint.megatron.config import last_name
from megarun.checkpoint.megatron.tokenizer import fitting_sizes
from megarun.checkpoint.saved_settings import SavedSettings
from megarun.checkpoint.storage.files import Blob, Folder
from megarun.text.chat import ChatFormat, use_format
from megarun.text.loader import find_tokenizer, load_tokenizer, read_tokenizer
from megarun.text.tokenizer import (
    MissingTokenizer,
    NullTokenizer,
    TiktokenSettings,
    Tokenizer,
    TokenizerSpec,
)
from megarun.text.tokenizer_config import ROLES

_STOCK_GPT2 = "openai-community/gpt2"
_ARTIFACT_PREFIX = re.compile(r"^(nemo:)?([0-9a-f]{32}_)?")

_MARKERS = {
    "system_turn_start": "<extra_id_0>",
    "turn_start": "<extra_id_1>",
    "end_of_turn": "\n",
    "end_of_name": "\n",
}
_LAYOUT = """\
{{- system_turn_start ~ 'System' ~ end_of_name }}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n') }}
{{- end_of_turn }}
{%- for message in messages if message.role != 'system' %}
{{- turn_start ~ message.role | capitalize ~ end_of_name ~ message.content ~ end_of_turn }}
{%- endfor %}
{%- if add_generation_prompt %}{{ turn_start ~ 'Assistant' ~ end_of_name }}{% endif %}"""


def nemo1_tokenizer(
    settings: SavedSettings, near: Path, packed: Folder | None, override: str | None, num_rows: int
) -> Tokenizer:
    """`packed` holds the files that were saved with the model, if any were."""
    if settings.get(str, "tokenizer.library") == "null" and override is None:
        return _null_tokenizer(settings)
    spec = _describe_nemo1(settings)
    if isinstance(spec, str):
        return _unsupported(settings, spec, override)
    if override is None and packed and not spec.may_be_hub_id:
        main, merges = (_find_artifact(packed, name) for name in (spec.path, spec.merges))
        if main:
            lacking = _file_name(spec.merges or "merges.txt")
            return read_tokenizer(
                main.read(), main.name, spec, lambda: (merges or packed.blob(lacking)).read()
            )
    moved = replace(spec, path=_without_prefix(spec.path), merges=_without_prefix(spec.merges))
    return find_tokenizer(replace(moved, sizes=fitting_sizes(settings, num_rows)), near, override)


def nemo2_tokenizer(
    settings: SavedSettings, context: Path, override: str | None, num_rows: int
) -> Tokenizer:
    kind = last_name(settings.get(str, "tokenizer._target_", default="AutoTokenizer"))
    if kind == "NullTokenizer" and override is None:
        return _null_tokenizer(settings)
    spec = _describe_nemo2(kind, settings)
    if isinstance(spec, str):
        return _unsupported(settings, spec, override)
    return find_tokenizer(replace(spec, sizes=fitting_sizes(settings, num_rows)), context, override)


def _null_tokenizer(settings: SavedSettings) -> Tokenizer:
    """The saved size leaves out the id that ends a document."""
    size = settings.get(int, "tokenizer.vocab_size")
    if size is None:
        return MissingTokenizer("the null tokenizer has no tokenizer.vocab_size")
    return NullTokenizer(size + 1)


def _describe_nemo1(settings: SavedSettings) -> TokenizerSpec | str:
    """Or the name of the setting that is not supported."""
    library, kind, model, vocabulary, merges = (
        settings.get(str, f"tokenizer.{name}")
        for name in ("library", "type", "model", "vocab_file", "merge_file")
    )
    if library == "tiktoken":
        return TokenizerSpec(path=vocabulary, adds_bos=False)
    if library == "sentencepiece" or kind == "GPTSentencePieceTokenizer" or (model and not library):
        spec = TokenizerSpec(path=model, adds_bos=False)
        if not settings.get(bool, "tokenizer.sentencepiece_legacy", default=library != "megatron"):
            return spec
        trims = str(settings.peek("nemo_version")).startswith("2.")
        return _with_special_tokens(replace(spec, trims_separator=trims), settings, {})
    if library == "megatron" and not re.search("gpt", kind or "gpt", re.IGNORECASE):
        return "tokenizer.type"
    if library not in ("megatron", "huggingface", None):
        return "tokenizer.library"
    name = _STOCK_GPT2 if library == "megatron" else kind
    return _describe_auto(settings, name, vocabulary, merges)


def _describe_nemo2(kind: str, settings: SavedSettings) -> TokenizerSpec | str:
    def text(name: str) -> str | None:
        return settings.get(str, f"tokenizer.{name}")

    if kind == "AutoTokenizer":
        return _describe_auto(
            settings, text("pretrained_model_name"), text("vocab_file"), text("merges_file")
        )
    if kind == "TiktokenTokenizer":
        tiktoken = TiktokenSettings(
            pattern=text("pattern") or "v2",
            num_special_tokens=settings.get(int, "tokenizer.num_special_tokens", default=1000),
            special_tokens=_texts(settings.get(object, "tokenizer.special_tokens")),
            vocab_size=settings.get(int, "tokenizer.vocab_size"),
        )
        return TokenizerSpec(path=text("vocab_file"), adds_bos=False, tiktoken=tiktoken)
    if kind != "SentencePieceTokenizer":
        return "tokenizer._target_"
    if settings.get(bool, "tokenizer.ignore_extra_whitespaces") is False:
        return "tokenizer.ignore_extra_whitespaces"
    spec = TokenizerSpec(path=text("model_path"), adds_bos=False)
    if not settings.get(bool, "tokenizer.legacy"):
        return spec
    trims = settings.get(bool, "tokenizer.trim_spm_separator_after_special_token")
    return _with_special_tokens(replace(spec, trims_separator=bool(trims)), settings, {})


def _describe_auto(
    settings: SavedSettings, name: str | None, vocabulary: str | None, merges: str | None
) -> TokenizerSpec:
    """NeMo's wrapper of transformers' tokenizers, which adds no BOS unless told to."""
    template = settings.get(object, "tokenizer.chat_template")
    spec = TokenizerSpec(
        path=vocabulary or name,
        merges=merges,
        may_be_hub_id=not vocabulary,
        adds_bos=None if settings.get(bool, "tokenizer.include_special_tokens") else False,
        chat_template=template if isinstance(template, str) else None,
    )
    named = {role: settings.get(str, f"tokenizer.{role}") for role in ROLES}
    return _with_special_tokens(spec, settings, named)


def _with_special_tokens(
    spec: TokenizerSpec, settings: SavedSettings, named: Mapping[str, Any]
) -> TokenizerSpec:
    """`special_tokens` is a list or a mapping from roles. New ids follow the order of `named`."""
    special = settings.get(object, "tokenizer.special_tokens")
    named = {**named, **(special if isinstance(special, Mapping) else {"others": special})}
    additional = settings.get(object, "tokenizer.additional_special_tokens")
    return replace(
        spec,
        added_tokens=[text for value in (*named.values(), additional) for text in _texts(value)],
        roles={role: named[role] for role in ROLES if named.get(role) and _texts(named[role])},
    )


def _texts(value: object) -> Sequence[str]:
    values = value if isinstance(value, list) else [value]
    return [text for text in values if isinstance(text, str) and text]


def _unsupported(settings: SavedSettings, name: str, override: str | None) -> Tokenizer:
    if override is None:
        return MissingTokenizer(f"{name}={str(settings.peek(name))[:200]} is not supported")
    return load_tokenizer(override, TokenizerSpec(adds_bos=False))


def _find_artifact(packed: Folder, saved_path: str | None) -> Blob | None:
    """By its exact name, or else by the name that it had before NeMo packed it."""
    if not saved_path:
        return None
    exact = PurePosixPath(saved_path.removeprefix("nemo:")).name
    alike = [name for name in packed.names() if _file_name(name) == _file_name(saved_path)]
    names = [exact] if exact in alike else alike
    return packed.blob(names[0]) if len(names) == 1 else None


def _file_name(saved_path: str) -> str:
    return _ARTIFACT_PREFIX.sub("", PurePosixPath(saved_path).name)


def _without_prefix(saved_path: str | None) -> str | None:
    return _file_name(saved_path) if saved_path and saved_path.startswith("nemo:") else saved_path


def add_chat_layout(tokenizer: Tokenizer, settings: SavedSettings) -> None:
    """An answer ends at the marker that opens the next turn, if that is a token."""
    saved = {name: settings.get(str, f"data.chat_prompt_tokens.{name}") for name in _MARKERS}
    is_chat = any(saved.values()) and settings.get(bool, "data.chat") is not False
    if not is_chat or tokenizer.chat_template or isinstance(tokenizer, MissingTokenizer):
        return
    markers = _MARKERS | {name: text for name, text in saved.items() if text is not None}
    assignments = (
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in markers.items()
    )
    use_format(tokenizer, ChatFormat("".join(assignments) + _LAYOUT, markers["turn_start"]))
