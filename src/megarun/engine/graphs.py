"""CUDA graphs: a whole step's kernels, launched as one."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from megarun.collector import collector_paused

# A step is padded up to one of these token counts. Past the last, launching is not the bottleneck.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

Work = Callable[[], Tensor]


class Graphs:
    """Replays work that reads only buffers whose addresses never change.

    Without a CUDA device the first `work` given for a key is simply called again, which exercises
    everything but the recording.
    """

    def __init__(self, device: torch.device, may_pad: bool = True) -> None:
        """Padding rows would count towards an FP8 scale that the whole step shares."""
        self._may_pad = may_pad
        self._replays: dict[Hashable, Work] = {}
        self._pool = self._stream = None
        if device.type == "cuda":
            self._pool = torch.cuda.graph_pool_handle()
            self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def bucket(self, num_tokens: int, num_draws: int) -> int | None:
        """How many tokens and draws the graph for a step has, if there is one."""
        size = max(num_tokens, num_draws)
        if size > BUCKETS[-1]:
            return None
        if self._may_pad:
            return next(bucket for bucket in BUCKETS if bucket >= size)
        # A graph of its own for each size pays only for decoding, where sizes recur.
        return size if num_tokens == num_draws else None

    def run(self, key: Hashable, work: Work) -> Tensor:
        """The result is valid until the next call: all graphs share their memory."""
        if key in self._replays:
            return self._replays[key]()
        # The first run is a real one. It compiles the kernels, which a recording cannot.
        result = work()
        self._replays[key] = work if self._pool is None else self._record(work)
        return result

    def _record(self, work: Work) -> Work:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's caches.
        graph = torch.cuda.CUDAGraph()
        # Destroying another graph, such as an abandoned model's, would ruin the recording.
        with torch.cuda.stream(self._stream), collector_paused():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
