"""The memory of the KV cache: each sublayer's blocks, the tokens' ids, and the tables of blocks."""

import logging
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.distributed.collectives import Group, Mesh
from megarun.engine.runner.devices import free_bytes, policy_of, upload
from megarun.engine.scheduler.plan import CacheGroup, Plan
from megarun.errors import OptionError
from megarun.model.config import ModelConfig
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, CacheSpec, History, LayerCache, RowSpec, StateSpec
from megarun.settings import Settings

_ALONE = Group()

logger = logging.getLogger(__name__)

# A snapshot of a large state is worth its memory only every so many blocks.
_SHORT_SPAN_BLOCKS, _LONG_SPAN_BLOCKS, _LARGE_STATE_BYTES = 2, 8, 1 << 20
_LEAST_STATES = 2  # a step may read one and write another
_IDLE_STATES, _IDLE_WINDOWS = 16, 8  # kept for the prefix cache, where memory is taken as used


def group_of(spec: CacheSpec, groups: Sequence[CacheGroup]) -> int:
    if isinstance(spec, StateSpec):
        return next(index for index, group in enumerate(groups) if group.is_recurrent)
    wanted = spec.window, _block_tokens(spec, groups[0].block_size)
    kinds = [(group.window, group.block_size) for group in groups if not group.is_recurrent]
    return kinds.index(wanted) if wanted in kinds else 0


def _block_tokens(spec: CacheSpec, block_size: int) -> int:
    return spec.block_tokens(block_size) if isinstance(spec, RowSpec) else block_size


def bytes_per_block(ops: Ops, spec: CacheSpec) -> int:
    shapes, dtype = ops.block_layout(spec)
    return sum(map(math.prod, shapes)) * dtype.itemsize


class KVCache:
    """Left uninitialised, so that on a CPU a block takes no memory until it is written.

    A plan's block is made of one from each rank of `context`, so position alone decides which of
    them holds a key. Each holds all the ids.
    """

    def __init__(
        self,
        ops: Ops,
        named_specs: Mapping[str, CacheSpec],
        groups: Sequence[CacheGroup] | int,  # a number gives every sublayer that many blocks
        num_tables: int,
        max_length: int,
        context: Group = _ALONE,
    ) -> None:
        self._device, self._context = ops.device, context
        specs = named_specs.values()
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
        self.local_tables = (
            self._tables.repeat(1, 1, context.size) if context.size > 1 else self._tables
        )

        # Layers with blocks of one shape share a tensor, so that a block is copied in one go.
        self._stores = defaultdict[int, list[Tensor]](list, {0: [ids[None]]})
        kinds = [
            (g, *ops.block_layout(spec)) for g, spec in zip(self.layer_groups, specs, strict=True)
        ]
        layers = {}
        for (group, shapes, dtype), count in Counter(kinds).items():
            num_blocks = groups[group].num_blocks
            parts = [ids.new_empty(count, num_blocks, *shape, dtype=dtype) for shape in shapes]
            self._stores[group] += parts
            layers[group, shapes, dtype] = map(LayerCache, parts[0], parts[-1])
        self.layers = {name: next(layers[it]) for name, it in zip(named_specs, kinds, strict=True)}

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
            self.local_tables.view(-1)[at * context.size + context.index] = values

    def local_slots(self, slots: NDArray[np.int32]) -> NDArray[np.int32]:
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


def max_step_tokens(settings: Settings, ops: Ops) -> int:
    return settings.max_step_tokens or policy_of(ops.device).max_step_tokens


def size_cache(
    config: ModelConfig,
    other_specs: Sequence[CacheSpec],  # that any rank has besides the config's own
    own_specs: Sequence[CacheSpec],  # all that this rank has
    ops: Ops,
    mesh: Mesh,
    settings: Settings,
    num_sharing: int,  # ranks that use the same memory
) -> tuple[list[CacheGroup], int]:
    """The groups, and the longest sequence that they hold. Every rank of `mesh` must call this."""
    max_length = longest_sequence(config, settings)
    groups = _groups([*config.caches(), *other_specs], ops, mesh, max_length)
    block_bytes = [4 * groups[0].block_size] + [0] * (len(groups) - 1)  # for the ids
    for spec in own_specs:
        block_bytes[group_of(spec, groups)] += bytes_per_block(ops, spec)
    sizing = _Sizing(groups, block_bytes, settings, max_step_tokens(settings, ops), max_length)
    free, policy = free_bytes(ops.device) // num_sharing, policy_of(ops.device)
    if settings.cache_tokens:
        counts = sizing.for_tokens(settings.cache_tokens, free // 2)
        if (needed := sizing.bytes_of(counts)) > free:
            raise OptionError(
                f"cache_tokens={settings.cache_tokens} needs {needed / 1e9:.1f} GB, "
                f"but {ops.device} has {free / 1e9:.1f} GB free"
            )
    else:
        if policy.workspace_bytes:
            floats = 4 * config.hidden_size + 2 * config.residual_size
            floats += max(sublayer.working_floats(config) for sublayer in config.sublayers())
            free -= policy.workspace_bytes + 4 * floats * max_step_tokens(settings, ops)
        counts = sizing.for_bytes(int(free * (settings.memory_fraction or policy.memory_fraction)))
    groups = [g._replace(num_blocks=mesh.least(n)) for g, n in zip(groups, counts, strict=True)]
    return groups, _fit_length(max_length, groups[0].num_blocks * groups[0].block_size, settings)


def longest_sequence(config: ModelConfig, settings: Settings) -> int:
    max_length = settings.max_length or config.context_length
    if config.learned_positions and max_length > config.context_length:
        raise OptionError(
            f"max_length={max_length}, but the model has only {config.context_length} positions"
        )
    return max_length


def _groups(specs: Sequence[CacheSpec], ops: Ops, mesh: Mesh, max_length: int) -> list[CacheGroup]:
    """With no blocks yet."""
    size, idle_tokens = ops.block_size * mesh.context.size, policy_of(ops.device).max_idle_tokens
    max_idle = idle_tokens and idle_tokens // ops.block_size
    groups = [CacheGroup(0, size, max_idle=max_idle)]
    for longer in sorted({_block_tokens(spec, size) for spec in specs} - {size}):
        groups.append(CacheGroup(0, longer, max_idle=max_idle and -(-max_idle * size // longer)))
    for window in sorted({spec.window for spec in specs if not isinstance(spec, StateSpec)}):
        if 0 < window < max_length:
            own_idle = max_idle and min(max_idle, _IDLE_WINDOWS * (window // size + 2))
            groups.append(CacheGroup(0, size, window, max_idle=own_idle))
    if states := [spec for spec in specs if isinstance(spec, StateSpec)]:
        is_large = sum(bytes_per_block(ops, spec) for spec in states) >= _LARGE_STATE_BYTES
        span = size * (_LONG_SPAN_BLOCKS if is_large else _SHORT_SPAN_BLOCKS)
        groups.append(CacheGroup(0, span, is_recurrent=True, max_idle=max_idle and _IDLE_STATES))
    return groups


class _Sizing:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        block_bytes: Sequence[int],
        settings: Settings,
        step_tokens: int,
        max_length: int,
    ) -> None:
        self._groups, self._block_bytes, self._step_tokens = groups, block_bytes, step_tokens
        self._batch_size = settings.max_batch_size
        self._longest = -(-max_length // groups[0].block_size)

    def bytes_of(self, counts: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(counts, self._block_bytes, strict=True))

    def for_tokens(self, num_tokens: int, state_bytes: int) -> list[int]:
        num_blocks = -(-num_tokens // self._groups[0].block_size)
        counts = self._counts(
            num_blocks, num_blocks, min(num_blocks, self._num_states(state_bytes))
        )
        return [num_blocks, *counts[1:]]

    def for_bytes(self, budget: int) -> list[int]:
        """The longest sequence comes first. Keys and states then get equal shares of the rest."""

        def most(counts_at: Callable[[int], list[int]], limit: int) -> int:
            levels = range(1, max(limit, 1) + 1)
            return max(1, bisect_right(levels, budget, key=lambda n: self.bytes_of(counts_at(n))))

        longest = most(lambda num_blocks: self._counts(num_blocks, 0, 0), self._longest)
        sizes = zip(self._groups, self._block_bytes, strict=True)
        key_bytes = sum(size // self._length_of(g) for g, size in sizes if not g.is_recurrent)

        def counts_at(share: int) -> list[int]:
            return self._counts(longest, share // key_bytes, self._num_states(share))

        return counts_at(most(counts_at, budget))

    def _length_of(self, group: CacheGroup) -> int:
        """Of one of its blocks, in those of the first group."""
        return group.block_size // self._groups[0].block_size

    def _num_states(self, num_bytes: int) -> int:
        return num_bytes // max(self._block_bytes[-1], 1)

    def _counts(self, longest: int, num_blocks: int, num_states: int) -> list[int]:
        """Enough for one sequence of `longest` blocks, and no more than a full batch can use."""
        counts = []
        for group in self._groups:
            least, wanted, useful = longest, num_blocks, self._batch_size * self._longest
            if group.is_recurrent:
                least, wanted = _LEAST_STATES, num_states
                useful = 2 * self._batch_size + _IDLE_STATES
            elif group.window:
                reach = group.window // group.block_size + 2
                step = self._step_tokens // group.block_size + 1
                least = min(longest, reach + step)
                useful = min(useful, (self._batch_size + _IDLE_WINDOWS) * reach + step)
            elif (length := self._length_of(group)) > 1:
                least = -(-least // length)
                # Each sequence may leave its last block almost empty.
                wanted = wanted // length + min(wanted, self._batch_size)
                useful = self._batch_size * -(-self._longest // length)
            counts.append(max(least, min(wanted, useful)))
        return counts


def _fit_length(max_length: int, cache_tokens: int, settings: Settings) -> int:
    """One sequence must always fit the cache, or it could never finish."""
    if max_length <= cache_tokens:
        return max_length
    if settings.max_length:
        raise OptionError(f"max_length={max_length}, but the cache holds {cache_tokens} tokens")
    if not settings.cache_tokens:
        logger.warning("Free memory limits the context to %d tokens.", cache_tokens)
    return cache_tokens
