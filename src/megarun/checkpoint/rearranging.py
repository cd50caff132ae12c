"""The reorderings that turn saved tensors into canonical ones, shared by every family."""

from collections.abc import Sequence

import torch

from megarun.tensors import LazyTensor, concat


def unpair_rotary_rows(weight: LazyTensor, head_size: int, num_dims: int) -> LazyTensor:
    """From rotating pairs (2i, 2i + 1) at the start of each head, to (i, i + num_dims / 2).

    Queries and keys are reordered alike, so their products do not change.
    """
    rows = torch.arange(weight.shape[0]).view(-1, head_size)
    order = [rows[:, 0:num_dims:2], rows[:, 1:num_dims:2], rows[:, num_dims:]]
    return weight.take_rows(torch.cat(order, dim=1).flatten())


def add_one(weight: LazyTensor) -> LazyTensor:
    """The whole scale of a zero-centred norm."""
    return weight.in_float32(lambda values: values + 1)


def join_gated(shards: Sequence[LazyTensor]) -> LazyTensor:
    """From ranks that each hold [its gate; its up] to [every gate; every up]."""
    halves = [shard.chunks(2) for shard in shards]
    return concat([gate for gate, _ in halves] + [up for _, up in halves])
