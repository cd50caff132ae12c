"""The default process group, which the originals always have, and which their callers use."""

import os
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch import distributed

from megarun.launch.cluster.environment import current_job
from megarun.launch.cluster.rendezvous import join
from megarun.launch.supervisor import loopback_variables

T = TypeVar("T")

# A server runs for longer than the group's own limit of half an hour.
_FOREVER = timedelta(days=3650)


def ensure_process_group() -> None:
    if job := current_job():
        join(job)
    elif not distributed.is_initialized():
        os.environ.update(loopback_variables() | os.environ)
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group("gloo", store=store, rank=0, world_size=1)


def is_rank_0() -> bool:
    job = current_job()
    return job is None or job.rank == 0


def job_size() -> int:
    job = current_job()
    return job.size if job else 1


def from_rank_0(value: T) -> T:
    """Rank 0's `value`. Every rank must call this."""
    box = [value]
    if job_size() > 1:
        distributed.broadcast_object_list(box, src=0)
    return box[0]


def broadcast_signal(signal: int = 0) -> int:
    """Rank 0's `signal`, as the one int64 that NeMo's serving loops wait for."""
    device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
    message = torch.tensor([signal], device=device)
    options = distributed.BroadcastOptions()
    options.rootRank, options.timeout = 0, _FOREVER
    cast(distributed.ProcessGroup, distributed.group.WORLD).broadcast([message], options).wait()
    return int(message)
