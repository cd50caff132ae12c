"""All the ranks of one model, seen from the process that asks them for work."""

import logging
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

from megarun.engine.messages import Stats
from megarun.errors import EngineError
from megarun.launch.child import Child
from megarun.launch.link import Link
from megarun.launch.messages import Assignment, Ended, Following, Logged, Stepped

logger = logging.getLogger(__name__)


class Crew:
    """The first failure ends every rank, whether or not anybody is waiting for a result."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.stats: dict[int, Stats] = {}  # by replica
        self.failure: Exception | None = None
        self.children: dict[int, Child] = {}
        self.on_close = ExitStack()
        self._peers: dict[int, Link] = {}  # to the job's other processes, each a rank's parent
        self._following: set[int] = set()
        self._lock = threading.RLock()

    def start_child(self, assignment: Assignment, variables: Mapping[str, str]) -> None:
        with self._lock:
            if not self.failure:
                self.children[assignment.rank] = Child(assignment, variables, self._receive)

    def add_peer(self, assignment: Assignment, connection: socket.socket) -> None:
        def report_loss(what: str) -> None:
            self._end(Ended(EngineError(f"rank {assignment.rank} {what}")))

        link = Link(connection, self._receive, report_loss, assignment.settings.rank_timeout)
        with self._lock:
            self._peers[assignment.rank] = link
            link.send(Ended(self.failure) if self.failure else assignment)
            link.start()

    @property
    def has_mirrors(self) -> bool:
        return len(self._peers) > len(self._following)

    def send(self, rank: int, message: object) -> None:
        if not self.failure:
            (self.children.get(rank) or self._peers[rank]).send(message)

    def mirror(self, message: object) -> None:
        # One process may close the model as soon as it has this, and the rest must still get it.
        with self._lock:
            for rank in self._peers.keys() - self._following:
                self._peers[rank].send(message)

    def close(self) -> None:
        self._end(Ended(EngineError("rank 0 has closed the model"), is_planned=True))
        for link in self._peers.values():
            link.close()
        self.on_close.close()

    def _receive(self, message: object) -> None:
        match message:
            case Ended():
                self._end(message)
            case Logged(level, text):
                logger.log(level, "%s", text)
            case Following(rank):
                with self._lock:
                    self._following.add(rank)
            case Stepped(replica, updates, stats):
                self.stats[replica] = stats
                if updates:
                    self.inbox.put(message)
            case _:
                self.inbox.put(message)

    def _end(self, end: Ended) -> None:
        with self._lock:
            if self.failure:
                return
            for link in self._peers.values():
                link.send(end)
            for child in self.children.values():
                child.kill()
            for child in self.children.values():
                child.wait()
            self.failure = end.error
        self.inbox.put(end)
