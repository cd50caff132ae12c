"""Turns tokens into text as they arrive, and finds stop strings in it."""

import codecs
from collections.abc import Sequence
from os.path import commonprefix

from megarun.options import Options
from megarun.text.tokenizer import Tokenizer

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4  # a character is at most this many bytes, and so tokens
_MAX_HELD_TOKENS = 16


class Detokenizer:
    """Each token is decoded after those before it, since alone it may lose its leading space."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], keep_special: bool) -> None:
        self._decode, self._is_byte_level = tokenizer.decode, tokenizer.is_byte_level
        self._hidden = frozenset() if keep_special else tokenizer.special_ids
        self._context = self._tail_of([i for i in prompt[-256:] if i not in self._hidden])
        self._context_text = self._decode(self._context)
        self._held: list[int] = []

    def add(self, token_id: int) -> str:
        """The text that is now certain: none while a character is incomplete."""
        if token_id in self._hidden:
            return ""
        self._held.append(token_id)
        text = self._decode(self._context + self._held)
        if not text.endswith(_BROKEN):
            return self._release(len(self._held), text)
        if len(self._held) < _MAX_HELD_TOKENS:
            return ""
        # Only the last few can still become a character, and holding more would be quadratic.
        count = len(self._held) - _CONTEXT_TOKENS
        settled = self._decode(self._context + self._held[:count])
        return self._release(count, settled) if text.startswith(settled) else ""

    def extend(self, token_ids: Sequence[int], is_last: bool = False) -> str:
        """`add` for each, and then `finish` if they are the last, in few calls of the tokenizer."""
        if len(token_ids) > 1:
            held = self._held + [i for i in token_ids if i not in self._hidden]
            text = self._decode(self._context + held)
            # Other decoders may spoil a whole run of bytes for one that is out of place.
            is_sound = self._is_byte_level or _BROKEN not in text
            if is_sound and (is_last or not text.endswith(_BROKEN)):
                self._held = held
                return self._release(len(held), text)
        return "".join(map(self.add, token_ids)) + (self.finish() if is_last else "")

    def spell(self, token_ids: Sequence[int], is_last: bool = True) -> list[str]:
        """The text that each token adds. A split character belongs to the token that ends it."""
        texts = list(map(self.add, token_ids))
        if is_last and texts:
            texts[-1] += self.finish()
        return texts

    def finish(self) -> str:
        """What was held back."""
        if not self._held:
            return ""
        return self._release(len(self._held), self._decode(self._context + self._held))

    def _release(self, count: int, text: str) -> str:
        # A prompt of ids can end inside a character, which the new tokens then complete.
        new_text = text[len(commonprefix([self._context_text, text])) :]
        self._context = self._tail_of(self._context + self._held[:count])
        self._context_text = self._decode(self._context)
        del self._held[:count]
        return new_text

    def _tail_of(self, token_ids: list[int]) -> list[int]:
        """The last few tokens, starting at a whole character if one is near."""
        for length in range(_CONTEXT_TOKENS, 2 * _CONTEXT_TOKENS + 1):
            if not self._decode(token_ids[-length:]).startswith(_BROKEN):
                return token_ids[-length:]
        return token_ids[-1:]


class ByteDetokenizer:
    """Gives exactly the bytes that a grammar matched, which a tokenizer's decoder may tidy."""

    def __init__(self, tokenizer: Tokenizer, keep_special: bool) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._hidden = frozenset() if keep_special else tokenizer.special_ids
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def extend(self, token_ids: Sequence[int], is_last: bool = False) -> str:
        shown = (self._bytes_of(i) for i in token_ids if i not in self._hidden)
        return self._decode(b"".join(shown), final=is_last)


def token_texts(tokenizer: Tokenizer, token_ids: Sequence[int]) -> list[str]:
    return Detokenizer(tokenizer, (), keep_special=True).spell(token_ids)


class StopMatcher:
    """Holds back any text that could be the start of a stop string, so none of one is shown."""

    def __init__(self, options: Options) -> None:
        self._stops = options.stop
        self._keep_stop = options.keep_stop
        self._at_end_only = options.stop_at_token_end
        self._held = ""
        self.matched: str | None = None

    @property
    def has_stopped(self) -> bool:
        return self.matched is not None

    def add(self, piece: str, may_stop: bool = True) -> str:
        """Take one token's text, and return the text that can now be shown."""
        if not self._stops:
            return piece
        text = self._held + piece
        if may_stop and (matches := self._find_matches(text, len(self._held))):
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        cut = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _find_matches(self, text: str, num_seen: int) -> list[tuple[int, int]]:
        """(end, start) of each stop string's first match that ends in the new text."""
        earliest_end = max(num_seen + 1, len(text) if self._at_end_only else 0)
        starts = {stop: text.find(stop, max(0, earliest_end - len(stop))) for stop in self._stops}
        return [(start + len(stop), start) for stop, start in starts.items() if start >= 0]


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` begins."""
    start = max(0, len(text) - len(stop) + 1)
    while (start := text.find(stop[0], start)) >= 0:
        if stop.startswith(text[start:]):
            return start
        start += 1
    return len(text)
