"""How many ranks there are along each axis, and which of them work together."""

from dataclasses import dataclass, fields
from typing import Self

from megarun.settings import Settings


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered along the width first, then by cp, pp and dp.

    So those that exchange the most are neighbours, and share a machine if any do.
    """

    tp: int = 1
    pp: int = 1
    ep: int = 1
    cp: int = 1
    dp: int = 1

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(**{axis.name: getattr(settings, axis.name) for axis in fields(cls)})

    @property
    def width(self) -> int:
        """How many ranks share a layer's weights. Experts go to the tensor-parallel ranks."""
        return max(self.tp, self.ep)

    @property
    def stage_size(self) -> int:
        return self.width * self.cp

    @property
    def replica_size(self) -> int:
        return self.stage_size * self.pp

    @property
    def num_ranks(self) -> int:
        return self.replica_size * self.dp

    def __str__(self) -> str:
        return ", ".join(f"{axis}={size}" for axis, size in vars(self).items() if size > 1)


def share(total: int, index: int, count: int) -> range:
    """One of `count` runs that cover `range(total)`, and whose lengths differ by at most 1."""
    return range(total * index // count, total * (index + 1) // count)
