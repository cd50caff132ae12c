"""The program that a rank runs: `python -m megarun.engine.launch.worker SOCKET PARENT`."""

import logging
import os
import shutil
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

from megarun.engine.launch.channel import HEARTBEAT_SECONDS, Channel
from megarun.engine.launch.messages import Assignment, Ended
from megarun.errors import EngineError, MegarunError
from megarun.util import collector_paused

# In units of `rank_timeout`. A deadlock leaves the heartbeat running, so it needs its own limit.
_STEP_TIMEOUTS = 20


class Parent:
    """The rank does not outlive it."""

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
        if isinstance(message, Assignment) and isinstance(message.meeting, Path):
            self._folder = message.meeting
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


def main() -> None:
    logging.getLogger("megarun").addHandler(logging.NullHandler())
    descriptor, pid = map(int, sys.argv[1:])
    parent = Parent(socket.socket(fileno=descriptor), pid)
    try:
        with collector_paused():  # after the heartbeat has started: torch is slow to import
            from megarun.engine.launch.worker_loop import work
        work(parent)
    except MegarunError as error:
        parent.fail(error)
    except Exception as error:
        # If another rank died, this is only a symptom, and should not be the first news.
        time.sleep(1)
        failure = EngineError(f"rank {parent.assignment.rank} raised {error!r}")
        failure.add_note(traceback.format_exc())
        parent.fail(failure)


if __name__ == "__main__":
    main()
