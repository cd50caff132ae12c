"""The `Engine` in front of ranks that run in other processes."""

import os
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from queue import Empty
from typing import NamedTuple

from megarun.distributed.layout import Layout
from megarun.engine.codec import encode
from megarun.engine.launch.messages import (
    MAX_UNTAKEN_UPDATES,
    Cancel,
    Controlled,
    Ended,
    Mirrored,
    Pause,
    Progress,
    Ready,
    Stepped,
    Taken,
)
from megarun.engine.launch.supervisor import Supervisor
from megarun.engine.scheduler.messages import (
    Command,
    Limits,
    Request,
    Stats,
    Update,
)
from megarun.settings import Settings
from megarun.util import Advance

_SPAN_TOKENS = 32
_MAX_SPANS = 2**15  # remembered for each replica
# A request stays with its prefix until that replica is behind by this many times the prefix.
_CACHE_WEIGHT = 8
# A chat may ask for the rest of its context, and seldom uses it.
_LIKELY_ANSWER_TOKENS = 1024

# Callers submit between steps, so a step must not keep them for long.
WAIT_SECONDS = 0.02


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
        params = request.params
        answer = min(request.max_tokens, _LIKELY_ANSWER_TOKENS)
        num_tokens = len(request.prompt) + answer * max(params.n, params.num_beams)
        keys = _prefix_keys(request) if self._follows_prefixes else []
        with self._lock:
            costs = [
                load - _CACHE_WEIGHT * _SPAN_TOKENS * len([*takewhile(known.__contains__, keys)])
                for load, known in zip(self._loads, self._prefixes, strict=True)
            ]
            replica = costs.index(min(costs))
            _remember(self._prefixes[replica], keys)
            self._loads[replica] += num_tokens
            self._entries[request.id] = _Entry(replica, num_tokens, set(range(params.n)))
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


def fingerprint(request: Request) -> int:
    """Of all that the caller chose, which leaves out a fresh seed."""
    return zlib.crc32(encode(replace(request, seed=0)))


def close_at_exit(engine: object, close: Callable[[], None]) -> Callable[[], None]:
    """Or once `engine` is collected, or the result is called; but never in a forked process."""
    pid = os.getpid()
    return weakref.finalize(engine, lambda: close() if os.getpid() == pid else None)


class RemoteEngine:
    """Each replica steps by itself. Any thread may call any member but `step` and `control`."""

    def __init__(self, supervisor: Supervisor, settings: Settings, advance: Advance) -> None:
        """Waits until every rank has loaded its share."""
        self._supervisor = supervisor
        self._layout = Layout.of(settings)
        self._pending = Pending(settings.dp, settings.prefix_cache)
        self._fingerprints: list[int] = []
        self._num_taken = [0] * settings.dp  # updates, since each replica was last told
        self.limits = self._wait_until_ready(advance)
        supervisor.mirror(Ready(self.limits))
        self._close = close_at_exit(self, supervisor.close)

    @property
    def failure(self) -> Exception | None:
        """Set once the ranks have ended, after which `step` always raises it."""
        return self._supervisor.failure

    @property
    def pids(self) -> list[int]:
        """Of the ranks that this process started."""
        return [child.pid for child in self._supervisor.children.values()]

    @property
    def stats(self) -> Stats:
        columns = zip(
            *(vars(each).values() for each in self._supervisor.stats.values()), strict=True
        )
        return Stats(*map(sum, columns))

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, request: Request) -> None:
        if self._supervisor.has_mirrors:
            self._fingerprints.append(fingerprint(request))
        self._send(self._pending.add(request), request)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        if (replica := self._pending.end(request_id, choice)) is not None:
            self._send(replica, Cancel(request_id, choice))

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        if (replica := self._pending.replica_of(request_id)) is not None:
            self._send(replica, Pause(request_id, is_paused))

    def step(self) -> list[Update]:
        """Every update that has arrived, after a short wait if any is expected."""
        try:
            updates = self._take_updates()
            if self._fingerprints or (updates and self._supervisor.has_mirrors):
                self._supervisor.mirror(Mirrored(self._fingerprints, updates, self.stats))
                self._fingerprints = []
            self._pending.settle(updates)
        except BaseException:
            for request_id in self._pending.ids():
                self.cancel(request_id)
            raise
        return updates

    def control(self, command: Command) -> None:
        for replica in range(self._layout.dp):
            self._send(replica, command)
        by_replica: dict[int, Exception | None] = {}
        while len(by_replica) < self._layout.dp:
            if self.failure:
                raise self.failure.with_traceback(None)
            with suppress(Empty):
                reply = self._supervisor.replies.get(timeout=WAIT_SECONDS)
                by_replica[reply.replica] = reply.error
        error = next(filter(None, map(by_replica.get, sorted(by_replica))), None)
        self._supervisor.mirror(Controlled(0, error))
        if error:
            raise error

    def close(self) -> None:
        self._close()

    def _send(self, replica: int, message: object) -> None:
        self._supervisor.send(replica * self._layout.replica_size, message)

    def _take_updates(self) -> list[Update]:
        inbox, messages = self._supervisor.inbox, []
        with suppress(Empty):
            messages.append(inbox.get(bool(self._pending) and not self.failure, WAIT_SECONDS))
            messages += [inbox.get() for _ in range(inbox.qsize())]
        updates = []
        for stepped in (each for each in messages if isinstance(each, Stepped)):
            updates += stepped.updates
            self._num_taken[stepped.replica] += len(stepped.updates)
        for replica, count in enumerate(self._num_taken):
            if count > MAX_UNTAKEN_UPDATES // 4:
                self._send(replica, Taken(count))
                self._num_taken[replica] = 0
        if self.failure and not updates:
            raise self.failure.with_traceback(None)
        return updates

    def _wait_until_ready(self, advance: Advance) -> Limits:
        limits: list[Limits] = []
        while len(limits) < self._layout.num_ranks:
            match self._supervisor.inbox.get():
                case Progress(num_weights):
                    advance(num_weights)
                case Ready(own):
                    limits.append(own)
                case Ended(error):
                    raise error
        least = min(limits, key=lambda each: each.max_length)
        return replace(least, num_replicas=self._layout.dp)
