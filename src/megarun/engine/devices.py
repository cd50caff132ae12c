"""Which device, type and kernels the settings ask for."""

import torch

from megarun.errors import OptionError
from megarun.ops.reference import Ops
from megarun.settings import Settings


def choose_ops(settings: Settings, saved_dtype: torch.dtype) -> Ops:
    name = settings.device
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        from megarun.ops.cpu.backend import CpuOps

        return CpuOps()

    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise OptionError(f"device={name!r}, but PyTorch finds {torch.cuda.device_count()} GPUs")
    from megarun.ops.cuda.backend import CudaOps

    return CudaOps(torch.device("cuda", index), chosen_dtype(settings) or saved_dtype)


def chosen_dtype(settings: Settings) -> torch.dtype | None:
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)
