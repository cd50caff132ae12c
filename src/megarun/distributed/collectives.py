"""Collectives whose results have the same bits on every rank and for every batch."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import Store  # type: ignore[attr-defined]
from torch.nn import functional

from megarun.distributed.layout import Layout, share

# From this size on, a second exchange costs less than sending every part to every rank.
_MIN_SCATTERED_ELEMENTS = 1 << 17
# The old name is deprecated in the versions of PyTorch that have the new one.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)

# Ranks may wait for work for ever. Whoever started them ends them all if one stops responding.
_NO_TIMEOUT = timedelta(days=3650)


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


@dataclass(frozen=True)
class Mesh:
    """Rank 0 holds the last stage, so that tokens are drawn where they are scheduled."""

    layout: Layout
    rank: int  # within the replica
    tensor: Group  # share heads, dense MLPs and the vocabulary
    experts: Group  # share a mixture of experts
    context: Group  # share each sequence's cache
    pipeline: distributed.ProcessGroup | None  # one rank of each stage

    @property
    def stage(self) -> int:
        return self.layout.pp - 1 - self.rank // self.layout.stage_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.layout.pp - 1

    @property
    def within_expert(self) -> Group:
        """Where tp exceeds ep, several ranks split each of the same experts."""
        size = self.layout.width // self.layout.ep
        return Group(self.experts.index % size, size)

    def local_experts(self, num_experts: int) -> range:
        return share(num_experts, self.experts.index // self.within_expert.size, self.layout.ep)

    def local_layers(self, num_layers: int) -> range:
        """Counted from the end, so that the stage that also makes logits gets no spare layer."""
        from_end = share(num_layers, self.layout.pp - 1 - self.stage, self.layout.pp)
        return range(num_layers - from_end.stop, num_layers - from_end.start)

    def receive_from_previous_stage(self, hidden: Tensor) -> None:
        distributed.recv(hidden, self.rank + self.layout.stage_size, self.pipeline)

    def send_to_next_stage(self, hidden: Tensor) -> None:
        distributed.send(hidden, self.rank - self.layout.stage_size, self.pipeline)

    def least(self, value: int) -> int:
        """The smallest of the ranks' values."""
        if self.layout.replica_size == 1:
            return value
        values = torch.tensor([value])
        distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)


ALONE = Mesh(Layout(), 0, Group(), Group(), Group(), None)


def connect(layout: Layout, rank: int, store: Store, device: torch.device) -> Mesh:
    """Makes the replica this process's default group, which carries host data over Gloo."""
    if layout.replica_size == 1:
        return ALONE
    distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=layout.replica_size, timeout=_NO_TIMEOUT
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"

    def group(size: int, stride: int = 1) -> Group:
        if size == 1:
            return Group()
        members = torch.arange(layout.replica_size).view(-1, size, stride).mT.flatten(0, 1)
        handle, _ = distributed.new_subgroups_by_enumeration(  # type: ignore[no-untyped-call]
            members.tolist(), _NO_TIMEOUT, backend
        )
        return Group(rank // stride % size, size, handle)

    tensor = group(layout.tp)
    return Mesh(
        layout,
        rank,
        tensor,
        experts=tensor if layout.width == layout.tp else group(layout.width),
        context=group(layout.cp, stride=layout.width),
        pipeline=group(layout.pp, stride=layout.stage_size).handle,
    )
