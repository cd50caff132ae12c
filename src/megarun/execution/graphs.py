"""Recorded steps: all of a step's kernels, launched as one."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor

from megarun.execution.inputs import Sizes
from megarun.ops.interface import Ops, Work

# A GPU's step is padded up to one of these token counts. Past the last, launching costs little.
BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320, 384, 448, 512)
_MAX_KEPT = 128


class Graphs:
    """Replays work that reads only buffers whose addresses never change."""

    def __init__(self, ops: Ops, may_pad: bool = True) -> None:
        """Padding rows would count towards an FP8 scale that the whole step shares."""
        self._ops, self._may_pad = ops, may_pad and ops.is_asynchronous
        self._replays: OrderedDict[Hashable, Work] = OrderedDict()

    def sizes(self, exact: Sizes) -> Sizes | None:
        """Those of the graph for a step, if there is one."""
        size = max(exact.num_tokens, exact.num_draws)
        if size > BUCKETS[-1] or not self._ops.records_steps:
            return None
        if self._may_pad:
            return Sizes(*[next(bucket for bucket in BUCKETS if bucket >= size)] * 3)
        # A graph of its own for each size pays only for decoding, where sizes recur.
        return exact if exact.num_tokens == exact.num_draws else None

    def run(self, key: Hashable, work: Work) -> Tensor:
        """The result is valid until the next call: all graphs share their memory."""
        if key in self._replays:
            self._replays.move_to_end(key)
            return self._replays[key]()
        if len(self._replays) == _MAX_KEPT:
            self._replays.popitem(last=False)
        result, self._replays[key] = self._ops.record(work)
        return result
