"""CUDA graphs: a whole step's kernels, launched as one."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

# A step is padded up to one of these token counts. Past the last, launching is not the bottleneck.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)

Work = Callable[[], Tensor]


class Graphs:
    """Replays work that reads only buffers whose addresses never change.

    Without a CUDA device the first `work` given for a key is simply called again, which exercises
    everything but the recording.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._replays: dict[Hashable, Work] = {}

    def run(self, key: Hashable, work: Work) -> Tensor:
        """The result is valid until the next call: all graphs share their memory."""
        if key in self._replays:
            return self._replays[key]()
        # The first run is a real one. It compiles the kernels, which a recording cannot.
        result = work()
        self._replays[key] = work if self._pool is None else self._record(work)
        return result

    def _record(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
