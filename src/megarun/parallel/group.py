"""Collectives whose results have the same bits on every rank and for every batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, distributed
from torch.nn import functional

from megarun.parallel.layout import share

# From this size on, a second exchange costs less than sending every part to every rank.
_MIN_SCATTERED_ELEMENTS = 1 << 17
# The old name is deprecated in the versions of PyTorch that have the new one.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


@dataclass(frozen=True)
class Group:
    """Some ranks, and this one's place among them. By default it is alone."""

    index: int = 0
    size: int = 1
    handle: distributed.ProcessGroup | None = None

    def share(self, total: int) -> range:
        return share(total, self.index, self.size)

    def gather(self, part: Tensor) -> Tensor:
        """Every rank's `part`, stacked along a new first dim."""
        parts = part.new_empty(self.size * part.numel())
        _all_gather(parts, part.reshape(-1), self.handle)
        return parts.view(self.size, *part.shape)

    def join_columns(self, part: Tensor, total: int) -> Tensor:
        """[rows, total], from each rank's `share` of the columns."""
        parts = self.gather(functional.pad(part, (0, -(-total // self.size) - part.shape[1])))
        widths = [len(share(total, index, self.size)) for index in range(self.size)]
        return torch.cat([p[:, :width] for p, width in zip(parts, widths, strict=True)], dim=1)

    def sum(self, add_in_order: Callable[[Tensor], Tensor], part: Tensor) -> Tensor:
        """In the order of the ranks. In `all_reduce`, an element's place decides its order."""
        if self.size == 1:
            return part
        if self.size == 2 or part.numel() < _MIN_SCATTERED_ELEMENTS:
            return add_in_order(self.gather(part))
        padded = functional.pad(part.reshape(-1), (0, -part.numel() % self.size))
        pieces = torch.empty_like(padded)
        distributed.all_to_all_single(pieces, padded, group=self.handle)
        sums = self.gather(add_in_order(pieces.view(self.size, -1)))
        return sums.view(-1)[: part.numel()].view_as(part)
