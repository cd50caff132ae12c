"""Running a program on rank 0 of a job, while the other processes lend it their devices."""

import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn, TypeVar

from megarun.engine.launch.environment import Job, current_job
from megarun.errors import EngineError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SIGNAL_GRACE_SECONDS = 30  # torchrun waits as long before it kills


def on_rank_0(program: Callable[[], T]) -> T | None:
    """Call `program`: under torchrun or Slurm, on rank 0 alone.

    The other processes then run a rank of each model that it loads, and return None when it ends.
    """
    job = current_job()
    if job is None or job.size == 1:
        return program()
    from megarun.engine.launch.rendezvous import join

    if job.rank > 0:
        _follow(job)
        return None
    meeting = join(job)
    try:
        return program()
    finally:
        meeting.adjourn()


def _follow(job: Job) -> None:
    from megarun.engine.launch.rendezvous import Agent, join

    # A launcher signals every process at once, and rank 0 may want to finish its requests.
    def leave_later(number: int, frame: object) -> None:
        error = EngineError(f"rank {job.rank} got signal {number}, and rank 0 has not ended")
        timer = threading.Timer(_SIGNAL_GRACE_SECONDS, _leave, [error])
        timer.daemon = True
        timer.start()

    meeting, agents = join(job), []
    handlers = {each: signal.signal(each, leave_later) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        while connection := meeting.accept():
            agents.append(Agent(job, connection, on_orphaned=_leave))
    finally:
        for agent in agents:
            agent.close(EngineError(f"rank {job.rank} has left the job"))
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _leave(error: Exception) -> NoReturn:
    """From any thread: the main one may be stuck, asking a store that has frozen with rank 0."""
    logger.error("error: %s", error)
    os._exit(1)
