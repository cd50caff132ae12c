"""Starts, watches and ends the processes of one model's ranks."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from megarun.engine.launch.channel import HEARTBEAT_SECONDS, Channel
from megarun.engine.launch.messages import (
    Assignment,
    Controlled,
    Ended,
    Following,
    Logged,
    Ready,
    Stepped,
)
from megarun.engine.scheduler.messages import Stats
from megarun.errors import EngineError

logger = logging.getLogger(__name__)

# In units of `rank_timeout`. Loading a large library keeps Python from sending the heartbeat.
_LOADING_TIMEOUTS = 10
_STEP_TIMEOUTS = 20  # a deadlock leaves the heartbeat running, so it needs its own limit
_WORKER = "megarun.engine.launch.worker"


class Child:
    """`on_message` is called from another thread, with `Ended` if the rank dies or freezes."""

    def __init__(
        self,
        assignment: Assignment,
        variables: Mapping[str, str],  # added to its environment
        on_message: Callable[[Any], None],
    ) -> None:
        self._assignment = assignment
        self._on_message = on_message
        own_end, other_end = socket.socketpair()
        timeout_seconds = _LOADING_TIMEOUTS * assignment.settings.rank_timeout
        self._channel = Channel(own_end, self._receive, self._report_loss, timeout_seconds)
        self.send = self._channel.send
        self.send(assignment)
        # Not multiprocessing, which would run the user's script again.
        arguments = (
            "-P",
            "-m",
            _WORKER,
            str(other_end.fileno()),
            str(os.getpid()),
        )
        search_path = os.pathsep.join(os.fspath(entry or os.curdir) for entry in sys.path)
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": search_path, **variables},
                pass_fds=[other_end.fileno()],
                start_new_session=True,  # What Ctrl-C means is for the parent to decide.
            )
        self.pid = self._process.pid
        self._channel.start()

    def kill(self) -> None:
        """A rank has nothing to save, and may be stuck where no gentler signal would reach it."""
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()

    def _receive(self, message: object) -> None:
        if isinstance(message, Ready):
            self._channel.timeout_seconds = self._assignment.settings.rank_timeout
        self._on_message(message)

    def _report_loss(self, what: str) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(timeout=0.5)
            what = f"exited with status {status}" if status >= 0 else _describe_signal(-status)
        self._on_message(Ended(EngineError(f"rank {self._assignment.rank} {what}")))


class Parent:
    """A `Child`'s other end, in the rank, which does not outlive it."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.current_step: object = None  # a new value for each step, and None between them
        self._folder: Path | None = None
        channel = Channel(connection, self._receive, on_loss=lambda _: self._exit())
        channel.start()
        self.send = channel.send
        self.assignment: Assignment = self.inbox.get()
        threading.Thread(target=self._watch, args=(pid,), daemon=True).start()

    def fail(self, error: Exception) -> NoReturn:
        """Waits to be killed, since leaving would make the other ranks fail for a lesser reason."""
        self.send(Ended(error))
        time.sleep(self.assignment.settings.rank_timeout)
        self._exit()  # the parent is frozen

    def _receive(self, message: object) -> None:
        if isinstance(message, Assignment):
            self._folder = message.folder
        self.inbox.put(message)

    def _watch(self, pid: int) -> None:
        step, seconds = None, 0.0
        # A fork of the parent can hold the socket open after the parent has gone.
        while os.getppid() == pid:
            time.sleep(HEARTBEAT_SECONDS)
            step, previous = self.current_step, step
            seconds = seconds + HEARTBEAT_SECONDS if step and step is previous else 0
            if seconds >= (limit := _STEP_TIMEOUTS * self.assignment.settings.rank_timeout):
                self.send(Ended(EngineError(f"a step has not ended after {limit:g} s")))
        self._exit()

    def _exit(self) -> NoReturn:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(1)


def _describe_signal(number: int) -> str:
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    return f"was ended by signal {number} ({signal.strsignal(number)}){hint}"


def loopback_variables() -> dict[str, str]:
    """They keep Gloo and NCCL off the network."""
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))


class Supervisor:
    """The first failure ends every rank, whether or not anybody is waiting for a result."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.stats: dict[int, Stats] = {}  # by replica
        self.failure: Exception | None = None
        self.children: dict[int, Child] = {}
        self.on_close = ExitStack()
        self._peers: dict[int, Channel] = {}  # to the job's other processes, each a rank's parent
        self.replies: SimpleQueue[Controlled] = SimpleQueue()
        self._following: set[int] = set()
        self._lock = threading.RLock()

    def start_child(self, assignment: Assignment, variables: Mapping[str, str]) -> None:
        with self._lock:
            if not self.failure:
                self.children[assignment.rank] = Child(assignment, variables, self._receive)

    def add_peer(self, assignment: Assignment, connection: socket.socket) -> None:
        def report_loss(what: str) -> None:
            self._end(Ended(EngineError(f"rank {assignment.rank} {what}")))

        channel = Channel(connection, self._receive, report_loss, assignment.settings.rank_timeout)
        with self._lock:
            self._peers[assignment.rank] = channel
            channel.send(Ended(self.failure) if self.failure else assignment)
            channel.start()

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
        for channel in self._peers.values():
            channel.close()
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
            case Controlled():
                self.replies.put(message)
            case _:
                self.inbox.put(message)

    def _end(self, end: Ended) -> None:
        with self._lock:
            if self.failure:
                return
            for channel in self._peers.values():
                channel.send(end)
            for child in self.children.values():
                child.kill()
            for child in self.children.values():
                child.wait()
            self.failure = end.error
        self.inbox.put(end)
