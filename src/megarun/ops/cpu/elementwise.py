"""Kernels that work a row at a time: activations, gates, copies and norms.

`exp`, `log` and the like are written out here, because LLVM cannot vectorise calls into the C
library. A value gets the same bits in a vector as in a loop's scalar tail.
"""

import math

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.jit import (
    Array,
    Float,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    scalar,
    share_of,
)
from megarun.ops.cpu.simd import bits_of, float_of, fma, sum_of, use_whole_vectors, widen
from megarun.ops.cpu.target import PANEL
from megarun.ops.types import Activation

_LOG_2 = math.log(2)
_LOG_2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23  # adding it leaves a float's nearest integer in the low bits
_SQRT_HALF_BITS = 0x3F3504F3
_TANH_GELU_SCALE = 2 * math.sqrt(2 / math.pi)


@scalar
def exp(x: Float) -> Float:
    """Exactly 0 below -87, where the result would be subnormal and slow."""
    bounded = f32(88) if x > f32(88) else x
    rounded = fma(bounded, 1 / _LOG_2, _ROUNDER)
    power = rounded - f32(_ROUNDER)
    r = fma(power, _LOG_2_HIGH - _LOG_2, fma(power, -_LOG_2_HIGH, bounded))
    series = fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24)
    series = fma(fma(fma(fma(series, r, 1 / 6), r, 1 / 2), r, 1.0), r, 1.0)
    result = series * float_of((bits_of(rounded) + 127) << 23)
    return f32(0) if x < f32(-87) else result


@scalar
def _twice_atanh(s: Float) -> Float:
    """`log((1 + s) / (1 - s))`, for |s| up to 0.18."""
    square = s * s
    return s * fma(fma(fma(fma(square, 2 / 9, 2 / 7), square, 2 / 5), square, 2 / 3), square, 2.0)


@scalar
def log(x: Float) -> Float:
    """For positive, finite, normal numbers."""
    power = (bits_of(x) - _SQRT_HALF_BITS) >> 23
    mantissa = float_of(bits_of(x) - (power << 23))
    return fma(f32(power), _LOG_2, _twice_atanh((mantissa - f32(1)) / (mantissa + f32(1))))


@scalar
def minus_log_complement(u: Float) -> Float:
    """`-log(1 - u)`, precise for small u."""
    near_zero, elsewhere = _twice_atanh(u / (f32(2) - u)), -log(f32(1) - u)
    return near_zero if u < f32(0.25) else elsewhere


@scalar
def sigmoid(x: Float) -> Float:
    return f32(1) / (f32(1) + exp(-x))


@scalar
def _tanh(x: Float) -> Float:
    square = x * x
    series = fma(fma(fma(square, 62 / 2835, -17 / 315), square, 2 / 15), square, -1 / 3)
    near_zero, elsewhere = fma(series * square, x, x), fma(sigmoid(x + x), 2.0, -1.0)
    return near_zero if square < f32(0.0625) else elsewhere


@scalar
def soft_cap(x: Float, cap: Float) -> Float:
    return cap * _tanh(x / cap)


@scalar
def _normal_cdf(x: Float) -> Float:
    """From formula 7.1.26 of Abramowitz and Stegun, whose error is below 1.5e-7."""
    t = f32(1) / fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
    series = fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741)
    series = fma(fma(series, t, -0.284496736), t, 0.254829592)
    tail = f32(0.5) * series * t * exp(f32(-0.5) * x * x)
    return tail if x < f32(0) else f32(1) - tail


@helper
def activate(x: Pointer, count: int, activation: int) -> None:
    use_whole_vectors()
    if activation == Activation.SILU.value:
        for i in range(count):
            x[i] *= sigmoid(x[i])
    elif activation == Activation.GELU.value:
        for i in range(count):
            x[i] *= _normal_cdf(x[i])
    elif activation == Activation.GELU_TANH.value:
        for i in range(count):
            x[i] *= sigmoid(x[i] * fma(x[i] * x[i], 0.044715 * _TANH_GELU_SCALE, _TANH_GELU_SCALE))
    elif activation == Activation.QUICK_GELU.value:
        for i in range(count):
            x[i] *= sigmoid(f32(1.702) * x[i])
    elif activation == Activation.RELU.value:
        for i in range(count):
            x[i] = f32(0) if x[i] < f32(0) else x[i]
    elif activation == Activation.SQUARED_RELU.value:
        for i in range(count):
            x[i] = f32(0) if x[i] < f32(0) else x[i] * x[i]
    elif activation == Activation.SIGMOID.value:
        for i in range(count):
            x[i] = sigmoid(x[i])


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


@scalar
def softplus(x: Float) -> Float:
    return max(x, f32(0)) + minus_log_complement(sigmoid(-abs(x)))


@kernel
def xielu(values: Array, constants: Array, part: int, num_parts: int) -> None:
    use_whole_vectors()
    beta, eps = constants[2], constants[3]
    above, below = softplus(constants[0]), beta + softplus(constants[1])
    for token in share_of(len(values), part, num_parts):
        row = advance(address(values), token * values.shape[1])
        for i in range(values.shape[1]):
            x = row[i]
            curve = below * (exp(min(x, eps)) - f32(1) - x)
            row[i] = beta * x + (above * x * x if x > 0 else curve)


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


@kernel
def position_powers(
    out: Array, positions: Array, power: float, period: int, part: int, num_parts: int
) -> None:
    for token in share_of(len(out), part, num_parts):
        out[token, 0] = exp(f32(power) * log(f32(1 + (positions[token] + 1) / period)))


@kernel
def embed(
    out: Array,
    ids: Array,
    panels: Array,  # [1, panels, size, PANEL]
    first_id: int,
    num_rows: int,
    scale: float,
    part: int,
    num_parts: int,
) -> None:
    for token in share_of(len(out), part, num_parts):
        row = ids[token] - first_id
        for i in range(out.shape[1]):
            is_own = 0 <= row < num_rows
            out[token, i] = (
                widen(panels[0, row // PANEL, i, row % PANEL]) * f32(scale) if is_own else 0
            )


@kernel
def copy(
    out: Array,  # [outer, inner, width]
    column: int,
    source: Array,  # its first element
    length: int,
    outer_stride: int,
    inner_stride: int,
    part: int,
    num_parts: int,
) -> None:
    num_outer, num_inner, width = out.shape
    for row in share_of(num_outer * num_inner, part, num_parts):
        target = advance(address(out), row * width + column)
        at = row // num_inner * outer_stride + row % num_inner * inner_stride
        values = advance(address(source), at)
        for i in range(length):
            target[i] = values[i]


@kernel
def take_rows(out: Array, x: Array, rows: Array, part: int, num_parts: int) -> None:
    size = x.shape[1]
    for index in share_of(len(out), part, num_parts):
        target = advance(address(out), index * size)
        values = advance(address(x), rows[index] * size)
        for i in range(size):
            target[i] = values[i]


@kernel
def add(x: Array, y: Array, gate: Array, part: int, num_parts: int) -> None:
    size = x.shape[1]
    for row in share_of(len(x), part, num_parts):
        target, values = advance(address(x), row * size), advance(address(y), row * size)
        factor = gate[row, 0] if gate.size else f32(1)
        for i in range(size):
            target[i] += values[i] * factor


@kernel
def norm(
    out: Array,  # shaped as `x`, and may be `x`
    x: Array,  # [tokens, at least heads * size]
    add: Array,  # shaped as `x`, or empty
    weight: Array,  # [heads * size]
    bias: Array,  # shaped as `weight`, or empty
    room: Array,  # [parts, size]
    epsilon: float,
    centered: bool,
    part: int,
    num_parts: int,
) -> None:
    size = room.shape[1]
    scratch = advance(address(room), part * size)
    for token in share_of(len(x), part, num_parts):
        for start in range(0, len(weight), size):
            at = token * x.shape[1] + start
            source, target = advance(address(x), at), advance(address(out), at)
            if add.size:
                addend = advance(address(add), at)
                for i in range(size):
                    source[i] += addend[i]
            mean = sum_of(source, size) / f32(size) if centered else f32(0)
            for i in range(size):
                scratch[i] = (source[i] - mean) * (source[i] - mean)
            scale = f32(1) / np.sqrt(sum_of(scratch, size) / f32(size) + f32(epsilon))
            weights = advance(address(weight), start)
            for i in range(size):
                scratch[i] = (source[i] - mean) * scale * weights[i]
            if bias.size:
                biases = advance(address(bias), start)
                for i in range(size):
                    scratch[i] += biases[i]
            for i in range(size):
                target[i] = scratch[i]
