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
from dataclasses import replace
from datetime import timedelta
from queue import SimpleQueue

import torch
from torch import distributed
from torch.distributed import PrefixStore, TCPStore, rendezvous  # type: ignore[attr-defined]

from megarun.distributed.layout import Layout
from megarun.engine.launch.channel import Channel
from megarun.engine.launch.environment import STANDALONE, Job
from megarun.engine.launch.messages import (
    Assignment,
    Controlled,
    Ended,
    Following,
    JobStore,
    Mirrored,
    Ready,
    Source,
)
from megarun.engine.launch.supervisor import Child, loopback_variables
from megarun.engine.runner.devices import uses_gpu
from megarun.errors import EngineError, OptionError, summarize
from megarun.settings import Settings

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
        # On one machine, a host's public name is not worth listening on.
        self._host = host = job.host
        if job.is_on_one_machine and not job.meets_on_loopback:
            self._host = host = "127.0.0.1"
        self._peer_host = "127.0.0.1" if job.is_on_one_machine else host
        url = f"tcp://[{host}]:{job.port}" if ":" in host else f"tcp://{host}:{job.port}"
        if job.is_on_one_machine:
            os.environ.update(loopback_variables() | os.environ)
        awaited = (
            f"the rest of the job's {job.size} processes to meet at {job.host}:{job.port}. "
            f"To run alone instead, set {STANDALONE}=1"
        )
        with _explained("could not join the job"), _reported_wait(job, lambda: awaited):
            if job.rank == 0 and job.is_on_one_machine:
                with suppress(OSError):  # torchrun or the user's program already has a store there
                    self._server = serve_store_on(host, job.port)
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
        return JobStore(self._host, self.job.port, key), connections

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
            connection = socket.create_connection((self._peer_host, int(port)))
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
            return socket.create_server((self._peer_host, 0), backlog=self.job.size)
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
    """No message is taken from a caller that has not read the invitation."""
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


def local_devices(settings: Settings) -> list[str]:
    """For ranks that all start here: consecutive GPUs, from the one that is named."""
    layout, num_gpus = Layout.of(settings), torch.cuda.device_count()
    if not uses_gpu(settings):
        return ["cpu"] * layout.num_ranks
    first = int(settings.device.partition(":")[2] or 0)
    if first + layout.num_ranks > num_gpus:
        raise OptionError(
            f"{layout.num_ranks} ranks need one GPU each, from cuda:{first} on, but PyTorch finds "
            f"{num_gpus} GPUs; use fewer ranks, or device='cpu'"
        )
    return [f"cuda:{first + rank}" for rank in range(layout.num_ranks)]


def placed_in(job: Job, assignment: Assignment) -> Assignment:
    """For this process's own rank."""
    settings = assignment.settings
    if uses_gpu(settings) and ":" not in settings.device:
        # Slurm can show each task only its own GPU.
        index = job.local_rank if torch.cuda.device_count() > 1 else 0
        settings = settings.replace(device=f"cuda:{index}")
    return replace(assignment, settings=settings, num_local_ranks=job.local_size)


def filling(job: Job, settings: Settings) -> Settings:
    """Processes that the layout leaves over become replicas."""
    layout = Layout.of(settings)
    num_replicas, remainder = divmod(job.size, layout.replica_size)
    if remainder or layout.dp not in (1, num_replicas):
        sizes = [size for size in range(1, job.size + 1) if job.size % size == 0]
        raise OptionError(
            f"the layout ({layout}) has {layout.num_ranks} ranks, but the job has {job.size} "
            f"processes; pp x cp x max(tp, ep) can be {', '.join(map(str, sizes))}, "
            "and dp takes the rest"
        )
    return settings.replace(dp=num_replicas)


class Agent:
    """Starts a rank for rank 0's process, and relays their messages.

    It leaves every decision to that process, so that all report the same cause.
    """

    def __init__(
        self,
        job: Job,
        connection: socket.socket,
        own_call: tuple[Source, Settings] | None = None,  # None follows rank 0's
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
            source, settings = self._own_call
            if settings.replace(device=theirs.device) != theirs:
                problem = f"rank {self._job.rank} loads with {settings}, but rank 0 with {theirs}"
                self.close(OptionError(problem))
            assignment = replace(assignment, source=source, settings=settings)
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
