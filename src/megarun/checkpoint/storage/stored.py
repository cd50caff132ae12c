"""A tensor whose values lie in a file, uncompressed and little-endian."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from megarun.checkpoint.storage.files import Blob, IncompleteError
from megarun.errors import CheckpointError
from megarun.tensors import Box, LazyTensor, Mosaic, Shape


@dataclass(frozen=True)
class Stored(LazyTensor):
    """Read, not mapped: mapped pages would count as a second copy of the model."""

    blob: Blob  # starts at the first element
    shape: Shape
    dtype: torch.dtype
    strides: Shape  # in elements

    def __post_init__(self) -> None:
        numbers = (*self.shape, *self.strides)
        if len(self.shape) != len(self.strides) or not all(
            isinstance(number, int) and 0 <= number < 2**62 for number in numbers
        ):
            raise CheckpointError(f"{self.blob.name} holds a tensor of impossible shape")
        # Strides of 0 would let a few bytes stand for a tensor of any size.
        self.blob.check_holds(max(self._span(self.shape), self.numel) * self.dtype.itemsize)

    @classmethod
    def contiguous(cls, blob: Blob, shape: Sequence[int], dtype: torch.dtype) -> "Stored":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(blob, tuple(shape), dtype, strides)

    def view(self, *shape: int) -> "Stored":
        assert math.prod(shape) == self.numel
        if self.strides != self.contiguous(self.blob, self.shape, self.dtype).strides:
            raise CheckpointError(f"{self.blob.name} holds a matrix that is not contiguous")
        return self.contiguous(self.blob, shape, self.dtype)

    def read_box(self, box: Box) -> Tensor:
        shape = [len(run) for run in box]
        first = sum(run.start * stride for run, stride in zip(box, self.strides, strict=True))
        values = torch.empty(self._span(shape), dtype=self.dtype)
        if len(values):
            source = self.blob.part(first * self.dtype.itemsize, values.nbytes)
            source.read_into(values.view(torch.uint8).numpy().data)
        return values.as_strided(shape, self.strides)

    def _span(self, shape: Sequence[int]) -> int:
        """How many elements lie between the first and the last of a box of this shape."""
        steps = ((length - 1) * stride for length, stride in zip(shape, self.strides, strict=True))
        return 1 + sum(steps) if all(shape) else 0


class Contents(NamedTuple):
    backend: str
    tensors: dict[str, Mosaic]  # whole, whatever the layout that saved them
    objects: dict[str, Blob]  # by `key/shard_<offset>_<shape>`; each is a `torch.save`


def check_tiled(name: str, tensor: Mosaic) -> None:
    """Fail unless the chunks form a grid that covers the tensor. An optimizer's need not."""
    pieces = [(origin, piece.shape) for origin, piece in tensor.pieces if piece.numel]
    cuts = [
        sorted({(origin[dim], origin[dim] + shape[dim]) for origin, shape in pieces})
        for dim in range(len(tensor.shape))
    ]
    is_gapless = all(
        [start for start, _ in runs] + [size] == [0] + [stop for _, stop in runs]
        for runs, size in zip(cuts, tensor.shape, strict=True)
    )
    if not is_gapless or len(pieces) != math.prod(map(len, cuts)):
        raise IncompleteError(f"a chunk of {name} is missing: those saved do not cover it")
