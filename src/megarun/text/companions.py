"""The files that transformers saves beside a tokenizer's main one, with its order of precedence."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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
