"""How the processes of a job find rank 0, each time that it loads a model."""

import functools
import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from torch import distributed
from torch.distributed import PrefixStore, TCPStore, rendezvous  # type: ignore[attr-defined]

from megarun.errors import EngineError, summarize
from megarun.launch.cluster.environment import STANDALONE, Job
from megarun.launch.messages import JobStore
from megarun.launch.supervisor import loopback_variables

logger = logging.getLogger(__name__)

_SILENT_SECONDS = 15
_ARRIVAL_SECONDS = 1800  # A process may have a model to download first.
_ANSWER_SECONDS = 10
_POLL_SECONDS = 0.1
_TOKEN_BYTES, _RANK_BYTES = 32, 4


class Meeting:
    """Rank 0 posts numbered invitations in the job's store, and the others take them in turn."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # torchrun keeps its store when it restarts a job.
        self._prefix = f"megarun/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._keys = (f"{self._prefix}/{number}" for number in itertools.count())
        self._host = "127.0.0.1" if job.is_on_one_machine else job.host
        url = (
            f"tcp://[{job.host}]:{job.port}" if ":" in job.host else f"tcp://{job.host}:{job.port}"
        )
        if job.is_on_one_machine:
            os.environ.update(loopback_variables() | os.environ)
        awaited = (
            f"the rest of the job's {job.size} processes to meet at {job.host}:{job.port}. "
            f"To run alone instead, set {STANDALONE}=1"
        )
        with _explained("could not join the job"), _reported_wait(job, lambda: awaited):
            if job.rank == 0 and job.meets_on_loopback:
                with suppress(OSError):  # torchrun or the user's program already has a store there
                    self._server = serve_store_on(job.host, job.port)
            self._store, _, _ = next(rendezvous(url, job.rank, job.size))
            if not distributed.is_initialized():
                store = PrefixStore(self._prefix, self._store)
                distributed.init_process_group(
                    "gloo", store=store, rank=job.rank, world_size=job.size
                )

    def invite(self) -> tuple[JobStore, dict[int, socket.socket]]:
        """On rank 0: where the ranks are to meet, and a connection from each other process."""
        key, token = next(self._keys), secrets.token_bytes(_TOKEN_BYTES)
        connections: dict[int, socket.socket] = {}

        def awaited() -> str:
            missing = sorted({*range(1, self.job.size)} - {*connections})
            return f"rank {summarize(missing)} to load the model"

        with (
            _explained("not every rank loaded the model"),
            _reported_wait(self.job, awaited),
            self._listen() as listener,
        ):
            listener.settimeout(_ARRIVAL_SECONDS)
            self._store.set(key, f"{listener.getsockname()[1]} {token.hex()}")
            while len(connections) < self.job.size - 1:
                connection, _ = listener.accept()
                if (rank := _identify(connection, token)) is None:
                    connection.close()
                else:
                    connections[rank] = _without_delay(connection)
        return JobStore(self.job.host, self.job.port, key), connections

    def accept(self) -> socket.socket | None:
        """On the others: a connection for rank 0's next model, or None if there will be none."""
        key = next(self._keys)
        with _explained("rank 0 has gone"):
            while not self._store.check([key]):  # `wait` would be deaf to signals
                time.sleep(_POLL_SECONDS)
            if not (invitation := self._store.get(key).decode()):
                self._store.set(f"{key}/{self.job.rank}", "")
                return None
            port, token = invitation.split()
            connection = socket.create_connection((self._host, int(port)))
            connection.sendall(bytes.fromhex(token) + self.job.rank.to_bytes(_RANK_BYTES))
        return _without_delay(connection)

    def adjourn(self) -> None:
        """On rank 0, which may hold the store, and so waits until the others have heard."""
        key = next(self._keys)
        with suppress(distributed.DistError):
            self._store.set(key, "")
            answers = [f"{key}/{rank}" for rank in range(1, self.job.size)]
            self._store.wait(answers, timedelta(seconds=_ANSWER_SECONDS))

    def _listen(self) -> socket.socket:
        if self.job.is_on_one_machine:
            return socket.create_server((self._host, 0), backlog=self.job.size)
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        return socket.create_server(
            ("", 0), family=family, backlog=self.job.size, dualstack_ipv6=is_dual
        )


@functools.cache
def join(job: Job) -> Meeting:
    """Every process must call this. It gives them a default process group, if they have none."""
    return Meeting(job)


def serve_store_on(host: str, port: int) -> TCPStore:
    """PyTorch's own listens on every interface. It uses this one instead, while this one lives."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    descriptor = socket.create_server((host, port), family=family).detach()
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=descriptor)


def _identify(connection: socket.socket, token: bytes) -> int | None:
    """Nothing is unpickled from a caller that has not read the invitation."""
    connection.settimeout(_ANSWER_SECONDS)
    with suppress(OSError):
        greeting = connection.recv(_TOKEN_BYTES + _RANK_BYTES)
        if secrets.compare_digest(greeting[:-_RANK_BYTES], token):
            return int.from_bytes(greeting[-_RANK_BYTES:])
    return None


def _without_delay(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


@contextmanager
def _reported_wait(job: Job, awaited: Callable[[], str]) -> Iterator[None]:
    def report() -> None:
        logger.warning("Rank %d is waiting for %s.", job.rank, awaited())

    timer = threading.Timer(_SILENT_SECONDS, report)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (distributed.DistError, OSError) as error:
        raise EngineError(f"{what}: {str(error).splitlines()[0]}") from error
