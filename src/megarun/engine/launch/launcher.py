"""Starts a model's ranks, here or across a job."""

import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty
from typing import NoReturn

import torch

from megarun.engine.launch.client import (
    WAIT_SECONDS,
    Pending,
    RemoteEngine,
    close_at_exit,
    fingerprint,
)
from megarun.engine.launch.environment import Job
from megarun.engine.launch.messages import Assignment, Controlled, Ended, Mirrored, Ready, Source
from megarun.engine.launch.rendezvous import Agent, filling, join, local_devices, placed_in
from megarun.engine.launch.supervisor import Supervisor, loopback_variables
from megarun.engine.scheduler.messages import (
    Command,
    Engine,
    Request,
    Stats,
    Update,
)
from megarun.errors import EngineError, OptionError
from megarun.settings import Settings
from megarun.util import Advance, ignore_progress


class MirrorEngine:
    """Only rank 0's requests run. Each of its steps is repeated here, so results are the same."""

    def __init__(self, agent: Agent, rank: int) -> None:
        """Waits until every rank has loaded its share."""
        self._agent = agent
        self._rank = rank
        self._pending = Pending(1)
        self._fingerprints: list[int] = []
        self.stats = Stats()
        reason = EngineError(
            f"rank {rank} has closed the model; every rank must make the same calls, "
            "or else call megarun.follow"
        )
        self._close = close_at_exit(self, partial(agent.close, reason))
        message = agent.inbox.get()
        if isinstance(message, Ended):
            raise message.error
        assert isinstance(message, Ready)
        self.limits = message.limits

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def submit(self, request: Request) -> None:
        self._fingerprints.append(fingerprint(request))
        self._pending.add(request)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        self._pending.end(request_id, choice)

    def pause(self, request_id: int, is_paused: bool = True) -> None:
        """Rank 0's call does it for all."""

    def step(self) -> list[Update]:
        try:
            message = self._agent.inbox.get(timeout=WAIT_SECONDS)
        except Empty:
            return []
        if isinstance(message, Ended):
            self._agent.inbox.put(message)  # for later steps
            self._pending = Pending(1)
            raise message.error.with_traceback(None)
        own, self._fingerprints = self._fingerprints, []
        if not isinstance(message, Mirrored) or message.fingerprints != own:
            self._refuse_other_calls()
        self._pending.settle(message.updates)
        self.stats = message.stats
        return message.updates

    def control(self, command: Command) -> None:
        """Only rank 0's command runs."""
        message = self._agent.inbox.get()
        if isinstance(message, Ended):
            self._agent.inbox.put(message)
            raise message.error.with_traceback(None)
        if not isinstance(message, Controlled):
            self._refuse_other_calls()
        if message.error:
            raise message.error

    def follow(self) -> None:
        """Make no more calls, and wait until rank 0 closes the model."""
        self._agent.follow()
        while not self._agent.end:
            self._agent.inbox.get()
        if not self._agent.end.is_planned:
            raise self._agent.end.error

    def close(self) -> None:
        self._close()

    def _refuse_other_calls(self) -> NoReturn:
        error = OptionError(
            f"rank {self._rank} and rank 0 made different calls; under torchrun or Slurm, "
            "every rank passes the same prompts and options, from one thread"
        )
        self._agent.close(error)
        raise error


def start_ranks(
    source: Source,
    settings: Settings,
    job: Job | None = None,
    advance: Advance = ignore_progress,
) -> Engine:
    """Returns once they have all loaded. In a `job`, each process starts one."""
    if job:
        settings = filling(job, settings)
    if job and job.rank > 0:
        if (connection := join(job).accept()) is None:
            raise EngineError("rank 0 has finished without loading this model")
        return MirrorEngine(Agent(job, connection, (source, settings)), job.rank)

    supervisor = Supervisor()
    try:
        if job:
            _start_in_job(supervisor, source, settings, job)
        else:
            _start_here(supervisor, source, settings)
        return RemoteEngine(supervisor, settings, advance)
    except BaseException:
        supervisor.close()
        raise


def _start_here(supervisor: Supervisor, source: Source, settings: Settings) -> None:
    devices = local_devices(settings)
    # A TemporaryDirectory would also be removed when a fork of this process exits.
    meeting = Path(tempfile.mkdtemp(prefix="megarun-"))
    supervisor.on_close.callback(shutil.rmtree, meeting, ignore_errors=True)
    num_threads = str(max(1, torch.get_num_threads() // len(devices)))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), num_threads)
    for rank, device in enumerate(devices):
        own = settings.replace(device=device)
        assignment = Assignment(source, own, meeting, None, rank, len(devices))
        supervisor.start_child(assignment, threads | loopback_variables())


def _start_in_job(supervisor: Supervisor, source: Source, settings: Settings, job: Job) -> None:
    meeting, connections = join(job).invite()
    assignment = Assignment(source, settings, store=meeting)
    for rank, connection in connections.items():
        supervisor.add_peer(replace(assignment, rank=rank), connection)
    supervisor.start_child(placed_in(job, assignment), {})
