"""Kernels that multiply values by a function of others. A program takes a run of one row."""

import triton
import triton.language as tl

from megarun.ops.cuda.functions import Pointer, activate, take_turn

WIDTH = tl.constexpr(1024)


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
