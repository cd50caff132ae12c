"""Paged attention, as two matmuls around a softmax.

A block holds keys as [groups, key_size, BLOCK_SIZE] and values as [groups, BLOCK_SIZE, padded
value_size], so that both are panels for `multiply_tile`. Every sum runs in the order of position,
and a key that a query cannot see adds an exact zero, so tiling does not change a query's bits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy import float32 as f32

from megarun.ops.cpu.elementwise import exp, log, soft_cap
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
from megarun.ops.cpu.matmul_bf16 import (
    AMX,
    VECTORS,
    Unit,
    nearest_bfloat16,
    pair_inputs,
    tile_in_pairs,
)
from megarun.ops.cpu.quantize import nearest_e4m3
from megarun.ops.cpu.simd import max_of, multiply_tile, sum_of, use_whole_vectors
from megarun.ops.cpu.target import BLOCK_SIZE, CHUNK, E4M3_SHRINKAGE, LANES, PANEL

Scoring = tuple[float, float, int, bool]  # an AttentionSpec's scale, softcap, window and chunked
_RESULT_TAIL = 16  # holds two numbers, and keeps the next row on a cache line


@scalar
def narrowed(stored: Array, value: Float) -> Float:
    """`value` in the type of `stored`, to the nearest."""
    if stored.itemsize == 1:
        value = nearest_e4m3(value) / f32(E4M3_SHRINKAGE)
    return _narrow(address(stored), value)


@intrinsic
def _narrow(typing_context: Any, like: Any, value: Any) -> Any:
    """The integer types stand for narrow floats, as in `jit.py`. E4M3 is a float16's top bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, short = args[1], ir.IntType(16)
        if like.dtype == types.float32:
            return value
        if like.dtype == types.uint16:
            return nearest_bfloat16(builder, value)
        for order, edge in (">", value.type(65504.0)), ("<", value.type(-65504.0)):
            value = builder.select(builder.fcmp_ordered(order, value, edge), edge, value)
        bits = builder.bitcast(builder.fptrunc(value, ir.HalfType()), short)
        if like.dtype == types.int16:
            return bits
        sign = builder.and_(builder.lshr(bits, short(8)), short(0x80))
        return builder.trunc(
            builder.or_(sign, builder.lshr(builder.shl(bits, short(2)), short(9))), ir.IntType(8)
        )

    return like.dtype(like, types.float32), generate


@kernel
def rotations(
    out: Array,
    positions: Array,
    frequencies: Array,
    scale: float,
    lag: int,
    part: int,
    num_parts: int,
) -> None:
    half = len(frequencies)
    for token in share_of(len(positions), part, num_parts):
        for i in range(half):
            angle = f32(positions[token] - lag) * frequencies[i]
            out[token, i] = math.cos(angle) * f32(scale)
            out[token, half + i] = math.sin(angle) * f32(scale)


@scalar
def rotate_heads(row: Pointer, count: int, size: int, turns: Array, token: int) -> None:
    half = turns.shape[1] // 2
    cos = advance(address(turns), token * 2 * half)
    sin = advance(cos, half)
    for head in range(count):
        first = advance(row, head * size)
        second = advance(first, half)
        for i in range(half):
            a, b = first[i], second[i]
            first[i], second[i] = a * cos[i] - b * sin[i], b * cos[i] + a * sin[i]


@kernel
def rotate_and_store(
    qkv: Array,
    turns: Array,
    keys: Array,
    values: Array,
    slots: Array,
    heads: int,
    value_size: int,
    part: int,
    num_parts: int,
) -> None:
    _, groups, key_size, _ = keys.shape
    has_values = qkv.shape[1] > (heads + groups) * key_size
    for token in share_of(len(qkv), part, num_parts):
        row = advance(address(qkv), token * qkv.shape[1])
        rotate_heads(row, heads + groups, key_size, turns, token)
        if slots[token] < 0:
            continue
        block, offset = divmod(slots[token], BLOCK_SIZE)
        for group in range(groups):
            key = advance(row, (heads + group) * key_size)
            for i in range(key_size):
                keys[block, group, i, offset] = narrowed(keys, key[i])
            value = advance(key, key_size - value_size)
            if has_values:
                value = advance(row, (heads + groups) * key_size + group * value_size)
            for i in range(value_size):
                values[block, group, offset, i] = narrowed(values, value[i])
            for i in range(value_size, values.shape[3]):
                values[block, group, offset, i] = 0


@helper
def to_weights(
    scores: Pointer, count: int, scale: Float, softcap: Float, slope: Float
) -> tuple[Float, Float]:
    """Turn scores into unnormalised softmax weights. Returns the top score and their sum."""
    use_whole_vectors()
    if softcap:
        for i in range(count):
            capped = soft_cap(scores[i] * scale, softcap)
            scores[i] = scores[i] if scores[i] == f32(-np.inf) else capped
        scale = f32(1)
    if slope:
        for i in range(count):
            scores[i] = scores[i] * scale - slope * f32(count - 1 - i)
        scale = f32(1)
    top = max(max_of(scores, count) * scale, f32(-1e30))
    for i in range(-(-count // LANES) * LANES):  # what follows is cleared, and a tail is slow
        scores[i] = exp(scores[i] * scale - top)
    return top, sum_of(scores, count)


@scalar
def first_visible(position: int, window: int, chunked: bool) -> int:
    if not window:
        return 0
    return position // window * window if chunked else max(position + 1 - window, 0)


@scalar
def _in_chunks(count: int) -> int:
    return -(-count // CHUNK) * CHUNK


@scalar
def _copy_query(out: Pointer, query: Pointer, key_size: int, as_pairs: bool) -> None:
    for i in range(key_size):
        out[i] = query[i]
    if as_pairs:
        for i in range(key_size, _in_chunks(key_size)):
            out[i] = 0
        pair_inputs(out, out, _in_chunks(key_size))


def _rows_attender(multiply: Callable[..., None], as_pairs: bool) -> Any:
    @helper
    def attend_rows(
        results: Pointer,  # for each row: weighted values, top score, total
        queries: Pointer,  # [rows, key_size in whole chunks]
        rows: tuple[int, int, int],  # the first, from position 0; how many; how many a token
        scores: Pointer,  # scratch, [rows, stride]
        stride: int,
        keys: Array,
        values: Array,
        blocks: Pointer,
        group: int,
        slopes: Array,
        scoring: Scoring,
    ) -> None:
        scale, softcap, window, chunked = scoring
        _, groups, key_size, _ = keys.shape
        first_row, num_rows, per_token = rows
        value_width = values.shape[3]
        result_stride, end = value_width + _RESULT_TAIL, (first_row + num_rows - 1) // per_token + 1
        first_block = first_visible(first_row // per_token, window, chunked) // BLOCK_SIZE
        last_block = (end - 1) // BLOCK_SIZE
        origin = advance(scores, -first_block * BLOCK_SIZE)  # indexed by position

        for index in range(first_block, last_block + 1):
            out = advance(origin, index * BLOCK_SIZE)
            if blocks[index] < 0:
                for row in range(num_rows):
                    for i in range(BLOCK_SIZE):
                        out[row * stride + i] = -np.inf
                continue
            following = blocks[min(index + 1, last_block)]
            panel = advance(address(keys), (blocks[index] * groups + group) * key_size * BLOCK_SIZE)
            ahead = advance(address(keys), (following * groups + group) * key_size * BLOCK_SIZE)
            for at in range(0, BLOCK_SIZE, PANEL):
                target, source = advance(out, at), advance(panel, at)
                multiply(
                    target, stride, queries, _in_chunks(key_size), source, BLOCK_SIZE,
                    num_rows, key_size, False, advance(ahead, at), keys.itemsize * BLOCK_SIZE,
                )  # fmt: skip

        for row in range(num_rows):
            weights = advance(origin, row * stride)
            stop = (first_row + row) // per_token + 1
            start = first_visible(stop - 1, window, chunked)
            slope = (
                slopes[group * per_token + (first_row + row) % per_token] if slopes.size else f32(0)
            )
            seen = advance(weights, start)
            top, total = to_weights(seen, stop - start, f32(scale), f32(softcap), slope)
            for i in range(first_block * BLOCK_SIZE, start):
                weights[i] = 0
            for i in range(stop, _in_chunks(end)):
                weights[i] = 0
            if as_pairs:
                first = advance(scores, row * stride)
                pair_inputs(first, first, _in_chunks(end) - first_block * BLOCK_SIZE)
            result = advance(results, row * result_stride)
            for i in range(value_width):
                result[i] = 0
            result[value_width], result[value_width + 1] = top, total

        for index in range(first_block, last_block + 1):
            if blocks[index] < 0:
                continue
            following = blocks[min(index + 1, last_block)]
            weights = advance(scores, (index - first_block) * BLOCK_SIZE // (2 if as_pairs else 1))
            panel = advance(
                address(values), (blocks[index] * groups + group) * BLOCK_SIZE * value_width
            )
            ahead = advance(
                address(values), (following * groups + group) * BLOCK_SIZE * value_width
            )
            # Slots past the end hold whatever was in memory, and 0 * NaN is not 0.
            depth = min(BLOCK_SIZE, end - index * BLOCK_SIZE)
            for at in range(0, value_width, PANEL):
                target, source = advance(results, at), advance(panel, at)
                multiply(
                    target, result_stride, weights, stride, source, value_width,
                    num_rows, depth, True, advance(ahead, at), values.itemsize * value_width,
                )  # fmt: skip

    return attend_rows


def _attention(pairs_on: Unit | None) -> Any:
    """With `pairs_on`, that unit multiplies, and both sides of both matmuls are bf16s."""
    prepare, as_pairs = (pairs_on or VECTORS).prepare, pairs_on is not None
    attend_rows = _rows_attender(tile_in_pairs(pairs_on) if pairs_on else multiply_tile, as_pairs)

    @kernel
    def attend(
        out: Array,  # [tokens, heads * value_size]
        log_sum_exp: Array,  # [tokens, heads]
        qkv: Array,
        keys: Array,
        values: Array,
        tiles: Array,
        blocks: Array,
        scratch: Array,  # [parts, rows, the longest context + key_size + value_width + 128]
        slopes: Array,  # [heads], or empty
        scale: float,
        softcap: float,
        window: int,
        chunked: bool,
        part: int,
        num_parts: int,
    ) -> None:
        """A part is every `num_parts`-th run of query rows. A row is one head of one token."""
        growth = E4M3_SHRINKAGE if keys.itemsize == 1 else 1
        scoring = scale * growth, softcap, window, chunked
        _, groups, key_size, _ = keys.shape
        heads, value_width = log_sum_exp.shape[1], values.shape[3]
        per_group, value_size = heads // groups, out.shape[1] // heads
        span = 0
        for tile in range(len(tiles)):
            span = max(span, tiles[tile, 1] + min(tiles[tile, 2], scoring[2] or tiles[tile, 2]))
        # The odd 16 keeps rows from competing for the same cache sets.
        stride = (span // BLOCK_SIZE + 2) * BLOCK_SIZE + 16
        result_stride = value_width + _RESULT_TAIL
        _, most_rows, row_size = scratch.shape
        scores = advance(address(scratch), part * most_rows * row_size)
        queries = advance(scores, most_rows * stride)
        results = advance(queries, most_rows * _in_chunks(key_size))

        task = -1
        for tile in range(len(tiles)):
            first_token, count, position = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2]
            table = advance(address(blocks), tiles[tile, 3])
            for group in range(groups):
                for first_row in range(0, count * per_group, most_rows):
                    task += 1
                    if task % num_parts != part:
                        continue
                    num_rows = min(most_rows, count * per_group - first_row)
                    prepare(num_rows)
                    for row in range(num_rows):
                        token, head = divmod(first_row + row, per_group)
                        column = (group * per_group + head) * key_size
                        query = advance(address(qkv), (first_token + token) * qkv.shape[1] + column)
                        _copy_query(
                            advance(queries, row * _in_chunks(key_size)), query, key_size, as_pairs
                        )
                    attend_rows(
                        results,
                        queries,
                        (position * per_group + first_row, num_rows, per_group),
                        scores,
                        stride,
                        keys,
                        values,
                        table,
                        group,
                        slopes,
                        scoring,
                    )
                    for row in range(num_rows):
                        token, head = divmod(first_row + row, per_group)
                        at = (first_token + token) * heads + group * per_group + head
                        result = advance(results, row * result_stride)
                        top, total = result[value_width], result[value_width + 1]
                        address(log_sum_exp)[at] = top + log(total) if total else -np.inf
                        target = advance(address(out), at * value_size)
                        for i in range(value_size):
                            target[i] = result[i] / (total / f32(growth) if total else f32(1))

    return attend


attend_plain, attend_pairs, attend_amx = map(_attention, (None, VECTORS, AMX))
