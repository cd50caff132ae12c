"""One rank's place in a replica, and its connections to the others."""

from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import Store  # type: ignore[attr-defined]

from megarun.parallel.group import Group
from megarun.parallel.layout import Layout, share

# Ranks may wait for work for ever. Whoever started them ends them all if one stops responding.
_NO_TIMEOUT = timedelta(days=3650)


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

    def own_experts(self, num_experts: int) -> range:
        return share(num_experts, self.experts.index // self.within_expert.size, self.layout.ep)

    def own_layers(self, num_layers: int) -> range:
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
