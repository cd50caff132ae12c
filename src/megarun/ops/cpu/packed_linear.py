"""The CPU's matrices: how they are packed, and their matmuls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops import formats
from megarun.ops.cpu.graph import (
    MIN_PRODUCTS_A_PART,
    NO_BOUNDS,
    NO_MATRIX,
    NO_VECTOR,
    CpuLauncher,
    or_absent,
)
from megarun.ops.cpu.target import (
    AMX_ROWS,
    BLOCK_WORDS,
    CHUNK,
    E4M3_SHRINKAGE,
    LANES,
    PANEL,
    RARE,
    bfloat16_unit,
)
from megarun.ops.types import Epilogue, Fp8, PackedLinear, Recipe, Scaling
from megarun.tensors import LazyTensor, Shape, common_dtype, in_memory

_REGION_BYTES = 1 << 28
_CACHE_LINE_BYTES = 64

_STORED_TYPES = (torch.bfloat16, torch.float16, torch.float32)
_IN_QUADS = {"quads_8": 8, "quads_4": 4}  # the forms that take inputs in int8, and their bits
_NO_WORDS = torch.empty(0, dtype=torch.int32)


class WeightArena:
    """Cuts tensors from a few large regions, which are backed by memory only once written.

    NumPy asks the system for huge pages when an array is large, and decoding, which reads every
    weight once a token, would otherwise wait on a page-table walk every 4 KB.
    """

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def zeros(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        num_bytes = math.prod(shape) * dtype.itemsize
        if len(self._free) < num_bytes + _CACHE_LINE_BYTES:
            self._free = np.zeros(max(_REGION_BYTES, num_bytes + _CACHE_LINE_BYTES), np.uint8)
        start = -self._free.ctypes.data % _CACHE_LINE_BYTES
        taken, self._free = self._free[start : start + num_bytes], self._free[start + num_bytes :]
        return torch.from_numpy(taken).view(dtype).view(shape)


@dataclass(frozen=True)
class Panels(PackedLinear):
    """`weight` is [groups, panels, inputs, PANEL], or packed as `weight_codes.py` describes."""

    form: str  # names the kernels: "plain", "fp8", one of `PACKINGS`, or of `_IN_QUADS`
    depth: int
    scales: Tensor = field(default=_NO_WORDS)
    rare: Tensor = field(default=_NO_WORDS)


class CpuProducts(CpuLauncher):
    rounds_inputs = False  # to bf16, for every matmul but those of FP8 and of bytes
    multiplies_bytes = False  # with integer weights, which are packed for it

    @cached_property
    def bfloat16_unit(self) -> str | None:
        return bfloat16_unit()

    @cached_property
    def _arena(self) -> WeightArena:
        return WeightArena()

    def pack(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        dtype: torch.dtype | None,
    ) -> PackedLinear:
        dtype, (num_rows, depth) = dtype or common_dtype(weights), weights[0].shape
        bits = formats.BITS.get(dtype)
        if not bits and formats.seems_to_hold(weights):
            with suppress(formats.InexactError):
                weight, scales = self._in_integers(weights, 4, _as_pairs, is_mxfp4=True)
                bias = self._padded(biases)
                return Panels(weight, bias, num_rows, epilogue, "mxfp4", depth, scales)
        if bits and self.multiplies_bytes:
            form, (weight, *rest) = f"quads_{bits}", self._in_integers(weights, bits, _as_quads)
        elif bits and depth % 8 == 0:
            form, (weight, *rest) = str(bits), self._in_integers(weights, bits, _as_pairs)
        elif dtype == torch.bfloat16 and depth % 4 == 0 and not _is_sparse(weights[0]):
            as_pairs = self.rounds_inputs and bool(self.bfloat16_unit) and depth % CHUNK == 0
            form = "pairs" if as_pairs else "12"
            weight, *rest = self._in_12_bits(weights, as_pairs)
        else:
            if bits:
                weights = [in_memory(formats.rounded(each.read(), bits)) for each in weights]
            stored_as = dtype if dtype in _STORED_TYPES else torch.float32
            form, weight, rest = "plain", self._panels(weights, stored_as), []
        return Panels(weight, self._padded(biases), num_rows, epilogue, form, depth, *rest)

    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> PackedLinear:
        plain, scaling = formats.quantize_weights(weights, how, self.device)
        codes, factors = (
            self._panels([*map(in_memory, values)], values.dtype)
            for values in (plain.view(torch.int8), scaling.factors * E4M3_SHRINKAGE)
        )
        (num_rows, depth), bias = weights[0].shape, self._padded(biases)
        scaling = scaling._replace(factors=factors)
        return Panels(
            codes.view(formats.E4M3), bias, num_rows, epilogue, "fp8", depth, scaling=scaling
        )

    def _padded(self, biases: Sequence[LazyTensor]) -> Tensor | None:
        bias = self._stack_biases(biases)
        return None if bias is None else functional.pad(bias, (0, -bias.shape[1] % PANEL))

    def _room(
        self, matrices: Sequence[LazyTensor], *shape: int, dtype: torch.dtype = torch.int32
    ) -> Tensor:
        shape = len(matrices), -(-matrices[0].shape[0] // PANEL), *shape
        if self.is_packing_briefly:
            return torch.zeros(shape, dtype=dtype)
        return self._arena.zeros(shape, dtype)

    def _panels(self, matrices: Sequence[LazyTensor], dtype: torch.dtype) -> Tensor:
        packed = self._room(matrices, matrices[0].shape[1], PANEL, dtype=dtype)
        for at, rows in _whole_panels(matrices):
            packed[at] = rows.reshape(-1, PANEL, rows.shape[1]).mT
        return packed

    def _in_12_bits(self, matrices: Sequence[LazyTensor], as_pairs: bool) -> list[Tensor]:
        num_steps = matrices[0].shape[1] // 4
        packed, bases = self._room(matrices, num_steps, 3 * LANES), self._room(matrices, 1, 1)
        rare, num_rare = [], 0
        for at, rows in _whole_panels(matrices):
            rows, words = rows.bfloat16().contiguous(), packed[at]
            parts = min(self._parts(rows), len(words))
            arrays = words.view(rows.dtype), bases[at].flatten(), rows
            self._run("quantize.to_12_bits", parts, *arrays, as_pairs)
            panels, steps = (words[..., 0].numpy() == RARE).nonzero()
            words[panels, steps, 1] = torch.arange(num_rare, num_rare + len(steps)).int()
            plain = rows.view(-1, 2, LANES, num_steps, 4)[panels, :, :, steps]
            order = (0, 3, 1, 2, 4) if as_pairs else (0, 3, 4, 2, 1)
            rare.append(plain.view(-1, 2, LANES, 2, 2).permute(order).flatten())
            num_rare += len(steps)
        return [packed, bases, torch.cat([*rare, rows.new_zeros(2)]).view(torch.int32)]

    def _in_integers(
        self,
        matrices: Sequence[LazyTensor],
        bits: int,
        arrange: Callable[[Tensor, int], Tensor],
        is_mxfp4: bool = False,
    ) -> list[Tensor]:
        depth = matrices[0].shape[1]
        if arrange is _as_quads:  # whose kernel takes whole blocks
            depth += -depth % formats.BLOCK
        packed = self._room(matrices, depth // 8, bits // 2 * LANES)
        scales = self._room(matrices, -(-depth // formats.BLOCK), LANES)
        for at, rows in _whole_panels(matrices):
            codes, factors = (
                formats.exact_codes(rows) if is_mxfp4 else formats.round_rows(rows, bits)
            )
            codes = arrange(codes.flatten(1)[:, :depth], bits)
            packed[at].view(torch.int8).view(codes.shape).copy_(codes)
            factors = factors.view(-1, 2, LANES, factors.shape[1]).permute(0, 3, 2, 1)
            scales[at].view(torch.bfloat16).view(factors.shape).copy_(factors)
        return [packed, scales]

    def embed(
        self, ids: Tensor, table: PackedLinear, scale: float = 1.0, first_id: int | None = None
    ) -> Tensor:
        assert isinstance(table, Panels)
        out = self._empty(ids.shape[0], table.depth)
        how = first_id or 0, table.num_rows, float(scale)
        if table.form == "plain":
            self._run("elementwise.embed", self._parts(out), out, ids, table.weight, *how)
        else:
            stored = table.weight, table.scales, table.rare
            self._run(f"matmul.embed_{table.form}", self._parts(out), out, ids, *stored, *how)
        return out

    def linear(
        self,
        x: Tensor,
        matrices: PackedLinear,
        bounds: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        assert isinstance(matrices, Panels)
        form, scales, epilogue, inputs = matrices.form, matrices.scales, matrices.epilogue, x
        if matrices.scaling:
            inputs, scales = self._quantize(x, matrices.scaling, bounds), matrices.scaling.factors
        elif form in _IN_QUADS:
            inputs = self._empty(x.shape[0], scales.shape[2] * BLOCK_WORDS, dtype=torch.int32)
            self._run("matmul_int8.round_inputs", self._parts(x), inputs, x, _IN_QUADS[form])
        elif self.rounds_inputs:
            width = matrices.depth
            if form == "pairs":
                form, width = self.bfloat16_unit or form, width // 2
            inputs = self._empty(x.shape[0] + AMX_ROWS, width)[: x.shape[0]]  # AMX reads on
            self._run("quantize.to_bfloat16", self._parts(x), inputs, x)
        y = self._empty(x.shape[0], matrices.num_outputs)
        # Many rows are cut finer, so that a slow thread holds the others up for less time.
        most_parts = self.num_threads * (1 if x.shape[0] < 64 or self.num_threads == 1 else 4)
        self._run(
            f"matmul.linear_{form}",
            max(1, min(most_parts, x.numel() * matrices.num_rows // MIN_PRODUCTS_A_PART)),
            *(y, inputs, matrices.weight, scales, matrices.rare),
            or_absent(matrices.bias, NO_MATRIX),
            *(or_absent(bounds, NO_BOUNDS), or_absent(addend, NO_MATRIX)),
            *(int(epilogue.activation), epilogue.gated, float(epilogue.softcap)),
        )
        return y

    def _quantize(self, x: Tensor, scaling: Scaling, bounds: Tensor | None) -> Tensor:
        def find_basis(x: Tensor, bounds: Tensor | None = None) -> Tensor:
            return or_absent(formats.input_basis(x, scaling, bounds), NO_VECTOR).contiguous()

        basis = NO_VECTOR
        if scaling.recipe in (Recipe.DELAYED, Recipe.TENSORWISE):
            basis = self.collective(find_basis, *([x] if bounds is None else [x, bounds]))
        out, size = self._empty(*x.shape), formats.block_size(scaling.recipe, x.shape[1])
        self._run("quantize.quantize", self._parts(x), out, x, basis, int(scaling.recipe), size)
        return out


def _whole_panels(matrices: Sequence[LazyTensor]) -> Iterator[tuple[tuple[int, slice], Tensor]]:
    """Slabs of rows, each with its group and panels. Copies of the last row fill the last panel."""
    for group, matrix in enumerate(matrices):
        for start, rows in matrix.slabs(PANEL):
            if missing := -len(rows) % PANEL:
                rows = torch.cat([rows, rows[-1:].expand(missing, -1)])
            yield (group, slice(start // PANEL, (start + len(rows)) // PANEL)), rows


def _as_pairs(codes: Tensor, bits: int) -> Tensor:
    """[panel, word of a lane, lane, input of the word, which of the lane's outputs]."""
    per_word = 16 // bits
    codes = codes.reshape(-1, 2, LANES, codes.shape[1] // per_word, per_word).permute(0, 3, 2, 4, 1)
    return codes if bits == 8 else codes[..., 0] & 15 | codes[..., 1] << 4


def _as_quads(codes: Tensor, bits: int) -> Tensor:
    """[panel, word of an output, output, byte], as `matmul_int8.py` describes."""
    unsigned = codes.view(torch.uint8) + (1 << bits - 1)
    if bits == 4:
        low, high = unsigned.view(len(codes), -1, 2, 4).unbind(2)
        unsigned = (low | high << 4).flatten(1)
    return unsigned.view(torch.int8).view(-1, PANEL, unsigned.shape[1] // 4, 4).transpose(1, 2)


def _is_sparse(matrix: LazyTensor) -> bool:
    """12 bits cannot hold a zero, so a pruned matrix would grow."""
    num_rows = matrix.shape[0]
    sample = matrix.narrow(0, num_rows // 2, min(4, num_rows - num_rows // 2)).read()
    return bool((sample == 0).float().mean() > 0.01)
