"""How fast a device moves bytes and multiplies."""

import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from megarun.execution.devices import free_bytes
from megarun.ops.cpu.backend import CpuOps
from megarun.ops.fp8 import E4M3
from megarun.ops.types import Epilogue
from megarun.tensors import in_memory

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
    count = min(_BUFFER_BYTES, free_bytes(device) // 4) // 4
    if device.type == "cpu":
        return max(_reading_rates(count))
    source = torch.rand(count, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _seconds(lambda: target.copy_(source), device, 0.3)


def _reading_rates(count: int) -> Iterator[float]:
    """Of PyTorch's sum and of our own product. A CPU's copy would also read what it writes."""
    ops, x, source = CpuOps(), torch.ones(1, 1024), torch.ones(count)
    yield source.nbytes / _seconds(source.sum, ops.device, 0.3)
    del source
    matrices = ops.pack([in_memory(x.bfloat16().expand(count // 512, -1))], [], Epilogue(), None)
    yield matrices.weight.nbytes / _seconds(partial(ops.linear, x, matrices), ops.device, 1.0)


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
