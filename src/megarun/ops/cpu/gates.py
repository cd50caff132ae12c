"""Kernels that multiply values by a function of others."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.functions import activate, log
from megarun.ops.cpu.jit import Array, address, advance, kernel, share_of


@kernel
def gate(
    x: Array,  # its first element
    x_stride: int,
    gates: Array,  # likewise
    gates_stride: int,
    bias: Array,  # [heads], or empty
    room: Array,  # [parts, heads]
    num_rows: int,
    size: int,  # of a head
    activation: int,
    part: int,
    num_parts: int,
) -> None:
    heads = room.shape[1]
    factors = advance(address(room), part * heads)
    for row in share_of(num_rows, part, num_parts):
        values = advance(address(x), row * x_stride)
        source = advance(address(gates), row * gates_stride)
        for head in range(heads):
            factors[head] = source[head]
        for head in range(bias.size):
            factors[head] += bias[head]
        activate(factors, heads, activation)
        if size == 1:
            for head in range(heads):
                values[head] *= factors[head]
        else:
            for head in range(heads):
                own, factor = advance(values, head * size), factors[head]
                for i in range(size):
                    own[i] *= factor


@kernel
def glu(
    out: Array, x: Array, activation: int, limit: float, offset: float, part: int, num_parts: int
) -> None:
    size, top = out.shape[1], f32(limit if limit else np.inf)
    for row in share_of(len(out), part, num_parts):
        target, pairs = advance(address(out), row * size), advance(address(x), 2 * row * size)
        for i in range(size):
            target[i] = top if pairs[2 * i] > top else pairs[2 * i]
        activate(target, size, activation)
        for i in range(size):
            up = top if pairs[2 * i + 1] > top else pairs[2 * i + 1]
            target[i] *= (-top if up < -top else up) + f32(offset)


@kernel
def position_gains(
    out: Array,
    positions: Array,
    strength: float,
    period: int,
    offset: int,
    part: int,
    num_parts: int,
) -> None:
    for token in share_of(len(out), part, num_parts):
        out[token, 0] = f32(1) + f32(strength) * log(f32(1 + (positions[token] + offset) // period))
