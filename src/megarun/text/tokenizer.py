"""What every tokenizer offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import index
from pathlib import Path
from typing import Any, NoReturn

from megarun.errors import CheckpointError, PromptError

_TEXTS = (
    "The river's boats DON'T carry 1234567 apples, do they?",
    " two  spaces,\ta tab,\r\na new line\n\n\nand a trailing space ",
    "def f(x):\n        return {'a': x ** 2}  # camelCase/snake_case",
    "Café déjà vu: Ａ ﬁne 你好, мир 🙂",
    "Steps:\n\n1. Mix.\n\n2. Bake.\n    31  42\ne\u0301 नमस्ते",
)


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise PromptError(f"expected text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the text is not valid Unicode at character {error.start}") from None


class Tokenizer(ABC):
    kind: str
    source: str  # where it was read from
    vocab_size: int  # with added tokens
    bos_id: int | None = None
    eos_id: int | None = None
    pad_id: int | None = None
    end_ids: frozenset[int] = frozenset()  # every token that ends an answer
    special_ids: frozenset[int] = frozenset()
    adds_bos: bool | None = None  # None leaves it to the tokenizer's own rules
    is_byte_level = False  # its text is the UTF-8 of its tokens' bytes, however they are grouped
    chat_template: str | None = None
    tool_template: str | None = None  # takes its place when there are tools
    response_template: Any = None  # how its answers are marked up, as its files say
    generation_config: Mapping[str, Any] = {}
    guards_special_tokens: bool = False  # those in a conversation's messages are meant as text
    template_tokens: Mapping[str, str] = {}  # `bos_token` and the like, for the chat template

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """`add_special_tokens` adds what the model's own software does, such as BOS.

        A special token that is written in the text becomes that token either way.
        """
        check_text(text)
        if not add_special_tokens or self.adds_bos is None:
            return self._encode(text, add_special_tokens)
        bos = [self.bos_id] if self.adds_bos and self.bos_id is not None else []
        return bos + self._encode(text, False)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = [self._checked(token_id) for token_id in token_ids]
        return self._decode([i for i in ids if not (skip_special_tokens and i in self.special_ids)])

    def piece(self, token_id: int) -> str:
        """The vocabulary's own spelling of a token, such as `Ġthe` or `<0x0A>`."""
        return self._piece(self._checked(token_id))

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        return self._bytes(self._checked(token_id))

    @property
    def has_own_bos(self) -> bool:
        """Whether its files add one, whatever `adds_bos` says."""
        return self._encode("", True)[:1] == [self.bos_id]

    def under_transformers_5(self) -> "Tokenizer":
        """What that makes of the same files, which may be other ids than training saw."""
        return self

    def real_rows(self, num_rows: int) -> int:
        """How many of an embedding's rows are tokens, and not padding."""
        return min(num_rows, self.vocab_size)

    def _assign_roles(self, token_ids: Mapping[str, int]) -> None:
        """Takes the id of `bos_token`, `eos_token` and so on, where there is one."""
        self.bos_id = token_ids.get("bos_token", token_ids.get("cls_token"))
        self.eos_id = token_ids.get("eos_token", token_ids.get("sep_token"))
        self.pad_id = token_ids.get("pad_token")
        self.end_ids = frozenset() if self.eos_id is None else frozenset([self.eos_id])
        self.special_ids |= frozenset(token_ids.values())
        self.template_tokens = {role: self._piece(i) for role, i in token_ids.items()}

    def _checked(self, token_id: int) -> int:
        if not 0 <= index(token_id) < self.vocab_size:
            raise PromptError(f"token id {token_id} is not from 0 to {self.vocab_size - 1}")
        return index(token_id)

    def _bytes(self, token_id: int) -> bytes:
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", self._piece(token_id)):
            return bytes.fromhex(byte[1])
        # The first token of a text may lose its leading space, so this takes the second.
        return self._decode([token_id] * 2).removeprefix(self._decode([token_id])).encode()

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...

    @abstractmethod
    def _decode(self, token_ids: list[int]) -> str:
        """Bytes that are not whole characters become U+FFFD."""

    @abstractmethod
    def _piece(self, token_id: int) -> str: ...


class MissingTokenizer(Tokenizer):
    """Lets a model run on token ids, and says why it cannot take text."""

    kind = source = "none"
    vocab_size = 2**31

    def __init__(self, reason: str) -> None:
        self.problem = f"no tokenizer: {reason}. Name one with --tokenizer, or pass token ids"

    @classmethod
    def not_found(cls, places: Sequence[Path | str]) -> "MissingTokenizer":
        return cls(f"none was found at {', '.join(dict.fromkeys(map(str, places)))}")

    def _encode(self, text: str, add_special_tokens: bool) -> NoReturn:
        raise CheckpointError(self.problem)

    def _decode(self, token_ids: list[int]) -> NoReturn:
        raise CheckpointError(self.problem)

    def _piece(self, token_id: int) -> NoReturn:
        raise CheckpointError(self.problem)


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


class NullTokenizer(Tokenizer):
    """Text is ids with spaces between them. The last id ends a document."""

    kind, source = "null", "built in"

    def __init__(self, vocab_size: int) -> None:
        if vocab_size < 1:
            raise CheckpointError(f"a null tokenizer cannot have {vocab_size} tokens")
        self.vocab_size = vocab_size
        self._assign_roles({"eos_token": vocab_size - 1})

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        words = text.split()
        for word in words:
            if not re.fullmatch(r"[0-9]{1,18}", word):
                raise PromptError(
                    f"this model's text is token ids with spaces between them, not {word[:40]!r}"
                )
        return [self._checked(int(word)) for word in words]

    def _decode(self, token_ids: list[int]) -> str:
        return " ".join(map(str, token_ids))

    def _piece(self, token_id: int) -> str:
        return str(token_id)


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        special = tokenizer.special_ids | tokenizer.end_ids
        self.end_ids = tokenizer.end_ids
        self._ids = {tokenizer.piece(i): i for i in special if i < tokenizer.vocab_size}
        self._ids.pop("", None)
        longest_first = sorted(self._ids, key=len, reverse=True)
        self.pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, markup: str) -> list[str | int]:
        """Runs of plain text, and the ids between them."""
        parts = self.pattern.split(markup)
        return [self._ids[part] if i % 2 else part for i, part in enumerate(parts) if part]

    def within(self, markup: str) -> dict[int, str]:
        return {token_id: piece for piece, token_id in self._ids.items() if piece in markup}


def sample_texts(tokenizer: Tokenizer) -> list[str]:
    if isinstance(tokenizer, NullTokenizer):
        return [f"0 {tokenizer.vocab_size // 2} {tokenizer.vocab_size - 1}"]
    specials = sorted(tokenizer.special_ids)
    marks = [tokenizer.piece(token_id) for token_id in specials[:2] + specials[-2:]]
    return [*_TEXTS, *(f"Before{mark}after {mark} 1{mark}" for mark in marks)]
