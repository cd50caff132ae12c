"""Runs the reference beside a rank's tuned kernels, on the inputs that real steps give them."""

from collections.abc import Callable, Iterator
from copy import copy as copy_of
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megarun.errors import EngineError, summarize
from megarun.ops.interface import Ops
from megarun.ops.reference import ReferenceOps
from megarun.ops.types import (
    AttentionMetadata,
    AttentionSpec,
    Filters,
    LayerCache,
    Ngrams,
    Norm,
    PackedLinear,
    Pooling,
    Routing,
    Runs,
)

DIFFERS = "differs from the reference"

# Operations that treat each row alike, with the places of the arguments that have those rows.
_BY_ROW = {
    "embed": (0,),
    "norm": (0, 2),
    "norm_heads": (0,),
    "gate": (0, 1),
    "scale": (0,),
    "glu": (0,),
    "xielu": (0,),
    "rotate": (0, 1),
    "stream_weights": (0, 1),
    "read_streams": (0, 1),
    "write_streams": (0, 1, 2),
    "match_streams": (0, 1),
    "weigh_experts": (0, 1),
    "combine": (1, 2),
    "log_sum_exp": (0,),
    "filter_logits": (0, 1),
    "add_noise": (0, 1),
    "argmax": (0,),
}
# The reference is slow, and widens what it reads.
_MOST_ROWS, _MOST_TILES, _MOST_TOKENS, _MOST_VALUES = 64, 6, 512, 1 << 24
# Of a row's RMS. One rounding to bf16 is at most 0.4% of it, and attention makes two.
_TOLERANCE, _ATTENTION_TOLERANCE = 0.01, 0.02
_FP8_TOLERANCE = 0.05  # Hopper's units keep about 14 bits of a sum
_LONG_CONTEXT = 64  # so that a short request is split over SMs as a crowd's longest is


class SelfCheckError(EngineError):
    """The kernels gave a wrong answer."""


class CheckedOps:
    """Stands in for `tuned`, and checks each kernel's first call at each shape, rows included.

    The reference works on copies, so it cannot make up for a store that a kernel leaves out.
    """

    records_steps = False  # comparing makes the host wait, which a recording may not

    def __init__(self, ops: Ops) -> None:
        self.tuned: Any = ops
        self.failures, self._seen = list[str](), set[str]()
        self._reference = ReferenceOps(ops.device, ops.dtype)
        self._reference.block_size = ops.block_size
        self._checks: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_BY_ROW, self._by_row),
            **dict.fromkeys(("penalize", "mask_logits", "add_in_order"), self._whole),
            **dict.fromkeys(("convolve", "scan"), self._recurrent),
            **dict.fromkeys(("route", "route_and_sort"), self._route),
            "sort_by_expert": self._sort,
            "linear": self._linear,
            "linear_of_rows": self._linear_of_rows,
            "attend": lambda name, qkv, *others: self._attend(name, qkv, None, *others),
            "norm_and_attend": self._attend,
            "hash_ngrams": self._hash_ngrams,
            "store_rows": self._store_rows,
            "pool": self._pool,
            "select_keys": self._select_keys,
            "attend_selected": self._attend_selected,
        }

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in self._checks else getattr(self.tuned, name)

    def raise_failures(self) -> None:
        if names := dict.fromkeys(self.failures):
            raise SelfCheckError(f"{summarize(names)} {DIFFERS}")

    def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        if self._is_new(name, args, tuple(keywords.items())):
            return self._checks[name](name, *args, **keywords)
        return getattr(self.tuned, name)(*args, **keywords)

    def _is_new(self, *call: object) -> bool:
        key = repr(_outline(call))
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _expect(self, name: str, is_right: Tensor | bool) -> None:
        if not torch.as_tensor(is_right).all():
            self.failures.append(name)

    def _whole(self, name: str, first: Tensor, *args: Any) -> Any:
        copy = first.clone()
        expected = getattr(self._reference, name)(copy, *args)
        actual = getattr(self.tuned, name)(first, *args)
        found, wanted = (first, copy) if actual is None else (actual, expected)
        # Value by value, since a penalty changes only a few of a row's.
        self._expect(name, torch.isclose(found, wanted, _TOLERANCE, 1e-4, equal_nan=True))
        return actual

    def _by_row(self, name: str, *args: Any, **keywords: Any) -> Any:
        places = _BY_ROW[name]
        rows = _spread(len(args[places[0]]), _MOST_ROWS, args[0].device)
        if name in ("glu", "scale", "xielu"):  # rows for another rank's experts hold anything
            rows = rows[args[0][rows].abs().amax(dim=1) < 1e6]
        copies = [_take(arg, rows) if at in places else arg for at, arg in enumerate(args)]
        if name == "embed" and type(args[1]) is PackedLinear:  # which is PyTorch's own
            return self.tuned.embed(*args, **keywords)
        if name == "embed":
            expected = self._embedded(*copies, **keywords)
        else:
            named = {key: _take(value, rows) for key, value in keywords.items()}
            expected = getattr(self._reference, name)(*copies, **named)
        actual = getattr(self.tuned, name)(*args, **keywords)
        if name == "log_sum_exp":
            self._expect(name, _is_near(actual[rows], expected))
        elif actual is not None:
            self._expect(name, _agree(actual[rows], expected))
        if actual is None or name == "norm":  # it works in place
            # Rounding can move a filter's edge by a token.
            self._expect(name, _agree(args[0][rows], copies[0], int(name == "filter_logits")))
        return actual

    def _embedded(
        self, ids: Tensor, table: Any, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        rows = ids - (first_id or 0)
        nearest = rows.clamp(0, table.num_rows - 1)
        values: Tensor = table.widened(0, nearest).where((rows == nearest)[:, None], 0)
        return values * scale

    def _linear_of_rows(
        self, name: str, x: Tensor, rows: Tensor, matrices: PackedLinear, bounds: Tensor
    ) -> Tensor:
        own = slice(int(bounds[0]), int(bounds[-1]))
        sources = torch.zeros_like(rows)
        sources[own] = rows[own]
        for count, even in self._other_tiles(name, x, len(rows), matrices, bounds, None):
            actual = self.tuned.linear_of_rows(x, sources[:count], matrices, even)
            self._compare_matmul(actual, x, sources, matrices, even, None)
        y: Tensor = self.tuned.linear_of_rows(x, rows, matrices, bounds)
        self._compare_matmul(y, x, rows, matrices, bounds, None)
        return y

    def _linear(
        self,
        name: str,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        for count, even in self._other_tiles(name, x, len(x), matrices, bounds, addend):
            # Made up, because rows outside the real bounds hold anything.
            inputs = _waves(x[:count])
            terms = None if addend is None else _waves(addend[:count])
            actual = self.tuned.linear(inputs, matrices, even, terms)
            self._compare_matmul(actual, inputs, None, matrices, even, terms)
        y: Tensor = self.tuned.linear(x, matrices, bounds, addend)
        self._compare_matmul(y, x, None, matrices, bounds, addend)
        return y

    def _other_tiles(
        self,
        name: str,
        x: Tensor,
        num_rows: int,
        matrices: PackedLinear,
        bounds: Tensor | None,
        addend: Tensor | None,
    ) -> Iterator[tuple[int, Tensor | None]]:
        """Row counts, with bounds, for each tile that a smaller step could take and none has."""
        if not hasattr(self.tuned, "rows_for_each_tile"):  # PyTorch's own kernels
            return
        for tile, count in self.tuned.rows_for_each_tile(matrices, num_rows, x.itemsize).items():
            if not self._is_new(name, tile, matrices, bounds is None, addend is None):
                continue
            if bounds is None:
                yield count, None
            else:
                edges = torch.arange(len(bounds), dtype=bounds.dtype, device=bounds.device)
                yield count, edges * count // (len(bounds) - 1)

    def _compare_matmul(
        self,
        actual: Tensor,
        x: Tensor,
        sources: Tensor | None,
        matrices: PackedLinear,
        bounds: Tensor | None,
        addend: Tensor | None,
    ) -> None:
        edges = [0, len(actual)] if bounds is None else bounds.tolist()
        expected = torch.empty_like(actual)
        slab = max(2, _MOST_VALUES // max(x.shape[1], len(actual) // len(edges)) // 2 * 2)
        per_output = matrices.num_rows // matrices.num_outputs
        for group in range(len(edges) - 1):
            rows = slice(edges[group], edges[group + 1])
            if rows.start == rows.stop:
                continue
            inputs = x[rows] if sources is None else x[sources[rows]]
            for start in range(0, matrices.num_rows, slab):
                columns = slice(start, min(start + slab, matrices.num_rows))
                part = _part_of(matrices, group, columns, x.dtype)
                terms = None if addend is None else addend[rows, columns]
                outputs = slice(columns.start // per_output, columns.stop // per_output)
                expected[rows, outputs] = self._reference.linear(inputs, part, None, terms)
        own = slice(edges[0], edges[-1])
        tolerance = _FP8_TOLERANCE if matrices.scaling else _TOLERANCE
        self._expect("linear", _agree(actual[own], expected[own], tolerance=tolerance))

    def _attend(
        self,
        name: str,
        qkv: Tensor,
        norm: Norm | None,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        blocks, few = _few_tiles(metadata, spec, self.tuned.block_size)
        keys = _blocks_of(cache.keys, blocks)
        copy = LayerCache(keys, keys if spec.latent else _blocks_of(cache.values, blocks))
        rotated = qkv.clone()
        if norm:
            self._reference.norm_heads(rotated, norm)
        self._reference.attend(rotated, rotations, copy, few._replace(tiles=few.tiles[:0]), spec)

        how = rotations, cache, metadata, spec, slopes
        helping = copy_of(self.tuned)
        helping.long_context = _LONG_CONTEXT
        out, sums = getattr(helping, name)(qkv, *([norm] if norm else []), *how)
        self._expect(name, _agree(qkv, rotated))
        # From the kernel's own queries and keys, since a sharp softmax magnifies their rounding.
        expected, expected_sums = self._reference.attend(qkv, None, copy, few, spec, slopes)
        slots = few.slots[few.slots >= 0]
        places = slots // self.tuned.block_size, slice(None), slots % self.tuned.block_size
        for stored, wanted in zip(cache, copy, strict=True):
            written = _blocks_of(stored, blocks).float()[places]
            self._expect(name, _agree(written.flatten(1), wanted.float()[places].flatten(1)))
        for first, count, *_ in few.tiles.tolist():
            rows = slice(first, first + count)
            self._expect(name, _agree(out[rows], expected[rows], tolerance=_ATTENTION_TOLERANCE))
            self._expect(name, _is_near(sums[rows], expected_sums[rows]))
        return out, sums

    def _store_rows(
        self, name: str, x: Tensor, rows: Tensor, slots: Tensor, ratio: int = 1
    ) -> None:
        self.tuned.store_rows(x, rows, slots, ratio)
        kept = ((slots >= 0) & (slots % ratio == ratio - 1)).nonzero()[:, 0]
        if len(kept):
            kept = kept[_spread(len(kept), _MOST_ROWS, x.device)]
            fresh = rows.new_empty(1, len(kept), rows.shape[2])
            self._reference.store_rows(x[kept], fresh, torch.arange(len(kept)).to(slots))
            written = _blocks_of(rows.flatten(0, 1), slots[kept] // ratio)
            self._expect(name, _agree(written.float(), fresh[0].float()))

    def _pool(self, name: str, rows: Tensor, metadata: AttentionMetadata, how: Pooling) -> Tensor:
        out: Tensor = self.tuned.pool(rows, metadata, how)
        tokens, few = _few_tokens(metadata, how.ratio)
        self._expect(name, _agree(out[tokens], self._reference.pool(rows, few, how)))
        return out

    def _select_keys(
        self,
        name: str,
        queries: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        selected: Tensor = self.tuned.select_keys(queries, weights, rows, metadata, spec)
        tokens, few = _few_tokens(metadata)
        best = self._reference.select_keys(queries[tokens], _take(weights, tokens), rows, few, spec)
        for own, wanted in zip(selected[tokens].tolist(), best.tolist(), strict=True):
            # Where some keys are left out, rounding can swap those at the edge.
            num_excused = 0 if -1 in wanted else 1 + len(wanted) // 100
            self._expect(name, len({*own} ^ {*wanted}) <= 2 * num_excused)
        return selected

    def _attend_selected(
        self,
        name: str,
        queries: Tensor,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        selected: Tensor | None = None,
        earlier: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        out, sums = self.tuned.attend_selected(queries, rows, metadata, spec, selected, earlier)
        tokens, few = _few_tokens(metadata)
        before = earlier and (earlier[0][tokens], earlier[1][tokens])
        expected, expected_sums = self._reference.attend_selected(
            queries[tokens], rows, few, spec, _take(selected, tokens), before
        )
        self._expect(name, _agree(out[tokens], expected, tolerance=_ATTENTION_TOLERANCE))
        self._expect(name, _is_near(sums[tokens], expected_sums))
        return out, sums

    def _hash_ngrams(
        self, name: str, token_ids: Tensor, ngrams: Ngrams, recent: Tensor, runs: Runs
    ) -> Tensor:
        copy, targets = recent.clone(), runs.table[runs.table[:, 1] > 0, 3]
        expected = self._reference.hash_ngrams(token_ids, ngrams, copy, runs)
        actual: Tensor = self.tuned.hash_ngrams(token_ids, ngrams, recent, runs)
        self._expect(name, actual == expected)
        self._expect(name, (recent == copy)[targets[targets >= 0]])
        return actual

    def _recurrent(self, name: str, *args: Any) -> Tensor:
        *inputs, states, runs = args
        table, expected = runs.table[runs.table[:, 1] > 0], []
        num_with_rows = 3 if name == "scan" else 1
        for first, count, source, target in table[
            _spread(len(table), _MOST_TILES, table.device)
        ].tolist():
            length = min(count, _MOST_TOKENS)
            rows, state = slice(first, first + length), states[max(source, 0)][None].clone()
            own = [_take(each, rows) for each in inputs[:num_with_rows]] + inputs[num_with_rows:]
            alone = Runs(torch.tensor([[0, length, min(source, 0), 0]]).to(table))
            out = getattr(self._reference, name)(*own, state, alone)
            expected.append((rows, out, state, target if length == count else -1))
        actual: Tensor = getattr(self.tuned, name)(*args)
        for rows, out, state, target in expected:
            self._expect(name, _agree(actual[rows], out))
            if target >= 0:
                self._expect(name, _agree(states[target].view(1, -1), state.view(1, -1)))
        return actual

    def _route(
        self, name: str, logits: Tensor, bias: Tensor | None, routing: Routing, *own: range
    ) -> Any:
        expected, expected_weights = self._reference.route(logits, bias, routing)
        # A choice that a nudge would change is a matter of rounding.
        nudge = 1e-3 * _waves(logits[:1])
        is_close_call = torch.zeros_like(expected, dtype=torch.bool)
        for nudged in logits + nudge, logits - nudge:
            is_close_call |= self._reference.route(nudged, bias, routing)[0] != expected
        chosen, weights, *order = result = getattr(self.tuned, name)(logits, bias, routing, *own)
        is_right = _agree(chosen, expected) & _agree(weights, expected_weights)
        self._expect("route", is_right | is_close_call.any(dim=1))
        if own:
            self._compare_order(order, chosen, *own)
        return result

    def _sort(self, name: str, chosen: Tensor, own: range) -> Any:
        order = self.tuned.sort_by_expert(chosen, own)
        self._compare_order(order, chosen, own)
        return order

    def _compare_order(self, order: Any, chosen: Tensor, own: range) -> None:
        def from_own_first(tokens: Tensor, bounds: Tensor, rows: Tensor) -> list[Any]:
            first, end = int(bounds[0]), int(bounds[-1])
            parts = tokens[first:end], bounds - first, (rows - first).where(rows >= 0, -1)
            return [part.tolist() for part in parts]

        expected = self._reference.sort_by_expert(chosen, own)
        self._expect("sort_by_expert", from_own_first(*order) == from_own_first(*expected))


def _agree(
    actual: Tensor, expected: Tensor, num_excused: int = 0, tolerance: float = _TOLERANCE
) -> Tensor:
    """For each row. Up to `num_excused` of its values may be finite on one side only."""
    if actual.dim() == 1:
        actual, expected = actual[:, None], expected[:, None]
    if not expected.is_floating_point():
        return (actual == expected).all(dim=1)
    verdicts = []
    num_rows = max(1, _MOST_VALUES // expected.shape[1])
    for a, b in zip(torch.split(actual, num_rows), torch.split(expected, num_rows), strict=True):
        is_finite = a.isfinite() & b.isfinite()
        is_odd = ~(is_finite | (a == b) | (a.isnan() & b.isnan()))
        errors = (a.float() - b).where(is_finite, 0).norm(dim=1)
        sizes = b.float().where(is_finite, 0).norm(dim=1)
        # A row that cancels to almost nothing still has the rounding of its terms.
        allowed = tolerance * (sizes + 0.01 * sizes.mean()) + 1e-6
        verdicts.append((errors <= allowed) & (is_odd.sum(dim=1) <= num_excused))
    return torch.cat(verdicts)


def _is_near(actual: Tensor, expected: Tensor) -> Tensor:
    """Of logarithms, whose size says nothing about their error."""
    return torch.isclose(actual, expected, rtol=1e-5, atol=_ATTENTION_TOLERANCE, equal_nan=True)


def _outline(value: Any) -> Any:
    """All of an argument that could choose another kernel."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, PackedLinear | Norm):
        value = tuple(vars(value).values())
    return list(map(_outline, value)) if isinstance(value, tuple) else value


def _spread(count: int, most: int, device: torch.device) -> Tensor:
    """Indices from the first to the last."""
    number = min(count, most)
    return torch.arange(number, device=device) * (count - 1) // max(1, number - 1)


def _take(value: Any, rows: Tensor | slice) -> Any:
    if isinstance(value, Filters):
        return Filters(*(each[rows] for each in value))
    return value[rows] if isinstance(value, Tensor) else value


def _waves(like: Tensor) -> Tensor:
    """Values with no pattern that a kernel cares about. A generator would be the user's."""
    rows, columns = (torch.arange(size, device=like.device) + 1.0 for size in like.shape)
    return (rows.sqrt()[:, None] * columns).sin_().to(like.dtype)


def _part_of(matrices: Any, group: int, rows: slice, dtype: torch.dtype) -> PackedLinear:
    """Some rows of one matrix, in a form that the reference reads."""
    at, scaling = (slice(group, group + 1), rows), matrices.scaling
    is_plain = type(matrices) is PackedLinear
    weight = matrices.weight[at] if is_plain else matrices.widened(group, rows)[None].to(dtype)
    if scaling:
        own = scaling.input_scales[at[0]]
        scaling = scaling._replace(factors=scaling.factors[at], input_scales=own)
    bias = None if matrices.bias is None else matrices.bias[at]
    return PackedLinear(weight, bias, weight.shape[1], matrices.epilogue, scaling=scaling)


def _renumbered(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Those that are named, and `blocks` as indices into them. Below 0 is none."""
    named = torch.tensor(sorted({0, *blocks.clamp(min=0).tolist()})).to(blocks)
    return named, torch.searchsorted(named, blocks, out_int32=True).where(blocks >= 0, -1)


def _blocks_of(stored: Tensor, blocks: Tensor) -> Tensor:
    return stored.view(torch.uint8)[blocks].view(stored.dtype)  # FP8 cannot be indexed everywhere


def _few_tokens(metadata: AttentionMetadata, ratio: int = 1) -> tuple[Tensor, AttentionMetadata]:
    """Some tokens that end a group, if any does, and their metadata as a step of their own."""
    every = [
        (first + offset, position + offset, table)
        for first, count, position, table in metadata.tiles.tolist()
        for offset in range(count)
    ]
    every = [each for each in every if each[1] % ratio == ratio - 1] or every
    picked = [every[at] for at in _spread(len(every), _MOST_TILES, torch.device("cpu")).tolist()]
    tiles = [(index, 1, position, table) for index, (_, position, table) in enumerate(picked)]
    tokens = torch.tensor([token for token, *_ in picked]).to(metadata.tiles)
    return tokens, metadata._replace(
        slots=metadata.slots[tokens], tiles=torch.tensor(tiles).to(tokens)
    )


def _few_tiles(
    metadata: AttentionMetadata, spec: AttentionSpec, block_size: int
) -> tuple[Tensor, AttentionMetadata]:
    """The blocks that some of the tiles touch, and their metadata for a copy of those."""
    tiles, every = metadata.tiles, metadata.tiles.tolist()
    most_keys = 4 * _MOST_VALUES // (spec.num_heads * spec.key_size)
    tiles = tiles[(tiles[:, 1] > 0) & (tiles[:, 2] <= most_keys)]
    tiles = tiles[_spread(len(tiles), _MOST_TILES, tiles.device)]
    slots, tables = torch.full_like(metadata.slots, -1), [metadata.slots[:0]]
    for index, (first, count, position, table) in enumerate(tiles.tolist()):
        # The tile's keys may come from earlier tiles of this step.
        own = slice(min(start for start, *_, of in every if of == table), first + count)
        slots[own] = metadata.slots[own]
        tiles[index, 3] = sum(map(len, tables))
        tables.append(metadata.blocks.flatten()[table:][: -(-(position + count) // block_size)])
    blocks, indices = _renumbered(torch.cat([slots // block_size, *tables]))
    slots = (indices[: len(slots)] * block_size + slots % block_size).where(slots >= 0, -1)
    return blocks, AttentionMetadata(metadata.positions, slots, tiles, indices[len(slots) :])
