"""The CPU's matrices: how they are packed, and their products."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops import fp8
from megarun.ops.cpu.launcher import (
    MIN_PRODUCTS_A_PART,
    NO_BOUNDS,
    NO_MATRIX,
    NO_VECTOR,
    CpuLauncher,
    or_absent,
)
from megarun.ops.cpu.memory import WeightArena
from megarun.ops.cpu.target import E4M3_SHRINKAGE, PANEL
from megarun.ops.types import (
    Epilogue,
    Fp8,
    Matrices,
    Recipe,
    Scaling,
)
from megarun.tensors import LazyTensor, common_dtype, in_memory

_STORED_TYPES = (torch.bfloat16, torch.float16, torch.float32)


class CpuProducts(CpuLauncher):
    """Matrices are packed as [groups, panels, inputs, PANEL]."""

    @cached_property
    def _arena(self) -> WeightArena:
        return WeightArena()

    def pack(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        dtype: torch.dtype | None,
    ) -> Matrices:
        dtype = dtype or common_dtype(weights)
        packed = self._panels(weights, dtype if dtype in _STORED_TYPES else torch.float32)
        return Matrices(packed, self._padded(biases), weights[0].shape[0], epilogue)

    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> Matrices:
        plain, scaling = fp8.quantize_weights(weights, how, self.device)
        codes, factors = (
            self._panels([*map(in_memory, values)], values.dtype)
            for values in (plain.view(torch.int8), scaling.factors * E4M3_SHRINKAGE)
        )
        bias, scaling = self._padded(biases), scaling._replace(factors=factors)
        return Matrices(codes.view(fp8.E4M3), bias, plain.shape[1], epilogue, scaling=scaling)

    def _padded(self, biases: Sequence[LazyTensor]) -> Tensor | None:
        bias = self._stack_biases(biases)
        return None if bias is None else functional.pad(bias, (0, -bias.shape[1] % PANEL))

    def _panels(self, matrices: Sequence[LazyTensor], dtype: torch.dtype) -> Tensor:
        num_rows, depth = matrices[0].shape
        packed = self._arena.zeros((len(matrices), -(-num_rows // PANEL), depth, PANEL), dtype)
        for panels, matrix in zip(packed, matrices, strict=True):
            for start, rows in matrix.slabs(PANEL):
                if len(rows) % PANEL:
                    rows = functional.pad(rows, (0, 0, 0, -num_rows % PANEL))
                target = panels[start // PANEL :][: len(rows) // PANEL]
                target.copy_(rows.reshape(-1, PANEL, depth).transpose(1, 2))
        return packed

    def embed(
        self, ids: Tensor, table: Matrices, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        out = self._empty(ids.shape[0], table.weight.shape[2])
        how = first_id or 0, table.num_rows, float(scale)
        self._run("moving.embed", self._parts(out), out, ids, table.weight, *how)
        return out

    def linear(
        self,
        x: Tensor,
        matrices: Matrices,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        scaling, epilogue = matrices.scaling, matrices.epilogue
        inputs = self._quantize(x, scaling, bounds) if scaling else x
        y = self._empty(x.shape[0], matrices.num_outputs)
        # Many rows are cut finer, so that a slow thread holds the others up for less time.
        most_parts = self.num_threads * (1 if x.shape[0] < 64 or self.num_threads == 1 else 4)
        self._run(
            "linear.linear",
            max(1, min(most_parts, x.numel() * matrices.num_rows // MIN_PRODUCTS_A_PART)),
            *(y, inputs, matrices.weight, scaling.factors if scaling else None),
            *(
                or_absent(matrices.bias, NO_MATRIX),
                or_absent(bounds, NO_BOUNDS),
                or_absent(addend, NO_MATRIX),
            ),
            *(int(epilogue.activation), epilogue.gated, float(epilogue.softcap)),
        )
        return y

    def _quantize(self, x: Tensor, scaling: Scaling, bounds: Tensor | None) -> Tensor:
        def find_basis(x: Tensor, bounds: Tensor | None = None) -> Tensor:
            return or_absent(fp8.input_basis(x, scaling, bounds), NO_VECTOR).contiguous()

        basis = NO_VECTOR
        if scaling.recipe in (Recipe.DELAYED, Recipe.TENSORWISE):
            basis = self.exchange(find_basis, *([x] if bounds is None else [x, bounds]))
        out, size = self._empty(*x.shape), fp8.block_size(scaling.recipe, x.shape[1])
        self._run("quantize.quantize", self._parts(x), out, x, basis, int(scaling.recipe), size)
        return out
