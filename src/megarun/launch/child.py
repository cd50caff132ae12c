"""A rank's process, seen from its parent."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from megarun.errors import EngineError
from megarun.launch.link import Link
from megarun.launch.messages import Assignment, Ended, Ready

# In units of `rank_timeout`. Loading a large library keeps Python from sending the heartbeat.
_LOADING_TIMEOUTS = 10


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
        self._link = Link(own_end, self._receive, self._report_loss, timeout_seconds)
        self.send = self._link.send
        self.send(assignment)
        # Not multiprocessing, which would run the user's script again.
        arguments = "-P", "-m", "megarun.launch.rank", str(other_end.fileno()), str(os.getpid())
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
        self._link.start()

    def kill(self) -> None:
        """A rank has nothing to save, and may be stuck where no gentler signal would reach it."""
        self._process.kill()

    def wait(self) -> None:
        self._process.wait()

    def _receive(self, message: object) -> None:
        if isinstance(message, Ready):
            self._link.timeout_seconds = self._assignment.settings.rank_timeout
        self._on_message(message)

    def _report_loss(self, what: str) -> None:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(timeout=0.5)
            what = f"exited with status {status}" if status >= 0 else _describe_signal(-status)
        self._on_message(Ended(EngineError(f"rank {self._assignment.rank} {what}")))


def _describe_signal(number: int) -> str:
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    return f"was ended by signal {number} ({signal.strsignal(number)}){hint}"


def loopback_variables() -> dict[str, str]:
    """They keep Gloo and NCCL off the network."""
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1))
