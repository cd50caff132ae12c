"""How the GPU's operations launch their kernels, and how a step is recorded."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from megarun.ops.cuda import attention, tiles
from megarun.ops.interface import Work
from megarun.ops.reference import TorchOps
from megarun.util.gc_pause import collector_paused


class CudaLauncher(TorchOps):
    block_size = attention.BLOCK_SIZE.value
    is_asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.card = tiles.HOPPER
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            shared = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
            self.card = tiles.Card((card.major, card.minor), card.multi_processor_count, shared)
        self.has_fp8_units = self.card.capability >= (8, 9)
        self.launches_early = self.card.capability >= (9, 0)  # see `take_turn`
        # A small step's keys are split until attention has about this many. Two fit an SM.
        self.num_attention_programs = 2 * self.card.num_sms
        self.long_context = 8192  # from here on, one request can hold up a crowd
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._graph_pool: Any = None
        self._graph_stream = None
        if device.type == "cuda":
            self._graph_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, work: Work) -> tuple[Tensor, Work]:
        # The first run is a real one. It compiles the kernels, which a recording cannot.
        first = work()
        if self._graph_stream is None:  # in Triton's interpreter
            return first, work
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's caches.
        graph = torch.cuda.CUDAGraph()
        if not self._graphs:  # a pool ends with its last graph
            self._graph_pool = torch.cuda.graph_pool_handle()
        self._graphs.add(graph)
        # Destroying another graph, such as an abandoned model's, would ruin the recording.
        with torch.cuda.stream(self._graph_stream), collector_paused():
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return first, replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Left to itself, the compiler fuses a multiply and an add in one variant but not another.
        kernel[grid](*args, enable_fp_fusion=False, launch_pdl=self.launches_early, **options)
