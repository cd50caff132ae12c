"""The files that transformers saves beside a tokenizer's main one."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

COMPANION_FILES = (
    "special_tokens_map.json",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
)
ROLES = tuple(f"{role}_token" for role in ("unk", "mask", "pad", "sep", "eos", "bos", "cls"))


@dataclass(frozen=True)
class Companions:
    settings: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Companions":
        texts = {
            name: (folder / name).read_text(encoding="utf-8-sig")
            for name in COMPANION_FILES
            if (folder / name).is_file()
        }
        added = json.loads(texts.get("added_tokens.json", "{}"))
        settings = {"added_tokens_decoder": {i: {"content": text} for text, i in added.items()}}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            settings |= json.loads(texts.get(name, "{}"))
        template = texts.get("chat_template.jinja")
        return cls(settings if template is None else {**settings, "chat_template": template})

    @property
    def class_name(self) -> str:
        return str(self.settings.get("tokenizer_class") or "").removesuffix("Fast")

    @property
    def roles(self) -> dict[str, str]:
        return {
            role: token["content"] if isinstance(token, dict) else token
            for role in ROLES
            if (token := self.settings.get(role))
        }

    @property
    def added_tokens(self) -> dict[int, dict[str, Any]]:
        """By id, in order. Each has its `content`, and flags such as `special`."""
        by_id = self.settings.get("added_tokens_decoder") or {}
        return {int(token_id): by_id[token_id] for token_id in sorted(by_id, key=int)}

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        return template if isinstance(template, str) else None
