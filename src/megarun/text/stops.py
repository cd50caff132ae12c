"""Finds stop strings in text that arrives in pieces."""

from megarun.options import Options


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
