"""Chooses each request's replica, by how much each has to do and what it has probably cached."""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from megarun.scheduling.messages import Request, Update

_SPAN_TOKENS = 32
_MAX_SPANS = 2**15  # remembered for each replica
# A request stays with its prefix until that replica is behind by this many times the prefix.
_CACHE_WEIGHT = 8
# A chat may ask for the rest of its context, and seldom uses it.
_LIKELY_ANSWER_TOKENS = 1024


class _Entry(NamedTuple):
    replica: int
    num_tokens: int
    open_choices: set[int]


class Pending:
    """The requests that have not ended, and their replicas. Any thread may call it."""

    def __init__(self, num_replicas: int, has_prefix_cache: bool = False) -> None:
        self._entries: dict[int, _Entry] = {}
        self._loads = [0] * num_replicas  # in tokens
        self._follows_prefixes = has_prefix_cache and num_replicas > 1
        # The prefixes that were sent to each replica, least recent first.
        self._prefixes = [OrderedDict[int, None]() for _ in range(num_replicas)]
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def ids(self) -> list[int]:
        return list(self._entries)

    def replica_of(self, request_id: int) -> int | None:
        entry = self._entries.get(request_id)
        return entry and entry.replica

    def add(self, request: Request) -> int:
        """Its replica."""
        options = request.options
        answer = min(request.max_tokens, _LIKELY_ANSWER_TOKENS)
        num_tokens = len(request.prompt) + answer * max(options.n, options.num_beams)
        keys = _prefix_keys(request) if self._follows_prefixes else []
        with self._lock:
            costs = [
                load - _CACHE_WEIGHT * _SPAN_TOKENS * len([*takewhile(known.__contains__, keys)])
                for load, known in zip(self._loads, self._prefixes, strict=True)
            ]
            replica = costs.index(min(costs))
            _remember(self._prefixes[replica], keys)
            self._loads[replica] += num_tokens
            self._entries[request.id] = _Entry(replica, num_tokens, set(range(options.n)))
        return replica

    def end(self, request_id: int, choice: int | None = None) -> int | None:
        """The request's replica, unless it had already ended."""
        with self._lock:
            if (entry := self._entries.get(request_id)) is None:
                return None
            if choice is not None:
                entry.open_choices.discard(choice)
            if choice is None or not entry.open_choices:
                del self._entries[request_id]
                self._loads[entry.replica] -= entry.num_tokens
        return entry.replica

    def settle(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if update.error or update.finish_reason:
                self.end(update.request_id, None if update.error else update.choice)


def _prefix_keys(request: Request) -> list[int]:
    """One for each whole span of the prompt. A collision costs only a miss."""
    keys = [hash((request.salt, request.adapter))]
    for end in range(_SPAN_TOKENS, len(request.prompt) + 1, _SPAN_TOKENS):
        keys.append(hash((keys[-1], *request.prompt[end - _SPAN_TOKENS : end])))
    return keys[1:]


def _remember(known: OrderedDict[int, None], keys: list[int]) -> None:
    # Last first, since a prefix is of no use without its start.
    for key in reversed(keys):
        known[key] = None
        known.move_to_end(key)
    while len(known) > _MAX_SPANS:
        known.popitem(last=False)
