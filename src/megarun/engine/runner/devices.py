"""All that depends on the kind of device: its kernels, its memory, and copies to and from it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megarun.engine.runner.host import free_host_bytes
from megarun.errors import OptionError
from megarun.ops.formats import E4M3
from megarun.ops.interface import Ops
from megarun.ops.reference import PlainOps
from megarun.settings import Settings


def choose_ops(settings: Settings, saved_dtype: torch.dtype) -> Ops:
    ops = _ops_for_device(settings, saved_dtype)
    ops.records_steps &= settings.graphs
    if settings.cache_dtype != "auto":
        is_fp8 = settings.cache_dtype == "fp8"
        ops.cache_dtype = E4M3 if is_fp8 else getattr(torch, settings.cache_dtype)
    return ops


def uses_gpu(settings: Settings) -> bool:
    return torch.cuda.is_available() if settings.device == "auto" else settings.device != "cpu"


def _ops_for_device(settings: Settings, saved_dtype: torch.dtype) -> Ops:
    if not uses_gpu(settings):
        if settings.kernels == "plain":
            raise OptionError("kernels='plain' is for a GPU")
        from megarun.ops.cpu.backend import CpuOps

        on_cpu = CpuOps()
        if settings.arithmetic != "auto":
            on_cpu.rounds_inputs, on_cpu.cache_dtype = True, torch.bfloat16
        on_cpu.multiplies_bytes = settings.arithmetic == "int8"
        return on_cpu

    if settings.arithmetic == "int8":
        raise OptionError("arithmetic='int8' is for a CPU; on a GPU, use quantize alone, or fp8")
    index = int(settings.device.partition(":")[2] or 0)
    if index >= (count := torch.cuda.device_count()):
        raise OptionError(f"device={settings.device!r}, but PyTorch finds {count} GPUs")
    device, dtype = torch.device("cuda", index), chosen_dtype(settings) or saved_dtype
    if settings.arithmetic == "bfloat16" and dtype != torch.bfloat16:
        raise OptionError("on a GPU, arithmetic='bfloat16' needs dtype='bfloat16'")
    if uses_plain_kernels(settings):
        return PlainOps(device, dtype)
    from megarun.ops.cuda.backend import CudaOps

    ops = CudaOps(device, dtype)
    ops.launches_early &= settings.dependent_launch
    return ops


def uses_plain_kernels(settings: Settings) -> bool:
    """The tuned ones need an NVIDIA card that multiplies bf16."""
    if settings.kernels != "auto":
        return settings.kernels == "plain"
    index = int(settings.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():  # which `choose_ops` refuses
        return False
    return bool(torch.version.hip) or torch.cuda.get_device_capability(index) < (8, 0)


def unusable_card() -> str | None:
    """Why PyTorch cannot use the NVIDIA card that this machine has, and the remedy."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return None
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    return (
        f"torch {torch.__version__} needs a driver for CUDA {torch.version.cuda}; update the "
        "driver, or install the build of torch for the CUDA version that nvidia-smi shows"
    )


def chosen_dtype(settings: Settings) -> torch.dtype | None:
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)


class DevicePolicy(NamedTuple):
    max_step_tokens: int
    memory_fraction: float  # of what is free, for the cache
    # A CPU's cache takes memory only as it is written, so finished prompts may not fill all of it.
    max_idle_tokens: int | None
    # What a step needs besides its activations: slices of logits, and the graphs' memory.
    workspace_bytes: int
    logits_at_once: int
    ranks_share_memory: bool


def policy_of(device: torch.device) -> DevicePolicy:
    if device.type == "cuda":
        return DevicePolicy(8192, 0.9, None, 3 << 29, 1 << 26, ranks_share_memory=False)
    return DevicePolicy(512, 0.5, 8192, 0, 1 << 23, ranks_share_memory=True)


def made_current(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


_DEVICE_FILES = Path("/dev")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def staged(values: Tensor, device: torch.device) -> Tensor:
    """`values` in memory that `device` can copy from while the host moves on."""
    # PyTorch keeps a pinned block from being reused until the copies out of it have run.
    return values.pin_memory() if device.type == "cuda" else values


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(torch.as_tensor(values, dtype=dtype), device).to(device, non_blocking=True)


def download(values: Tensor) -> Tensor:
    """A host tensor that may be read once a `fence` made after this call has passed."""
    return values.to("cpu", non_blocking=True, copy=True)


def fence(device: torch.device) -> Callable[[], None]:
    """The result waits for all the work that has been queued so far."""
    if device.type != "cuda":
        return lambda: None
    event = torch.Event(device)
    event.record()
    return event.synchronize
