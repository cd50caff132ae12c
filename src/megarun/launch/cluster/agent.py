"""A process of a job other than rank 0's: it starts one rank, and passes messages for it."""

import socket
import threading
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue

from megarun.errors import EngineError, OptionError
from megarun.launch.channel import Channel
from megarun.launch.cluster.environment import Job
from megarun.launch.messages import (
    Assignment,
    Controlled,
    Ended,
    Following,
    Mirrored,
    Opener,
    Ready,
)
from megarun.launch.placement import placed_in
from megarun.launch.supervisor import Child
from megarun.settings import Settings


class Agent:
    """It leaves every decision to rank 0's process, so that all report the same cause."""

    def __init__(
        self,
        job: Job,
        connection: socket.socket,
        own_call: tuple[Opener, Settings] | None = None,  # None follows rank 0's
        on_orphaned: Callable[[Exception], None] = lambda error: None,
    ) -> None:
        self.inbox: SimpleQueue[Ready | Mirrored | Controlled | Ended] = SimpleQueue()
        self.end: Ended | None = None
        self._job = job
        self._own_call = own_call
        self._on_orphaned = on_orphaned
        self._child: Child | None = None
        self._is_following = False
        self._lock = threading.RLock()
        self._channel = Channel(connection, self._receive, self._report_loss)
        if own_call is None:
            self.follow()
        self._channel.start()

    def follow(self) -> None:
        self._is_following = True
        self._channel.send(Following(self._job.rank))

    def close(self, reason: Exception) -> None:
        self._channel.send(Ended(reason))
        self._finish(Ended(reason))
        self._channel.close()

    def _receive(self, message: object) -> None:
        match message:
            case Assignment():
                self._start(message)
            case Ended():
                self._finish(message)
                self._channel.close()
            case Ready() | Mirrored() | Controlled():
                if not self._is_following:
                    self.inbox.put(message)
            case _ if self._child:
                self._child.send(message)

    def _start(self, assignment: Assignment) -> None:
        theirs = assignment.settings
        self._channel.timeout_seconds = theirs.rank_timeout
        if self._own_call:
            # The path and the device may well differ from one process to the next.
            open_checkpoint, settings = self._own_call
            if settings.replace(device=theirs.device) != theirs:
                problem = f"rank {self._job.rank} loads with {settings}, but rank 0 with {theirs}"
                self.close(OptionError(problem))
            assignment = replace(assignment, open_checkpoint=open_checkpoint, settings=settings)
        with self._lock:
            if not self.end:
                self._child = Child(placed_in(self._job, assignment), {}, self._channel.send)

    def _report_loss(self, what: str) -> None:
        error = EngineError(f"rank 0 {what}")
        if self._finish(Ended(error)):
            self._on_orphaned(error)

    def _finish(self, end: Ended) -> bool:
        """Whether this was the first end."""
        with self._lock:
            if self.end:
                return False
            if self._child:
                self._child.kill()
                self._child.wait()
            self.end = end
        self.inbox.put(end)
        return True
