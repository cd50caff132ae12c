"""Rounding a matmul's inputs to FP8 or bf16, and its weights' bits into 12."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.jit import (
    Array,
    Float,
    Int,
    address,
    advance,
    kernel,
    scalar,
    share_of,
    stack_words,
)
from megarun.ops.cpu.matmul_bf16 import narrow_to_bfloat16, pair_inputs
from megarun.ops.cpu.simd import bits_of, float_of, widen
from megarun.ops.cpu.target import LANES, PANEL, RARE
from megarun.ops.formats import LARGEST
from megarun.ops.types import Recipe

_MAX_FLOAT = float(np.finfo(np.float32).max)
_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL_BITS = (127 - 6) << 23  # of E4M3


@scalar
def nearest_e4m3(x: Float) -> Float:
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
                rounded[i] = nearest_e4m3(values[i] * scale) * factor


@kernel
def to_bfloat16(out: Array, x: Array, part: int, num_parts: int) -> None:
    """They stay fp32; or, in an `out` half as wide, each two become one word."""
    width = out.shape[1]
    for row in share_of(len(x), part, num_parts):
        values, target = advance(address(x), row * x.shape[1]), advance(address(out), row * width)
        if width < x.shape[1]:
            pair_inputs(target, values, x.shape[1])
            continue
        for i in range(width):
            target[i] = widen(narrow_to_bfloat16(values[i]))


@scalar
def _best_base(values: Array, panel: int) -> Int:
    """The least of the 16 exponents that most of a sample of the panel has, in a bf16's place."""
    counts, first = stack_words(256), advance(address(values), panel * PANEL * values.shape[1])
    for exponent in range(256):
        counts[exponent] = 0
    for i in range(0, PANEL * values.shape[1], 7):
        counts[first[i] >> 7 & 0xFF] += 1
    best, most, within = 0, 0, 0
    for exponent in range(256):
        within += counts[exponent] - (counts[exponent - 16] if exponent >= 16 else 0)
        if within > most:
            best, most = max(exponent - 15, 0), within
    return best << 7


@kernel
def to_12_bits(
    halves: Array,  # [panels, steps, 3 * PANEL], as `weight_codes.py` describes
    bases: Array,  # [panels]
    values: Array,  # bf16 [panels * PANEL, 4 * steps]
    as_pairs: bool,
    part: int,
    num_parts: int,
) -> None:
    """A rare step gets only its mark."""
    depth = values.shape[1]
    # From a weight to the other in its word, and to its like in the next vector.
    to_partner, to_second = (1, LANES * depth) if as_pairs else (LANES * depth, 1)
    for panel in share_of(len(bases), part, num_parts):
        base = _best_base(values, panel)
        bases[panel] = base * 0x10001
        for step in range(halves.shape[1]):
            out, spill = advance(address(halves), (panel * halves.shape[1] + step) * 3 * PANEL), 0
            first = advance(address(values), panel * PANEL * depth + 4 * step)
            for at in range(PANEL):
                four = advance(first, at // 2 * depth + at % 2 * to_partner)
                a, b = four[0] - base, four[to_second] - base
                c, d = four[2] - base, four[2 + to_second] - base
                spill |= (a | b | c | d) & 0x7800
                out[at] = a | (d & 0xF) << 11
                out[at + PANEL] = b | (d & 0xF0) << 7
                out[at + 2 * PANEL] = c | (d & 0x700) << 3 | (d & 0x8000) >> 1
            if spill or (out[0] & out[1]) == RARE & 0xFFFF:
                out[0] = out[1] = RARE & 0xFFFF
