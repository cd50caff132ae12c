"""Every operation in plain PyTorch. These define what the tuned kernels must compute."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops import formats
from megarun.ops.formats import BITS, rounded
from megarun.ops.interface import Ops, Work
from megarun.ops.types import (
    Activation,
    AttentionMetadata,
    AttentionSpec,
    Epilogue,
    Filters,
    Fp8,
    History,
    LayerCache,
    Ngrams,
    Norm,
    PackedLinear,
    Penalties,
    Pooling,
    Rotation,
    Routing,
    Runs,
    Scan,
    Sinkhorn,
)
from megarun.tensors import LazyTensor, Shape, common_dtype, in_memory

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.RELU: torch.relu,
    Activation.SQUARED_RELU: lambda x: torch.relu(x).square(),
    Activation.SIGMOID: torch.sigmoid,
}


class TorchOps(Ops):
    """The operations that sum nothing, so that PyTorch gives the same bits whatever the batch."""

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=-1).contiguous()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> None:
        x += y if gate is None else y * gate

    def pack(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        dtype: torch.dtype | None,
    ) -> PackedLinear:
        if bits := dtype and BITS.get(dtype):
            weights, dtype = [in_memory(rounded(each.read(), bits)) for each in weights], self.dtype
        shape = (len(weights), *weights[0].shape)
        packed = torch.empty(shape, dtype=dtype or common_dtype(weights), device=self.device)
        for matrix, weight in zip(packed, weights, strict=True):
            for start, rows in weight.slabs():
                matrix[start : start + len(rows)] = rows
        return PackedLinear(packed, self._stack_biases(biases), shape[1], epilogue)

    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> PackedLinear:
        codes, scaling = formats.quantize_weights(weights, how, self.device)
        bias = self._stack_biases(biases)
        return PackedLinear(codes, bias, codes.shape[1], epilogue, scaling=scaling)

    def embed(
        self, ids: Tensor, table: PackedLinear, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        if first_id is None:
            rows = table.weight[0, ids].float()
        else:
            nearest = ids.clamp(first_id, first_id + table.num_rows - 1)
            rows = table.weight[0, nearest - first_id].float().where((nearest == ids)[:, None], 0)
        return rows if scale == 1 else rows * scale

    def cache_shapes(self, spec: AttentionSpec) -> list[Shape]:
        sizes = [spec.key_size] if spec.latent else [spec.key_size, spec.value_size]
        return [(spec.num_kv_heads, self.block_size, size) for size in sizes]

    def rotations(
        self, positions: Tensor, frequencies: Tensor, scale: float, lag: int = 0
    ) -> Tensor:
        angles = (positions - lag if lag else positions)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def position_gains(
        self, positions: Tensor, strength: float, period: int, offset: int
    ) -> Tensor:
        return 1 + strength * ((positions[:, None] + offset) // period).float().log1p()

    def position_powers(self, positions: Tensor, power: float, period: int) -> Tensor:
        return (power * ((positions[:, None] + 1) / period).log1p()).exp()

    def sort_by_expert(self, chosen: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor]:
        ordered, order = chosen.flatten().sort(stable=True)
        edges = torch.arange(own.start, own.stop + 1, dtype=torch.int32, device=self.device)
        bounds = torch.searchsorted(ordered, edges, out_int32=True)
        rows = order.argsort().int().view_as(chosen)
        is_own = (own.start <= chosen) & (chosen < own.stop)
        return order.int() // chosen.shape[1], bounds, rows.where(is_own, -1)

    def argmax(self, logits: Tensor) -> Tensor:
        ids = logits.argmax(dim=1)
        return ids.int().where(logits.gather(1, ids[:, None])[:, 0].abs() < torch.inf, -1)


class ReferenceOps(TorchOps):
    """The last bits of PyTorch's own sums and activations change with the batch."""

    def record(self, work: Work) -> tuple[Tensor, Work]:
        return work(), work

    def linear(
        self,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        sums = x.new_zeros(len(x), matrices.num_rows, dtype=torch.float32)
        edges = [0, len(x)] if bounds is None else bounds.tolist()
        if scaling := matrices.scaling:
            basis = formats.input_basis(x, scaling, bounds)
            x = formats.dequantize(*formats.quantize(x, scaling.recipe, basis), scaling.recipe)
        for group, weight in enumerate(matrices.weight):
            if scaling:
                weight = formats.dequantize(weight, scaling.factors[group], scaling.recipe)
            rows = slice(edges[group], edges[group + 1])
            sums[rows] = self.multiply(x[rows], weight)
            if matrices.bias is not None:
                sums[rows] += matrices.bias[group]
        if addend is not None:
            sums += addend
        epilogue = matrices.epilogue
        activate = _ACTIVATIONS[epilogue.activation]
        y = activate(sums[:, 0::2]) * sums[:, 1::2] if epilogue.gated else activate(sums)
        return _softcap(y, epilogue.softcap).to(self.result_dtype(epilogue))

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        if add is not None:
            x += add
        return _normalize(x, norm).to(self.dtype)

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        heads = x[:, : norm.weight.numel()].unflatten(1, norm.weight.shape)  # type: ignore[no-untyped-call]
        heads.copy_(_normalize(heads, norm))

    def gate(
        self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None
    ) -> None:
        factors = _ACTIVATIONS[activation](gates.float() + (0 if bias is None else bias))
        x.copy_(x * factors.repeat_interleave(x.shape[1] // gates.shape[1], dim=1))

    def glu(self, x: Tensor, activation: Activation, limit: float, offset: float) -> Tensor:
        top = limit or torch.inf
        gates, ups = x[:, 0::2].clamp(max=top), x[:, 1::2].clamp(-top, top)
        return (_ACTIVATIONS[activation](gates) * (ups + offset)).to(self.dtype)

    def xielu(self, x: Tensor, constants: Tensor) -> None:
        (p, n), (beta, eps), wide = functional.softplus(constants[:2]), constants[2:], x.float()
        below = (beta + n) * (wide.clamp(max=eps).expm1() - wide)
        x.copy_(beta * wide + torch.where(wide > 0, p * wide * wide, below))

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, recent: Tensor, runs: Runs
    ) -> Tensor:
        width, channels = taps.shape
        sums = x.new_zeros(len(x), channels)
        for rows, before, leave in _walk(runs, recent):
            inputs = torch.cat([before, x[rows, :channels]])
            sums[rows] = (inputs.unfold(0, width, 1) * taps.T).sum(dim=-1)
            leave.copy_(inputs[1 - width :])
        return functional.silu(sums if bias is None else sums + bias)

    def scan(
        self,
        qkv: Tensor,
        steps: Tensor,
        rates: Tensor | None,
        scan: Scan,
        states: Tensor,
        runs: Runs,
    ) -> Tensor:
        (_, heads, _, key_size, _), size, num_tokens = states.shape, scan.value_size, len(steps)
        pairs = qkv[:, : -heads * size].reshape(num_tokens, 2, scan.num_groups, key_size, 1)
        queries, keys = pairs.repeat_interleave(heads // scan.num_groups, dim=2).unbind(1)
        values = qkv[:, -heads * size :].reshape(num_tokens, heads, 1, size)
        steps = functional.softplus(steps + scan.dt_bias).clamp(min=scan.min_dt)
        steps = steps.view(num_tokens, heads, -1, 1)
        decays, out = (-scan.a_log.exp()[:, None, None] * steps).exp(), torch.zeros_like(values)
        for rows, before, leave in _walk(runs, states):
            padded = before.transpose(1, 2).flatten(2).clone()
            state = padded[..., :size]
            for at in range(rows.start, rows.stop):
                state *= decays[at]
                if rates is None:
                    new = steps[at] * values[at]
                else:
                    known = (keys[at] * state).sum(dim=1, keepdim=True)
                    new = rates[at, :, None, None].sigmoid() * (values[at] - known)
                state += keys[at] * new
                out[at] = (queries[at] * state).sum(dim=1, keepdim=True)
            leave.copy_(padded.view(heads, key_size, states.shape[2], -1).transpose(1, 2))
        return (out if scan.skip is None else out + scan.skip[:, None, None] * values).flatten(1)

    def hash_ngrams(self, token_ids: Tensor, ngrams: Ngrams, recent: Tensor, runs: Runs) -> Tensor:
        reach = recent.shape[1]
        hashes = token_ids.new_zeros(len(token_ids), len(ngrams.moduli))
        for first, count, source, target in runs.table.tolist():
            before = recent[source].int().tolist() if source >= 0 else [ngrams.end_id] * reach
            for token in range(first, first + count):
                ids = [int(token_ids[token]), *before]
                terms = torch.tensor(ids).to(self.device) * ngrams.multipliers
                mixed = torch.stack(list(accumulate(terms, torch.bitwise_xor))[1:])
                by_head = mixed.repeat_interleave(len(ngrams.moduli) // reach)
                hashes[token] = by_head % ngrams.moduli + ngrams.offsets
                before = [ngrams.end_id] * reach if ids[0] == ngrams.end_id else ids[:-1]
            if count and target >= 0:
                recent[target] = torch.tensor(before).to(recent)
        return hashes

    def stream_weights(self, streams: Tensor, logits: Tensor, sinkhorn: Sinkhorn) -> Tensor:
        count, epsilon = sinkhorn.num_streams, sinkhorn.epsilon
        square = streams.square().mean(dim=1, keepdim=True)
        if sinkhorn.is_inside_root:
            logits = logits / (square + sinkhorn.norm_epsilon).sqrt()
        else:
            logits = logits / (square.sqrt() + sinkhorn.norm_epsilon)
        kinds = (torch.arange(logits.shape[1], device=self.device) // count).clamp(max=2)
        logits = logits * sinkhorn.scales[kinds] + sinkhorn.bias
        read = logits[:, :count].sigmoid() + epsilon
        if logits.shape[1] == count:
            return read
        carry = logits[:, 2 * count :].reshape(-1, count, count).softmax(dim=2) + epsilon
        for iteration in range(sinkhorn.num_iterations):
            if iteration:
                carry = carry / (carry.sum(dim=2, keepdim=True) + epsilon)
            carry = carry / (carry.sum(dim=1, keepdim=True) + epsilon)
        return torch.cat([read, 2 * logits[:, count : 2 * count].sigmoid(), carry.flatten(1)], 1)

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        return (streams.view(*weights.shape, -1) * weights[..., None]).sum(dim=1)

    def write_streams(self, streams: Tensor, update: Tensor, weights: Tensor) -> None:
        each = streams.view(len(streams), -1, update.shape[1])
        count = each.shape[1]
        if weights.shape[1] > count:
            each.copy_(weights[:, count:].reshape(-1, count, count).mT @ each)
        each += weights[:, :count, None] * update[:, None]

    def match_streams(self, streams: Tensor, keys: Tensor, num_streams: int) -> Tensor:
        products = (streams * keys).view(len(streams), num_streams, -1)
        scores: Tensor = products.sum(dim=2) / products.shape[2] ** 0.5
        return scores.abs().clamp(min=1e-6).sqrt() * scores.sign()

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return 16

    def attend(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        num_tokens, heads = len(qkv), spec.num_heads
        queries = self._rotate_and_store(qkv, rotations, cache, metadata, spec)
        output = qkv.new_zeros(num_tokens, heads, spec.value_size)
        log_sum_exp = qkv.new_zeros(num_tokens, heads, dtype=torch.float32)
        for first, count, position, table in metadata.tiles.tolist():
            rows = slice(first, first + count)
            output[rows], log_sum_exp[rows] = self._attend_tile(
                queries[rows],
                position,
                cache,
                metadata.blocks.flatten()[table:],
                spec,
                slopes,
            )
        return output.flatten(1), log_sum_exp

    def _rotate_and_store(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        """Gives the queries, fp32 [tokens, heads, key_size]."""
        num_tokens, heads, groups = len(qkv), spec.num_heads, spec.num_kv_heads
        rotating_size = (heads + groups) * spec.key_size
        rotated = qkv[:, :rotating_size].view(num_tokens, heads + groups, spec.key_size)
        if rotations is not None:
            self.rotate(qkv, rotations, Rotation(heads + groups, spec.key_size))

        stored = metadata.slots >= 0
        block, offset = metadata.slots // self.block_size, metadata.slots % self.block_size
        cache.keys[block[stored], :, offset[stored]] = _as_cached(
            rotated[stored, heads:], cache.keys
        )
        if not spec.latent:
            values = qkv[:, rotating_size:].view(num_tokens, groups, spec.value_size)
            cache.values[block[stored], :, offset[stored]] = _as_cached(values[stored], cache.keys)
        return rotated[:, :heads].float()

    def _attend_tile(
        self,
        queries: Tensor,
        position: int,
        cache: LayerCache,
        blocks: Tensor,
        spec: AttentionSpec,
        slopes: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        key_at = torch.arange(position + len(queries), device=self.device)
        key_at = key_at[blocks[key_at // self.block_size] >= 0]
        keys, values = (
            stored[blocks[key_at // self.block_size], :, key_at % self.block_size]
            .float()
            .repeat_interleave(spec.heads_per_group, dim=1)
            for stored in cache
        )
        values = values[..., -spec.value_size :]
        distance = position + torch.arange(len(queries), device=self.device)[:, None] - key_at
        hidden = (distance < 0) | (distance >= (spec.window or torch.inf))
        if spec.chunked:
            hidden |= key_at // spec.window != (key_at + distance) // spec.window
        scores = _softcap(torch.einsum("qhd,khd->qhk", queries, keys) * spec.scale, spec.softcap)
        if slopes is not None:
            scores -= slopes[:, None] * distance[:, None]
        scores.masked_fill_(hidden[:, None], -torch.inf)
        weights = scores.softmax(dim=-1).nan_to_num()
        return torch.einsum("qhk,khd->qhd", weights, values), scores.logsumexp(dim=-1)

    def rotate(self, x: Tensor, rotations: Tensor, rotation: Rotation) -> None:
        num_heads, size, at_end, is_inverse = rotation
        heads, count = x[:, : num_heads * size].view(len(x), num_heads, size), rotations.shape[1]
        cos, sin = rotations[:, None].chunk(2, dim=-1)
        sin = -sin if is_inverse else sin
        a, b = heads[..., :count].chunk(2, dim=-1)
        if at_end:
            a, b = heads[..., -count::2], heads[..., 1 - count :: 2]
        turned = a * cos - b * sin, b * cos + a * sin
        a.copy_(turned[0])
        b.copy_(turned[1])

    def store_rows(self, x: Tensor, rows: Tensor, slots: Tensor, ratio: int = 1) -> None:
        is_kept = (slots >= 0) & (slots % ratio == ratio - 1)
        values = _as_cached(x[is_kept, -rows.shape[2] :], rows)
        rows.flatten(0, 1)[slots[is_kept] // ratio] = values

    def pool(self, rows: Tensor, metadata: AttentionMetadata, pooling: Pooling) -> Tensor:
        size, ratio, bias = pooling
        out = rows.new_zeros(len(metadata.slots), size)
        for token, length, table in _walk_tiles(metadata):
            if length % ratio:
                continue
            at = torch.arange(length - pooling.num_groups * ratio, length, device=self.device)
            halves, members = (at - at[0])[at >= 0] // ratio, _gather(rows, table, at[at >= 0])
            if bias is None:
                out[token] = members.mean(dim=0)
                continue
            members[:, bias.shape[1] :] += bias[at[at >= 0] % ratio]
            parts = members.view(len(members), 2, -1, size)[range(len(members)), :, halves]
            out[token] = (parts[:, 0] * parts[:, 1].softmax(dim=0)).sum(dim=0)
        return out

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        size = self.selection_size(rows, metadata, spec)
        selected = metadata.slots.new_full((len(queries), size), -1)
        for token, length, table in _walk_tiles(metadata):
            keys = _gather(rows, table, torch.arange(length // spec.ratio, device=self.device))
            heads = queries[token, : spec.num_heads * spec.key_size].view(spec.num_heads, -1)
            products = (heads.float() @ keys.T).relu()
            scores = products.sum(dim=0) if weights is None else weights[token] @ products
            best = scores.argsort(descending=True, stable=True)[: spec.top_k]
            selected[token, : len(best)] = best.sort().values
        return selected

    def attend_selected(
        self,
        queries: Tensor,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        selected: Tensor | None = None,
        earlier: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        heads, groups, key_size = spec.num_heads, spec.num_kv_heads, spec.key_size
        out = queries.new_zeros(len(queries), heads, spec.value_size)
        log_sum_exp = queries.new_zeros(len(queries), heads, dtype=torch.float32)
        for token, length, table in _walk_tiles(metadata):
            at = torch.arange(length // spec.ratio, device=self.device)[-spec.window :]
            if selected is not None:
                runs = at // spec.run
                at = at[torch.isin(runs, selected[token]) | (runs == len(at) // spec.run)]
            seen = _gather(rows, table, at)
            keys = seen[:, : groups * key_size].reshape(-1, groups, key_size)
            values = seen[:, -groups * spec.value_size :].reshape(-1, groups, spec.value_size)
            own = queries[token, : heads * key_size].float().view(groups, -1, key_size)
            scores = torch.einsum("ghd,kgd->ghk", own, keys).flatten(0, 1) * spec.scale
            values = values.repeat_interleave(spec.heads_per_group, dim=1)
            if earlier:  # as one more key
                scores = torch.cat([scores, earlier[1][token, :, None]], dim=1)
                values = torch.cat([values, earlier[0][token].view(1, heads, -1)])
            out[token] = torch.einsum("hk,khd->hd", scores.softmax(dim=1), values)
            log_sum_exp[token] = scores.logsumexp(dim=1)
        return out.flatten(1), log_sum_exp

    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        scores = _expert_scores(logits, routing)
        merit = logits if routing.groups_by_logits else scores
        merit = merit if choice_bias is None else merit + choice_bias
        runs = merit.view(len(logits), routing.num_groups, -1)
        run_merit = runs.topk(routing.group_score_size).values.sum(dim=-1)
        closed = run_merit.argsort(descending=True, stable=True)[:, routing.top_groups :]
        runs = runs.scatter(1, closed[..., None].expand(-1, -1, runs.shape[2]), -torch.inf)
        experts = runs.flatten(1).argsort(descending=True, stable=True)[:, : routing.top_k]
        return experts.int().contiguous(), self.weigh_experts(logits, experts, routing)

    def weigh_experts(self, logits: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        weights = _expert_scores(logits, routing).gather(1, chosen.long())
        if routing.renormalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return weights * routing.scale

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        terms = outputs[rows.clamp(min=0)].float() * weights[..., None]
        return terms.where(rows[..., None] >= 0, 0).sum(dim=1).to(self.dtype)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=1)

    def penalize(self, logits: Tensor, history: History, penalties: Penalties) -> None:
        size, length = logits.shape[1], history.token_ids.shape[1]
        for integers, amounts in zip(penalties.integers.tolist(), penalties.amounts, strict=True):
            row, table, start, first_new, end, first_bias, end_bias, after, banned = integers
            at = torch.arange(end, device=self.device)
            ids = history.token_ids[history.tables[table, at // length], at % length]
            if_positive, if_negative, presence, frequency = amounts
            counts = ids[first_new:].bincount(minlength=size)
            shifts = (-presence - counts * frequency).where(counts > 0, 0)
            biased = slice(first_bias, end_bias)
            shifts[penalties.bias_ids[biased]] += penalties.biases[biased]
            if ids[-1] == after:
                shifts[banned] = -torch.inf
            divisors = torch.where(logits[row] > 0, if_positive.float(), if_negative.float())
            logits[row] /= divisors.where(ids[start:].bincount(minlength=size) > 0, 1)
            logits[row] += shifts.float()

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        ids = torch.arange(logits.shape[1], device=self.device)
        logits[rows] += torch.where(bits[:, ids // 8] >> ids % 8 & 1 == 1, 0, -torch.inf)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        settings = zip(logits, *(values.tolist() for values in filters), strict=True)
        for row, temperature, top_k, top_p, min_p in settings:
            if temperature == 0:
                continue
            row /= temperature
            if 0 < top_k < len(row):
                row[row < row.topk(top_k).values[-1]] = -torch.inf
            if top_p < 1:
                ranked, order = row.sort(descending=True, stable=True)
                mass = ranked.double().softmax(dim=0)
                row[order[mass.cumsum(dim=0) - mass > top_p]] = -torch.inf
            row[(row - row.max()).exp() < min_p] = -torch.inf

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        low, high = (keys.long() & 0xFFFFFFFF).T[..., None]
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        bits = _scramble((_scramble(token_ids ^ low) + high) & 0xFFFFFFFF)
        # Small values of `uniform` win the sample, and there fp32 is at its most precise.
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        noise = -(-(-uniform).log1p()).log()
        logits += noise.where((low | high) != 0, 0)


def _walk(runs: Runs, blocks: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each run's tokens, the block that it starts from, and the one that it leaves."""
    for first, count, *ends in runs.table.tolist():
        if count:
            source, target = (blocks[at] if at >= 0 else torch.zeros_like(blocks[0]) for at in ends)
            yield slice(first, first + count), source, target


def _walk_tiles(metadata: AttentionMetadata) -> Iterator[tuple[int, int, Tensor]]:
    """Each token, its sequence's length up to it, and that sequence's blocks."""
    for first, count, position, table in metadata.tiles.tolist():
        for offset in range(count):
            yield first + offset, position + offset + 1, metadata.blocks.flatten()[table:]


def _gather(rows: Tensor, table: Tensor, indices: Tensor) -> Tensor:
    places = table[indices // rows.shape[1]], indices % rows.shape[1]
    return rows.view(torch.uint8)[places].view(rows.dtype).float()  # FP8 cannot be indexed


def _expert_scores(logits: Tensor, routing: Routing) -> Tensor:
    if routing.sqrt_softplus:
        return functional.softplus(logits).sqrt()
    return logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)


def _as_cached(values: Tensor, cache: Tensor) -> Tensor:
    largest = torch.finfo(cache.dtype).max
    return values.float().clamp(-largest, largest).to(cache.dtype)


def _softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    x = x.float()
    if norm.centered:
        x = x - x.mean(dim=-1, keepdim=True)
    y = x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.epsilon) * norm.weight
    return y if norm.bias is None else y + norm.bias


def _scramble(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


class PlainOps(ReferenceOps):
    """The reference, without its widening of every weight. Last bits depend on the batch."""

    records_steps = False

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight.to(x.dtype)).float()

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return 128
