"""The requests that an engine in another process has not finished."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from megarun.engine.messages import Request, Update


class _Entry(NamedTuple):
    replica: int
    num_tokens: int
    open_choices: set[int]


class Pending:
    """Also chooses each request's replica. Any thread may call it."""

    def __init__(self, num_replicas: int) -> None:
        self._entries: dict[int, _Entry] = {}
        self._loads = [0] * num_replicas  # in tokens
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def ids(self) -> list[int]:
        return list(self._entries)

    def add(self, request: Request) -> int:
        """The replica with the least to do. Ties go to the first, where a chat finds its cache."""
        options = request.options
        num_tokens = len(request.prompt) + request.max_tokens * max(options.n, options.num_beams)
        with self._lock:
            replica = self._loads.index(min(self._loads))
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
