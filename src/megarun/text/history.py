"""Fits a conversation, as clients send it, to what probes show that a template needs."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, product, takewhile
from typing import Any, NamedTuple

from megarun.text import probes
from megarun.text.probes import CALLS, CONTENT, IDS, KEYS, NAMES, USER, VALUES, Message, Prober

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_NO_CONTENT: tuple[Message, ...] = ({"content": ""}, {"content": None}, {})


class CallIds(NamedTuple):
    pattern: str  # of those that the template takes
    layout: str  # of a new one


_NAMED_IDS = CallIds(r"functions\.\S+:\d+", "functions.{name}:{index}")  # Kimi's hold the name
_SHORT_IDS = CallIds("[A-Za-z0-9]{9}", "renum{index:04}")  # Mistral's


@dataclass(frozen=True)
class CallNeeds:
    """The defaults leave a turn as it is."""

    no_content: Message  # how a turn with calls says that it has no text
    arguments_as_text: bool = False
    takes_any_text: bool = True  # as arguments, where a model wrote no JSON object
    takes_text: bool = True  # beside calls
    takes_text_and_reasoning: bool = True
    takes_several: bool = True
    call_ids: CallIds | None = None  # None if any will do


def fit_history(messages: list[Message], template: str, tokens: probes.Tokens) -> list[Message]:
    """Most conversations need no probe."""
    if any(message["role"] == "system" for message in messages[1:]):
        messages = _fit_systems(messages, *_shown_systems(template, tokens))
    if any(message.get("tool_calls") for message in messages):
        messages = fit_calls(messages, call_needs(template, tokens))
    return messages


def fit_tools(tools: Any, template: str, tokens: probes.Tokens) -> Any:
    """OpenAI lets a function leave out its description and its parameters."""
    if not (tools and isinstance(tools, list | tuple)) or _takes_bare_tools(template, tokens):
        return tools
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    fitted = []
    for tool in tools:
        if isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping):
            missing = {key: value for key, value in defaults.items() if function.get(key) is None}
            tool = {**tool, "function": {**function, **missing}}
        fitted.append(tool)
    return fitted


@lru_cache(maxsize=8)
def _takes_bare_tools(template: str, tokens: probes.Tokens) -> bool:
    prober, bare = Prober(template, tokens), {"type": "function", "function": {"name": NAMES[0]}}
    return bool(prober.render([USER], [bare]) or not prober.render([USER]))


@lru_cache(maxsize=8)
def _shown_systems(template: str, tokens: probes.Tokens) -> tuple[bool, bool, bool]:
    """Whether it takes a second one at the start, one later, and a user's after a tool's."""
    prober = Prober(template, tokens)
    first, second = ({"role": "system", "content": text} for text in VALUES)
    if VALUES[0] not in prober.render([first, USER], None):
        return True, True, True  # it takes none, which no merging would mend

    def shows(*messages: Message) -> bool:
        text = prober.render(messages, None)
        return all(value in text for value in VALUES)

    answer = probes.assistant(content=CONTENT)
    result = {"role": "tool", "tool_call_id": IDS[0], "content": probes.RESULT}
    loop = fit_calls([probes.assistant(CALLS[:1]), result], call_needs(template, tokens))
    return (
        shows(first, second, USER),
        shows(first, USER, answer, second, USER),
        shows(first, USER, *loop, second | {"role": "user"}),
    )


def _fit_systems(
    messages: list[Message], takes_second: bool, takes_later: bool, takes_user_after_tool: bool
) -> list[Message]:
    """A later one becomes the user's. Moved to the start, it would spoil the cached prefix."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    fitted = leading[:] if takes_second or not leading else [_joined(leading)]
    run: list[Message] = []
    for message in [*messages[len(leading) :], None]:
        if message and message["role"] in ("system", "user") and not takes_later:
            run.append(message)
            continue
        roles = {each["role"] for each in run}
        follows_tool = bool(fitted) and fitted[-1]["role"] == "tool"
        if roles == {"system"} and follows_tool and not takes_user_after_tool:
            run = [_joined([fitted.pop(), *run])]
        elif "system" in roles:
            run = [_joined(run) | {"role": "user"}]
        fitted += [*run, message] if message else run
        run = []
    return fitted


def _joined(messages: list[Message]) -> Message:
    texts = []
    for content in (message.get("content", "") for message in messages):
        is_text = isinstance(content, str)
        texts.append(content if is_text else "".join(part["text"] for part in content))
    text, has_parts = "\n\n".join(texts), isinstance(messages[0].get("content"), list)
    return messages[0] | {"content": [{"type": "text", "text": text}] if has_parts else text}


@lru_cache(maxsize=8)
def call_needs(template: str, tokens: probes.Tokens) -> CallNeeds:
    prober = Prober(template, tokens)

    def render(calls: list[probes.Call], as_text: bool, **fields: Any) -> str:
        spelt = [(name, json.dumps(given) if as_text else given) for name, given in calls]
        return prober.after_question(probes.assistant(spelt, **fields))

    def rank(form: tuple[bool, Message]) -> tuple[bool, ...]:
        text = render(CALLS[:1], form[0], **form[1])
        is_garbled = f"{{'{KEYS[0]}'" in text or f'\\"{KEYS[0]}' in text
        return NAMES[0] in text or IDS[0] in text, VALUES[0] in text, not is_garbled

    as_text, no_content = best = max(product((False, True), _NO_CONTENT), key=rank)
    if not rank(best)[0]:
        return CallNeeds(_NO_CONTENT[0])

    plain = render(CALLS[:1], as_text, **no_content)
    marks = NAMES if NAMES[0] in plain else IDS
    call_ids = None
    if marks is IDS:
        call_ids = _NAMED_IDS
    elif not render(CALLS[:1], as_text, ids=["call_of_another_length"], **no_content):
        call_ids = _SHORT_IDS
    return CallNeeds(
        no_content,
        as_text,
        takes_any_text=CONTENT in render([(NAMES[0], CONTENT)], False, **no_content),
        takes_text=marks[0] in render(CALLS[:1], as_text, content=CONTENT),
        takes_text_and_reasoning=marks[0]
        in render(CALLS[:1], as_text, content=CONTENT, **probes.REASONING),
        takes_several=marks[1] in render(CALLS, as_text, **no_content),
        call_ids=call_ids,
    )


def fit_calls(messages: list[Message], needs: CallNeeds) -> list[Message]:
    fitted: list[Message] = []
    for message in _with_call_ids(messages, needs.call_ids) if needs.call_ids else messages:
        if message.get("tool_calls"):
            message = message | {"tool_calls": [_fit_call(c, needs) for c in message["tool_calls"]]}
            has_reasoning = any(message.get(name) for name in REASONING_FIELDS)
            takes_text = needs.takes_text_and_reasoning if has_reasoning else needs.takes_text
            if message.get("content") and not takes_text:
                fitted.append(_without(message, "tool_calls"))
                message = _without(message, "content", *REASONING_FIELDS)
            if not message.get("content"):
                message = _without(message, "content") | needs.no_content
        fitted.append(message)
    return fitted if needs.takes_several else _one_call_a_turn(fitted, needs)


def _fit_call(call: Mapping[str, Any], needs: CallNeeds) -> Message:
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _fit_call(call["function"], needs)}
    given = arguments = call.get("arguments")
    # Clients send JSON text, and some of them encode it twice.
    with suppress(ValueError, RecursionError):
        while isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}")
    if arguments is None or arguments == []:
        arguments = {}
    if not isinstance(arguments, Mapping):  # what a model wrote badly goes back as it was
        if isinstance(given, str) and needs.takes_any_text:
            return dict(call)
        arguments = {"arguments": given}
    if needs.arguments_as_text:
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return {**call, "arguments": arguments}


def _with_call_ids(messages: list[Message], form: CallIds) -> list[Message]:
    """Each call, and each reply to one, gets an id in the form that the model knows."""
    ids: dict[str, str] = {}
    numbers, fitted = count(), []
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            new_id = form.layout.format(
                name=call.get("function", call)["name"], index=next(numbers)
            )
            if re.fullmatch(form.pattern, old_id := str(call.get("id"))):
                new_id = old_id
            ids[old_id] = new_id
            calls.append({**call, "id": new_id})
        changes: Message = {"tool_calls": calls} if calls else {}
        if (answered := message.get("tool_call_id")) and str(answered) in ids:
            changes["tool_call_id"] = ids[str(answered)]
        fitted.append(message | changes)
    return fitted


def _one_call_a_turn(messages: list[Message], needs: CallNeeds) -> list[Message]:
    """Each call is followed by its own result."""
    fitted: list[Message] = []
    unseen = messages[::-1]
    while unseen:
        turn = unseen.pop()
        if len(calls := turn.get("tool_calls", ())) < 2:
            fitted.append(turn)
            continue
        results = []
        while unseen and unseen[-1]["role"] == "tool":
            results.append(unseen.pop())
        places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
        groups = [[{"role": turn["role"], **needs.no_content, "tool_calls": [c]}] for c in calls]
        groups[0][0] = turn | {"tool_calls": calls[:1]}
        for place, result in enumerate(results):
            in_order = min(place, len(calls) - 1)
            groups[places.get(str(result.get("tool_call_id")), in_order)].append(result)
        fitted += [message for group in groups for message in group]
    return fitted


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}
