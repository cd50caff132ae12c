"""What a checkpoint says of its tokenizer, beyond what the tokenizer's own files hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class TiktokenSettings:
    pattern: str = "v2"  # v1, v2, or the expression itself
    num_special_tokens: int = 1000  # the ids below the first rank
    special_tokens: Sequence[str] = ()  # the first of those; empty for the usual seven
    vocab_size: int | None = None  # None is 131072, or all of a shorter file


@dataclass(frozen=True, kw_only=True)
class TokenizerSpec:
    path: str | None = None  # on the training machine
    merges: str | None = None  # GPT-2 BPE's second file
    may_be_hub_id: bool = False  # `path` names a folder or a repository, not a file
    sizes: range | None = None  # those that the save's embedding allows, for one that has moved
    adds_bos: bool | None = None  # None leaves it to the files
    added_tokens: Sequence[str] = ()  # each takes the next id, unless it already has one
    roles: Mapping[str, str] = field(default_factory=dict)  # `eos_token` and the like; added first
    chat_template: str | None = None
    trims_separator: bool = False  # SentencePiece: no lone space piece between two added tokens
    tiktoken: TiktokenSettings = TiktokenSettings()

    @property
    def all_added_tokens(self) -> list[str]:
        """In the order of their ids."""
        roles = [text for text in self.roles.values() if text not in self.added_tokens]
        return list(dict.fromkeys([*roles, *self.added_tokens]))
