"""Which device each rank gets."""

from dataclasses import replace

import torch

from megarun.errors import OptionError
from megarun.launch.cluster.environment import Job
from megarun.launch.messages import Assignment
from megarun.parallel.layout import Layout
from megarun.settings import Settings


def local_devices(settings: Settings) -> list[str]:
    """For ranks that all start here: consecutive GPUs, from the one that is named."""
    layout, num_gpus = Layout.of(settings), torch.cuda.device_count()
    if _is_for_cpu(settings):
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
    if not _is_for_cpu(settings) and ":" not in settings.device:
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


def _is_for_cpu(settings: Settings) -> bool:
    return settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available())
