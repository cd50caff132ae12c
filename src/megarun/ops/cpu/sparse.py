"""Sparse attention: an indexer selects each token's keys, and attention gathers them.

A block is [1, BLOCK_SIZE, key_size], so that a selected key is one run of memory. The queries are
the panels instead. Each token is computed by itself, so nothing depends on its batch.
"""

from numpy import float32 as f32
from numpy import int32

from megarun.ops.cpu.attention import narrowed, rotate_heads, to_weights
from megarun.ops.cpu.jit import Array, Pointer, address, advance, helper, kernel, scalar, share_of
from megarun.ops.cpu.simd import bits_of, multiply_rows, sum_of, use_whole_vectors, widen
from megarun.ops.cpu.target import BLOCK_SIZE, E4M3_SHRINKAGE, PANEL


@kernel
def rotate_and_store(
    qk: Array, turns: Array, keys: Array, slots: Array, part: int, num_parts: int
) -> None:
    size = keys.shape[3]
    for token in share_of(len(qk), part, num_parts):
        row = advance(address(qk), token * qk.shape[1])
        rotate_heads(row, qk.shape[1] // size, size, turns, token)
        if slots[token] >= 0:
            key, stored = (
                advance(row, qk.shape[1] - size),
                advance(address(keys), slots[token] * size),
            )
            for i in range(size):
                stored[i] = narrowed(keys, key[i])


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
    weights: Pointer,
    heads: int,
    keys: Array,
    table: Pointer,
    room: Pointer,
) -> None:
    use_whole_vectors()
    size, width = keys.shape[3], -(-heads // PANEL) * PANEL
    panels, rows = room, advance(room, width * size)
    products = advance(rows, BLOCK_SIZE * size)
    for first in range(0, heads, PANEL):
        _as_panel(
            advance(panels, first * size), advance(queries, first * size), heads - first, size
        )
    for start in range(0, length, BLOCK_SIZE):
        count = min(BLOCK_SIZE, length - start)
        _read(rows, keys, table[start // BLOCK_SIZE] * BLOCK_SIZE * size, count * size)
        for first in range(0, heads, PANEL):
            out, panel = advance(products, first), advance(panels, first * size)
            multiply_rows(out, width, rows, size, panel, count, size, False, rows, 0)
        for key in range(count):
            terms = advance(products, key * width)
            for head in range(heads):
                terms[head] = max(terms[head], f32(0)) * weights[head]
            bits = bits_of(sum_of(terms, heads))
            ranks[start + key] = bits ^ 0x7FFFFFFF if bits < 0 else bits


@kernel
def select_keys(
    selected: Array,
    qk: Array,
    weights: Array,
    keys: Array,
    tiles: Array,
    blocks: Array,
    scratch: Array,  # [parts, (heads + PANEL + BLOCK_SIZE) * (key_size + BLOCK_SIZE)]
    all_ranks: Array,  # int32 [parts, the longest context]
    part: int,
    num_parts: int,
) -> None:
    """A part is every `num_parts`-th token, since later ones have more keys."""
    top_k, heads = selected.shape[1], weights.shape[1]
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
            length = tiles[tile, 2] + token - first + 1
            least, num_ties = -(2**31), top_k
            if length > top_k:
                queries = advance(address(qk), token * qk.shape[1])
                own = advance(address(weights), token * heads)
                _rank_keys(ranks, length, queries, own, heads, keys, table, room)
                for bit in range(31, -1, -1):  # the k-th rank, a bit at a time
                    if _count_from(ranks, length, least + (1 << bit)) >= top_k:
                        least += 1 << bit
                if least < 2**31 - 1:
                    num_ties -= _count_from(ranks, length, least + 1)
            count = 0
            for at in range(length):
                rank = ranks[at] if length > top_k else least
                if rank > least or (rank == least and num_ties > 0):
                    selected[token, count] = table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
                    num_ties -= rank == least
                    count += 1


@kernel
def attend(
    out: Array,  # [tokens, heads, value_size]
    qk: Array,
    keys: Array,
    selected: Array,
    scratch: Array,  # [parts, PANEL + BLOCK_SIZE, top_k + 2 * key_size + 128]
    scale: float,
    part: int,
    num_parts: int,
) -> None:
    """A part is every `num_parts`-th panel of one token's heads."""
    use_whole_vectors()
    num_tokens, heads, value_size = out.shape
    size, num_panels = keys.shape[3], -(-heads // PANEL)
    stride, width = selected.shape[1] + PANEL, -(-value_size // PANEL) * PANEL
    panel = advance(address(scratch), part * scratch.shape[1] * scratch.shape[2])
    results = advance(panel, PANEL * size)
    products = advance(results, PANEL * width)
    totals = advance(products, BLOCK_SIZE * PANEL)
    scores = advance(totals, PANEL)
    rows = advance(scores, PANEL * stride)
    for task in range(part, num_tokens * num_panels, num_parts):
        token, first = task // num_panels, task % num_panels * PANEL
        num_heads, length = min(PANEL, heads - first), 0
        while length < selected.shape[1] and selected[token, length] >= 0:
            length += 1
        _as_panel(panel, advance(address(qk), token * qk.shape[1] + first * size), num_heads, size)
        for start in range(0, length, BLOCK_SIZE):
            count = min(BLOCK_SIZE, length - start)
            for key in range(count):
                _read(advance(rows, key * size), keys, selected[token, start + key] * size, size)
            multiply_rows(products, PANEL, rows, size, panel, count, size, False, rows, 0)
            for head in range(num_heads):
                for key in range(count):
                    scores[head * stride + start + key] = products[key * PANEL + head]
        for head in range(num_heads):
            own = advance(scores, head * stride)
            totals[head] = to_weights(own, length, f32(scale), f32(0), f32(0))[1]

        for i in range(BLOCK_SIZE * width):  # the last panel may have more columns than values
            rows[i] = 0
        for start in range(0, length, BLOCK_SIZE):
            count = min(BLOCK_SIZE, length - start)
            for key in range(count):
                value = (selected[token, start + key] + 1) * size - value_size
                for at in range(0, value_size, PANEL):
                    target = advance(rows, at * BLOCK_SIZE + key * PANEL)
                    if at + PANEL <= value_size:  # a constant count is copied as whole vectors
                        _read(target, keys, value + at, PANEL)
                    else:
                        _read(target, keys, value + at, value_size - at)
            for at in range(0, value_size, PANEL):
                multiply_rows(
                    advance(results, at), width, advance(scores, start), stride,
                    advance(rows, at * BLOCK_SIZE), num_heads, count, start > 0, rows, 0,
                )  # fmt: skip
        for head in range(num_heads):
            for i in range(value_size):
                mixed = results[head * width + i] / totals[head] if length else f32(0)
                out[token, first + head, i] = mixed
