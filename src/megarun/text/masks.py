"""Which tokens may come next. A recipe crosses to the engine, which starts it there."""

import hashlib
import threading
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from msgspec import msgpack
from numpy.typing import NDArray

from megarun.errors import OptionError
from megarun.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that no text matches

# llguidance recurses along a chain of rules, and overflowing a stack ends the whole process.
_COMPILER_STACK_BYTES = 2**28
_stack_size_lock = threading.Lock()


@dataclass(frozen=True)
class Vocabulary:
    """It travels with each request, so it is one blob, which is unpacked once a process."""

    size: int
    digest: bytes
    packed: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "Vocabulary":
        special = tokenizer.special_ids | tokenizer.end_ids
        tokens = [
            _SPECIAL * (i in special) + tokenizer.token_bytes(i)
            if i < tokenizer.vocab_size
            else b""
            for i in range(size)
        ]
        return cls._of_tokens(tokens)

    @classmethod
    def of_bytes(cls) -> "Vocabulary":
        """For checking a text that is already written."""
        return cls._of_tokens([bytes([byte]) for byte in range(255)])  # UTF-8 has no 255

    @classmethod
    def _of_tokens(cls, tokens: list[bytes]) -> "Vocabulary":
        packed = zlib.compress(msgpack.encode(tokens), 1)
        return cls(len(tokens), hashlib.sha256(packed).digest(), packed)

    @property
    def tokens(self) -> list[bytes]:
        """A special token's bytes follow a marker."""
        return _unpacked(self)

    def bytes_of(self, token_id: int) -> bytes:
        token = self.tokens[token_id]
        return token.removeprefix(_SPECIAL) if len(token) > 1 else token

    @property
    def for_matching(self) -> LLTokenizer:
        """Its end token is an extra one, `size`: the real ones differ by request."""
        return _for_matching(self)


@lru_cache(maxsize=4)
def _unpacked(vocabulary: Vocabulary) -> list[bytes]:
    return msgpack.decode(zlib.decompress(vocabulary.packed), type=list[bytes])


@lru_cache(maxsize=4)
def _for_matching(vocabulary: Vocabulary) -> LLTokenizer:
    tokens = [*vocabulary.tokens, _SPECIAL + b"<end of the answer>"]
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens)))


class _Tokens:
    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        """Only needed to force tokens, which our grammars turn off."""
        return []


@dataclass(frozen=True)
class Grammar:
    name: str  # of what asked for it, for errors
    source: str  # in llguidance's JSON
    vocabulary: Vocabulary

    def matcher(self) -> LLMatcher:
        """A copy of an unused one, so that no request's limits depend on another's work."""
        return _compiled(self).deep_copy()

    def accepts(self, token_ids: Iterable[int]) -> bool:
        matcher = self.matcher()
        return matcher.consume_tokens(list(token_ids)) and matcher.is_accepting()

    def check(self, matcher: LLMatcher) -> None:
        if not matcher.is_error():
            return
        cause = matcher.get_error().replace("<non-verbose/>", "")
        if cause.startswith("panic"):
            cause = "it is too large or too complex"
        elif cause.startswith("NoExtension"):
            cause = "it comes to a point where none of the tokenizer's tokens may follow"
        raise OptionError(f"{self.name} cannot be enforced: {' '.join(cause.split())[:300]}")


@lru_cache(maxsize=16)
def _compiled(grammar: Grammar) -> LLMatcher:
    tokenizer, limits = grammar.vocabulary.for_matching, LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1, "megarun-grammar") as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                job = thread.submit(
                    LLMatcher, tokenizer, grammar.source, log_level=0, limits=limits
                )
            finally:
                threading.stack_size(usual)
        matcher = job.result()
    matcher.compute_bitmask()
    grammar.check(matcher)
    return matcher


@dataclass(frozen=True)
class ThinkingBudget:
    """Once the reasoning has `max_tokens`, only `closing_ids` may follow, in order."""

    max_tokens: int
    opening: bytes
    closing: bytes
    closing_ids: tuple[int, ...]
    starts_open: bool  # the prompt opened it
    vocabulary: Vocabulary


class _Thinking:
    """How far one answer is through its budget. Markers are found in bytes, however spelt."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._budget = budget
        self._is_open, self._is_over = budget.starts_open, False
        self._num_tokens = self._num_forced = 0
        self._tail = b""

    @property
    def forced_id(self) -> int | None:
        budget = self._budget
        is_spent = self._is_open and self._num_tokens >= budget.max_tokens
        return budget.closing_ids[self._num_forced] if is_spent else None

    def accept(self, token_id: int) -> None:
        if self._is_over:
            return
        budget = self._budget
        self._num_forced += token_id == self.forced_id
        self._num_tokens += self._is_open
        marker = budget.closing if self._is_open else budget.opening
        self._tail = self._tail[-len(marker) :] + budget.vocabulary.bytes_of(token_id)
        if marker in self._tail or self._num_forced == len(budget.closing_ids):
            self._is_open, self._is_over, self._tail = not self._is_open, self._is_open, b""


@dataclass(frozen=True)
class MaskRecipe:
    vocab_size: int
    stop_ids: frozenset[int]
    grammar: Grammar | None = None
    allowed_ids: tuple[int, ...] = ()  # empty allows all
    # For the tokens that a bad word starts with, those that would complete it.
    banned_after: Mapping[tuple[int, ...], set[int]] = field(default_factory=dict)
    thinking: ThinkingBudget | None = None

    def start(self) -> "Masks":
        return Masks(self)


class Masks:
    """The state of one answer."""

    def __init__(self, recipe: MaskRecipe) -> None:
        self._recipe = recipe
        self._matcher = recipe.grammar.matcher() if recipe.grammar else None
        self._stops = self._bits(recipe.stop_ids)
        self._allowed = self._bits(recipe.allowed_ids or slice(recipe.vocab_size))
        self._ban_lengths = sorted(set(map(len, recipe.banned_after)))
        self._thinking = _Thinking(recipe.thinking) if recipe.thinking else None
        self._recent: tuple[int, ...] = ()
        self._next: tuple[bytes, bool] | None = None

    @property
    def is_complete(self) -> bool:
        return self._look_ahead()[1]

    def mask(self) -> bytes:
        return self._look_ahead()[0]

    def accept(self, token_id: int) -> None:
        self._next = None
        if self._ban_lengths and (longest := self._ban_lengths[-1]):
            self._recent = (*self._recent, token_id)[-longest:]
        if self._matcher:
            self._matcher.consume_token(token_id)
        if self._thinking:
            self._thinking.accept(token_id)

    def fork(self) -> "Masks":
        other = copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        other._thinking = copy(self._thinking)
        return other

    def _look_ahead(self) -> tuple[bytes, bool]:
        if self._next is None:
            bits, is_complete = self._allowed.copy(), False
            if self._matcher:
                by_grammar, is_complete = self._grammar_bits(self._matcher)
                bits &= by_grammar
            for length in self._ban_lengths:
                before = self._recent[-length:] if length else ()
                for token_id in self._recipe.banned_after.get(before, ()):
                    bits[token_id >> 3] &= 0xFF ^ 1 << (token_id & 7)
            forced = self._thinking.forced_id if self._thinking else None
            # A grammar refuses it in the middle of a character, and it then waits a token.
            if forced is not None and bits[forced >> 3] >> (forced & 7) & 1:
                bits = self._bits([forced])
            self._next = bits.tobytes(), is_complete
        return self._next

    def _grammar_bits(self, matcher: LLMatcher) -> tuple[NDArray[np.uint8], bool]:
        bits = np.frombuffer(bytearray(matcher.compute_bitmask()), np.uint8)
        assert self._recipe.grammar
        self._recipe.grammar.check(matcher)
        byte, bit = divmod(self._recipe.vocab_size, 8)  # of the vocabulary's extra end token
        may_end = bool(bits[byte] >> bit & 1)
        bits[byte] &= 0xFF ^ 1 << bit
        bits = bits[: len(self._allowed)]
        return (bits | self._stops, not bits.any()) if may_end else (bits, False)

    def _bits(self, token_ids: Iterable[int] | slice) -> NDArray[np.uint8]:
        is_set = np.zeros(-(-self._recipe.vocab_size // 32) * 32, bool)
        is_set[token_ids if isinstance(token_ids, slice) else list(token_ids)] = True
        return np.packbits(is_set, bitorder="little")
