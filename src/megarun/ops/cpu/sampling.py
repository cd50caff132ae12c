"""Log-sum-exp, filters and noise, on rows of logits."""

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from megarun.ops.cpu.functions import exp, log, minus_log_complement
from megarun.ops.cpu.jit import Array, Float, Int, Pointer, address, advance, helper, kernel, scalar
from megarun.ops.cpu.simd import bits_of, max_of, sum_of


@kernel()
def log_sum_exp(out: Array, logits: Array) -> None:
    size = logits.shape[1]
    weights = np.empty(size, np.float32)
    for index in range(len(logits)):
        row = advance(address(logits), index * size)
        top = max_of(row, size)
        for i in range(size):
            weights[i] = exp(row[i] - top)
        out[index] = top + np.log(sum_of(address(weights), size))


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
    weights[:] = 1
    edge, _ = _find_edge(ranks, weights, top_k - 1.0)
    for i in range(len(ranks)):
        row[i] = f32(-np.inf) if ranks[i] < edge else row[i]


@helper
def _keep_top_p(row: Pointer, ranks: Array, weights: Array, top: Float, top_p: Float) -> None:
    for i in range(len(ranks)):
        weights[i] = np.int64(exp(row[i] - top) * f32(2**40))
    limit = np.float64(top_p) * weights.sum()
    edge, weight_before = _find_edge(ranks, weights, limit)
    for i in range(len(ranks)):
        row[i] = f32(-np.inf) if ranks[i] < edge else row[i]
    for i in range(len(ranks)):
        if ranks[i] == edge:
            if weight_before > limit:
                row[i] = -np.inf
            weight_before += weights[i]


@kernel()
def filter_logits(
    logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array
) -> None:
    size = logits.shape[1]
    ranks, weights = np.empty(size, np.int32), np.empty(size, np.int64)
    for index in range(len(logits)):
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


@kernel()
def add_noise(logits: Array, keys: Array) -> None:
    size = logits.shape[1]
    for index in range(len(logits)):
        low, high = u32(keys[index, 0]), u32(keys[index, 1])
        if low == 0 and high == 0:
            continue
        row = advance(address(logits), index * size)
        for i in range(size):
            bits = _scramble(u32(_scramble(u32(u32(i) ^ low)) + high))
            uniform = min((f32(bits) + f32(0.5)) * f32(2.0**-32), f32(1 - 2.0**-24))
            row[i] -= log(minus_log_complement(uniform))
