"""Runs a checkpoint on the CPU on made-up tokens, holding one layer at a time."""

import torch
from torch import Tensor

from megarun.checkpoint.types import Checkpoint
from megarun.model.decoder import Stack
from megarun.model.layers.base import Step
from megarun.model.weights import Weights
from megarun.ops.interface import Ops
from megarun.ops.types import (
    AttentionMetadata,
    AttentionSpec,
    CacheSpec,
    LayerCache,
    Runs,
    StateSpec,
    StepCache,
)
from megarun.tensors import LazyTensor
from megarun.util import Advance

_NUM_TOKENS = 128


def spread_positions(context_length: int) -> Tensor:
    """Neighbours at the start of the context, then strides to its very end."""
    near = range(min(_NUM_TOKENS // 4, context_length))
    last = min(context_length, 2**24) - 1  # fp32 cannot tell later positions apart
    num_far = _NUM_TOKENS - len(near)
    far = (last * step // num_far for step in range(1, num_far + 1))
    return torch.tensor(sorted({*near, *far}), dtype=torch.int32)


def embed(checkpoint: Checkpoint, positions: Tensor, ops: Ops) -> Tensor:
    config, weights = checkpoint.config, checkpoint.weights
    token_ids = _token_ids(checkpoint, positions)
    rows = _read_rows(weights["embedding.weight"], token_ids) * config.embedding_scale
    if config.learned_positions:
        rows += _read_rows(weights["positions.weight"], positions)
    if config.embedding_norm:
        rows = ops.norm(rows, Weights(config, weights, ops, None).norm("embedding_norm"))
    if config.weightless_embedding_norm:
        rows = ops.norm(rows, Weights(config, weights, ops, None).weightless_norm(rows.shape[1]))
    return rows.repeat(1, config.residual_size // config.hidden_size)


def _token_ids(checkpoint: Checkpoint, positions: Tensor) -> Tensor:
    count = checkpoint.config.vocab_size
    return torch.randint(count, positions.shape, generator=torch.Generator().manual_seed(0)).int()


def _read_rows(table: LazyTensor, rows: Tensor) -> Tensor:
    return torch.cat([table.narrow(0, row, 1).read().float() for row in rows.tolist()])


def run_layer(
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
    stack, residual = Stack(config, weights, range(index, index + 1)), inputs.clone()
    caches = {name: empty_cache(ops, spec, positions) for name, spec in stack.caches.items()}
    update = stack(
        residual, Step(ops, positions, caches, token_ids=_token_ids(checkpoint, positions))
    )
    return residual - inputs + (0 if update is None else update)


def empty_cache(ops: Ops, spec: CacheSpec, positions: Tensor) -> StepCache:
    """For one sequence, all in one step."""
    count = len(positions)
    num_blocks = 1 if isinstance(spec, StateSpec) else -(-count // ops.block_size)
    stores = [torch.zeros(num_blocks, *shape) for shape in ops.block_layout(spec)[0]]
    if isinstance(spec, StateSpec):
        runs = Runs(torch.tensor([[0, count, -1, -1]], dtype=torch.int32))
        return StepCache(LayerCache(*stores), runs)
    step = ops.tile_tokens(spec) if isinstance(spec, AttentionSpec) else count
    tiles = [(first, min(step, count - first), first, 0) for first in range(0, count, step)]
    slots = torch.arange(count, dtype=torch.int32)
    metadata = AttentionMetadata(
        positions, slots, torch.tensor(tiles, dtype=torch.int32), slots[:num_blocks]
    )
    return StepCache(LayerCache(stores[0], stores[-1]), metadata)
