"""The `Engine` in front of ranks that run in other processes."""

import weakref
import zlib
from contextlib import suppress
from dataclasses import replace
from queue import Empty

from megarun.engine.messages import Limits, Request, Stats, Update
from megarun.launch.crew import Crew
from megarun.launch.messages import Cancel, Ended, Mirrored, Progress, Ready, Stepped
from megarun.launch.pending import Pending
from megarun.parallel.layout import Layout
from megarun.progress import Advance

# Callers submit between steps, so a step must not keep them for long.
WAIT_SECONDS = 0.02


def fingerprint(request: Request) -> int:
    """Of all that the caller chose, which leaves out a fresh seed."""
    return zlib.crc32(repr(replace(request, seed=0)).encode())


class RemoteEngine:
    """Each replica steps by itself. Any thread may call any member but `step`."""

    def __init__(self, crew: Crew, layout: Layout, advance: Advance) -> None:
        """Waits until every rank has loaded its share."""
        self._crew = crew
        self._layout = layout
        self._pending = Pending(layout.dp)
        self._fingerprints: list[int] = []
        self.limits = self._wait_until_ready(advance)
        crew.mirror(Ready(self.limits))
        self._close = weakref.finalize(self, crew.close)

    @property
    def failure(self) -> Exception | None:
        """Set once the ranks have ended, after which `step` always raises it."""
        return self._crew.failure

    @property
    def pids(self) -> list[int]:
        """Of the ranks that this process started."""
        return [child.pid for child in self._crew.children.values()]

    @property
    def stats(self) -> Stats:
        columns = zip(*(vars(each).values() for each in self._crew.stats.values()), strict=True)
        return Stats(*map(sum, columns))

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, request: Request) -> None:
        if self._crew.has_mirrors:
            self._fingerprints.append(fingerprint(request))
        self._send(self._pending.add(request), request)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        if (replica := self._pending.end(request_id, choice)) is not None:
            self._send(replica, Cancel(request_id, choice))

    def step(self) -> list[Update]:
        """Every update that has arrived, after a short wait if any is expected."""
        try:
            updates = self._take_updates()
            if self._fingerprints or (updates and self._crew.has_mirrors):
                self._crew.mirror(Mirrored(self._fingerprints, updates, self.stats))
                self._fingerprints = []
            self._pending.settle(updates)
        except BaseException:
            for request_id in self._pending.ids():
                self.cancel(request_id)
            raise
        return updates

    def wake(self) -> None:
        """Make a `step` that is waiting return now."""
        self._crew.inbox.put(None)

    def close(self) -> None:
        self._close()

    def _send(self, replica: int, message: object) -> None:
        self._crew.send(replica * self._layout.replica_size, message)

    def _take_updates(self) -> list[Update]:
        inbox, messages = self._crew.inbox, []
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
            match self._crew.inbox.get():
                case Progress(num_weights):
                    advance(num_weights)
                case Ready(own):
                    limits.append(own)
                case Ended(error):
                    raise error
        least = min(limits, key=lambda each: each.max_length)
        return replace(least, num_replicas=self._layout.dp)
