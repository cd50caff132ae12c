"""The memory of the attention cache."""

import math

import torch

from megarun.ops.reference import Ops
from megarun.ops.types import AttentionSpec, LayerCache


def bytes_per_block(ops: Ops, spec: AttentionSpec, num_layers: int) -> int:
    return num_layers * sum(map(math.prod, ops.cache_shapes(spec))) * ops.dtype.itemsize


class Cache:
    """Left uninitialised, so that on a CPU a block takes no memory until it is written."""

    def __init__(self, ops: Ops, spec: AttentionSpec, num_layers: int, num_blocks: int) -> None:
        self._stores = [
            torch.empty(num_layers, num_blocks, *shape, dtype=ops.dtype, device=ops.device)
            for shape in ops.cache_shapes(spec)
        ]
        keys, values = self._stores[0], self._stores[-1]
        self.layers = [LayerCache(*layer) for layer in zip(keys, values, strict=True)]

    def copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        for source, target in copies:
            for store in self._stores:
                store[:, target] = store[:, source]
