"""How the CPU's operations call their kernels, and how a step is recorded."""

from collections.abc import Callable

import torch
from torch import Tensor

from megarun.ops.cpu.machine_code import bind
from megarun.ops.cpu.program import Buffers, Program, Threads
from megarun.ops.cpu.target import BLOCK_SIZE
from megarun.ops.interface import Ops, Work

# With fewer multiplications than this, or values to move, a thread costs more than it saves.
MIN_PRODUCTS_A_PART, _MIN_VALUES_A_PART = 1 << 15, 1 << 12

# An absent argument is an empty one, so that a kernel is compiled once.
NO_VECTOR, NO_MATRIX = torch.empty(0), torch.empty(0, 0)
NO_BOUNDS = torch.empty(0, dtype=torch.int32)


class CpuLauncher(Ops):
    block_size = BLOCK_SIZE

    def __init__(self, num_threads: int | None = None) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.num_threads = num_threads or torch.get_num_threads()
        self._threads, self._buffers = Threads(self.num_threads), Buffers()
        self._recording: Program | None = None

    def record(self, work: Work) -> tuple[Tensor, Work]:
        program = self._recording = Program(self._threads, self._buffers)
        try:
            result = self._buffers.without_loan(work())
        finally:
            self._recording = None
        program.end_table()

        def replay() -> Tensor:
            program.run()
            return result

        return result, replay

    def exchange(self, collective: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        if not (program := self._recording):
            return collective(*parts)
        self._recording = None
        first = collective(*parts)
        self._recording = program
        result = self._empty(*first.shape, dtype=first.dtype).copy_(first)
        program.add_exchange(collective, parts, result)
        return result

    def _run(self, kernel: str, num_parts: int, *args: Tensor | float | None) -> None:
        call = bind(kernel, *args)
        if num_parts == 1:
            call.run()
        else:
            self._threads.run(call, num_parts)
        if self._recording:
            self._recording.add_call((call, num_parts), args)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        if self._recording:
            return self._buffers.lend(shape, dtype)
        return torch.empty(shape, dtype=dtype)

    def _parts(self, x: Tensor) -> int:
        """For a kernel that shares out the rows of `x`."""
        return max(1, min(self.num_threads, x.shape[0], x.numel() // _MIN_VALUES_A_PART))


def or_absent(tensor: Tensor | None, absent: Tensor) -> Tensor:
    return absent if tensor is None else tensor
