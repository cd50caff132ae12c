"""Any tokenizer's tokens as bytes, in the form that llguidance needs."""

import hashlib
import pickle
import zlib
from functools import cached_property, lru_cache

from llguidance import LLTokenizer, TokenizerWrapper

from megarun.text.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # how llguidance marks a token that no text matches


class Vocabulary:
    """It travels with each request, so it pickles as one blob and is unpacked once a process."""

    def __init__(self, size: int, packed: bytes, digest: bytes) -> None:
        self.size, self._packed, self._digest = size, packed, digest

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "Vocabulary":
        special = tokenizer.special_ids | tokenizer.end_ids
        tokens = [
            _SPECIAL * (i in special) + tokenizer.token_bytes(i)
            if i < tokenizer.vocab_size
            else b""
            for i in range(size)
        ]
        packed = zlib.compress(pickle.dumps(tokens), 1)
        return _interned(cls(size, packed, hashlib.sha256(packed).digest()))

    @cached_property
    def tokens(self) -> list[bytes]:
        """A special token's bytes follow a marker."""
        return list(pickle.loads(zlib.decompress(self._packed)))

    def bytes_of(self, token_id: int) -> bytes:
        token = self.tokens[token_id]
        return token.removeprefix(_SPECIAL) if len(token) > 1 else token

    @cached_property
    def for_matching(self) -> LLTokenizer:
        """Its end token is an extra one, `size`: the real ones differ by request."""
        tokens = [*self.tokens, _SPECIAL + b"<end of the answer>"]
        return LLTokenizer(TokenizerWrapper(_Tokens(tokens)))

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._digest == other._digest

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self.size, self._packed, self._digest)


def _unpickled(size: int, packed: bytes, digest: bytes) -> Vocabulary:
    return _interned(Vocabulary(size, packed, digest))


@lru_cache(maxsize=4)
def _interned(vocabulary: Vocabulary) -> Vocabulary:
    return vocabulary


class _Tokens:
    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens, self.eos_token_id = tokens, len(tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        """Only needed to force tokens, which our grammars turn off."""
        return []
