"""Many LoRA adapters in one batch: each matmul gains an addend, made by each row's own adapter."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from megarun.model.refilling import Refillable
from megarun.ops.interface import Ops
from megarun.ops.types import Epilogue, PackedLinear
from megarun.tensors import Box, Derived, LazyTensor, Shape, in_memory

# Low-rank changes to matrices, which can follow a matrix through any rearrangement.
# To learn what some code does to a matrix's rows and columns, it is given matrices that hold their
# own row and column numbers. So no layer or format has to say it a second time for adapters.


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


class _Factors(NamedTuple):
    """With a group for each of the matmul's own groups and each adapter."""

    down: PackedLinear
    up: PackedLinear


class _Order(NamedTuple):
    """A matmul's rows, sorted by adapter as `sort_by_expert` gives them."""

    sources: Tensor
    bounds: Tensor
    places: Tensor


class AdaptedOps:
    """Stands in for an `Ops`, so that no sublayer has to know of adapters."""

    def __init__(self, ops: Ops, adapters: Sequence[Adapter]) -> None:
        self._ops, self._count = ops, len(adapters)
        self._factors: dict[int, _Factors] = {}  # by the identity of the matmul's matrices
        self._adapter_ids: Tensor | None = None
        self._row_tokens: Tensor | None = None  # of the latest grouped rows, if they are experts'
        self._orders: dict[bool, _Order] = {}  # by whether the rows are grouped
        # Recordings point into these, so an outgrown one is kept.
        self._ones = [torch.ones(1, 1, device=ops.device)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    # In two parts each, so that they pass through this class.
    linear_of_rows, route_and_sort = Ops.linear_of_rows, Ops.route_and_sort

    def read(self, adapters: Sequence[Adapter], model: Refillable[Any]) -> None:
        shapes = {name: shape for name, shape in model.shapes.items() if len(shape) == 2}
        names = list(shapes)
        probes = (
            {name: filled(shapes[name], index) for index, name in enumerate(names)},
            *({name: numbered(shape, dim) for name, shape in shapes.items()} for dim in (0, 1)),
        )
        adapted = {name for adapter in adapters for name in adapter}
        for product, *packings in zip(model.products, *map(model.packings, probes), strict=True):
            if adapted.isdisjoint(product.sources):
                continue
            changes: list[LowRank | None] = []
            for group in zip(*(packing.groups for packing in packings), strict=True):
                changes += _changes(adapters, names, *(affine.weight for affine in group))
            self._factors[id(product.matrices)] = self._pack(changes)

    @contextmanager
    def applied(self, adapter_ids: Tensor) -> Iterator[None]:
        """int32 [tokens]: 0 is no adapter, and 1 the first."""
        self._adapter_ids = adapter_ids
        try:
            yield
        finally:
            self._adapter_ids, self._row_tokens, self._orders = None, None, {}

    def sort_by_expert(self, chosen: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor]:
        result = self._ops.sort_by_expert(chosen, own)
        self._row_tokens = result[0]
        self._orders.pop(True, None)
        return result

    def even_bounds(self, num_groups: int, size: int) -> Tensor:
        self._row_tokens = None
        self._orders.pop(True, None)
        return self._ops.even_bounds(num_groups, size)

    def linear(
        self,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        ops, factors = self._ops, self._factors.get(id(matrices))
        if factors and self._adapter_ids is not None:
            order = self._order(self._adapter_ids, len(x), bounds)
            narrow = ops.linear(ops.take_rows(x, order.sources), factors.down, order.bounds)
            wide = ops.linear(narrow, factors.up, order.bounds)
            own = ops.combine(wide, order.places, self._unit_weights(len(x)))
            if addend is not None:
                ops.add(own, addend)
            addend = own
        return ops.linear(x, matrices, bounds, addend)

    def _order(self, adapter_ids: Tensor, num_rows: int, bounds: Tensor | None) -> _Order:
        is_grouped = bounds is not None
        if is_grouped not in self._orders:
            keys, count = adapter_ids, self._count
            if bounds is not None:
                tokens = [] if self._row_tokens is None else [self._row_tokens]
                keys = self._ops.collective(
                    partial(_grouped_keys, count, num_rows), keys, bounds, *tokens
                )
                count *= len(bounds) - 1
            sorted_rows = self._ops.sort_by_expert(keys.view(num_rows, 1), range(1, count + 1))
            self._orders[is_grouped] = _Order(*sorted_rows)
        return self._orders[is_grouped]

    def _unit_weights(self, num_rows: int) -> Tensor:
        if num_rows > len(self._ones[-1]):
            self._ones.append(self._ones[-1].new_ones(2 * num_rows, 1))
        return self._ones[-1][:num_rows]

    def _pack(self, changes: Sequence[LowRank | None]) -> _Factors:
        some = [change for change in changes if change]
        rank, (num_rows, depth) = max(len(change.down) for change in some), some[0].shape
        nothing = LowRank(torch.zeros(num_rows, 0), torch.zeros(0, depth))
        whole = [change or nothing for change in changes]
        downs = [functional.pad(each.down, (0, 0, 0, rank - len(each.down))) for each in whole]
        ups = [functional.pad(each.up, (0, rank - len(each.down))) for each in whole]
        return _Factors(
            self._pack_one(downs, Epilogue()), self._pack_one(ups, Epilogue(in_float32=True))
        )

    def _pack_one(self, groups: Sequence[Tensor], epilogue: Epilogue) -> PackedLinear:
        return self._ops.pack([in_memory(group) for group in groups], [], epilogue, self._ops.dtype)


def _grouped_keys(
    num_adapters: int,
    num_rows: int,
    adapter_ids: Tensor,
    bounds: Tensor,
    tokens: Tensor | None = None,  # each row's; if absent, every group has every token
) -> Tensor:
    """Each row's group of `_Factors`, from 1; 0 if it has none."""
    rows = torch.arange(num_rows, dtype=torch.int32, device=bounds.device)
    groups = torch.searchsorted(bounds, rows, right=True, out_int32=True) - 1
    own = adapter_ids[rows % len(adapter_ids) if tokens is None else tokens]
    is_used = (own > 0) & (groups >= 0) & (groups < len(bounds) - 1)
    return (groups * num_adapters + own) * is_used


def _changes(
    adapters: Sequence[Adapter],
    names: Sequence[str],
    sources: LazyTensor,  # for each element, its place in `names`
    rows: LazyTensor,
    columns: LazyTensor,
) -> Iterator[LowRank | None]:
    """What each adapter does to one packed matrix."""
    row_sources, pieces = first_column(sources), {}
    for source in sorted(set(row_sources.tolist())):
        own = (row_sources == source).nonzero()[:, 0]
        pieces[names[source]] = own, Rearrangement.of(rows.take_rows(own), columns.take_rows(own))
    for adapter in adapters:
        parts = [(own, how.apply(adapter[n])) for n, (own, how) in pieces.items() if n in adapter]
        yield join_rows(parts, len(row_sources)) if parts else None
