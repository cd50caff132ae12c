"""What transformers' tokenizer classes add to a folder's files.

Under transformers 5, those named here keep only a tokenizer.json's vocabulary and merges, and
bring their own way of splitting text. A model that was trained earlier never saw those ids, so
`rebuilt` is for folders that transformers 5 itself wrote, and for files that hold no rules.
"""

import json
from collections.abc import Container
from dataclasses import replace
from typing import Any

from megarun.text import definitions
from megarun.text.companions import Companions
from megarun.text.definitions import SPACE, Definition

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA, GPT2, QWEN2, GEMMA = (f"{name}Tokenizer" for name in ("Llama", "GPT2", "Qwen2", "Gemma"))
NEOX, CODEGEN, QWEN3_5 = (f"{name}Tokenizer" for name in ("GPTNeoX", "CodeGen", "Qwen3_5"))
_QWEN3_5_PATTERN = QWEN_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
PLAIN = "TokenizersBackend"

_END = "<|endoftext|>"
_DEFAULT_TOKENS = {
    LLAMA: {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    GPT2: {"unk_token": _END, "bos_token": _END, "eos_token": _END},
    QWEN2: {"unk_token": _END, "eos_token": _END, "pad_token": _END},
    GEMMA: {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
}
_DEFAULT_TOKENS |= {
    NEOX: _DEFAULT_TOKENS[GPT2] | {"pad_token": "<|padding|>"},
    CODEGEN: _DEFAULT_TOKENS[GPT2],
    QWEN3_5: _DEFAULT_TOKENS[QWEN2],
}
_BY_MODEL_TYPE = {
    "llama": LLAMA,
    **dict.fromkeys(("gpt2", "starcoder2"), GPT2),
    **dict.fromkeys(("gemma", "gemma2", "gemma3", "gemma3_text"), GEMMA),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"), QWEN2),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"), QWEN3_5),
    **dict.fromkeys(("gpt_neox", "olmoe"), NEOX),
    **dict.fromkeys(("glm4", "glm4_moe", "granite", "olmo2", "phi3"), PLAIN),
    **dict.fromkeys(("ernie4_5", "ernie4_5_moe", "minimax_m2"), PLAIN),
    **dict.fromkeys(("mistral", "ministral", "mixtral", "nemotron"), PLAIN),
}


def choose_class(saved: Companions, definition: Definition | None = None) -> str:
    """As `AutoTokenizer` does. Empty if nothing names one."""
    model_type = str(saved.model.get("model_type"))
    named, usual = saved.class_name, _BY_MODEL_TYPE.get(model_type, "")
    if not named:
        return "" if usual == LLAMA else usual
    if "auto_map" in saved.settings:
        return named
    if usual == PLAIN or model_type in ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"):
        return usual
    steps = [definition.get(step) for step in ("pre_tokenizer", "decoder")] if definition else []
    return PLAIN if named == LLAMA and '"ByteLevel"' in json.dumps(steps) else named


def with_default_tokens(saved: Companions, name: str) -> Companions:
    usual = _DEFAULT_TOKENS.get(name, {})
    named = [token["content"] for token in saved.special_tokens()]
    return replace(
        saved,
        settings={**usual, **saved.settings},
        default_tokens=[text for text in usual.values() if text not in named],
        resets_special_tokens=name == QWEN2,
    )


def rebuilt(definition: Definition, name: str, saved: Companions) -> Definition:
    model = definition["model"]
    # A file in the format of tokenizers 1.0 was written after its class had rebuilt it.
    if name not in _DEFAULT_TOKENS or "merges" not in model or definition.get("version") != "1.0":
        return definition
    adds_space = saved.settings.get("add_prefix_space")
    flags: dict[str, Any] = {}
    steps: dict[str, Any] = {"normalizer": None, "decoder": definitions.byte_level()}
    if name in (GPT2, CODEGEN, NEOX):
        steps["normalizer"] = {"type": "NFC"} if name == NEOX else None
        steps["pre_tokenizer"] = definitions.byte_level(bool(adds_space))
    elif name in (QWEN2, QWEN3_5):
        pattern = QWEN_PATTERN if name == QWEN2 else _QWEN3_5_PATTERN
        steps["normalizer"] = {"type": "NFC"}
        steps["pre_tokenizer"] = definitions.split_into_bytes(pattern, bool(adds_space))
    elif name == LLAMA:
        flags = {"fuse_unk": True, "byte_fallback": True}
        scheme = "always" if saved.settings.get("legacy") else "first"
        steps["pre_tokenizer"] = definitions.metaspace("never" if adds_space is False else scheme)
        steps["decoder"] = definitions.piece_decoder(adds_space is not False)
    else:
        flags = {"fuse_unk": True, "byte_fallback": True, "unk_token": saved.roles.get("unk_token")}
        steps["normalizer"], steps["pre_tokenizer"] = definitions.replacing(" ", SPACE), None
        steps["decoder"] = definitions.piece_decoder(strips_space=False)
    return definition | steps | {"model": definitions.bpe(model["vocab"], model["merges"], **flags)}


def with_roles_of_class(saved: Companions, name: str, vocabulary: Container[str]) -> Companions:
    """The class says which token ends a text where the files do not, but adds none."""
    usual = {r: text for r, text in _DEFAULT_TOKENS.get(name, {}).items() if text in vocabulary}
    return replace(saved, settings={**usual, **saved.settings})


def states_own_ends(saved: Companions) -> bool:
    """Under transformers 4, these classes put `add_bos_token` before the file's own rule."""
    is_stated = "add_bos_token" in saved.settings or "add_eos_token" in saved.settings
    return is_stated and saved.class_name in (LLAMA, GEMMA, "CodeLlamaTokenizer")
