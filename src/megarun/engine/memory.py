"""How much memory a device has left."""

from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    available = psutil.virtual_memory().available
    # In a container, the system's figure ignores the limit that gets a process killed.
    limit_file = _CGROUP / "memory.max"
    if limit_file.exists() and (limit := limit_file.read_text().strip()).isdigit():
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        available = min(available, int(limit) - int(usage["anon"]))
    return available
