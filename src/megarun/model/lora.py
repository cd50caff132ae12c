"""LoRA adapters, many in one batch: each matmul gains an addend, by each row's own adapter."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from megarun.errors import CheckpointError, summarize
from megarun.model.weights import Linear, LoraFactors, Matrix, Part, Tensors
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue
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

    def narrow(self, dim: int, run: range) -> "LowRank":
        if dim == 0:
            return self._replace(up=self.up[run.start : run.stop])
        return self._replace(down=self.down[:, run.start : run.stop])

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


class Adapters:
    """Those that a rank has loaded. Each of them, and `tensors`, is that rank's share."""

    def __init__(self, ops: Ops, linears: Sequence[Linear], tensors: Tensors) -> None:
        self.ops, self._linears = ops, linears
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self._by_number: dict[int, Adapter] = {}
        # Recorded steps point into these, so an outgrown one is kept.
        self._ones = [torch.ones(1, 1, device=ops.device)]

    def __len__(self) -> int:
        return len(self._by_number)

    def change(self, added: Mapping[int, Adapter], dropped: Collection[int] = ()) -> None:
        """All or none. Steps that were recorded before must not be replayed."""
        kept = {n: each for n, each in {**self._by_number, **added}.items() if n not in dropped}
        adapted = {name for adapter in kept.values() for name in adapter}
        in_matmuls = {name for it in self._linears if not it.is_table for name in it.sources}
        if others := sorted((adapted & self._shapes.keys()) - in_matmuls):
            raise CheckpointError(
                f"an adapter changes weights that no matmul takes ({summarize(others)}), so it "
                "cannot share a model; load it alone, with this model as its base"
            )
        factors = {}
        for linear in self._linears:
            if not adapted.isdisjoint(linear.sources):
                pairs = product(linear.groups, kept.values())
                factors[linear] = self._pack([_change(*pair, self._shapes) for pair in pairs])
        for linear in self._linears:
            linear.lora = factors.get(linear)
        self._by_number = kept

    def slots(self, numbers: NDArray[np.int32]) -> NDArray[np.intp]:
        """Each one's place among those that are loaded, from 1. Numbers only rise, and 0 stays."""
        return np.searchsorted(list(self._by_number), numbers, side="right")

    def ones(self, num_rows: int) -> Tensor:
        if num_rows > len(self._ones[-1]):
            self._ones.append(self._ones[-1].new_ones(2 * num_rows, 1))
        return self._ones[-1][:num_rows]

    def _pack(self, changes: Sequence[LowRank | None]) -> LoraFactors:
        some = [change for change in changes if change]
        rank, (num_rows, depth) = max(len(change.down) for change in some), some[0].shape
        nothing = LowRank(torch.zeros(num_rows, 0), torch.zeros(0, depth))
        whole = [change or nothing for change in changes]
        downs = [functional.pad(each.down, (0, 0, 0, rank - len(each.down))) for each in whole]
        ups = [functional.pad(each.up, (0, rank - len(each.down))) for each in whole]
        ops = self.ops
        return LoraFactors(
            ops.pack(list(map(in_memory, downs)), [], Epilogue(), ops.dtype),
            ops.pack(list(map(in_memory, ups)), [], Epilogue(in_float32=True), ops.dtype),
        )


class _Order(NamedTuple):
    """A matmul's rows, sorted by adapter as `sort_by_expert` gives them."""

    sources: Tensor
    bounds: Tensor
    places: Tensor


class LoraBatch:
    """The adapters of one step's tokens."""

    def __init__(self, adapters: Adapters, adapter_ids: Tensor) -> None:
        """`adapter_ids` is int32 [tokens]: 0 is no adapter, and 1 the first."""
        self._adapters, self._adapter_ids = adapters, adapter_ids
        # By whether the rows are grouped: the latest bounds, and their rows' order.
        self._orders: dict[bool, tuple[Tensor | None, _Order]] = {}

    def addend(
        self, x: Tensor, factors: LoraFactors, bounds: Tensor | None, tokens: Tensor | None
    ) -> Tensor:
        ops, order = self._adapters.ops, self._order(len(x), bounds, tokens)
        narrow = ops.linear(ops.take_rows(x, order.sources), factors.down, order.bounds)
        wide = ops.linear(narrow, factors.up, order.bounds)
        return ops.combine(wide, order.places, self._adapters.ones(len(x)))

    def _order(self, num_rows: int, bounds: Tensor | None, tokens: Tensor | None) -> _Order:
        known = self._orders.get(bounds is not None)
        if known and known[0] is bounds:
            return known[1]
        ops, keys, count = self._adapters.ops, self._adapter_ids, len(self._adapters)
        if bounds is not None:
            parts = (keys, bounds) if tokens is None else (keys, bounds, tokens)
            keys = ops.collective(partial(_grouped_keys, count, num_rows), *parts)
            count *= len(bounds) - 1
        order = _Order(*ops.sort_by_expert(keys.view(num_rows, 1), range(1, count + 1)))
        self._orders[bounds is not None] = bounds, order
        return order


def _grouped_keys(
    num_adapters: int,
    num_rows: int,
    adapter_ids: Tensor,
    bounds: Tensor,
    tokens: Tensor | None = None,  # each row's; if absent, every group has every token
) -> Tensor:
    """Each row's group of `LoraFactors`, from 1; 0 if it has none."""
    rows = torch.arange(num_rows, dtype=torch.int32, device=bounds.device)
    groups = torch.searchsorted(bounds, rows, right=True, out_int32=True) - 1
    own = adapter_ids[rows % len(adapter_ids) if tokens is None else tokens]
    is_used = (own > 0) & (groups >= 0) & (groups < len(bounds) - 1)
    return (groups * num_adapters + own) * is_used


def _num_outputs(part: Part, shape: Shape) -> int:
    if part.is_transposed:
        return shape[1]
    return shape[0] if part.rows is None else len(part.rows)


def _change(matrix: Matrix, adapter: Adapter, shapes: Mapping[str, Shape]) -> LowRank | None:
    """What an adapter does to one packed matrix."""
    sizes = [_num_outputs(part, shapes[f"{part.module}.weight"]) for part in matrix.parts]
    pieces = []
    for part, rows in zip(matrix.parts, matrix.rows_of_parts(sizes), strict=True):
        if change := adapter.get(f"{part.module}.weight"):
            change = change if part.rows is None else change.narrow(0, part.rows)
            pieces.append((rows, change.transposed() if part.is_transposed else change))
    return join_rows(pieces, sum(sizes)) if pieces else None
