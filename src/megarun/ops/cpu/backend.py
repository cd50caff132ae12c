"""The operations, on the Numba kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from megarun.ops import fp8
from megarun.ops.cpu import attention, experts, linear, norm, quantize, sampling
from megarun.ops.cpu.jit import Array
from megarun.ops.cpu.memory import WeightArena
from megarun.ops.cpu.replay import Replayer, Work
from megarun.ops.cpu.simd import E4M3_SHRINKAGE, PANEL, TILE_ROWS
from megarun.ops.reference import Ops
from megarun.ops.types import (
    AttentionSpec,
    Epilogue,
    Filters,
    Fp8,
    LayerCache,
    Matrices,
    Norm,
    Paging,
    Routing,
    Scaling,
)
from megarun.tensors import LazyTensor, Shape, common_dtype, in_memory

# The types that the kernels read, each with the integer type that stands for it in Numba.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}
# Below this many multiplications, waking other threads costs more than it saves.
_MIN_PARALLEL_PRODUCTS = 1 << 16

_NO_VECTOR = np.empty(0, np.float32)
_NO_MATRIX = np.empty((0, 0), np.float32)
_NO_BOUNDS = np.empty(0, np.int32)


@dataclass(frozen=True)
class _Panels(Matrices):
    """Matrices as [groups, panels, inputs, PANEL], with the kernel's arguments made ready."""

    arrays: tuple[Array, Array, Array]  # weight, factors and bias
    finish: tuple[int, bool, float]


class CpuOps(Ops):
    block_size = attention.BLOCK_SIZE

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        chosen = torch.get_num_threads()
        self.num_threads = min(chosen, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.num_threads)
        torch.set_num_threads(chosen)  # Starting Numba's threads has reset OpenMP's count.
        self._arena = WeightArena()
        self._replayer = Replayer()
        self._call = self._replayer.call

    def repeatable(self, owner: object, inputs: Sequence[Tensor], work: Work) -> Tensor:
        return self._replayer.run(owner, inputs, work)

    def pack(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        dtype: torch.dtype | None,
    ) -> Matrices:
        dtype = dtype or common_dtype(weights)
        packed = self._panels(weights, dtype if dtype in _CARRIERS else torch.float32)
        carried = packed.view(_CARRIERS[packed.dtype])
        plain = Matrices(packed, self._stack_biases(biases), weights[0].shape[0], epilogue)
        return _ready(plain, carried)

    def pack_fp8(
        self,
        weights: Sequence[LazyTensor],
        biases: Sequence[LazyTensor],
        epilogue: Epilogue,
        how: Fp8,
    ) -> Matrices:
        plain = super().pack_fp8(weights, biases, epilogue, how)
        assert plain.scaling
        codes, factors = (
            self._panels([*map(in_memory, values)], values.dtype)
            for values in (plain.weight.view(torch.int8), plain.scaling.factors * E4M3_SHRINKAGE)
        )
        scaling = plain.scaling._replace(factors=factors)
        return _ready(replace(plain, weight=codes.view(fp8.E4M3), scaling=scaling), codes)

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

    def embed(self, ids: Tensor, table: Matrices) -> Tensor:
        return table.weight[0, ids // PANEL, :, ids % PANEL].float()

    def linear(self, x: Tensor, matrices: Matrices, bounds: Tensor | None = None) -> Tensor:
        assert isinstance(matrices, _Panels)
        inputs = self._quantize(x, matrices.scaling, bounds) if matrices.scaling else _array(x)
        y = np.empty((len(inputs), matrices.num_outputs), np.float32)
        is_small = inputs.size * matrices.num_rows < _MIN_PARALLEL_PRODUCTS
        groups, num_threads = _array(bounds, _NO_BOUNDS), 1 if is_small else self.num_threads
        self._call(
            linear.linear, y, inputs, *matrices.arrays, groups, *matrices.finish, num_threads
        )
        return torch.from_numpy(y)

    def _quantize(self, x: Tensor, scaling: Scaling, bounds: Tensor | None) -> Array:
        inputs, basis = _array(x), fp8.input_basis(x, scaling, bounds)
        out, size = np.empty_like(inputs), fp8.block_size(scaling.recipe, inputs.shape[1])
        sources = _NO_VECTOR if basis is None else basis.contiguous().numpy()
        self._call(quantize.quantize, out, inputs, sources, int(scaling.recipe), size)
        return out

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        inputs = _array(x)
        out = np.empty_like(inputs)
        self._normalize(out, inputs, _array(add, _NO_MATRIX), norm)
        return torch.from_numpy(out)

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        inputs = _array(x)
        self._normalize(inputs, inputs, _NO_MATRIX, norm)

    def _normalize(self, out: Array, x: Array, add: Array, spec: Norm) -> None:
        weight, bias = _array(spec.weight), _array(spec.bias, _NO_VECTOR)
        how = weight.shape[-1], float(spec.epsilon), spec.centered
        self._call(norm.norm, out, x, add, weight.ravel(), bias.ravel(), *how)

    def cache_shapes(self, spec: AttentionSpec) -> list[Shape]:
        # The two products need different layouts, so even a latent value is stored apart.
        value_width = spec.value_size + -spec.value_size % PANEL
        return [
            (spec.num_groups, spec.key_size, self.block_size),
            (spec.num_groups, self.block_size, value_width),
        ]

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return 4 * TILE_ROWS

    def rotations(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = np.empty((positions.shape[0], 2 * frequencies.shape[0]), np.float32)
        self._call(attention.rotations, out, _array(positions), _array(frequencies), float(scale))
        return torch.from_numpy(out)

    def attend(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        paging: Paging,
        spec: AttentionSpec,
    ) -> tuple[Tensor, Tensor]:
        inputs = _array(qkv)
        out = np.empty((len(inputs), spec.num_heads * spec.value_size), np.float32)
        log_sum_exp = np.empty((len(inputs), spec.num_heads), np.float32)
        self._call(
            attention.attend,
            out,
            log_sum_exp,
            inputs,
            _array(rotations, _NO_MATRIX),
            cache.keys.numpy(),
            cache.values.numpy(),
            paging.slots.numpy(),
            paging.tiles.numpy(),
            paging.blocks.numpy(),
            float(spec.scale),
            float(spec.softcap),
            spec.window,
            self.num_threads,
        )
        return torch.from_numpy(out), torch.from_numpy(log_sum_exp)

    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], routing.top_k
        chosen, weights = np.empty(shape, np.int32), np.empty(shape, np.float32)
        self._call(
            experts.route,
            chosen,
            weights,
            _array(logits),
            _array(choice_bias, _NO_VECTOR),
            routing.sigmoid,
            routing.groups_by_logits,
            routing.renormalize,
            float(routing.scale),
            (routing.num_groups, routing.top_groups, routing.group_score_size),
        )
        return torch.from_numpy(chosen), torch.from_numpy(weights)

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        out = np.empty((rows.shape[0], outputs.shape[1]), np.float32)
        self._call(experts.combine, out, _array(outputs), _array(rows), _array(weights))
        return torch.from_numpy(out)

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = np.empty(logits.shape[0], np.float32)
        self._call(sampling.log_sum_exp, out, _array(logits))
        return torch.from_numpy(out)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        temperature, top_k, top_p, min_p = map(_array, filters)
        if temperature.any():
            self._call(sampling.filter_logits, _array(logits), temperature, top_k, top_p, min_p)

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        if _array(keys).any():
            self._call(sampling.add_noise, _array(logits), _array(keys))

    def argmax(self, logits: Tensor) -> Tensor:
        return torch.from_numpy(_array(logits).argmax(axis=1))  # NumPy's is vectorised


def _array(tensor: Tensor | None, absent: Any = None) -> Array:
    if tensor is None:
        return absent
    assert tensor.is_contiguous(), "the kernels index memory directly"
    return tensor.numpy()


def _ready(matrices: Matrices, carried: Tensor) -> _Panels:
    weight, num_rows, epilogue = matrices.weight, matrices.num_rows, matrices.epilogue
    bias = None if matrices.bias is None else functional.pad(matrices.bias, (0, -num_rows % PANEL))
    factors = _array(matrices.scaling.factors) if matrices.scaling else None
    arrays = _array(carried), factors, _array(bias, _NO_MATRIX)
    finish = int(epilogue.activation), epilogue.gated, float(epilogue.softcap)
    return _Panels(weight, bias, num_rows, epilogue, arrays, finish, scaling=matrices.scaling)
