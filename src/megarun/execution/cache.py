"""The memory of the cache: each sublayer's blocks, the tokens' ids, and the tables of blocks."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from megarun.execution.devices import upload
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, History, LayerCache
from megarun.parallel.group import Group
from megarun.scheduling.plan import Plan

_ALONE = Group()


def bytes_per_block(ops: Ops, specs: Sequence[AttentionSpec]) -> int:
    shapes = [shape for spec in specs for shape in ops.cache_shapes(spec)]
    return sum(map(math.prod, shapes)) * ops.dtype.itemsize + 4 * ops.block_size


class Cache:
    """Left uninitialised, so that on a CPU a block takes no memory until it is written.

    A plan's block is made of one from each rank of `context`, so position alone decides which of
    them holds a key. Each holds all the ids.
    """

    def __init__(
        self,
        ops: Ops,
        specs: Sequence[AttentionSpec],
        num_blocks: int,
        num_tables: int,
        max_length: int,
        context: Group = _ALONE,
    ) -> None:
        self._device, self._context = ops.device, context
        self.num_blocks, self.block_size = num_blocks, ops.block_size * context.size
        self.tile_tokens = min(map(ops.tile_tokens, specs), default=ops.block_size)

        # Layers with blocks of one shape share a tensor, so that a block is copied in one go.
        shapes = [tuple(ops.cache_shapes(spec)) for spec in specs]
        stores = {
            alike: [
                torch.empty(count, num_blocks, *shape, dtype=ops.dtype, device=ops.device)
                for shape in alike
            ]
            for alike, count in Counter(shapes).items()
        }
        layers = {alike: map(LayerCache, parts[0], parts[-1]) for alike, parts in stores.items()}
        self.layers = [next(layers[alike]) for alike in shapes]

        # Padding's ids go to slot -1, which is in the spare block.
        ids = torch.empty(num_blocks + 1, self.block_size, dtype=torch.int32, device=ops.device)
        tables = ids.new_full((num_tables, -(-max_length // self.block_size)), -1)
        self.history = History(ids, tables)
        self.own_tables = tables if context.size == 1 else tables.repeat(1, context.size)
        self._stores = [ids[None], *(store for parts in stores.values() for store in parts)]

    def prepare(self, plan: Plan) -> None:
        for source, target in plan.copies:
            for store in self._stores:
                store[:, target] = store[:, source]
        if not plan.table_writes:
            return
        tables, context = self.history.tables, self._context
        places: list[int] = []
        blocks: list[int] = []
        for table, start, written in plan.table_writes:
            first = table * tables.shape[1] + start
            places += range(first, first + len(written))
            blocks += written
        at, values = upload([places, blocks], torch.int32, self._device)
        tables.view(-1)[at] = values
        if context.size > 1:
            self.own_tables.view(-1)[at * context.size + context.index] = values

    def own_slots(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
        """Where this rank keeps the keys of a plan's slots; -1 if it does not."""
        if self._context.size == 1:
            return slots
        size = self.block_size // self._context.size
        runs, offsets = np.divmod(slots, size)
        blocks, ranks = np.divmod(runs, self._context.size)
        return np.where((ranks == self._context.index) & (slots >= 0), blocks * size + offsets, -1)
