"""The operations, on the Triton kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megarun.ops import fp8
from megarun.ops.cuda import attention, experts, linear, norm, quantize, sampling, tiles
from megarun.ops.reference import Ops
from megarun.ops.types import (
    AttentionSpec,
    Filters,
    LayerCache,
    Matrices,
    Norm,
    Paging,
    Routing,
    Scaling,
)


class CudaOps(Ops):
    block_size = attention.BLOCK_SIZE.value
    is_asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        capability, self.shared_bytes = (9, 0), tiles.SHARED_MEMORY_BYTES
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            capability = card.major, card.minor
            self.shared_bytes = getattr(
                card, "shared_memory_per_block_optin", card.shared_memory_per_block
            )
        self.has_fp8_units = capability >= (8, 9)
        self.launches_early = capability >= (9, 0)  # see `take_turn`
        # A small step's keys are split until attention has about this many. Two fit an SM.
        self.num_attention_programs = 2 * tiles.NUM_SMS

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Left to itself, the compiler fuses a multiply and an add in one variant but not another.
        kernel[grid](*args, enable_fp_fusion=False, launch_pdl=self.launches_early, **options)

    def linear(self, x: Tensor, matrices: Matrices, bounds: Tensor | None = None) -> Tensor:
        num_groups, width, depth = matrices.weight.shape
        num_rows, epilogue = len(x), matrices.epilogue
        y = x.new_empty(num_rows, matrices.num_outputs, dtype=self.result_dtype(epilogue))
        x, weight = x.contiguous(), matrices.weight
        product = tiles.Product(num_rows, min(num_groups, num_rows), width)
        x_factors, weight_factors, num_blocks = None, None, 0
        if scaling := matrices.scaling:
            codes, x_factors = self._quantize(x, scaling, bounds)
            code_dtype = fp8.E4M3 if self.has_fp8_units else torch.int8
            x, weight = codes.view(code_dtype), weight.view(code_dtype)
            weight_factors, num_blocks = scaling.factors, x_factors.shape[1]
            tile = tiles.for_fp8_product(product, has_blocks=num_blocks > 1)
        else:
            tile = tiles.for_product(product, x.itemsize)
        # Each group that has rows can leave one tile part empty.
        num_row_tiles = cdiv(num_rows, tile.tile_rows) + product.num_groups - 1
        self.launch(
            linear.linear,
            (num_row_tiles * cdiv(width, tile.tile_outputs),),
            *(y, x, weight, x_factors, weight_factors, matrices.bias, bounds),
            *(num_rows, num_row_tiles, num_groups, width, depth, num_blocks),
            *(int(epilogue.activation), epilogue.gated, epilogue.softcap),
            **tile.within(self.shared_bytes, x.itemsize)._asdict(),
        )
        return y

    def _quantize(
        self, x: Tensor, scaling: Scaling, bounds: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        depth, num_blocks = x.shape[1], scaling.factors.shape[2]
        codes, basis = torch.empty_like(x, dtype=torch.int8), fp8.input_basis(x, scaling, bounds)
        factors = x.new_empty(len(x), num_blocks, dtype=torch.float32)
        self.launch(
            quantize.quantize,
            (len(x),),
            *(codes, factors, x, basis, 0 if basis is None else basis.stride(0)),
            *(int(scaling.recipe), depth, num_blocks),
            next_power_of_2(fp8.block_size(scaling.recipe, depth)),
            num_warps=tiles.warps_for_row(depth),
        )
        return codes, factors

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        self._normalize(out, x, add, norm)
        return out

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        self._normalize(x, x, None, norm)

    def _normalize(self, out: Tensor, x: Tensor, add: Tensor | None, spec: Norm) -> None:
        size = spec.weight.shape[-1]
        self.launch(
            norm.norm,
            (len(x), spec.weight.numel() // size),
            *(out, x, add, spec.weight, spec.bias, x.shape[1], size, spec.epsilon, spec.centered),
            num_warps=tiles.warps_for_row(size),
        )

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return max(
            1, tiles.for_attention(spec, self.dtype.itemsize)["tile_rows"] // spec.heads_per_group
        )

    def attend(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        paging: Paging,
        spec: AttentionSpec,
    ) -> tuple[Tensor, Tensor]:
        (num_tokens, row_size), heads = qkv.shape, spec.num_heads
        sizes = row_size, heads, spec.num_groups, spec.key_size, spec.value_size
        self.launch(
            attention.rotate_and_store,
            (num_tokens, cdiv(heads + spec.num_groups, attention.HEADS_AT_ONCE.value)),
            *(qkv, rotations, cache.keys, None if spec.latent else cache.values, paging.slots),
            *(*sizes, 0 if rotations is None else rotations.shape[1] // 2),
        )

        out = qkv.new_empty(num_tokens, heads * spec.value_size)
        log_sum_exp = qkv.new_empty(num_tokens, heads, dtype=torch.float32)
        tile = tiles.for_attention(spec, self.dtype.itemsize)
        num_runs = cdiv(spec.heads_per_group, tile["tile_rows"])
        num_segments, num_programs = attention.NUM_SEGMENTS.value, spec.num_groups * num_runs
        num_splits = self.num_attention_programs // (num_tokens * num_programs)
        num_splits = min(max(num_splits, 1), num_segments)
        partials = log_sum_exp
        if num_splits > 1:
            partials = partials.new_empty(num_tokens, heads, num_segments, tile["value_width"] + 4)
        self.launch(
            attention.attend,
            (len(paging.tiles), num_programs, num_splits),
            *(out, log_sum_exp, partials, qkv, *cache, paging.tiles, paging.blocks),
            *(*sizes, cache.values.shape[-1], spec.scale, spec.softcap, spec.window),
            **tile,
        )
        if num_splits > 1:
            self.launch(
                attention.fold_segments,
                (num_tokens, heads),
                *(out, log_sum_exp, partials, paging.positions),
                *(spec.value_size, tile["value_width"]),
                num_warps=1,
            )
        return out, log_sum_exp

    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), routing.top_k)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        self.launch(
            experts.route,
            (len(logits),),
            *(chosen, weights, logits, choice_bias, logits.shape[1], routing.top_k),
            *(routing.sigmoid, routing.groups_by_logits, routing.renormalize, routing.scale),
            *(routing.num_groups, routing.top_groups, routing.group_score_size),
            num_warps=1,
        )
        return chosen, weights

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        (num_tokens, top_k), size = rows.shape, outputs.shape[1]
        out = outputs.new_empty(num_tokens, size)
        grid = num_tokens, cdiv(size, experts.COMBINE_WIDTH.value)
        self.launch(experts.combine, grid, out, outputs, rows, weights, size, top_k)
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.launch(
            sampling.log_sum_exp, (len(logits),), out, logits, **tiles.for_logits(logits.shape[1])
        )
        return out

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        self.launch(
            sampling.filter_logits,
            (len(logits),),
            logits,
            *filters,
            **tiles.for_logits(logits.shape[1]),
        )

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        tile = tiles.for_logits(logits.shape[1])
        grid = len(logits), cdiv(tile["size"], tile["width"])
        self.launch(sampling.add_noise, grid, logits, keys, **tile)
