"""The `Engine` in front of ranks that run in other processes."""

import threading
import weakref
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from queue import Empty
from typing import Any, NamedTuple

from megarun.launch.messages import Cancel, Controlled, Ended, Mirrored, Progress, Ready, Stepped
from megarun.launch.supervisor import Supervisor
from megarun.parallel.layout import Layout
from megarun.scheduling.messages import Command, Limits, Request, Stats, Update, raise_first_error
from megarun.util.progress import Advance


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


# Callers submit between steps, so a step must not keep them for long.
WAIT_SECONDS = 0.02


def fingerprint(request: Request) -> int:
    """Of all that the caller chose, which leaves out a fresh seed."""
    return zlib.crc32(repr(replace(request, seed=0)).encode())


class RemoteEngine:
    """Each replica steps by itself. Any thread may call any member but `step` and `control`."""

    def __init__(self, supervisor: Supervisor, layout: Layout, advance: Advance) -> None:
        """Waits until every rank has loaded its share."""
        self._supervisor = supervisor
        self._layout = layout
        self._pending = Pending(layout.dp)
        self._fingerprints: list[int] = []
        self.limits = self._wait_until_ready(advance)
        supervisor.mirror(Ready(self.limits))
        self._close = weakref.finalize(self, supervisor.close)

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

    def control(self, command: Command) -> list[Any]:
        for replica in range(self._layout.dp):
            self._send(replica, command)
        by_replica: dict[int, list[Any]] = {}
        while len(by_replica) < self._layout.dp:
            if self.failure:
                raise self.failure.with_traceback(None)
            with suppress(Empty):
                reply = self._supervisor.replies.get(timeout=WAIT_SECONDS)
                by_replica[reply.replica] = reply.results
        results = [result for replica in sorted(by_replica) for result in by_replica[replica]]
        self._supervisor.mirror(Controlled(0, results))
        return raise_first_error(results)

    def wake(self) -> None:
        """Make a `step` that is waiting return now."""
        self._supervisor.inbox.put(None)

    def close(self) -> None:
        self._close()

    def _send(self, replica: int, message: object) -> None:
        self._supervisor.send(replica * self._layout.replica_size, message)

    def _take_updates(self) -> list[Update]:
        inbox, messages = self._supervisor.inbox, []
        with suppress(Empty):
            messages.append(inbox.get(bool(self._pending) and not self.failure, WAIT_SECONDS))
            messages += [inbox.get() for _ in range(inbox.qsize())]
        updates = [update for m in messages if isinstance(m, Stepped) for update in m.updates]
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
