"""Sparse attention: pools of tokens, an indexer that selects keys, and attention that gathers them.

A key is one run of memory, so the queries are the panels instead. Each token is computed by itself,
so nothing depends on its batch.
"""

import numpy as np
from numpy import float32 as f32
from numpy import int32

from megarun.ops.cpu.attention import first_visible, narrowed, rotate_heads, to_weights
from megarun.ops.cpu.elementwise import exp, log
from megarun.ops.cpu.jit import Array, Pointer, address, advance, helper, kernel, scalar, share_of
from megarun.ops.cpu.simd import bits_of, multiply_rows, sum_of, use_whole_vectors, widen
from megarun.ops.cpu.target import BLOCK_SIZE, E4M3_SHRINKAGE, PANEL


@kernel
def rotate(
    x: Array,
    turns: Array,
    num_heads: int,
    size: int,
    at_end: bool,
    is_inverse: bool,
    part: int,
    num_parts: int,
) -> None:
    half = turns.shape[1] // 2
    start, step, apart = (size - 2 * half, 2, 1) if at_end else (0, 1, half)
    for token in share_of(len(x), part, num_parts):
        row = advance(address(x), token * x.shape[1])
        if not (at_end or is_inverse):
            rotate_heads(row, num_heads, size, turns, token)
            continue
        for head in range(num_heads):
            for i in range(half):
                pair = advance(row, head * size + start + i * step)
                cos, sin = turns[token, i], turns[token, half + i]
                a, b, sin = pair[0], pair[apart], -sin if is_inverse else sin
                pair[0], pair[apart] = a * cos - b * sin, b * cos + a * sin


@kernel
def store_rows(x: Array, rows: Array, slots: Array, ratio: int, part: int, num_parts: int) -> None:
    width = rows.shape[2]
    for token in share_of(len(x), part, num_parts):
        if slots[token] >= 0 and slots[token] % ratio == ratio - 1:
            values = advance(address(x), (token + 1) * x.shape[1] - width)
            stored = advance(address(rows), slots[token] // ratio * width)
            for i in range(width):
                stored[i] = narrowed(rows, values[i])


@scalar
def _start_of(rows: Array, table: Pointer, index: int) -> int:
    """Where a sequence's row is, counted in values."""
    _, block_rows, width = rows.shape
    start: int = (table[index // block_rows] * block_rows + index % block_rows) * width
    return start


@kernel
def pool(
    out: Array,  # [tokens, size]
    rows: Array,
    tiles: Array,
    blocks: Array,
    bias: Array,  # [ratio, groups * size], or empty
    scratch: Array,  # [parts, 2, size]
    ratio: int,
    part: int,
    num_parts: int,
) -> None:
    """A part is every `num_parts`-th group."""
    use_whole_vectors()
    size, tops, totals = out.shape[1], address(scratch[part, 0]), address(scratch[part, 1])
    span = ratio * max(bias.shape[1] // size, 1)
    for token in range(len(out)):
        for i in range(size if token // ratio % num_parts == part else 0):
            out[token, i] = 0
    for tile in range(len(tiles)):
        first, table = tiles[tile, 0], advance(address(blocks), tiles[tile, 3])
        for token in range(first, first + tiles[tile, 1]):
            length, sums = tiles[tile, 2] + token - first + 1, address(out[token])
            if length % ratio or token // ratio % num_parts != part:
                continue
            for i in range(size):
                tops[i], totals[i] = -1e30, 0 if bias.size else ratio
            for at in range(max(length - span, 0), length):
                column = (at - length + span) // ratio * size
                values = advance(address(rows), _start_of(rows, table, at) + column)
                if not bias.size:
                    for i in range(size):
                        sums[i] += values[i]
                    continue
                scores = advance(values, bias.shape[1])
                shifts = advance(address(bias[at % ratio]), column)
                for i in range(size):
                    score = scores[i] + shifts[i]
                    top = max(tops[i], score)
                    fade, weight = exp(tops[i] - top), exp(score - top)
                    tops[i], totals[i] = top, totals[i] * fade + weight
                    sums[i] = sums[i] * fade + weight * values[i]
            for i in range(size):
                sums[i] /= totals[i]


@scalar
def _read(out: Pointer, keys: Array, start: int, count: int) -> None:
    stored, growth = advance(address(keys), start), f32(E4M3_SHRINKAGE if keys.itemsize == 1 else 1)
    for i in range(count):
        out[i] = widen(stored[i]) * growth


@helper
def _as_panel(panel: Pointer, queries: Pointer, count: int, size: int) -> None:
    for i in range(size):
        for head in range(PANEL):
            panel[i * PANEL + head] = queries[head * size + i] if head < count else f32(0)


@helper
def _count_from(ranks: Pointer, count: int, least: int) -> int:
    use_whole_vectors()
    total, edge = 0, int32(least)
    for i in range(count):
        total += ranks[i] >= edge
    return total


@helper
def _rank_keys(
    ranks: Pointer,  # integers in the order of the scores
    length: int,
    queries: Pointer,
    weights: Array,  # [heads], or empty
    heads: int,
    keys: Array,
    table: Pointer,
    room: Pointer,
) -> None:
    use_whole_vectors()
    (_, block_rows, size), width = keys.shape, -(-heads // PANEL) * PANEL
    panels, rows = room, advance(room, width * size)
    products = advance(rows, BLOCK_SIZE * size)
    for first in range(0, heads, PANEL):
        _as_panel(
            advance(panels, first * size), advance(queries, first * size), heads - first, size
        )
    for start in range(0, length, BLOCK_SIZE):
        count = min(BLOCK_SIZE, length - start)
        key = 0
        while key < count:
            run = min(block_rows - (start + key) % block_rows, count - key)
            _read(advance(rows, key * size), keys, _start_of(keys, table, start + key), run * size)
            key += run
        for first in range(0, heads, PANEL):
            out, panel = advance(products, first), advance(panels, first * size)
            multiply_rows(out, width, rows, size, panel, count, size, False, rows, 0)
        for key in range(count):
            terms = advance(products, key * width)
            for head in range(heads):
                terms[head] = max(terms[head], f32(0))
            for head in range(len(weights)):
                terms[head] *= weights[head]
            bits = bits_of(sum_of(terms, heads))
            ranks[start + key] = bits ^ 0x7FFFFFFF if bits < 0 else bits


@kernel
def select_keys(
    selected: Array,
    queries: Array,
    weights: Array,  # [tokens, heads], or [tokens, 0]
    keys: Array,
    tiles: Array,
    blocks: Array,
    scratch: Array,  # [parts, (heads + PANEL + BLOCK_SIZE) * (key_size + BLOCK_SIZE)]
    all_ranks: Array,  # int32 [parts, the most keys]
    heads: int,
    ratio: int,
    part: int,
    num_parts: int,
) -> None:
    """A part is every `num_parts`-th token, since later ones have more keys."""
    top_k = selected.shape[1]
    room = advance(address(scratch), part * scratch.shape[1])
    ranks = advance(address(all_ranks), part * all_ranks.shape[1])
    for token in range(part, len(selected), num_parts):
        for i in range(top_k):
            selected[token, i] = -1
    for tile in range(len(tiles)):
        first, table = tiles[tile, 0], advance(address(blocks), tiles[tile, 3])
        for token in range(first, first + tiles[tile, 1]):
            if token % num_parts != part:
                continue
            length = (tiles[tile, 2] + token - first + 1) // ratio
            least, num_ties = -(2**31), top_k
            if length > top_k:
                own = address(queries[token])
                _rank_keys(ranks, length, own, weights[token], heads, keys, table, room)
                for bit in range(31, -1, -1):  # the k-th rank, a bit at a time
                    if _count_from(ranks, length, least + (1 << bit)) >= top_k:
                        least += 1 << bit
                if least < 2**31 - 1:
                    num_ties -= _count_from(ranks, length, least + 1)
            count = 0
            for at in range(length):
                rank = ranks[at] if length > top_k else least
                if rank > least or (rank == least and num_ties > 0):
                    selected[token, count] = at
                    num_ties -= rank == least
                    count += 1


@helper
def _list_keys(
    starts: Array, rows: Array, table: Pointer, selected: Array, count: int, run: int, window: int
) -> int:
    """Where each key that a token sees starts, of the `count` that it has. Returns how many."""
    length, first = 0, first_visible(count - 1, window, False)
    if len(selected):
        for place in range(min(len(selected), count // run)):
            for at in range(selected[place] * run, (selected[place] + 1) * run):
                starts[length] = _start_of(rows, table, at)
                length += 1
        first = count // run * run
    for at in range(first, count):
        starts[length] = _start_of(rows, table, at)
        length += 1
    return length


@helper
def _score_keys(
    scores: Pointer,  # [heads, stride]
    stride: int,
    queries: Pointer,
    num_heads: int,
    size: int,
    rows: Array,
    starts: Array,
    column: int,
    room: Pointer,
) -> None:
    use_whole_vectors()
    panel, keys = room, advance(room, PANEL * size)
    products = advance(keys, BLOCK_SIZE * size)
    _as_panel(panel, queries, num_heads, size)
    for start in range(0, len(starts), BLOCK_SIZE):
        count = min(BLOCK_SIZE, len(starts) - start)
        for key in range(count):
            _read(advance(keys, key * size), rows, starts[start + key] + column, size)
        multiply_rows(products, PANEL, keys, size, panel, count, size, False, keys, 0)
        for head in range(num_heads):
            for key in range(count):
                scores[head * stride + start + key] = products[key * PANEL + head]


@helper
def _mix_values(
    results: Pointer,  # [heads, size in whole panels]
    weights: Pointer,  # [heads, stride]
    stride: int,
    num_heads: int,
    size: int,
    rows: Array,
    starts: Array,
    column: int,
    panels: Pointer,
) -> None:
    use_whole_vectors()
    width = -(-size // PANEL) * PANEL
    for i in range(BLOCK_SIZE * width):  # the last panel may have more columns than values
        panels[i] = 0
    for i in range(num_heads * width):
        results[i] = 0
    for start in range(0, len(starts), BLOCK_SIZE):
        count = min(BLOCK_SIZE, len(starts) - start)
        for key in range(count):
            value = starts[start + key] + column
            for at in range(0, size, PANEL):
                target = advance(panels, at * BLOCK_SIZE + key * PANEL)
                if at + PANEL <= size:  # a constant count is copied as whole vectors
                    _read(target, rows, value + at, PANEL)
                else:
                    _read(target, rows, value + at, size - at)
        for at in range(0, size, PANEL):
            multiply_rows(
                advance(results, at), width, advance(weights, start), stride,
                advance(panels, at * BLOCK_SIZE), num_heads, count, True, panels, 0,
            )  # fmt: skip


@kernel
def attend(
    out: Array,  # [tokens, heads, value_size]
    log_sum_exp: Array,  # [tokens, heads]
    queries: Array,
    rows: Array,
    tiles: Array,
    blocks: Array,
    selected: Array,  # [tokens, top_k], or [tokens, 0]
    earlier: Array,  # shaped as `out`, or empty
    earlier_sums: Array,
    scratch: Array,  # [parts, PANEL + BLOCK_SIZE, the most keys + 2 * the larger size + 128]
    all_starts: Array,  # int64 [parts, the most keys]
    groups: int,
    key_size: int,
    scale: float,
    window: int,
    ratio: int,
    run: int,
    part: int,
    num_parts: int,
) -> None:
    """A part is every `num_parts`-th panel of one token's heads."""
    _, heads, value_size = out.shape
    per_group, width = heads // groups, -(-value_size // PANEL) * PANEL
    num_panels = -(-per_group // PANEL)
    results = address(scratch[part])
    scores = advance(results, PANEL * width)
    for tile in range(len(tiles)):
        first, table = tiles[tile, 0], advance(address(blocks), tiles[tile, 3])
        per_token = groups * num_panels
        for task in range(first * per_token, (first + tiles[tile, 1]) * per_token):
            if task % num_parts != part:
                continue
            token, (group, panel) = task // per_token, divmod(task % per_token, num_panels)
            first_head = group * per_group + panel * PANEL
            num_heads = min(PANEL, per_group - panel * PANEL)
            count = (tiles[tile, 2] + token - first + 1) // ratio
            length = _list_keys(all_starts[part], rows, table, selected[token], count, run, window)
            starts, stride = all_starts[part, :length], length + PANEL
            room = advance(scores, PANEL * stride)

            own = advance(address(queries[token]), first_head * key_size)
            _score_keys(
                scores, stride, own, num_heads, key_size, rows, starts, group * key_size, room
            )
            tops, totals = room, advance(room, PANEL)
            for head in range(num_heads):
                line = advance(scores, head * stride)
                tops[head], totals[head] = to_weights(line, length, f32(scale), f32(0), f32(0))
            column, room = rows.shape[2] - (groups - group) * value_size, advance(room, 2 * PANEL)
            _mix_values(results, scores, stride, num_heads, value_size, rows, starts, column, room)

            for head in range(num_heads):
                at, mixed = (token, first_head + head), advance(results, head * width)
                top, total = tops[head], totals[head]
                if earlier.size:
                    top = max(top, earlier_sums[at])
                    fade, weight = exp(tops[head] - top), exp(earlier_sums[at] - top)
                    total, before = total * fade + weight, address(earlier[at])
                    for i in range(value_size):
                        mixed[i] = mixed[i] * fade + before[i] * weight
                log_sum_exp[at], target = top + log(total) if total else -np.inf, address(out[at])
                for i in range(value_size):
                    target[i] = mixed[i] / (total if total else f32(1))
