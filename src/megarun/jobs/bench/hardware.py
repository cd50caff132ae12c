"""How fast a device moves bytes and multiplies, measured with PyTorch's own kernels."""

import platform
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from megarun.execution.devices import free_bytes
from megarun.ops.fp8 import E4M3

_BUFFER_BYTES = 1 << 29  # well beyond any cache


@dataclass(frozen=True)
class Hardware:
    name: str
    bytes_per_second: float
    flops_per_second: float
    arithmetic: str  # the type that was multiplied


def measure_hardware(device: torch.device, dtype: torch.dtype) -> Hardware:
    if device.type == "cuda":
        with torch.cuda.device(device):
            rates = _bandwidth(device), _matrix_rate(device, dtype)
        name = torch.cuda.get_device_name(device)
    else:
        rates = _bandwidth(device), _matrix_rate(device, dtype)
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return Hardware(name, *rates, str(dtype).removeprefix("torch."))


def _bandwidth(device: torch.device) -> float:
    source = torch.rand(min(_BUFFER_BYTES, free_bytes(device) // 4) // 4, device=device)
    if device.type == "cpu":
        # A CPU's copy also reads each line that it writes, so its best rate is that of a sum.
        return source.nbytes / _seconds(source.sum, device, 0.3)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device, 0.3)


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    size, duration = (8192, 2.0) if device.type == "cuda" else (1024, 0.5)
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    one = torch.ones((), device=device)

    def multiply() -> object:
        if dtype == E4M3:
            return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
        return a @ b.T

    return 2 * size**3 / _seconds(multiply, device, duration)


def _seconds(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """What `work` takes: the best on a CPU, which others share; sustained on a GPU, which heats."""
    times: list[float] = []
    count = 20 if device.type == "cuda" else 1
    work()
    while len(times) < 4 or sum(times) * count < duration:
        start = time.perf_counter()
        for _ in range(count):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / count)
    later = times[len(times) // 2 :]
    return sum(later) / len(later) if device.type == "cuda" else min(times)
