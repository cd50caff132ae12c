"""Starts a model's ranks, here or across a job."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from megarun.errors import EngineError
from megarun.launch.client import RemoteEngine
from megarun.launch.cluster.agent import Agent
from megarun.launch.cluster.environment import Job
from megarun.launch.cluster.rendezvous import join
from megarun.launch.cluster.spmd import MirrorEngine
from megarun.launch.messages import Assignment, Opener
from megarun.launch.placement import filling, local_devices, placed_in
from megarun.launch.supervisor import Supervisor, loopback_variables
from megarun.scheduling.messages import Engine
from megarun.settings import Settings
from megarun.util.progress import Advance, ignore_progress


def start_ranks(
    open_checkpoint: Opener,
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
        return MirrorEngine(Agent(job, connection, (open_checkpoint, settings)), job.rank)

    supervisor = Supervisor()
    try:
        if job:
            _start_in_job(supervisor, open_checkpoint, settings, job)
        else:
            _start_here(supervisor, open_checkpoint, settings)
        return RemoteEngine(supervisor, settings, advance)
    except BaseException:
        supervisor.close()
        raise


def _start_here(supervisor: Supervisor, open_checkpoint: Opener, settings: Settings) -> None:
    devices = local_devices(settings)
    # A TemporaryDirectory would also be removed when a fork of this process exits.
    meeting = Path(tempfile.mkdtemp(prefix="megarun-"))
    supervisor.on_close.callback(shutil.rmtree, meeting, ignore_errors=True)
    num_threads = str(max(1, torch.get_num_threads() // len(devices)))
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), num_threads)
    for rank, device in enumerate(devices):
        own = settings.replace(device=device)
        assignment = Assignment(open_checkpoint, own, meeting, rank, len(devices))
        supervisor.start_child(assignment, threads | loopback_variables())


def _start_in_job(
    supervisor: Supervisor, open_checkpoint: Opener, settings: Settings, job: Job
) -> None:
    meeting, connections = join(job).invite()
    assignment = Assignment(open_checkpoint, settings, meeting)
    for rank, connection in connections.items():
        supervisor.add_peer(replace(assignment, rank=rank), connection)
    supervisor.start_child(placed_in(job, assignment), {})
