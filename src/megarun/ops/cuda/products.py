"""The GPU's matrix products."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megarun.ops import fp8
from megarun.ops.cuda import linear, quantize, tiles
from megarun.ops.cuda.launcher import CudaLauncher
from megarun.ops.types import (
    Matrices,
    Scaling,
)


class CudaProducts(CudaLauncher):
    def linear(
        self,
        x: Tensor,
        matrices: Matrices,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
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
