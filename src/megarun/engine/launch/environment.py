"""The torchrun or Slurm job that this process is part of, if any."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import ip_address

from megarun.errors import OptionError

# Set to 1, it keeps a process out of the job whose variables it has inherited.
STANDALONE = "MEGARUN_STANDALONE"


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    local_rank: int
    local_size: int  # how many of its processes are on this machine, at least
    host: str  # of rank 0
    port: int

    @property
    def meets_on_loopback(self) -> bool:
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def is_on_one_machine(self) -> bool:
        return self.meets_on_loopback or self.local_size == self.size


def current_job(variables: Mapping[str, str] = os.environ) -> Job | None:
    def integer(name: str, default: int | None = None) -> int:
        # Slurm writes counts for each node like "4(x2),3".
        text = variables.get(name, str(default)).partition("(")[0].partition(",")[0]
        if not text.strip().isdecimal():
            raise OptionError(f"{name} must be set to a whole number, not {variables.get(name)!r}")
        return int(text)

    if integer(STANDALONE, 0):
        return None
    if "RANK" in variables and "WORLD_SIZE" in variables:
        rank, size = integer("RANK"), integer("WORLD_SIZE")
        local_rank, local_size = integer("LOCAL_RANK", 0), integer("LOCAL_WORLD_SIZE", 1)
        if size == 1 and "MASTER_ADDR" not in variables:
            return None
        port = 29500
    elif "SLURM_PROCID" in variables:
        # A batch script is one process, however many tasks it has asked for.
        is_script = variables.get("ENVIRONMENT") == "BATCH"
        size = integer("SLURM_STEP_NUM_TASKS", 1 if is_script else integer("SLURM_NTASKS", 1))
        # Under `srun --pty` only one task has the shell in which this was typed.
        if size == 1 or "SLURM_PTY_PORT" in variables:
            return None
        rank, local_rank = integer("SLURM_PROCID"), integer("SLURM_LOCALID", 0)
        local_size = integer("SLURM_STEP_TASKS_PER_NODE", 1)
        port = 20000 + integer("SLURM_JOB_ID", 0) % 10000  # Jobs can share a node.
    else:
        return None

    host = variables.get("MASTER_ADDR") or ("127.0.0.1" if local_size == size else None)
    if host is None:
        raise OptionError(f"this job has {size} processes; set MASTER_ADDR to rank 0's host")
    if rank >= size:
        raise OptionError(f"rank {rank} is not part of a job of {size} processes")
    return Job(rank, size, local_rank, local_size, host, integer("MASTER_PORT", port))
