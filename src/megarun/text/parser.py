"""A stream parser for marked regions. How the text is cut into pieces never changes the result."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import regex

from megarun.results import CallPiece, ToolCall

# A closing marker may stand inside an argument, so a call that does not parse is tried again at
# the next one. The limit keeps the time linear.
_MAX_CLOSINGS = 16
_RESCAN_LENGTH = 1024
_PREVIEW_GROWTH = 256  # an open call is read again once it has grown by one part in this many
_UNSETTLED = '"]}0123456789.eE+-'  # at the end of JSON that was closed early
_BAD_MARKUP = (ValueError, TypeError, LookupError, SyntaxError, RecursionError, MemoryError)

Reader = Callable[[str, Mapping[str, str]], list[Any]]


@dataclass(frozen=True)
class Region:
    kind: Literal["reasoning", "content", "calls"]
    open: str  # a pattern; `\A` matches only before any content or call
    close: str | None = None  # None runs to the end; "" makes the region just its opening
    # From the body and the patterns' named groups, to objects with a name and arguments.
    read: Reader = lambda body, groups: []
    may_be_unclosed: bool = False  # for a body that shows by itself whether it is whole
    preview: Reader = lambda text, groups: []  # the same, of the opening and a growing body
    open_next: str | None = None  # also opens it, straight after a call


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_pieces: list[CallPiece] = field(default_factory=list)


class _Trimmed:
    """Text without the white space that only sets it apart from markup."""

    def __init__(self) -> None:
        self.has_begun = self._follows_markup = False
        self._held = ""

    def add(self, text: str) -> str:
        text = text.lstrip() if self._follows_markup else text
        if not (kept := text.rstrip()):
            self._held += text
            return ""
        shown, self._held = self._held + kept, text[len(kept) :]
        self.has_begun, self._follows_markup = True, False
        return shown

    def meet_markup(self) -> None:
        self._follows_markup = True
        self._held = self._held if self.has_begun else ""

    def finish(self) -> str:
        return "" if self._follows_markup else self._held


class _Pieces:
    """Cuts the JSON of calls' arguments into what has not yet been given out."""

    def __init__(self) -> None:
        self._num_begun = 0
        self._open: list[CallPiece] = []  # for each call of the open region, all its text so far

    def add(self, calls: Sequence[ToolCall], are_whole: bool) -> list[CallPiece]:
        pieces = []
        for place, call in enumerate(calls):
            text = json.dumps(call.arguments, ensure_ascii=False)
            is_last = are_whole or place < len(calls) - 1
            text = text if is_last else text.rstrip(_UNSETTLED)
            sent = self._open[place] if place < len(self._open) else None
            if sent and not (sent.name == call.name and text.startswith(sent.text)):
                if not are_whole:
                    break
                sent = None  # the model took back what it wrote, as by repeating a key
            if sent and (sent.is_last or (sent.text == text and not is_last)):
                continue
            index = sent.index if sent else self._num_begun
            self._num_begun += not sent
            self._open[place : place + 1] = [CallPiece(index, call.name, text, is_last)]
            pieces.append(
                CallPiece(index, call.name, text[len(sent.text) if sent else 0 :], is_last)
            )
        return pieces

    def close(self) -> None:
        self._open = []


class ReplyParser:
    """`prefill` is the part of the assistant's turn that the prompt already holds."""

    def __init__(self, regions: Sequence[Region], prefill: str = "") -> None:
        self._regions = list(regions)
        self._content, self._reasoning = _Trimmed(), _Trimmed()
        self._parts = Parts()
        self._text = ""  # what is not yet decided
        self._next_scan = 0
        self._inside: tuple[Region, regex.Match[str]] | None = None
        self._closings: list[int] = []  # where each attempt to read the open call ended
        self._searched = 0
        self._has_calls = self._follows_call = False
        self._pieces = _Pieces()
        self._next_preview = 0
        self.add(prefill)
        self._content = _Trimmed() if self._content.has_begun else self._content

    def add(self, text: str, is_last: bool = False) -> Parts:
        self._text += text
        if is_last or len(self._text) >= self._next_scan:
            while self._advance(is_last):
                pass
            # Scanning a long undecided text again at every token would take quadratic time.
            undecided = len(self._text) - self._searched
            self._next_scan = len(self._text) + (undecided // 4) * (undecided > _RESCAN_LENGTH)
        if is_last:
            self._parts.content += self._content.finish()
        parts, self._parts = self._parts, Parts()
        return parts

    def _advance(self, is_last: bool) -> bool:
        if self._inside is None:
            return self._open(is_last)
        region, opening = self._inside
        if region.kind == "calls":
            return self._close_call(region, opening, is_last)
        closing, decided = _find(region.close, self._text, 0, is_last)
        self._show(region.kind, self._take(decided))
        if closing:
            self._take(len(closing[0]))
            self._leave(region, is_empty=not (opening[0] or closing[0]))
        return bool(closing)

    def _open(self, is_last: bool) -> bool:
        # A first character that is never searched keeps `\A` from matching.
        skipped = int(self._content.has_begun or self._has_calls)
        text = " " * skipped + self._text
        found = [(*_find(each.open, text, skipped, is_last), each) for each in self._regions]
        for each in self._regions if self._follows_call else ():
            if each.open_next:
                match, place = _find(rf"\A{each.open_next}", self._text, 0, is_last)
                found.append((match, place + skipped, each))
        nothing = (None, len(text), None)
        opening, decided, region = min(found, key=lambda each: each[1], default=nothing)
        self._show("content", self._take(decided - skipped))
        self._follows_call &= decided == skipped
        if opening is None or region is None:
            return False
        self._take(len(opening[0]))
        self._inside = region, opening
        if region.kind != "calls":
            self._content.meet_markup()
            self._reasoning.meet_markup()
        return True

    def _close_call(self, region: Region, opening: "regex.Match[str]", is_last: bool) -> bool:
        closing, self._searched = _find(region.close, self._text, self._searched, is_last)
        if not closing and not is_last:
            self._preview(region, opening)
            return False
        start, end = closing.span() if closing else (len(self._text),) * 2
        groups = opening.groupdict() | (closing.groupdict() if closing else {})
        may_read = closing or region.may_be_unclosed
        calls = _read_calls(region.read, self._text[:start], groups) if may_read else []
        self._closings.append(end)
        self._searched = max(end, start + 1)
        if calls:
            self._take(end)
            self._parts.tool_calls += calls
            self._parts.call_pieces += self._pieces.add(calls, are_whole=True)
            self._has_calls = self._follows_call = True
            self._content.meet_markup()
        elif closing and len(self._closings) < _MAX_CLOSINGS:
            return True
        else:
            end = self._closings[0]
            self._show("content", opening[0] + self._take(end))
        self._leave(region, is_empty=not (opening[0] or end))
        return True

    def _preview(self, region: Region, opening: "regex.Match[str]") -> None:
        if (length := len(self._text)) >= self._next_preview:
            self._next_preview = length + length // _PREVIEW_GROWTH
            calls = _read_calls(region.preview, opening[0] + self._text, {})
            self._parts.call_pieces += self._pieces.add(calls, are_whole=False)

    def _leave(self, region: Region, is_empty: bool) -> None:
        self._pieces.close()
        self._next_preview = 0
        self._inside, self._closings, self._searched = None, [], 0
        if is_empty:  # it would open again in the same place for ever
            self._regions.remove(region)

    def _take(self, length: int) -> str:
        taken, self._text = self._text[:length], self._text[length:]
        return taken

    def _show(self, kind: str, text: str) -> None:
        if kind == "reasoning":
            self._parts.reasoning += self._reasoning.add(text)
        else:
            self._parts.content += self._content.add(text)


def _read_calls(read: Reader, body: str, groups: Mapping[str, str]) -> list[ToolCall]:
    """Nothing, unless all of the body is calls that a reply in JSON can carry."""
    try:
        calls = list(map(_to_call, read(body, groups)))
        json.dumps(list(map(vars, calls)), ensure_ascii=False, allow_nan=False).encode()
    except _BAD_MARKUP:
        return []
    return calls


def _to_call(written: Any) -> ToolCall:
    if not isinstance(written, dict):
        raise ValueError
    if isinstance(written.get("function"), dict):
        written = written["function"]
    no_arguments: Any = {} if set(written) <= {"name", "id"} else None
    name = written["name"]
    arguments = written.get("arguments", written.get("parameters", no_arguments))
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError
    return ToolCall(name, arguments)


def _find(
    pattern: str | None, text: str, start: int, is_last: bool
) -> tuple["regex.Match[str] | None", int]:
    """The first match that no further text could change, and where it or any other may begin."""
    if pattern is None:
        return None, len(text)
    whole, probe = compile_pattern(pattern)
    if start > len(text):
        return None, start
    match = whole.search(text, start)
    reaching_end = None if is_last else probe.search(text, start, partial=True)
    undecided = reaching_end.start() if reaching_end else len(text)
    if match and (is_last or match.start() < undecided):
        return match, match.start()
    return None, undecided


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> tuple["regex.Pattern[str]", "regex.Pattern[str]"]:
    """The second never matches whole, so it matches in part wherever the first reaches the end."""
    return regex.compile(pattern, regex.DOTALL), regex.compile(
        f"(?:{pattern})[^\\s\\S]", regex.DOTALL
    )
