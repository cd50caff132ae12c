"""Tensors that hold their own row or column numbers, and take no memory.

What a format's reader makes of them shows what it does to any tensor. So no format has to say it a
second time, for adapters or for writing.
"""

import torch

from megarun.tensors import LazyTensor, Shape, in_memory


def filled(shape: Shape, value: float) -> LazyTensor:
    return in_memory(torch.tensor(float(value)).expand(shape))


def numbered(shape: Shape, dim: int) -> LazyTensor:
    """Each element holds its own index along `dim`."""
    numbers = torch.arange(shape[dim], dtype=torch.float32)
    return in_memory(numbers.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape))
