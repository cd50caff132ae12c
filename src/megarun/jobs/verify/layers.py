"""Runs two checkpoints side by side on the CPU, holding one layer at a time.

Both get the first one's input at every layer, so rounding does not build up, and a fault shows
in the layer that has it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from megarun.checkpoint.types import Checkpoint
from megarun.jobs.verify.weights import coarsest_change
from megarun.model.decoder import Stack
from megarun.model.weights import Weights
from megarun.ops.cpu.backend import CpuOps
from megarun.ops.interface import Ops
from megarun.ops.types import CacheSpec, LayerCache, Paging, Runs, StateSpec, StepCache
from megarun.tensors import LazyTensor
from megarun.util.progress import Advance, ignore_progress

_NUM_TOKENS = 128
_ROUNDING_GAIN = 16  # how far a layer may magnify the rounding of its weights
_LEAST_ALLOWANCE = 1e-3  # at long positions, the last bit of a frequency matters this much


@dataclass(frozen=True)
class LayerGap:
    index: int
    # Between what the two add to the residual stream, relative to its size. It is the median over
    # tokens, since rounding may send a few to other experts.
    gap: float
    allowed: float
    last_position: int

    @property
    def differs(self) -> bool:
        return self.gap > self.allowed


def compare_layers(a: Checkpoint, b: Checkpoint, advance: Advance) -> Iterator[LayerGap]:
    if a.config.hidden_size != b.config.hidden_size:
        return
    ops = CpuOps()
    positions = _spread(min(a.config.context_length, b.config.context_length))
    residual = _embed(a, positions, ops)
    allowed = max(_LEAST_ALLOWANCE, _ROUNDING_GAIN * coarsest_change([(a.dtype, b.dtype)]).eps)
    for index in range(min(a.config.num_layers, b.config.num_layers)):
        first = _run_layer(a, index, residual, positions, ops, advance)
        second = _run_layer(b, index, residual, positions, ops, ignore_progress)
        gaps = (first - second).norm(dim=1) / first.norm(dim=1).maximum(second.norm(dim=1))
        # 0 / 0 is agreement, and weights that are not numbers are the tensor comparison's to name.
        yield LayerGap(index, float(gaps.nan_to_num(0).median()), allowed, int(positions[-1]))
        residual += first


def _spread(context_length: int) -> Tensor:
    """Neighbours at the start of the context, then strides to its very end."""
    near = range(min(_NUM_TOKENS // 4, context_length))
    last = min(context_length, 2**24) - 1  # fp32 cannot tell later positions apart
    num_far = _NUM_TOKENS - len(near)
    far = (last * step // num_far for step in range(1, num_far + 1))
    return torch.tensor(sorted({*near, *far}), dtype=torch.int32)


def _embed(checkpoint: Checkpoint, positions: Tensor, ops: Ops) -> Tensor:
    config, weights = checkpoint.config, checkpoint.weights
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(config.vocab_size, positions.shape, generator=generator)
    rows = _read_rows(weights["embedding.weight"], token_ids) * config.embedding_scale
    if config.learned_positions:
        rows += _read_rows(weights["positions.weight"], positions)
    if config.embedding_norm:
        rows = ops.norm(rows, Weights(config, weights, ops, None).norm("embedding_norm"))
    return rows


def _read_rows(table: LazyTensor, rows: Tensor) -> Tensor:
    return torch.cat([table.narrow(0, row, 1).read().float() for row in rows.tolist()])


def _run_layer(
    checkpoint: Checkpoint,
    index: int,
    inputs: Tensor,
    positions: Tensor,
    ops: Ops,
    advance: Advance,
) -> Tensor:
    """What the layer adds. Tokens rotate by their `positions`, but are cached as neighbours."""
    config = checkpoint.config
    weights = Weights(config, checkpoint.weights, ops, None, advance)
    stack, residual = Stack(weights, range(index, index + 1)), inputs.clone()
    update = stack(residual, positions, [empty_cache(ops, it, positions) for it in stack.caches])
    return residual - inputs + (0 if update is None else update)


def empty_cache(ops: Ops, spec: CacheSpec, positions: Tensor) -> StepCache:
    """For one sequence, all in one step."""
    count = len(positions)
    if isinstance(spec, StateSpec):
        recent, state = torch.zeros(1, *spec.recent_shape), torch.zeros(1, *spec.state_shape)
        runs = Runs(torch.tensor([[0, count, -1, -1]], dtype=torch.int32))
        return StepCache(LayerCache(recent, state), runs)
    num_blocks, step = -(-count // ops.block_size), ops.tile_tokens(spec)
    stores = [torch.zeros(num_blocks, *shape) for shape in ops.cache_shapes(spec)]
    tiles = [(first, min(step, count - first), first, 0) for first in range(0, count, step)]
    slots = torch.arange(count, dtype=torch.int32)
    paging = Paging(positions, slots, torch.tensor(tiles, dtype=torch.int32), slots[:num_blocks])
    return StepCache(LayerCache(stores[0], stores[-1]), paging)
