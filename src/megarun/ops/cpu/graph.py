"""The CPU's counterpart of a CUDA graph: a step as a table of kernel calls, run with no Python.

Weights stream through the caches and push the interpreter out, so in decoding even a few lines
around each call cost a quarter of the step.
"""

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.ops.cpu.kernel_cache import BoundKernel, bind
from megarun.ops.cpu.target import BLOCK_SIZE
from megarun.ops.interface import Ops, Work
from megarun.tensors import Shape

Row = tuple[BoundKernel, int]  # and into how many parts its work is cut
_NO_ROWS = torch.empty(0, 3, dtype=torch.int64)

# With fewer multiplications than this, or values to move, a thread costs more than it saves.
MIN_PRODUCTS_A_PART, _MIN_VALUES_A_PART = 1 << 15, 1 << 12

# An absent argument is an empty one, so that a kernel is compiled once.
NO_VECTOR, NO_MATRIX = torch.empty(0), torch.empty(0, 0)
NO_BOUNDS = torch.empty(0, dtype=torch.int32)


class Threads:
    """The caller's thread and some helpers, which rest when there has been no work for a while."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._memory = np.zeros(64, np.int64)
        self._shared = torch.from_numpy(self._memory)
        self._alarms: list[threading.Event] = []

    def run(self, call: BoundKernel, num_parts: int) -> None:
        """As `prepare` and a call of its result, in a fraction of the time."""
        row, lead = self._lone_row
        arguments = ctypes.cast(ctypes.c_char_p(call.arguments), ctypes.c_void_p)
        row[0] = call.address, arguments.value or 0, num_parts
        self._wake()
        lead.run()

    @cached_property
    def _lone_row(self) -> tuple[NDArray[np.int64], BoundKernel]:
        table = torch.empty(1, 3, dtype=torch.int64)
        return table.numpy(), bind("driver.work", self._shared, table, table.data_ptr())

    def prepare(self, rows: Sequence[Row]) -> Callable[[], None]:
        """Something that runs the rows in order."""
        arguments = torch.frombuffer(
            bytearray().join(c.arguments for c, _ in rows), dtype=torch.uint8
        )
        words, at = [], arguments.data_ptr()
        for call, num_parts in rows:
            words.append((call.address, at, num_parts))
            at += len(call.arguments)
        table = torch.tensor(words)
        lead = bind("driver.work", self._shared, table, table.data_ptr())
        is_shared = any(num_parts > 1 for _, num_parts in rows)

        def run(kept_alive: object = (arguments, table)) -> None:
            if is_shared:
                self._wake()
            lead.run()

        return run

    def _wake(self) -> None:
        if not self._alarms:
            self._start()
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()

    def _start(self) -> None:
        self._alarms = [threading.Event() for _ in range(1, self._count)]
        is_over, follow = threading.Event(), bind("driver.work", self._shared, _NO_ROWS, 0)
        for alarm in self._alarms:
            arguments = follow, self._memory, alarm, is_over
            threading.Thread(target=_help, args=arguments, name="megarun-cpu", daemon=True).start()
        weakref.finalize(self, _set_all, [is_over, *self._alarms])


def _help(
    follow: BoundKernel, kept_alive: object, alarm: threading.Event, is_over: threading.Event
) -> None:
    """Touches no tensor: a thread that is inside PyTorch as Python exits aborts the process."""
    while not is_over.is_set() and alarm.wait():
        follow.run(part=1)
        alarm.clear()


def _set_all(events: list[threading.Event]) -> None:
    for event in events:
        event.set()


class Buffers:
    """Memory for recordings. A buffer is lent again once its tensor is gone, so it stays cached."""

    def __init__(self) -> None:
        self._by_address: dict[int, Tensor] = {}
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)

    def lend(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        size = 1 << max(6, (num_bytes - 1).bit_length())
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._by_address[buffer.data_ptr()] = buffer
        loan = buffer.numpy()  # every view of the result keeps this alive
        weakref.finalize(loan, free.append, buffer).atexit = False
        return torch.from_numpy(loan)[:num_bytes].view(dtype).view(shape)

    def without_loan(self, tensor: Tensor) -> Tensor:
        """The same memory, which keeping this does not stop being lent again."""
        buffer = self._by_address.get(tensor.untyped_storage().data_ptr())
        if buffer is None:
            return tensor
        return buffer.view(tensor.dtype).as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )


class Program:
    """Tables, with collectives between them."""

    def __init__(self, threads: Threads, buffers: Buffers) -> None:
        self._threads, self.buffers = threads, buffers
        self._stages: list[Callable[[], object]] = []
        self._rows: list[Row] = []
        self._kept_alive: list[Tensor] = []

    def add_call(self, row: Row, args: Sequence[object]) -> None:
        self._rows.append(row)
        self._kept_alive += [self.buffers.without_loan(a) for a in args if isinstance(a, Tensor)]

    def add_exchange(
        self, function: Callable[..., Tensor], parts: Sequence[Tensor], result: Tensor
    ) -> None:
        self.end_table()
        target, *sources = map(self.buffers.without_loan, (result, *parts))
        self._stages.append(lambda: target.copy_(function(*sources)))

    def end_table(self) -> None:
        if self._rows:
            self._stages.append(self._threads.prepare(self._rows))
            self._rows = []

    def run(self) -> None:
        for stage in self._stages:
            stage()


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

    def collective(self, function: Callable[..., Tensor], *parts: Tensor) -> Tensor:
        if not (program := self._recording):
            return function(*parts)
        self._recording = None
        first = function(*parts)
        self._recording = program
        result = self._empty(*first.shape, dtype=first.dtype).copy_(first)
        program.add_exchange(function, parts, result)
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
