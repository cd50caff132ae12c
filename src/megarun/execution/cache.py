"""The memory of the cache: each sublayer's blocks, the tokens' ids, and the tables of blocks."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.execution.devices import upload
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, CacheSpec, History, LayerCache, StateSpec
from megarun.parallel.group import Group
from megarun.scheduling.plan import CacheGroup, Plan
from megarun.tensors import Shape

_ALONE = Group()


def group_of(spec: CacheSpec, groups: Sequence[CacheGroup]) -> int:
    if isinstance(spec, StateSpec):
        return next(index for index, group in enumerate(groups) if group.is_recurrent)
    return next((index for index, group in enumerate(groups) if group.window == spec.window), 0)


def bytes_per_block(ops: Ops, spec: CacheSpec) -> int:
    shapes, dtype = _layout(ops, spec)
    return sum(map(math.prod, shapes)) * dtype.itemsize


def _layout(ops: Ops, spec: CacheSpec) -> tuple[tuple[Shape, ...], torch.dtype]:
    if isinstance(spec, StateSpec):
        return (spec.recent_shape, spec.state_shape), torch.float32
    return tuple(ops.cache_shapes(spec)), ops.cache_dtype


class Cache:
    """Left uninitialised, so that on a CPU a block takes no memory until it is written.

    A plan's block is made of one from each rank of `context`, so position alone decides which of
    them holds a key. Each holds all the ids.
    """

    def __init__(
        self,
        ops: Ops,
        specs: Sequence[CacheSpec],
        groups: Sequence[CacheGroup] | int,  # a number gives every sublayer that many blocks
        num_tables: int,
        max_length: int,
        context: Group = _ALONE,
    ) -> None:
        self._device, self._context = ops.device, context
        self.block_size = size = ops.block_size * context.size
        if isinstance(groups, int):
            groups = CacheGroup(groups, size), CacheGroup(groups, size, is_recurrent=True)
        self.groups = groups
        self.layer_groups = [group_of(spec, groups) for spec in specs]
        attention = (spec for spec in specs if isinstance(spec, AttentionSpec))
        self.tile_tokens = min(map(ops.tile_tokens, attention), default=ops.block_size)

        # Padding's ids go to slot -1, which is in the spare block.
        ids = torch.empty(groups[0].num_blocks + 1, size, dtype=torch.int32, device=ops.device)
        num_paged = sum(not group.is_recurrent for group in groups)  # which come first
        self._tables = ids.new_full((num_paged, _padded(num_tables), -(-max_length // size)), -1)
        self.history = History(ids, self._tables[0])
        self.own_tables = (
            self._tables.repeat(1, 1, context.size) if context.size > 1 else self._tables
        )

        # Layers with blocks of one shape share a tensor, so that a block is copied in one go.
        self._stores = defaultdict[int, list[Tensor]](list, {0: [ids[None]]})
        kinds = [(g, *_layout(ops, spec)) for g, spec in zip(self.layer_groups, specs, strict=True)]
        layers = {}
        for (group, shapes, dtype), count in Counter(kinds).items():
            num_blocks = groups[group].num_blocks
            parts = [ids.new_empty(count, num_blocks, *shape, dtype=dtype) for shape in shapes]
            self._stores[group] += parts
            layers[group, shapes, dtype] = map(LayerCache, parts[0], parts[-1])
        self.layers = [next(layers[kind]) for kind in kinds]

    def prepare(self, plan: Plan) -> None:
        for group, source, target in plan.copies:
            for store in self._stores[group]:
                store[:, target] = store[:, source]
        if not plan.table_writes:
            return
        tables, context = self._tables, self._context
        places: list[int] = []
        blocks: list[int] = []
        for group, table, start, written in plan.table_writes:
            first = (group * tables.shape[1] + table) * tables.shape[2] + start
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


def _padded(num_tables: int) -> int:
    """So that each group's tables are aligned alike. Triton compiles anew for each alignment."""
    return num_tables + -num_tables % 4
