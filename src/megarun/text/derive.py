"""Reads a model's markup off its own chat template, from the differences between probe turns."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import regex

from megarun.text import markup, probes
from megarun.text.calls import call_region
from megarun.text.history import call_needs, fit_calls
from megarun.text.markup import ARGUMENTS, ID, INDEX, KEY, MARKER, NAME, VALUE, Markup, Reasoning
from megarun.text.parser import ReplyParser
from megarun.text.probes import CALLS, CONTENT, KEYS, NAMES, THOUGHT, VALUES, Prober
from megarun.text.tools import read_tools

# Texts are compared by these, so that no marker is cut in two.
_ATOM = re.compile(rf"«\w+»|{MARKER.pattern}|.", re.DOTALL)
_AROUND_THOUGHT = re.compile(rf"((?:{MARKER.pattern})\w*)\s*{THOUGHT}\s*({MARKER.pattern})")
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{KEYS[0]}":\s*"{VALUES[0]}"\s*\}}')
_ASKS_FOR_HERMES = re.compile(r'<tool_call>\s*\{"name": [^\n]*"arguments": ')
_NUMBER = 7305
_PROOF: list[probes.Call] = [
    (NAMES[0], {KEYS[0]: "Köln, 7", "count": 3, "flag": True, "words": ["a", "b c"]}),
    (NAMES[1], {KEYS[1]: "70"}),
]
# Many templates drop the reasoning of every turn, and name its markers only to find it.
_REASONING_SIGNS = {"think>": markup.THINK, "[THINK]": Reasoning("[THINK]", "[/THINK]")}


@lru_cache(maxsize=8)
def derive_reasoning(template: str, tokens: probes.Tokens) -> Reasoning | None:
    if "<|channel|>analysis" in template:
        return markup.CHANNELS
    prober = Prober(template, tokens)
    plain = prober.after_question(probes.assistant(content=CONTENT)).partition(CONTENT)[0]
    for calls, content in ([], CONTENT), (CALLS[:1], ""):
        turn = probes.assistant(calls, content=content, **probes.REASONING)
        if found := _AROUND_THOUGHT.search(prober.after_question(turn, enable_thinking=True)):
            _, opening, rest = plain.rpartition(found[1])
            if not opening or rest.lstrip().startswith(found[2]):  # or it is the turn's header
                return Reasoning(found[1], found[2])
    return next((each for sign, each in _REASONING_SIGNS.items() if sign in template), None)


@lru_cache(maxsize=8)
def derive_markup(template: str, tokens: probes.Tokens, ends: frozenset[str]) -> Markup | None:
    """None unless what the template renders parses back. `ends` are the model's end tokens."""
    if "<|channel|>" in template and "<|message|>" in template:
        return markup.HARMONY
    turns = _Turns(template, tokens, ends)
    if not turns.of(CALLS[:1]):
        return markup.HERMES if _ASKS_FOR_HERMES.search(turns.prompt) else None
    try:
        derived = _derive(turns)
        return derived if _parses_back(derived, turns) else None
    except (ValueError, LookupError, re.error, regex.error):  # a mark is missing, or is there twice
        return None


def _parses_back(derived: Markup, turns: "_Turns") -> bool:
    calls = _PROOF[:1] if derived.between is None else _PROOF
    parser = ReplyParser([call_region(derived, read_tools(probes.TOOLS))])
    parts = parser.add(turns.of(calls), is_last=True)
    parsed = [(call.name, call.arguments) for call in parts.tool_calls]
    return parsed == calls and not parts.content.strip()


class _Turns:
    """What the model itself writes of a turn with calls."""

    def __init__(self, template: str, tokens: probes.Tokens, ends: frozenset[str]) -> None:
        self._prober, self._ends = Prober(template, tokens), sorted(ends)
        self._reasoning = derive_reasoning(template, tokens)
        self.needs = call_needs(template, tokens)
        self.prompt = self._prober.render([probes.USER], add_generation_prompt=True)
        answer = self._prober.after_question(probes.assistant(content=CONTENT))
        self._before_answer, _, self._after_answer = answer.partition(CONTENT)

    def of(self, calls: Sequence[probes.Call]) -> str:
        """Empty if the template does not render them. Ids become slots."""
        text = self._render(calls)
        if NAMES[0] not in text:
            return ""
        head, name, rest = text[len(self._header(text)) :].partition(NAMES[0])
        if self._reasoning:
            head = head.rpartition(self._reasoning.close)[2]
        ending = _common_suffix(self._after_answer, rest)
        rest = rest.removesuffix(ending)
        for end in (*self._ends, *MARKER.findall(ending)[:1]):
            rest = rest.partition(end)[0]
        return head + name + rest

    def around_answer(self) -> tuple[str, str]:
        """The markup that sets an answer apart from calls."""
        text = self._render(CALLS[:1])
        before = self._before_answer[len(self._header(text)) :]
        if self._reasoning:
            before = before.rpartition(self._reasoning.close)[2]
        after = self._after_answer.removesuffix(_common_suffix(self._after_answer, text))
        closing = MARKER.match(after) if MARKER.search(before) else None
        return before.lstrip(), closing[0] if closing and closing[0] not in self._ends else ""

    def _render(self, calls: Sequence[probes.Call]) -> str:
        return self._prober.after_question(*fit_calls([probes.assistant(calls)], self.needs))

    def _header(self, text: str) -> str:
        prompt = self.prompt.partition(probes.QUESTION)[2]
        return max(_common_prefix(text, prompt), _common_prefix(text, self._before_answer), key=len)


def _derive(turns: _Turns) -> Markup:
    def with_slots(calls: Sequence[probes.Call]) -> str:
        text = re.sub("|".join(probes.IDS), ID, turns.of(calls))
        return re.sub(r'(?<=[:"_])[01]\b', INDEX, text)

    one, tags = with_slots(CALLS[:1]), None
    if found := _JSON_ARGUMENTS.search(one):
        arguments = found[0]
    else:
        tags = _derive_tags(turns)
        layout = tags.string or tags.other.replace(VALUE, tags.quote + VALUE + tags.quote)
        arguments = layout.replace(KEY, KEYS[0]).replace(VALUE, VALUES[0])
    before, middle, after = _split(one, NAMES[0], arguments)

    first, head, between, tail, last = "", before, None, after, ""
    if turns.needs.takes_several:
        # DeepSeek R1's template closes the calls only if there are several.
        gap, _, after = _split(with_slots(CALLS).partition(arguments)[2], NAMES[1], arguments)
        first, head, between, tail, last = _repetition(before, gap, after)
    # White space between calls is no part of either.
    leading, trailing = head.removesuffix(head.lstrip()), tail.removeprefix(tail.rstrip())
    call = head.lstrip() + NAME + middle + ARGUMENTS + tail.rstrip()
    answer, answer_end = turns.around_answer()
    ignored = rf"\A\s*{re.escape(answer)}" + (f"|{re.escape(answer_end)}" if answer_end else "")
    return Markup(
        call,
        first=(first + leading).lstrip(),
        between=None if between is None else trailing + between + leading,
        last=trailing + last,
        tags=tags,
        object_keys=None if tags else _object_keys(call),
        answer=answer,
        answer_end=answer_end,
        ignored=ignored if answer else None,
    )


def _derive_tags(turns: _Turns) -> markup.Tags:
    def written(**arguments: Any) -> str:
        return turns.of([(NAMES[0], arguments)]).partition(NAMES[0])[2]

    pairs = list(zip(KEYS, VALUES, strict=True))
    text = written(**dict(pairs))
    is_sorted = text.index(KEYS[1]) < text.index(KEYS[0])
    marks = [mark for pair in (sorted(pairs) if is_sorted else pairs) for mark in pair]
    before, middle, gap, _, after = _split(text, *marks)
    first, head, separator, tail, last = _repetition(before, gap, after)
    string = head + KEY + middle + VALUE + tail

    other = written(count=_NUMBER).removeprefix(first).removesuffix(last)
    other = other.replace("count", KEY).replace(str(_NUMBER), VALUE)
    _split(other, KEY, VALUE)
    quoted = re.search(rf"\[\s*({MARKER.pattern}|'){VALUES[0]}", written(words=[VALUES[0]]))
    tags = markup.Tags(string, other, separator, quoted[1] if quoted else '"', is_sorted)
    if tail in ("'", '"') and string != other:
        return replace(tags, string=None, quote=tail)
    return tags


def _object_keys(call: str) -> tuple[str, str] | None:
    text = call[call.find("{") : call.rfind("}") + 1].replace(ARGUMENTS, f'"{ARGUMENTS}"')
    try:
        keys = {str(value): key for key, value in json.loads(text).items()}
    except ValueError:
        return None
    return keys.get(NAME, NAME), keys[ARGUMENTS]


def _split(text: str, *marks: str) -> list[str]:
    """The texts around `marks`, which come once each and in order."""
    pieces = []
    for mark in marks:
        piece, text = text.split(mark)
        pieces.append(piece)
    return [*pieces, text]


def _repetition(before: str, gap: str, after: str) -> tuple[str, str, str, str, str]:
    """The texts around two items are `first head`, `tail between head` and `tail last`."""
    tail = _common_prefix(gap, after)
    head = _common_suffix(before, gap.removeprefix(tail))
    between = gap.removeprefix(tail).removesuffix(head)
    return before.removesuffix(head), head, between, tail, after.removeprefix(tail)


def _common_prefix(one: str, other: str) -> str:
    return "".join(commonprefix([_ATOM.findall(one), _ATOM.findall(other)]))


def _common_suffix(one: str, other: str) -> str:
    atoms = commonprefix([_ATOM.findall(one)[::-1], _ATOM.findall(other)[::-1]])
    return "".join(reversed(atoms))
