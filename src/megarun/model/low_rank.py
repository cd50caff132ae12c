"""Low-rank changes to matrices, which can follow a matrix through any rearrangement.

To learn what some code does to a matrix's rows and columns, it is given matrices that hold their
own row and column numbers. So no layer or format has to say it a second time for adapters.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megarun.tensors import Box, Derived, LazyTensor, Shape, in_memory


class LowRank(NamedTuple):
    """`scale * up @ down`."""

    up: Tensor  # [rows, rank]
    down: Tensor  # [rank, columns]
    scale: float = 1.0

    @property
    def shape(self) -> Shape:
        return len(self.up), self.down.shape[1]

    def transposed(self) -> "LowRank":
        return LowRank(self.down.T, self.up.T, self.scale)

    def added_to(self, weight: LazyTensor) -> LazyTensor:
        def read_box(box: Box) -> Tensor:
            rows, columns = (slice(run.start, run.stop) for run in box)
            # In fp64, so that the rounded sum all but never depends on how the matrix was sliced.
            change = self.up[rows].double() @ self.down[:, columns].double()
            return change.mul_(self.scale).add_(weight.read_box(box)).float()

        return Derived(weight.shape, torch.float32, read_box)


Adapter = Mapping[str, LowRank]  # by canonical name


def join_rows(parts: Sequence[tuple[Tensor, LowRank]], num_rows: int) -> LowRank:
    """One change from several, each given with the rows that it is for."""
    downs: list[Tensor] = []
    ups: list[Tensor] = []
    for rows, part in parts:
        down = part.down.float()
        # The pieces of a fused matrix have the same `down`, which need be applied only once.
        index = next((i for i, known in enumerate(downs) if torch.equal(known, down)), len(downs))
        if index == len(downs):
            downs.append(down)
            ups.append(torch.zeros(num_rows, len(down)))
        ups[index][rows] = part.up.float() * part.scale
    return LowRank(torch.cat(ups, dim=1), torch.cat(downs))


def filled(shape: Shape, value: float) -> LazyTensor:
    return in_memory(torch.tensor(float(value)).expand(shape))


def numbered(shape: Shape, dim: int) -> LazyTensor:
    """Each element holds its own index along `dim`."""
    numbers = torch.arange(shape[dim], dtype=torch.float32)
    return in_memory(numbers.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape))


def first_column(numbers: LazyTensor) -> Tensor:
    return numbers.narrow(1, 0, 1).read()[:, 0].long()


class Rearrangement(NamedTuple):
    """Where a matrix's rows and columns came from."""

    is_transposed: bool
    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, rows: LazyTensor, columns: LazyTensor) -> "Rearrangement":
        """From what became of `numbered` along dim 0 and along dim 1."""
        across = first_column(rows.transposed())
        if (across != across[0]).any():
            return cls(True, first_column(columns), across)
        return cls(False, first_column(rows), first_column(columns.transposed()))

    def apply(self, change: LowRank) -> LowRank:
        up, down, scale = change.transposed() if self.is_transposed else change
        return LowRank(up[self.rows], down[:, self.columns], scale)
