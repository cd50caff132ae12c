"""The GPU's matmuls."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megarun.ops import formats
from megarun.ops.cuda import elementwise, launcher, matmul, moe
from megarun.ops.cuda.launcher import CudaLauncher, Tile
from megarun.ops.types import Epilogue, PackedLinear, Recipe, Scaling
from megarun.tensors import LazyTensor

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of an int32's codes, in their order


@dataclass(frozen=True)
class Rounded(PackedLinear):
    """`weight` is [groups, rows, codes]: int8, or an int32 for every eight codes of 4 bits.

    An int32 has its even codes in its low half and its odd ones in its high half, so that one mask
    takes out two neighbours. MXFP4's codes are E2M1, and stand for twice their usual values.
    """

    scales: Tensor  # bf16 [groups, rows, blocks]
    depth: int
    is_mxfp4: bool

    def widened(self, group: int, rows: slice | Tensor) -> Tensor:
        """fp32 [rows, depth], in plain PyTorch."""
        codes = self.weight[group, rows]
        if codes.dtype == torch.int32:
            codes = torch.stack([codes << 28 - at for at in _SHIFTS], dim=2).flatten(1) >> 28
        if self.is_mxfp4:
            sizes = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12], dtype=torch.int8, device=codes.device)
            codes = sizes[codes & 7] * (codes >> 3 | 1)
        scales = self.scales[group, rows].float().repeat_interleave(formats.BLOCK, dim=1)
        return (codes * scales)[:, : self.depth]


class CudaProducts(CudaLauncher):
    def pack(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        dtype: torch.dtype | None,
    ) -> PackedLinear:
        if bits := dtype and formats.BITS.get(dtype):
            return self._in_integers(weights, biases, epilogue, bits)
        if formats.seems_to_hold(weights):
            with suppress(formats.InexactError):
                return self._in_integers(weights, biases, epilogue, 4, is_mxfp4=True)
        return super().pack(weights, biases, epilogue, dtype)

    def _in_integers(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        bits: int,
        is_mxfp4: bool = False,
    ) -> Rounded:
        to_codes = formats.exact_codes if is_mxfp4 else partial(formats.round_rows, bits=bits)
        num_rows, depth = weights[0].shape
        shape, num_blocks = (len(weights), num_rows), cdiv(depth, formats.BLOCK)
        empty = partial(torch.empty, *shape, device=self.device)
        word = torch.int8 if bits == 8 else torch.int32
        packed = empty(num_blocks * formats.BLOCK * bits // 8 // word.itemsize, dtype=word)
        scales = empty(num_blocks, dtype=torch.bfloat16)
        for group, weight in enumerate(weights):
            for start, rows in weight.slabs():
                at = group, slice(start, start + len(rows))
                codes, scales[at] = to_codes(rows.to(self.device))
                if is_mxfp4:
                    codes = codes.abs() | codes >> 4 & 8
                if bits == 4:
                    evens_then_odds = codes.view(len(rows), -1, 4, 2).mT
                    codes = evens_then_odds[..., 0::2] & 15 | evens_then_odds[..., 1::2] << 4
                packed[at] = codes.flatten(1).view(word)
        bias = self._stack_biases(biases)
        return Rounded(packed, bias, num_rows, epilogue, scales, depth, is_mxfp4)

    def embed(
        self, ids: Tensor, table: PackedLinear, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        if not isinstance(table, Rounded):
            return super().embed(ids, table, scale, first_id)
        out = ids.new_empty(len(ids), table.depth, dtype=torch.float32)
        self.launch(
            matmul.embed,
            (len(ids),),
            *(out, ids, table.weight, table.scales),
            *(first_id or 0, table.num_rows, scale, table.depth),
        )
        return out

    def linear(
        self,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        return self._multiply(x, None, matrices, bounds, addend)

    def linear_of_rows(
        self, x: Tensor, rows: Tensor, matrices: PackedLinear, bounds: Tensor
    ) -> Tensor:
        if matrices.scaling and matrices.scaling.recipe in (Recipe.TENSORWISE, Recipe.DELAYED):
            return super().linear_of_rows(x, rows, matrices, bounds)  # each group has its scale
        return self._multiply(x, rows, matrices, bounds, None)

    def rows_for_each_tile(
        self, matrices: PackedLinear, most_rows: int, itemsize: int
    ) -> dict[Tile, int]:
        """Every tile that `linear` takes for up to `most_rows`, with a count of rows that does."""
        num_groups = len(matrices.weight)
        step = 16 * num_groups  # past one row a group, a tile changes only at multiples of this
        counts = *range(most_rows, 0, -step), *range(min(num_groups, most_rows), 0, -1)
        return {self._tile(matrices, count, itemsize): count for count in counts}

    def _tile(self, matrices: PackedLinear, num_rows: int, itemsize: int) -> Tile:
        num_groups, width, _ = matrices.weight.shape
        shape = launcher.MatmulShape(num_rows, min(num_groups, num_rows), width, self.card.num_sms)
        if scaling := matrices.scaling:
            tile = launcher.for_fp8_product(shape, has_blocks=scaling.factors.shape[2] > 1)
            return tile.within(self.card.shared_bytes, 1)
        tile = launcher.for_product(shape, itemsize, isinstance(matrices, Rounded))
        return tile.within(self.card.shared_bytes, itemsize)

    def _multiply(
        self,
        x: Tensor,
        rows: Tensor | None,
        matrices: PackedLinear,
        bounds: Tensor | None,
        addend: Tensor | None,
    ) -> Tensor:
        (num_groups, width, _), depth = matrices.weight.shape, x.shape[1]
        rounded = matrices if isinstance(matrices, Rounded) else None
        num_rows, epilogue = len(x if rows is None else rows), matrices.epilogue
        y = x.new_empty(num_rows, matrices.num_outputs, dtype=self.result_dtype(epilogue))
        x, weight = x.contiguous(), matrices.weight
        x_factors, weight_factors, num_blocks = None, None, 0
        if scaling := matrices.scaling:
            codes, x_factors = self._quantize(x, scaling, bounds)
            code_dtype = formats.E4M3 if self.has_fp8_units else torch.int8
            x, weight = codes.view(code_dtype), weight.view(code_dtype)
            weight_factors, num_blocks = scaling.factors, x_factors.shape[1]
        tile = self._tile(matrices, num_rows, x.itemsize)
        # Each group that has rows can leave one tile part empty.
        num_row_tiles = cdiv(num_rows, tile.tile_rows) + min(num_groups, num_rows) - 1
        self.launch(
            matmul.linear,
            (num_row_tiles * cdiv(width, tile.tile_outputs),),
            *(y, x, weight, x_factors, weight_factors),
            *(rounded and rounded.scales, matrices.bias, addend, bounds, rows),
            *(num_rows, num_row_tiles, num_groups, width, depth, num_blocks),
            bool(rounded and rounded.is_mxfp4),
            *(int(epilogue.activation), epilogue.gated, epilogue.softcap),
            **tile._asdict(),
            loop_stages=tile.num_stages if rounded else None,
        )
        return y

    def add_in_order(self, parts: Tensor) -> Tensor:
        out = torch.empty_like(parts[0])
        grid = (cdiv(out.numel(), moe.COMBINE_WIDTH.value),)
        self.launch(moe.add_in_order, grid, out, parts, out.numel(), len(parts))
        return out

    def _quantize(
        self, x: Tensor, scaling: Scaling, bounds: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        depth, num_blocks = x.shape[1], scaling.factors.shape[2]
        codes = torch.empty_like(x, dtype=torch.int8)
        basis = formats.input_basis(x, scaling, bounds)
        factors = x.new_empty(len(x), num_blocks, dtype=torch.float32)
        self.launch(
            elementwise.quantize,
            (len(x),),
            *(codes, factors, x, basis, 0 if basis is None else basis.stride(0)),
            *(int(scaling.recipe), depth, num_blocks),
            next_power_of_2(formats.block_size(scaling.recipe, depth)),
            num_warps=launcher.warps_for_row(depth),
        )
        return codes, factors
