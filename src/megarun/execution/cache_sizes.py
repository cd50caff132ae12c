"""Which groups a model's cache has, and how many blocks each gets."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Sequence

from megarun.errors import OptionError
from megarun.execution.cache import bytes_per_block, group_of
from megarun.execution.devices import free_bytes, policy_of
from megarun.model.config import ModelConfig
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, CacheSpec, StateSpec
from megarun.parallel.mesh import Mesh
from megarun.scheduling.plan import CacheGroup
from megarun.settings import Settings

logger = logging.getLogger(__name__)

# A snapshot of a large state is worth its memory only every so many blocks.
_SHORT_SPAN_BLOCKS, _LONG_SPAN_BLOCKS, _LARGE_STATE_BYTES = 2, 8, 1 << 20
_LEAST_STATES = 2  # a step may read one and write another
_IDLE_STATES, _IDLE_WINDOWS = 16, 8  # kept for the prefix cache, where memory is taken as used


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
            floats = 6 * config.hidden_size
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
    for window in sorted({spec.window for spec in specs if isinstance(spec, AttentionSpec)}):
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
        key_bytes = sum(size for group, size in sizes if not group.is_recurrent)

        def counts_at(share: int) -> list[int]:
            return self._counts(longest, share // key_bytes, self._num_states(share))

        return counts_at(most(counts_at, budget))

    def _num_states(self, num_bytes: int) -> int:
        return num_bytes // max(self._block_bytes[-1], 1)

    def _counts(self, longest: int, num_blocks: int, num_states: int) -> list[int]:
        """Enough for one sequence of `longest` blocks, and no more than a full batch can use."""
        counts = []
        for group in self._groups:
            least, wanted, useful = longest, num_blocks, self._batch_size * self._longest
            if group.is_recurrent:
                least, wanted, useful = (
                    _LEAST_STATES,
                    num_states,
                    2 * self._batch_size + _IDLE_STATES,
                )
            elif group.window:
                reach, step = (
                    group.window // group.block_size + 2,
                    self._step_tokens // group.block_size + 1,
                )
                least = min(longest, reach + step)
                useful = min(useful, (self._batch_size + _IDLE_WINDOWS) * reach + step)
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
