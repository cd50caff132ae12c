"""Kernels that work a row at a time: activations, gates, norms and FP8 rounding."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from megarun.ops import formats
from megarun.ops.types import Activation, Recipe

# One type to Triton, whose compiler accepts no annotations but its own.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

_SILU = tl.constexpr(Activation.SILU.value)
_GELU = tl.constexpr(Activation.GELU.value)
_GELU_TANH = tl.constexpr(Activation.GELU_TANH.value)
_QUICK_GELU = tl.constexpr(Activation.QUICK_GELU.value)
_RELU = tl.constexpr(Activation.RELU.value)
_SQUARED_RELU = tl.constexpr(Activation.SQUARED_RELU.value)
_SIGMOID = tl.constexpr(Activation.SIGMOID.value)

WIDTH = tl.constexpr(1024)

_LARGEST = tl.constexpr(formats.LARGEST)
_DELAYED = tl.constexpr(Recipe.DELAYED.value)
_MXFP8 = tl.constexpr(Recipe.MXFP8.value)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SMALLEST_NORMAL_BITS = tl.constexpr((127 - 6) << 23)  # of E4M3


@triton.jit
def take_turn() -> None:
    """Every kernel must begin with this: from Hopper on, it is launched before the last has ended.

    It waits for that one's writes, then lets the next be launched, which hides the launch's delay.
    """
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def sigmoid(x: Block) -> Block:
    return 1 / (1 + tl.exp(tl.minimum(-x, 88.0)))


@triton.jit
def softplus(x: Block) -> Block:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a small step.
    series = small * (1 - small * (0.5 - small * (1 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@triton.jit
def soft_cap(x: Block, cap: tl.constexpr) -> Block:
    return cap * (2 * sigmoid(x * (2 / cap)) - 1)


@triton.jit
def activate(x: Block, activation: tl.constexpr) -> Block:
    if activation == _SILU:
        x = x * sigmoid(x)
    elif activation == _GELU:
        x = 0.5 * x * (1 + tl.math.erf(x * 0.7071067811865476))
    elif activation == _GELU_TANH:
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == _QUICK_GELU:
        x = x * sigmoid(1.702 * x)
    elif activation == _RELU:
        x = tl.where(x < 0, 0.0, x)
    elif activation == _SQUARED_RELU:
        x = tl.where(x < 0, 0.0, x * x)
    elif activation == _SIGMOID:
        x = sigmoid(x)
    return x


# In `gate`, `glu` and `xielu`, a program takes a run of one row.


@triton.jit
def gate(
    x: Pointer,
    gates: Pointer,
    bias: Pointer,  # [heads], or None
    x_stride: tl.constexpr,
    gates_stride: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,  # of a head
    activation: tl.constexpr,
) -> None:
    take_turn()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside, at = columns < heads * size, x + row * x_stride + columns
    factors = tl.load(gates + row * gates_stride + columns // size, inside, 0.0).to(tl.float32)
    if bias is not None:
        factors += tl.load(bias + columns // size, inside, 0.0)
    tl.store(at, tl.load(at, inside, 0.0).to(tl.float32) * activate(factors, activation), inside)


@triton.jit
def glu(
    out: Pointer,
    x: Pointer,
    size: tl.constexpr,
    activation: tl.constexpr,
    limit: tl.constexpr,
    offset: tl.constexpr,
) -> None:
    take_turn()
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    inside, at = columns < size, tl.program_id(0).to(tl.int64) * size + columns
    pairs = tl.load(x + 2 * at[:, None] + tl.arange(0, 2)[None, :], inside[:, None], 0.0)
    gates, ups = tl.split(pairs)
    if limit > 0:
        gates = tl.where(gates > limit, limit, gates)
        ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
    tl.store(out + at, activate(gates, activation) * (ups + offset), inside)


@triton.jit
def xielu(values: Pointer, constants: Pointer, size: tl.constexpr) -> None:
    """Apertus's activation, whose constants are learned."""
    take_turn()
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    at = values + tl.program_id(0).to(tl.int64) * size + columns
    x, beta = tl.load(at, columns < size, 0.0).to(tl.float32), tl.load(constants + 2)
    above = softplus(tl.load(constants)) * x * x
    below = tl.exp(tl.minimum(x, tl.load(constants + 3))) - 1 - x
    below *= beta + softplus(tl.load(constants + 1))
    tl.store(at, tl.where(x > 0, above, below) + beta * x, columns < size)


@triton.jit
def norm(
    out: Pointer,
    x: Pointer,  # [tokens, stride]; program (token, head) takes `size` of a row
    add: Pointer,  # or None
    weight: Pointer,  # [heads, size]
    bias: Pointer,  # or None
    stride: tl.constexpr,
    size: tl.constexpr,
    epsilon: tl.constexpr,
    centered: tl.constexpr,
) -> None:
    take_turn()
    lanes = tl.arange(0, triton.next_power_of_2(size))
    inside, columns = lanes < size, tl.program_id(1) * size + lanes
    at = tl.program_id(0).to(tl.int64) * stride + columns
    values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    if add is not None:
        values += tl.load(add + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(x + at, values, mask=inside)
    if centered:
        values = tl.where(inside, values - tl.sum(values) / size, 0.0)
    values *= 1 / tl.sqrt_rn(tl.sum(values * values) / size + epsilon)
    values *= tl.load(weight + columns, mask=inside, other=0.0)
    if bias is not None:
        values += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(out + at, values, mask=inside)


# E4M3 codes, made and read as bytes so that GPUs without FP8 units can hold them too.
# The top bits of a float16 have a code's layout, with an exponent whose bias is 8 more.


@triton.jit
def encode(x: Block) -> Block:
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
    tl.store(codes + row * depth + columns, encode(values * scale[:, None]), mask=columns < depth)
    factor = tl.div_rn(tl.zeros_like(scale) + 1, scale)
    factor = tl.where(top < _EXPONENT_BITS, factor, float("nan"))
    tl.store(factors + row * num_blocks + blocks, factor, mask=blocks < num_blocks)
