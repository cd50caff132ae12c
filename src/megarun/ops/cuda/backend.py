"""The operations, on the Triton kernels."""

import torch
from torch import Tensor
from triton import cdiv

from megarun.ops.cuda import attention, norm, tiles
from megarun.ops.cuda.choosing import CudaChoosing
from megarun.ops.cuda.products import CudaProducts
from megarun.ops.types import (
    AttentionSpec,
    LayerCache,
    Norm,
    Paging,
)


class CudaOps(CudaProducts, CudaChoosing):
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
        slopes: Tensor | None = None,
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
