"""The files that transformers saves beside a tokenizer, and what its classes add to them."""

import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megarun.text import tokenizer_json
from megarun.text.tokenizer_json import SPACE, Definition

COMPANION_FILES = (
    "special_tokens_map.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_DEFAULT_TEMPLATE = "additional_chat_templates/default.jinja"
ROLES = tuple(f"{role}_token" for role in ("unk", "mask", "pad", "sep", "eos", "bos", "cls"))

AddedToken = dict[str, Any]  # its `content`, and flags such as `special`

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

END_OF_TEXT = "<|endoftext|>"
_GPT2_TOKENS = dict.fromkeys(("unk_token", "bos_token", "eos_token"), END_OF_TEXT)
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), END_OF_TEXT)
# Under transformers 5, these classes keep only a tokenizer.json's vocabulary and merges, and bring
# their own way of splitting text.
_DEFAULT_TOKENS = {
    LLAMA: {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    GPT2: _GPT2_TOKENS,
    CODEGEN: _GPT2_TOKENS,
    NEOX: _GPT2_TOKENS | {"pad_token": "<|padding|>"},
    QWEN2: _QWEN_TOKENS,
    QWEN3_5: _QWEN_TOKENS,
    GEMMA: {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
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


@dataclass(frozen=True)
class Companions:
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)  # a config.json, which has a say too
    default_tokens: Sequence[str] = ()  # named by their class, and not by the files
    resets_special_tokens: bool = False  # their class drops their flags, such as `lstrip`

    @classmethod
    def read(cls, folder: Path) -> "Companions":
        texts = {
            name: (folder / name).read_text(encoding="utf-8-sig")
            for name in (*COMPANION_FILES, TOOL_TEMPLATE, _DEFAULT_TEMPLATE, "config.json")
            if (folder / name).is_file()
        }
        special, settings, added, model = (
            json.loads(texts.get(name, "{}")) for name in (*COMPANION_FILES[:3], "config.json")
        )
        if not settings.get("extra_special_tokens") and "additional_special_tokens" in settings:
            settings["extra_special_tokens"] = settings.pop("additional_special_tokens")
        if "added_tokens_decoder" not in settings:  # which took the place of the other two files
            extras = [each.get("extra_special_tokens") for each in (settings, special)]
            settings |= special
            if all(isinstance(each, list) for each in extras):
                settings["extra_special_tokens"] = extras[0] + extras[1]
            marked = {token["content"] for token in cls(settings).special_tokens(with_old=False)}
            settings["older_added_tokens"] = {
                i: {"content": text, "special": text in marked} for text, i in added.items()
            }
        default = _DEFAULT_TEMPLATE if _DEFAULT_TEMPLATE in texts else "chat_template.jinja"
        files = {"default": default, "tool_use": TOOL_TEMPLATE}
        if templates := {name: texts[file] for name, file in files.items() if file in texts}:
            settings["chat_template"] = templates
        return cls(settings, model)

    @property
    def is_from_transformers_5(self) -> bool:
        return "backend" in self.settings

    @property
    def class_name(self) -> str:
        name = self.settings.get("tokenizer_class") or self.model.get("tokenizer_class") or ""
        return str(name).removesuffix("Fast")

    @property
    def named_tokens(self) -> dict[str, AddedToken]:
        """By role: the usual seven in the order that gives them ids, then the model's own."""
        usual = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
        named = {role: self.settings.get(role) for role in usual}
        named |= {
            name: token
            for name, token in self.settings.items()
            if name.endswith("_token")
            and name not in usual
            and (isinstance(token, str) or (isinstance(token, dict) and "content" in token))
        }
        if isinstance(extras := self.settings.get("extra_special_tokens"), dict):
            named |= extras
        return {role: _as_special(token) for role, token in named.items() if token}

    @property
    def roles(self) -> dict[str, str]:
        named = self.named_tokens
        return {role: named[role]["content"] for role in ROLES if role in named}

    def special_tokens(self, with_old: bool = True) -> list[AddedToken]:
        extras = self.settings.get("extra_special_tokens")
        if with_old and "extra_special_tokens" not in self.settings:
            extras = self.settings.get("additional_special_tokens")
        unnamed = extras if isinstance(extras, list) else []
        return [*self.named_tokens.values(), *map(_as_special, unnamed)]

    @property
    def added_tokens(self) -> dict[int, AddedToken]:
        """By id, in order."""
        settings = self.settings
        by_id = settings.get("added_tokens_decoder") or settings.get("older_added_tokens") or {}
        return {int(token_id): by_id[token_id] for token_id in sorted(by_id, key=int)}

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name: `default`, and perhaps `tool_use`."""
        saved = self.settings.get("chat_template")
        if isinstance(saved, list):
            saved = {entry["name"]: entry["template"] for entry in saved}
        named = saved if isinstance(saved, dict) else {"default": saved}
        return {name: text for name, text in named.items() if isinstance(text, str)}


def _as_special(token: str | AddedToken) -> AddedToken:
    return {**(token if isinstance(token, dict) else {"content": token}), "special": True}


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
    """With the splitting rules of transformers 5's class.

    A model that was trained earlier never saw those ids, so this is for folders that
    transformers 5 itself wrote, and for files that hold no rules.
    """
    model = definition["model"]
    # A file in the format of tokenizers 1.0 was written after its class had rebuilt it.
    if name not in _DEFAULT_TOKENS or "merges" not in model or definition.get("version") != "1.0":
        return definition
    adds_space = saved.settings.get("add_prefix_space")
    flags: dict[str, Any] = {}
    steps: dict[str, Any] = {"normalizer": None, "decoder": tokenizer_json.byte_level()}
    if name in (GPT2, CODEGEN, NEOX):
        steps["normalizer"] = {"type": "NFC"} if name == NEOX else None
        steps["pre_tokenizer"] = tokenizer_json.byte_level(bool(adds_space))
    elif name in (QWEN2, QWEN3_5):
        pattern = QWEN_PATTERN if name == QWEN2 else _QWEN3_5_PATTERN
        steps["normalizer"] = {"type": "NFC"}
        steps["pre_tokenizer"] = tokenizer_json.split_into_bytes(pattern, bool(adds_space))
    elif name == LLAMA:
        flags = {"fuse_unk": True, "byte_fallback": True}
        scheme = "always" if saved.settings.get("legacy") else "first"
        steps["pre_tokenizer"] = tokenizer_json.metaspace(
            "never" if adds_space is False else scheme
        )
        steps["decoder"] = tokenizer_json.piece_decoder(adds_space is not False)
    else:
        flags = {"fuse_unk": True, "byte_fallback": True, "unk_token": saved.roles.get("unk_token")}
        steps["normalizer"], steps["pre_tokenizer"] = tokenizer_json.replacing(" ", SPACE), None
        steps["decoder"] = tokenizer_json.piece_decoder(strips_space=False)
    return (
        definition | steps | {"model": tokenizer_json.bpe(model["vocab"], model["merges"], **flags)}
    )


def with_roles_of_class(saved: Companions, name: str, vocabulary: Container[str]) -> Companions:
    """The class says which token ends a text where the files do not, but adds none."""
    usual = {r: text for r, text in _DEFAULT_TOKENS.get(name, {}).items() if text in vocabulary}
    return replace(saved, settings={**usual, **saved.settings})


def states_own_ends(saved: Companions) -> bool:
    """Under transformers 4, these classes put `add_bos_token` before the file's own rule."""
    is_stated = "add_bos_token" in saved.settings or "add_eos_token" in saved.settings
    return is_stated and saved.class_name in (LLAMA, GEMMA, "CodeLlamaTokenizer")
