"""Starts a model's ranks, here or across a job."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from megarun.engine.messages import Engine
from megarun.errors import EngineError
from megarun.launch.child import loopback_variables
from megarun.launch.crew import Crew
from megarun.launch.job import Job
from megarun.launch.meeting import join
from megarun.launch.messages import Assignment, Opener
from megarun.launch.mirror import MirrorEngine
from megarun.launch.placement import filling, local_devices, placed_in
from megarun.launch.relay import Relay
from megarun.launch.remote import RemoteEngine
from megarun.parallel.layout import Layout
from megarun.progress import Advance, ignore_progress
from megarun.settings import Settings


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
        return MirrorEngine(Relay(job, connection, (open_checkpoint, settings)), job.rank)

    crew = Crew()
    try:
        if job:
            _start_in_job(crew, open_checkpoint, settings, job)
        else:
            _start_here(crew, open_checkpoint, settings)
        return RemoteEngine(crew, Layout.of(settings), advance)
    except BaseException:
        crew.close()
        raise


def _start_here(crew: Crew, open_checkpoint: Opener, settings: Settings) -> None:
    devices = local_devices(settings)
    folder = tempfile.TemporaryDirectory(prefix="megarun-", ignore_cleanup_errors=True)
    meeting = Path(crew.on_close.enter_context(folder))
    num_threads = str(max(1, torch.get_num_threads() // len(devices)))
    threads = dict.fromkeys(
        ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), num_threads
    )
    for rank, device in enumerate(devices):
        own = settings.replace(device=device)
        assignment = Assignment(open_checkpoint, own, meeting, rank, len(devices))
        crew.start_child(assignment, threads | loopback_variables())


def _start_in_job(crew: Crew, open_checkpoint: Opener, settings: Settings, job: Job) -> None:
    meeting, connections = join(job).invite()
    assignment = Assignment(open_checkpoint, settings, meeting)
    for rank, connection in connections.items():
        crew.add_peer(replace(assignment, rank=rank), connection)
    crew.start_child(placed_in(job, assignment), {})
