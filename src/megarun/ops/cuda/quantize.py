"""E4M3 codes, made and read as bytes so that GPUs without FP8 units can hold them too.

The top bits of a float16 have a code's layout, with an exponent whose bias is 8 more.
"""

import triton
import triton.language as tl

from megarun.ops import fp8
from megarun.ops.cuda.functions import Block, Pointer, Scalar, take_turn
from megarun.ops.types import Recipe

_LARGEST = tl.constexpr(fp8.LARGEST)
_DELAYED = tl.constexpr(Recipe.DELAYED.value)
_MXFP8 = tl.constexpr(Recipe.MXFP8.value)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SMALLEST_NORMAL_BITS = tl.constexpr((127 - 6) << 23)  # of E4M3


@triton.jit
def _encode(x: Block) -> Block:
    x = tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST)
    exponent = tl.maximum(x.to(tl.int32, bitcast=True) & _EXPONENT_BITS, _SMALLEST_NORMAL_BITS)
    # In a sum with this, the last bit of an fp32 is worth the last bit of x's code.
    rounder = exponent.to(tl.float32, bitcast=True) * (1.5 * 2**20)
    bits = ((x + rounder - rounder) * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True)
    return ((bits >> 8) & -0x80 | (bits >> 7) & 0x7F).to(tl.int8)


@triton.jit
def decode(codes: Block) -> Block:
    return ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True) * 256


@triton.jit
def _scale(source: Block, recipe: tl.constexpr) -> Block:
    if recipe == _DELAYED:
        scale = source
    elif recipe == _MXFP8:
        # 448 is 1.75 * 2^8, and a fraction above 1.75 carries into the exponent.
        power = ((source.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 127 - 8
        scale = ((127 - tl.maximum(power, -126)) << 23).to(tl.float32, bitcast=True)
    else:
        source = tl.where((source > 0) & (source < float("inf")), source, _LARGEST)
        scale = tl.minimum(tl.div_rn(tl.zeros_like(source) + _LARGEST, source), 3.4028234e38)
    return scale


@triton.jit(do_not_specialize=["basis_stride"])
def quantize(
    codes: Pointer,  # int8 [rows, depth]
    factors: Pointer,  # [rows, blocks]
    x: Pointer,
    basis: Pointer,  # [rows], or None
    basis_stride: Scalar,
    recipe: tl.constexpr,
    depth: tl.constexpr,
    num_blocks: tl.constexpr,
    block_width: tl.constexpr,  # a power of two
) -> None:
    """Each program takes a row."""
    take_turn()
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(num_blocks))
    columns = blocks[:, None] * block_width + tl.arange(0, block_width)[None, :]
    values = tl.load(x + row * depth + columns, mask=columns < depth, other=0.0).to(tl.float32)
    # As integers, sizes keep their order and NaN is the largest.
    top = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    source = top.to(tl.float32, bitcast=True)
    if basis is not None:
        source = tl.load(basis + row * basis_stride + 0 * blocks)
    scale = _scale(source, recipe)
    tl.store(codes + row * depth + columns, _encode(values * scale[:, None]), mask=columns < depth)
    factor = tl.div_rn(tl.zeros_like(scale) + 1, scale)
    factor = tl.where(top < _EXPONENT_BITS, factor, float("nan"))
    tl.store(factors + row * num_blocks + blocks, factor, mask=blocks < num_blocks)
