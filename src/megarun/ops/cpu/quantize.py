"""Rounding a product's inputs to FP8. They stay fp32, in which the CPU multiplies."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.jit import Array, Float, Int, address, advance, kernel, scalar, share_of
from megarun.ops.cpu.simd import bits_of, float_of
from megarun.ops.fp8 import LARGEST
from megarun.ops.types import Recipe

_MAX_FLOAT = float(np.finfo(np.float32).max)
_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL_BITS = (127 - 6) << 23  # of E4M3


@scalar
def _nearest_code(x: Float) -> Float:
    x = min(max(x, f32(-LARGEST)), f32(LARGEST))
    # In a sum with this, the last bit of an fp32 is worth the last bit of x's code.
    rounder = float_of(max(bits_of(x) & _EXPONENT_BITS, _SMALLEST_NORMAL_BITS)) * f32(1.5 * 2**20)
    return (x + rounder) - rounder


@scalar
def _scale(source: Float, recipe: Int) -> Float:
    if recipe == Recipe.DELAYED.value:
        return source
    if recipe == Recipe.MXFP8.value:
        # 448 is 1.75 * 2^8, and a fraction above 1.75 carries into the exponent.
        power = ((bits_of(source) + 0x1FFFFF) >> 23) - 127 - 8
        return float_of((127 - max(power, -126)) << 23)
    return min(f32(LARGEST) / source, f32(_MAX_FLOAT)) if 0 < source < np.inf else f32(1)


@kernel
def quantize(
    out: Array,
    x: Array,  # [tokens, inputs]
    basis: Array,  # [tokens], or empty
    recipe: int,
    block_size: int,
    part: int,
    num_parts: int,
) -> None:
    num_rows, depth = x.shape
    for row in share_of(num_rows, part, num_parts):
        for start in range(0, depth, block_size):
            at, count = row * depth + start, min(block_size, depth - start)
            values, rounded = advance(address(x), at), advance(address(out), at)
            top = 0  # as integers, sizes keep their order and NaN is the largest
            for i in range(count):
                top = max(top, bits_of(values[i]) & 0x7FFFFFFF)
            scale = _scale(basis[row] if basis.size else float_of(top), recipe)
            factor = f32(1) / scale if top < _EXPONENT_BITS else f32(np.nan)
            for i in range(count):
                rounded[i] = _nearest_code(values[i] * scale) * factor
