"""Every operation in plain PyTorch. These define what the tuned kernels must compute.

PyTorch's own sums and activations change their last bits with the batch, so this class alone does
not give the same answer whatever the batch. Its subclasses do.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops import fp8
from megarun.ops.types import (
    Activation,
    AttentionSpec,
    Epilogue,
    Filters,
    Fp8,
    LayerCache,
    Matrices,
    Norm,
    Paging,
    Routing,
)
from megarun.tensors import LazyTensor, Shape, common_dtype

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


class Ops:
    """Activations and the cache have type `dtype`. The residual stream and logits are fp32."""

    block_size = 32  # tokens in a cache block
    is_asynchronous = False  # calls only queue work, and never wait for the device
    has_fp8_units = False  # otherwise FP8 codes are widened before they are multiplied

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def repeatable(
        self, owner: object, inputs: Sequence[Tensor], work: Callable[[], Tensor]
    ) -> Tensor:
        """`work()`, which a subclass may record and replay. The result lasts until the next call.

        For one `owner`, `work` must differ only in `inputs`, of which the first has a row a token.
        """
        return work()

    # Matrix products

    def pack(
        self,
        weights: Sequence[LazyTensor],  # [rows, inputs] each
        biases: Sequence[LazyTensor],  # [rows] each, or none
        epilogue: Epilogue,
        dtype: torch.dtype | None,  # None keeps the saved type
    ) -> Matrices:
        """Read weights into the layout that `linear` and `embed` take."""
        shape = (len(weights), *weights[0].shape)
        packed = torch.empty(shape, dtype=dtype or common_dtype(weights), device=self.device)
        for matrix, weight in zip(packed, weights, strict=True):
            for start, rows in weight.slabs():
                matrix[start : start + len(rows)] = rows
        return Matrices(packed, self._stack_biases(biases), shape[1], epilogue)

    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> Matrices:
        """Read weights into 8 bits. `linear` then quantises its input too."""
        codes, scaling = fp8.quantize_weights(weights, how, self.device)
        bias = self._stack_biases(biases)
        return Matrices(codes, bias, codes.shape[1], epilogue, scaling=scaling)

    def _stack_biases(self, biases: Sequence[LazyTensor]) -> Tensor | None:
        return torch.stack([self.vector(bias) for bias in biases]) if biases else None

    def vector(self, values: LazyTensor) -> Tensor:
        return values.read().to(self.device, torch.float32, copy=True).contiguous()

    def embed(self, ids: Tensor, table: Matrices) -> Tensor:
        """Rows of a matrix, in fp32."""
        return table.weight[0, ids].float()

    def linear(
        self,
        x: Tensor,  # [tokens, inputs]
        matrices: Matrices,
        bounds: Tensor | None = None,  # int32 [groups + 1]
    ) -> Tensor:
        """`x @ weight.T`. With `bounds`, rows `bounds[g]:bounds[g + 1]` use matrix g.

        The result for a row outside the bounds is undefined.
        """
        sums = x.new_zeros(len(x), matrices.num_rows, dtype=torch.float32)
        edges = [0, len(x)] if bounds is None else bounds.tolist()
        if scaling := matrices.scaling:
            basis = fp8.input_basis(x, scaling, bounds)
            x = fp8.dequantize(*fp8.quantize(x, scaling.recipe, basis), scaling.recipe)
        for group, weight in enumerate(matrices.weight):
            if scaling:
                weight = fp8.dequantize(weight, scaling.factors[group], scaling.recipe)
            rows = slice(edges[group], edges[group + 1])
            sums[rows] = x[rows].float() @ weight.float().T
            if matrices.bias is not None:
                sums[rows] += matrices.bias[group]
        epilogue = matrices.epilogue
        activate = _ACTIVATIONS[epilogue.activation]
        y = activate(sums[:, 0::2]) * sums[:, 1::2] if epilogue.gated else activate(sums)
        return _softcap(y, epilogue.softcap).to(self.result_dtype(epilogue))

    def result_dtype(self, epilogue: Epilogue) -> torch.dtype:
        return torch.float32 if epilogue.in_float32 else self.dtype

    # Norms

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Normalise the rows of `x`, after adding `add` to them in place."""
        if add is not None:
            x += add
        return _normalize(x, norm).to(self.dtype)

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        """Normalise, in place, the heads at the start of each row, each with its own weight."""
        heads = x[:, : norm.weight.numel()].unflatten(1, norm.weight.shape)  # type: ignore[no-untyped-call]
        heads.copy_(_normalize(heads, norm))

    # Attention

    def cache_shapes(self, spec: AttentionSpec) -> list[Shape]:
        """The shapes of one block's keys and, if they are stored apart, its values."""
        sizes = [spec.key_size] if spec.latent else [spec.key_size, spec.value_size]
        return [(spec.num_groups, self.block_size, size) for size in sizes]

    def tile_tokens(self, spec: AttentionSpec) -> int:
        """The most tokens that one of `Paging.tiles` may hold."""
        return 16

    def rotations(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """fp32 [tokens, 2 * frequencies]: the cosines, then the sines."""
        angles = positions[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def attend(
        self,
        qkv: Tensor,  # [tokens, row of `spec`]; overwritten
        rotations: Tensor | None,
        cache: LayerCache,
        paging: Paging,
        spec: AttentionSpec,
    ) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys, cache keys and values, and attend causally.

        The first dims of a head rotate, i paired with i + half of them. Returns the output
        [tokens, heads * value_size] and the scores' log-sum-exp, fp32 [tokens, heads]; for a query
        that sees no key they are 0 and -inf.
        """
        num_tokens, heads, groups = len(qkv), spec.num_heads, spec.num_groups
        rotating_size = (heads + groups) * spec.key_size
        rotated = qkv[:, :rotating_size].view(num_tokens, heads + groups, spec.key_size)
        if rotations is not None:
            cos, sin = rotations[:, None].chunk(2, dim=-1)
            a, b = rotated[..., : rotations.shape[1]].float().chunk(2, dim=-1)
            turned = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
            rotated[..., : rotations.shape[1]] = turned

        stored = paging.slots >= 0
        block, offset = paging.slots // self.block_size, paging.slots % self.block_size
        cache.keys[block[stored], :, offset[stored]] = rotated[stored, heads:]
        if not spec.latent:
            values = qkv[:, rotating_size:].view(num_tokens, groups, spec.value_size)
            cache.values[block[stored], :, offset[stored]] = values[stored]

        output = qkv.new_zeros(num_tokens, heads, spec.value_size)
        log_sum_exp = qkv.new_zeros(num_tokens, heads, dtype=torch.float32)
        for first, count, position, table in paging.tiles.tolist():
            rows = slice(first, first + count)
            output[rows], log_sum_exp[rows] = self._attend_tile(
                rotated[rows, :heads].float(), position, cache, paging.blocks[table:], spec
            )
        return output.flatten(1), log_sum_exp

    def _attend_tile(
        self, queries: Tensor, position: int, cache: LayerCache, blocks: Tensor, spec: AttentionSpec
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
        scores = _softcap(torch.einsum("qhd,khd->qhk", queries, keys) * spec.scale, spec.softcap)
        scores.masked_fill_(hidden[:, None], -torch.inf)
        weights = scores.softmax(dim=-1).nan_to_num()
        return torch.einsum("qhk,khd->qhd", weights, values), scores.logsumexp(dim=-1)

    # Experts

    def route(
        self,
        logits: Tensor,  # fp32 [tokens, experts]
        choice_bias: Tensor | None,  # [experts]: changes which are chosen, not their weights
        routing: Routing,
    ) -> tuple[Tensor, Tensor]:
        """Each token's experts (int32), best first, and their weights (fp32): [tokens, top_k]."""
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
        merit = logits if routing.groups_by_logits else scores
        merit = merit if choice_bias is None else merit + choice_bias
        runs = merit.view(len(logits), routing.num_groups, -1)
        run_merit = runs.topk(routing.group_score_size).values.sum(dim=-1)
        closed = run_merit.argsort(descending=True, stable=True)[:, routing.top_groups :]
        runs = runs.scatter(1, closed[..., None].expand(-1, -1, runs.shape[2]), -torch.inf)
        experts = runs.flatten(1).argsort(descending=True, stable=True)[:, : routing.top_k]
        weights = scores.gather(1, experts)
        if routing.renormalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        return experts.int().contiguous(), weights * routing.scale

    def combine(
        self,
        outputs: Tensor,  # [tokens * top_k, size]
        rows: Tensor,  # int32 [tokens, top_k]: which of `outputs`; below 0 to skip
        weights: Tensor,  # fp32 [tokens, top_k]
    ) -> Tensor:
        """Each token's weighted sum of its experts' outputs."""
        terms = outputs[rows.clamp(min=0)].float() * weights[..., None]
        return terms.where(rows[..., None] >= 0, 0).sum(dim=1).to(self.dtype)

    # Sampling, on fp32 logits [rows, vocabulary]

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=1)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        """In place: divide by the temperature, then set what the filters drop to -inf.

        Top-k keeps ties with the k-th. Top-p keeps a token if the mass before it, likeliest
        first and then by id, is at most p.
        """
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
        """Add Gumbel noise in place, after which the largest logit is a fair draw.

        A token's noise is a hash of its id and the row's key, int32 [rows, 2]. A key of zeros
        means no noise.
        """
        low, high = (keys.long() & 0xFFFFFFFF).T[..., None]
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        bits = _scramble((_scramble(token_ids ^ low) + high) & 0xFFFFFFFF)
        # Small values of `uniform` win the draw, and there fp32 is at its most precise.
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        noise = -(-(-uniform).log1p()).log()
        logits += noise.where((low | high) != 0, 0)

    def argmax(self, logits: Tensor) -> Tensor:
        """int64 [rows]. Of equal logits the first wins, and NaN beats them all."""
        return logits.argmax(dim=1)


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
