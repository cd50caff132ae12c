"""Several residual streams, side by side in a row: how a sublayer reads and writes them."""

import numpy as np
from numpy import float32 as f32

from megarun.ops.cpu.elementwise import exp, sigmoid
from megarun.ops.cpu.jit import (
    Array,
    Float,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    share_of,
    stack_floats,
)
from megarun.ops.cpu.simd import fma, max_of, sum_of, use_whole_vectors

_RUN = 256  # columns at a time


@helper
def _dot(left: Pointer, right: Pointer, count: int) -> Float:
    use_whole_vectors()
    sums = stack_floats(_RUN)
    for i in range(_RUN):
        sums[i] = 0
    for start in range(0, count, _RUN):
        a, b = advance(left, start), advance(right, start)
        for i in range(min(_RUN, count - start)):
            sums[i] = fma(a[i], b[i], sums[i])
    return sum_of(sums, _RUN)


@helper
def _balance(matrix: Pointer, count: int, along: int, across: int, epsilon: Float) -> None:
    """Divide each line, whose values are `along` apart, by its sum."""
    for line in range(count):
        total = f32(0)
        for i in range(count):
            total += matrix[line * across + i * along]
        for i in range(count):
            matrix[line * across + i * along] /= total + epsilon


@kernel
def weights(
    out: Array,  # shaped as `logits`
    streams: Array,
    logits: Array,
    scales: Array,
    bias: Array,
    count: int,
    num_iterations: int,
    epsilon: float,
    norm_epsilon: float,
    is_inside_root: bool,
    part: int,
    num_parts: int,
) -> None:
    width, num_logits, least = streams.shape[1], logits.shape[1], f32(epsilon)
    for token in share_of(len(streams), part, num_parts):
        row, own = advance(address(streams), token * width), address(out[token])
        square = _dot(row, row, width) / f32(width)
        size = np.sqrt(square) + f32(norm_epsilon)
        if is_inside_root:
            size = np.sqrt(square + f32(norm_epsilon))
        for i in range(num_logits):
            own[i] = logits[token, i] / size * scales[min(i // count, 2)] + bias[i]
        for i in range(count):
            own[i] = sigmoid(own[i]) + least
        if num_logits == count:
            continue
        carry = advance(own, 2 * count)
        for source in range(count):
            own[count + source] = f32(2) * sigmoid(own[count + source])
            line = advance(carry, source * count)
            top = max_of(line, count)
            for i in range(count):
                line[i] = exp(line[i] - top)
        _balance(carry, count, 1, count, f32(0))
        for i in range(count * count):
            carry[i] += least
        for iteration in range(num_iterations):
            if iteration:
                _balance(carry, count, 1, count, least)
            _balance(carry, count, count, 1, least)


@helper
def _add_scaled(total: Pointer, terms: Pointer, factor: Float, count: int, is_first: bool) -> None:
    use_whole_vectors()
    for i in range(count):
        total[i] = fma(terms[i], factor, f32(0) if is_first else total[i])


@kernel
def read(
    out: Array,
    streams: Array,
    factors: Array,  # its first element
    stride: int,
    part: int,
    num_parts: int,
) -> None:
    size = out.shape[1]
    for token in share_of(len(out), part, num_parts):
        row, own = address(streams[token]), advance(address(factors), token * stride)
        for stream in range(streams.shape[1] // size):
            terms = advance(row, stream * size)
            _add_scaled(address(out[token]), terms, own[stream], size, stream == 0)


@kernel
def write(
    streams: Array,
    update: Array,
    factors: Array,  # its first element
    stride: int,
    scratch: Array,  # [parts, width of the streams]; empty if nothing is carried between them
    part: int,
    num_parts: int,
) -> None:
    size, width = update.shape[1], streams.shape[1]
    count, old = width // size, advance(address(scratch), part * width)
    for token in share_of(len(streams), part, num_parts):
        row, own = address(streams[token]), advance(address(factors), token * stride)
        for i in range(scratch.shape[1]):
            old[i] = row[i]
        for stream in range(count):
            total = advance(row, stream * size)
            for source in range(count if scratch.size else 0):
                factor = own[count + source * count + stream]
                _add_scaled(total, advance(old, source * size), factor, size, source == 0)
            _add_scaled(total, address(update[token]), own[stream], size, False)


@kernel
def match(out: Array, streams: Array, keys: Array, part: int, num_parts: int) -> None:
    size = streams.shape[1] // out.shape[1]
    for index in share_of(out.size, part, num_parts):
        stream, key = advance(address(streams), index * size), advance(address(keys), index * size)
        score = _dot(stream, key, size) / np.sqrt(f32(size))
        address(out)[index] = np.sqrt(max(abs(score), f32(1e-6))) * np.sign(score)
