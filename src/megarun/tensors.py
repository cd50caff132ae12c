"""Tensors that are sliced, joined and reordered first, and read last.

A checkpoint describes each weight as a rearrangement of saved bytes. Only the part that is finally
asked for gets read, so nothing holds a second copy of the model.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Shape = tuple[int, ...]
Box = tuple[range, ...]  # one run of indices for each dim

_SLAB_ELEMENTS = 1 << 21


class LazyTensor(ABC):
    shape: Shape
    dtype: torch.dtype

    @abstractmethod
    def read_box(self, box: Box) -> Tensor:
        """The values in `box`, on the CPU, with any strides."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        return self.read_box(tuple(map(range, self.shape)))

    def slabs(self, multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
        """(first row, rows), a few megabytes at a time. Each starts at a multiple of `multiple`."""
        num_rows, *rest = self.shape
        step = max(1, _SLAB_ELEMENTS // (max(1, math.prod(rest)) * multiple)) * multiple
        for start in range(0, num_rows, step):
            yield start, self.narrow(0, start, min(step, num_rows - start)).read()

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        assert 0 <= start <= start + length <= self.shape[dim]

        def read_box(box: Box) -> Tensor:
            shifted = range(start + box[dim].start, start + box[dim].stop)
            return self.read_box(_replace(box, dim, shifted))

        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Derived(shape, self.dtype, read_box)

    def chunks(self, count: int, dim: int = 0) -> list["LazyTensor"]:
        length, remainder = divmod(self.shape[dim], count)
        assert remainder == 0
        return [self.narrow(dim, index * length, length) for index in range(count)]

    def select(self, index: int) -> "LazyTensor":
        """`tensor[index]`."""
        return Derived(
            self.shape[1:],
            self.dtype,
            lambda box: self.read_box((range(index, index + 1), *box))[0],
        )

    def squeeze(self, dim: int) -> "LazyTensor":
        shape = (*self.shape[:dim], *self.shape[dim + 1 :])
        return Derived(
            shape,
            self.dtype,
            lambda box: self.read_box((*box[:dim], range(1), *box[dim:])).squeeze(dim),
        )

    def unsqueeze(self, dim: int) -> "LazyTensor":
        shape = (*self.shape[:dim], 1, *self.shape[dim:])
        return Derived(
            shape,
            self.dtype,
            lambda box: self.read_box((*box[:dim], *box[dim + 1 :])).unsqueeze(dim),
        )

    def unbind(self) -> list["LazyTensor"]:
        return [self.select(index) for index in range(self.shape[0])]

    def transposed(self) -> "LazyTensor":
        """With its last two dims exchanged."""
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return Derived(shape, self.dtype, lambda box: self.read_box((*box[:-2], *box[:-3:-1])).mT)

    def take_rows(self, rows: Tensor) -> "LazyTensor":
        """`tensor[rows]`. Reads the span of the rows that it needs, so keep neighbours close."""

        def read_box(box: Box) -> Tensor:
            wanted = rows[box[0].start : box[0].stop]
            first, last = int(wanted.min()), int(wanted.max())
            return self.read_box(_replace(box, 0, range(first, last + 1)))[wanted - first]

        return Derived((len(rows), *self.shape[1:]), self.dtype, read_box)

    def in_float32(self, change: Callable[[Tensor], Tensor]) -> "LazyTensor":
        """The result of an elementwise `change`, which is never rounded back to the saved type."""
        return Derived(self.shape, torch.float32, lambda box: change(self.read_box(box).float()))


@dataclass(frozen=True)
class Derived(LazyTensor):
    shape: Shape
    dtype: torch.dtype
    reader: Callable[[Box], Tensor]

    def read_box(self, box: Box) -> Tensor:
        return self.reader(box)


@dataclass(frozen=True)
class Mosaic(LazyTensor):
    """A tensor tiled by pieces, each given with the position of its first element."""

    shape: Shape
    dtype: torch.dtype
    pieces: Sequence[tuple[Shape, LazyTensor]]

    def read_box(self, box: Box) -> Tensor:
        shape, result = [len(run) for run in box], None
        for origin, piece in self.pieces:
            overlap = [
                range(max(run.start, start), min(run.stop, start + length))
                for run, start, length in zip(box, origin, piece.shape, strict=True)
            ]
            if all(overlap):
                values = piece.read_box(_relative(overlap, origin))
                if tuple(overlap) == box:  # the usual case, which needs no copy
                    return values.to(self.dtype)
                result = torch.empty(shape, dtype=self.dtype) if result is None else result
                result[as_slices(_relative(overlap, [run.start for run in box]))] = values
        return torch.empty(shape, dtype=self.dtype) if result is None else result

    def unbind(self) -> list[LazyTensor]:
        # A stack of layers and experts has thousands of pieces, too many to search at each read.
        rows: list[list[tuple[Shape, LazyTensor]]] = [[] for _ in range(self.shape[0])]
        for origin, piece in self.pieces:
            for index, part in enumerate(piece.unbind(), start=origin[0]):
                rows[index].append((origin[1:], part))
        return [Mosaic(self.shape[1:], self.dtype, pieces) for pieces in rows]


def in_memory(values: Tensor) -> LazyTensor:
    return Derived(tuple(values.shape), values.dtype, lambda box: values[as_slices(box)])


def concat(parts: Sequence[LazyTensor], dim: int = 0) -> LazyTensor:
    if len(parts) == 1:
        return parts[0]
    shape = parts[0].shape
    *starts, total = itertools.accumulate((part.shape[dim] for part in parts), initial=0)
    origins = [tuple(start * (i == dim) for i in range(len(shape))) for start in starts]
    return Mosaic(
        (*shape[:dim], total, *shape[dim + 1 :]),
        common_dtype(parts),
        list(zip(origins, parts, strict=True)),
    )


def interleave(even: LazyTensor, odd: LazyTensor) -> LazyTensor:
    """Rows taken in turn from two tensors of one shape."""
    dtype = common_dtype([even, odd])

    def read_box(box: Box) -> Tensor:
        pairs = _replace(box, 0, range(box[0].start // 2, (box[0].stop + 1) // 2))
        rows = torch.stack([part.read_box(pairs).to(dtype) for part in (even, odd)], dim=1)
        return rows.flatten(0, 1).narrow(0, box[0].start % 2, len(box[0]))

    return Derived((2 * even.shape[0], *even.shape[1:]), dtype, read_box)


def common_dtype(tensors: Sequence[LazyTensor]) -> torch.dtype:
    """A type that holds all of `tensors` without rounding."""
    dtypes = {tensor.dtype for tensor in tensors}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def as_slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(run.start, run.stop) for run in box)


def _relative(runs: Sequence[range], origin: Sequence[int]) -> Box:
    return tuple(range(r.start - at, r.stop - at) for r, at in zip(runs, origin, strict=True))


def _replace(box: Box, dim: int, run: range) -> Box:
    return (*box[:dim], run, *box[dim + 1 :])
