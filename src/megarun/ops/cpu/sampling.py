"""Log-sum-exp, penalties, filters, noise and the pick, on rows of logits."""

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from megarun.ops.cpu.elementwise import exp, log, minus_log_complement
from megarun.ops.cpu.jit import (
    Array,
    Float,
    Int,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    scalar,
    share_of,
)
from megarun.ops.cpu.simd import bits_of, max_of, sum_of


@kernel
def log_sum_exp(out: Array, logits: Array, scratch: Array, part: int, num_parts: int) -> None:
    size = logits.shape[1]
    weights = advance(address(scratch), part * size)
    for index in share_of(len(logits), part, num_parts):
        row = advance(address(logits), index * size)
        top = max_of(row, size)
        for i in range(size):
            weights[i] = exp(row[i] - top)
        out[index] = top + np.log(sum_of(weights, size))


@scalar
def _penalized(logit: Float, mark: Int, bias: Float, amounts: Pointer) -> Float:
    """A mark is twice the token's count in the answer, plus 1 if it is a repeat."""
    shift = -amounts[2] - (mark >> 1) * amounts[3] if mark > 1 else 0.0
    divisor = f32(amounts[0] if logit > 0 else amounts[1]) if mark & 1 else f32(1)
    return logit / divisor + f32(shift + bias)


@kernel
def penalize(
    logits: Array,
    token_ids: Array,
    tables: Array,
    all_integers: Array,
    all_amounts: Array,
    bias_ids: Array,
    biases: Array,
    scratch: Array,  # int32 [parts, vocabulary]
    part: int,
    num_parts: int,
) -> None:
    size, length = logits.shape[1], token_ids.shape[1]
    marks = advance(address(scratch), part * size)
    for i in range(size):
        marks[i] = 0
    for index in share_of(len(all_integers), part, num_parts):
        own = advance(address(all_integers), 9 * index)
        amounts = advance(address(all_amounts), 4 * index)
        row, table = advance(address(logits), own[0] * size), own[1]
        first_repeat, first_new, end = own[2], own[3], own[4]
        for block in range(min(first_repeat, first_new) // length, (end - 1) // length + 1):
            ids = advance(address(token_ids), (tables[table, block] - block) * length)
            stop = min(end, (block + 1) * length)
            for at in range(max(first_repeat, block * length), stop):
                marks[ids[at]] |= 1
            for at in range(max(first_new, block * length), stop):
                marks[ids[at]] += 2
        for at in range(own[5], own[6]):
            i = bias_ids[at]
            row[i], marks[i] = _penalized(row[i], marks[i], biases[at], amounts), 0
        for i in range(size):
            if marks[i]:
                row[i], marks[i] = _penalized(row[i], marks[i], 0.0, amounts), 0
        if token_ids[tables[table, (end - 1) // length], (end - 1) % length] == own[7]:
            row[own[8]] -= f32(np.inf)


@kernel
def mask_logits(logits: Array, rows: Array, bits: Array, part: int, num_parts: int) -> None:
    size = logits.shape[1]
    for index in share_of(len(rows), part, num_parts):
        row = advance(address(logits), rows[index] * size)
        for start in range(0, size, 8):
            byte = bits[index, start >> 3]
            if byte != 0xFF:
                for i in range(min(8, size - start)):
                    row[start + i] += f32(0) if byte >> i & 1 else f32(-np.inf)


@scalar
def _rank(x: Float) -> Int:
    """An integer that orders floats as their values do."""
    bits = bits_of(x + f32(0))  # adding zero makes -0 equal to 0
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def _find_edge(ranks: Array, weights: Array, limit: float) -> tuple[Int, Int]:
    """The lowest rank with at most `limit` weight above it, and that weight.

    Bisection needs no sort, and the weights are integers, so their sums are exact.
    """
    low, high, weight_above = np.int64(-(2**31)), np.int64(2**31 - 1), 0
    while low < high:
        middle, total = np.int32((low + high) >> 1), 0
        for i in range(len(ranks)):
            total += weights[i] * (ranks[i] > middle)
        if total <= limit:
            high, weight_above = np.int64(middle), total
        else:
            low = np.int64(middle) + 1
    return int(low), weight_above


@helper
def _keep_top_k(row: Pointer, ranks: Array, weights: Array, top_k: int) -> None:
    for i in range(len(ranks)):
        weights[i] = 1
    edge, _ = _find_edge(ranks, weights, top_k - 1.0)
    for i in range(len(ranks)):
        row[i] = f32(-np.inf) if ranks[i] < edge else row[i]


@helper
def _keep_top_p(row: Pointer, ranks: Array, weights: Array, top: Float, top_p: Float) -> None:
    total = 0
    for i in range(len(ranks)):
        weights[i] = np.int64(exp(row[i] - top) * f32(2**40))
        total += weights[i]
    limit = np.float64(top_p) * total
    edge, weight_before = _find_edge(ranks, weights, limit)
    for i in range(len(ranks)):
        row[i] = f32(-np.inf) if ranks[i] < edge else row[i]
    for i in range(len(ranks)):
        if ranks[i] == edge:
            if weight_before > limit:
                row[i] = -np.inf
            weight_before += weights[i]


@kernel
def filter_logits(
    logits: Array,
    temperature: Array,
    top_k: Array,
    top_p: Array,
    min_p: Array,
    all_ranks: Array,
    all_weights: Array,
    part: int,
    num_parts: int,
) -> None:
    size = logits.shape[1]
    ranks, weights = all_ranks[part], all_weights[part]
    for index in share_of(len(logits), part, num_parts):
        divisor, least = temperature[index], min_p[index]
        if divisor == 0:
            continue
        row = advance(address(logits), index * size)
        for i in range(size):
            row[i] /= divisor
            ranks[i] = _rank(row[i])
        top = max_of(row, size)
        if 0 < top_k[index] < size:
            _keep_top_k(row, ranks, weights, top_k[index])
        if top_p[index] < 1:
            _keep_top_p(row, ranks, weights, top, top_p[index])
        if least > 0:
            for i in range(size):
                row[i] = f32(-np.inf) if exp(row[i] - top) < least else row[i]


@scalar
def _scramble(bits: Int) -> Int:
    bits = u32(u32(bits ^ (bits >> u32(16))) * u32(0x85EBCA6B))
    bits = u32(u32(bits ^ (bits >> u32(13))) * u32(0xC2B2AE35))
    return u32(bits ^ (bits >> u32(16)))


@kernel
def add_noise(logits: Array, keys: Array, part: int, num_parts: int) -> None:
    size = logits.shape[1]
    for index in share_of(len(logits), part, num_parts):
        low, high = u32(keys[index, 0]), u32(keys[index, 1])
        if low == 0 and high == 0:
            continue
        row = advance(address(logits), index * size)
        for i in range(size):
            bits = _scramble(u32(_scramble(u32(u32(i) ^ low)) + high))
            uniform = min((f32(bits) + f32(0.5)) * f32(2.0**-32), f32(1 - 2.0**-24))
            row[i] -= log(minus_log_complement(uniform))


@kernel
def argmax(out: Array, logits: Array, part: int, num_parts: int) -> None:
    size = logits.shape[1]
    for index in share_of(len(logits), part, num_parts):
        row = advance(address(logits), index * size)
        top, first, has_nan = max_of(row, size), np.int32(size), np.int32(0)
        for i in range(size):  # with no early exit, so that it is vectorised
            first = min(first, np.int32(i) if row[i] == top else np.int32(size))
            has_nan |= np.int32(row[i] != row[i])
        out[index] = first if has_nan == 0 and abs(top) < np.inf else -1
