"""What the job may use of its machine: limits on address space, and cgroups of either version."""

import math
import os
import resource
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import psutil
import torch

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# A limit's file, and the line of `memory.stat` that counts what cannot be reclaimed.
_MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}


def free_host_bytes() -> int:
    """The system's own figure ignores the limits that get a process killed or refused."""
    bounds = [psutil.virtual_memory().available, *_under_rlimits(), *_under_cgroups()]
    return max(0, min(bounds))


def _under_rlimits() -> Iterator[int]:
    used = psutil.Process().memory_info()
    for kind, num_bytes in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.data)):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - num_bytes


def _under_cgroups() -> Iterator[int]:
    for group in _own_cgroups("memory"):
        for file, counter in _MEMORY_LIMITS.items():
            if (limit := _read(group / file)).isdigit():
                usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                yield int(limit) - int(usage.get(counter, 0))


def cpu_quota() -> int | None:
    """In cores, rounded up."""
    quotas = []
    for group in _own_cgroups("cpu"):
        version_1 = [_read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():  # "max" and -1 mean none
            quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)


def fit_threads_to_quota() -> None:
    """PyTorch counts the machine's cores, and threads beyond a quota only get all throttled."""
    quota = cpu_quota()
    if quota and quota < torch.get_num_threads() and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(quota)


@cache
def keep_forks_from_hanging() -> None:
    """Once OpenMP has been used, a forked child would wait for threads that it does not have."""
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def _own_cgroups(controller: str) -> Iterator[Path]:
    """With those above them: Slurm limits the job, and runs each task a few levels below."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            own = Path(name.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))


def _read(file: Path) -> str:
    """A container sees only some of the groups that it is in."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""
