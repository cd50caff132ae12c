"""Paged attention.

Keys are folded in segments that absolute position fixes: segment s holds s + 1 blocks, and the last
holds all the rest. A small step deals the segments out to several programs and folds them later; a
large one folds as it goes, but for its longest request. Both ways run one compiled kernel with one
tile, so their bits agree.
"""

import triton
import triton.language as tl

from megarun.ops.cuda.elementwise import (
    Block,
    Pointer,
    Scalar,
    decode,
    encode,
    soft_cap,
    take_turn,
)

BLOCK_SIZE = tl.constexpr(64)
NUM_SEGMENTS = tl.constexpr(64)  # the last starts at 129,024 tokens
MOST_HELPED_TILES = tl.constexpr(512)
HEADS_AT_ONCE = tl.constexpr(8)
NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them differ by 0 and not by NaN
_LOG2_E = tl.constexpr(1.4426950408889634)  # top scores are in base 2, which the hardware raises


@triton.jit
def store_narrowed(at: Block, values: Block, mask: Block) -> None:
    """A cache of int8 holds E4M3 codes."""
    if at.dtype.element_ty == tl.int8:
        values = encode(values.to(tl.float32))
    elif at.dtype.element_ty == tl.float16:
        values = values.to(tl.float32)
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    tl.store(at, values, mask)


@triton.jit
def rotate_and_store(
    qkv: Pointer,
    rotations: Pointer,  # [tokens, 2 * half], or None
    keys: Pointer,  # [blocks, groups, BLOCK_SIZE, key_size]
    values: Pointer,  # the same with value_size, or None if they are part of the keys
    slots: Pointer,
    gains: Pointer,  # [heads + groups, key_size], to take an RMS norm of each head first; or None
    epsilon: tl.constexpr,
    row_size: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    half: tl.constexpr,
) -> None:
    """Program (token, run of heads) rotates queries and keys, and caches keys with their values."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    row, dims = qkv + token * row_size, tl.arange(0, triton.next_power_of_2(key_size))[None, :]
    exists, head_at = heads < num_heads + num_kv_heads, row + heads * key_size
    vectors = tl.load(head_at + dims, mask=exists & (dims < key_size), other=0.0).to(tl.float32)
    turning = dims < 2 * half
    is_changed = exists & (turning if gains is None else dims < key_size)
    if gains is not None:
        scale = 1 / tl.sqrt_rn(tl.sum(vectors * vectors, 1) / key_size + epsilon)[:, None]
        vectors *= scale * tl.load(gains + heads * key_size + dims, mask=is_changed, other=0.0)
    if rotations is not None:
        is_first, others = dims < half, (dims + half) % (2 * half)
        partners = tl.load(head_at + others, mask=exists & turning, other=0.0).to(tl.float32)
        if gains is not None:
            partners *= scale * tl.load(gains + heads * key_size + others, mask=exists, other=0.0)
        angle_at = rotations + token * 2 * half + dims % half
        cos = tl.load(angle_at, mask=turning, other=1.0)
        sin = tl.load(angle_at + half, mask=turning, other=0.0)
        vectors = vectors * cos + tl.where(is_first, -partners, partners) * sin
        tl.debug_barrier()  # every partner is read before any is overwritten
    tl.store(head_at + dims, vectors, mask=is_changed)

    slot, groups = tl.load(slots + token + 0 * heads).to(tl.int64), heads - num_heads
    is_cached = exists & (groups >= 0) & (slot >= 0)
    places = (slot // BLOCK_SIZE * num_kv_heads + groups) * BLOCK_SIZE + slot % BLOCK_SIZE
    vectors = vectors.to(qkv.dtype.element_ty)  # as the reference rounds them first
    store_narrowed(keys + places * key_size + dims, vectors, is_cached & (dims < key_size))
    if values is not None:
        lanes = tl.arange(0, triton.next_power_of_2(value_size))[None, :]
        source = row + (num_heads + num_kv_heads) * key_size + groups * value_size
        mask = is_cached & (lanes < value_size)
        store_narrowed(values + places * value_size + lanes, tl.load(source + lanes, mask), mask)


@triton.jit
def _segment_start(segment: Scalar) -> Scalar:
    return tl.where(segment < NUM_SEGMENTS, segment * (segment + 1) // 2 * BLOCK_SIZE, 2**30)


@triton.jit
def _num_segments(end: Scalar) -> Scalar:
    return tl.sum((_segment_start(tl.arange(0, NUM_SEGMENTS)) < end).to(tl.int32))


@triton.jit
def _longest_tile(tiles: Pointer, num_tiles: Scalar, long_context: Scalar) -> Scalar:
    """The first of those that start the furthest past `long_context`, or else -1."""
    indices = tl.arange(0, MOST_HELPED_TILES)
    starts = tl.load(tiles + 4 * indices + 2, mask=indices < num_tiles, other=0)
    furthest = tl.max(starts)
    first = tl.min(tl.where(starts == furthest, indices, MOST_HELPED_TILES))
    return tl.where(furthest >= long_context, first, -1)


@triton.jit
def _fold(
    top: Block, total: Block, mixed: Block, next_top: Block, next_total: Block, next_mixed: Block
) -> tuple[Block, Block, Block]:
    """Append a segment to the top score, the sum of weights and the weighted values.

    One that a query cannot see changes none of their bits.
    """
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    mixed = tl.fma(next_mixed, new[:, None], mixed * old[:, None])
    return new_top, tl.fma(next_total, new, total * old), mixed


@triton.jit
def _nothing(num_rows: tl.constexpr, value_width: tl.constexpr) -> tuple[Block, Block, Block]:
    top = tl.full((num_rows,), NO_SCORE, tl.float32)
    return top, tl.zeros((num_rows,), tl.float32), tl.zeros((num_rows, value_width), tl.float32)


@triton.jit
def _store_result(
    out: Pointer,
    log_sum_exp: Pointer,
    at: Block,  # token * heads + head
    live: Block,
    top: Block,
    total: Block,
    mixed: Block,
    value_size: tl.constexpr,
) -> None:
    dims = tl.arange(0, mixed.shape[1])[None, :]
    divisor = tl.where(total == 0, 1.0, total)
    mask = live[:, None] & (dims < value_size)
    tl.store(
        out + at.to(tl.int64)[:, None] * value_size + dims, mixed / divisor[:, None], mask=mask
    )
    logarithm = top * (1 / _LOG2_E) + tl.log(divisor)
    tl.store(log_sum_exp + at, tl.where(total == 0, float("-inf"), logarithm), mask=live)


@triton.jit
def load_dims(
    at: Block, live: Block, start: tl.constexpr, width: tl.constexpr, size: tl.constexpr
) -> Block:
    dims = start + tl.arange(0, width)[None, :]
    values = tl.load(at[:, None] + dims, mask=live[:, None] & (dims < size), other=0)
    if values.dtype == tl.int8:
        values = decode(values)
    return values


@triton.jit(do_not_specialize=["num_helpers", "long_context"])
def attend(
    out: Pointer,  # [tokens, heads, value_size]
    log_sum_exp: Pointer,  # [tokens, heads]
    partials: Pointer,  # if split: fp32 [tokens, heads, NUM_SEGMENTS, value_width + 4]
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,  # each is the last `value_size` of `value_stride`
    tiles: Pointer,
    blocks: Pointer,
    slopes: Pointer,  # [heads], or None
    num_helpers: Scalar,  # programs before the first tile's, which split the longest tile's keys
    long_context: Scalar,
    row_size: tl.constexpr,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    value_stride: tl.constexpr,
    scale: tl.constexpr,
    softcap: tl.constexpr,
    window: tl.constexpr,
    chunked: tl.constexpr,
    key_width: tl.constexpr,  # a key is read as two powers of two: `rest_width`, then this
    rest_width: tl.constexpr,
    value_width: tl.constexpr,
    values_are_keys: tl.constexpr,  # the last `key_width` of them, so that one load serves both
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Program (tile, group and run of rows, first segment). A row is one head of one token."""
    take_turn()
    per_group: tl.constexpr = num_heads // num_kv_heads
    index = tl.program_id(0) - num_helpers
    first_segment, num_splits = tl.program_id(2), tl.num_programs(2)
    if (num_helpers > 0) & (
        (index < 0) | (tl.load(tiles + 4 * tl.maximum(index, 0) + 2) >= long_context)
    ):
        longest = _longest_tile(tiles, tl.num_programs(0) - num_helpers, long_context)
        if index < 0:
            index, first_segment, num_splits = longest, tl.program_id(0), num_helpers
        elif index == longest:
            index = -1
    if index < 0:
        return
    tile, group = tiles + 4 * index, tl.program_id(1) % num_kv_heads
    count, first_position = tl.load(tile + 1), tl.load(tile + 2)
    first_row = tl.program_id(1) // num_kv_heads * tile_rows
    end = first_position + count
    if (first_row >= count * per_group) | (_segment_start(first_segment) >= end):
        return

    rows = first_row + tl.arange(0, tile_rows)
    live, positions = rows < count * per_group, first_position + rows // per_group
    tokens = tl.load(tile) + rows // per_group
    heads = group * per_group + rows % per_group
    query_at = qkv + tokens.to(tl.int64) * row_size + heads * key_size
    rest_size: tl.constexpr = key_size - key_width if rest_width else 0
    queries = load_dims(query_at, live, rest_size, key_width, key_size)
    if rest_width:
        query_rests = load_dims(query_at, live, 0, rest_width, rest_size)
    table = blocks + tl.load(tile + 3)
    # The first key that the first row sees, and the first that the last row does.
    oldest = tl.maximum(first_position + 1 - window, 0) if window else 0
    oldest_for_all = end - window if window else 0
    if chunked:
        oldest, oldest_for_all = first_position // window * window, (end - 1) // window * window
    oldest = oldest // tile_keys * tile_keys
    # A plain score is scaled by the same instruction that takes the top one from it.
    is_plain: tl.constexpr = softcap == 0 and slopes is None
    to_base_2: tl.constexpr = scale * _LOG2_E if is_plain else _LOG2_E

    at = tokens * num_heads + heads  # 32 bits spare registers, and only small steps are split
    if (num_helpers > 0) & (num_splits > 1):
        at -= tl.load(tile) * num_heads
    all_top, all_total, all_mixed = _nothing(tile_rows, value_width)
    for segment in range(first_segment, _num_segments(end), num_splits):
        top, total, mixed = _nothing(tile_rows, value_width)
        stop = tl.minimum(_segment_start(segment + 1), end)
        for start in range(tl.maximum(_segment_start(segment), oldest), stop, tile_keys):
            block = tl.load(table + start // BLOCK_SIZE)
            key_positions = start + tl.arange(0, tile_keys)
            # Slots past the end hold whatever was in memory, and 0 * NaN is not 0.
            written = key_positions < tl.where(block >= 0, end, 0)
            # Only the block's own offset needs 64 bits.
            base = (block.to(tl.int64) * num_kv_heads + group) * BLOCK_SIZE
            offsets = key_positions % BLOCK_SIZE
            key_at = keys + base * key_size + offsets * key_size
            key = load_dims(key_at, written, rest_size, key_width, key_size).to(queries.dtype)
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
            if rest_width:
                rest = load_dims(key_at, written, 0, rest_width, rest_size).to(key.dtype)
                scores = tl.dot(query_rests, tl.trans(rest), scores, input_precision="ieee")
            if not is_plain:
                scores *= scale
            if softcap > 0:
                scores = soft_cap(scores, softcap)
            if slopes is not None:
                behind = positions[:, None] - key_positions[None, :]
                scores -= tl.load(slopes + heads)[:, None] * behind.to(tl.float32)
            if (block < 0) | (start < oldest_for_all) | (start + tile_keys > first_position):
                distance = positions[:, None] - key_positions[None, :]
                visible = written[None, :] & (distance >= 0)
                if chunked:
                    visible &= distance <= (positions % window)[:, None]
                elif window:
                    visible &= distance < window
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * to_base_2)
            weights = tl.exp2(tl.fma(scores, to_base_2, -new_top[:, None]))
            fade = tl.exp2(top - new_top)
            if values_are_keys:
                value = key
            else:
                value_at = (
                    values + base * value_stride + ((offsets + 1) * value_stride - value_size)
                )
                value = load_dims(value_at, written, 0, value_width, value_size).to(key.dtype)
            top, total = new_top, tl.fma(total, fade, tl.sum(weights, 1))
            mixed *= fade[:, None]
            mixed = tl.dot(weights.to(value.dtype), value, mixed, input_precision="ieee")
        if num_splits > 1:
            partial = partials + (at * NUM_SEGMENTS + segment) * (value_width + 4)
            tl.store(partial[:, None] + tl.arange(0, value_width), mixed, mask=live[:, None])
            tl.store(partial + value_width, top, mask=live)
            tl.store(partial + value_width + 1, total, mask=live)
        else:
            all_top, all_total, all_mixed = _fold(all_top, all_total, all_mixed, top, total, mixed)

    if num_splits == 1:
        _store_result(out, log_sum_exp, at, live, all_top, all_total, all_mixed, value_size)


@triton.jit(do_not_specialize=["num_helped_tiles", "long_context"])
def fold_segments(
    out: Pointer,
    log_sum_exp: Pointer,
    partials: Pointer,
    positions: Pointer,
    tiles: Pointer,
    num_helped_tiles: Scalar,  # if any, only the longest was split, and tokens count from its first
    long_context: Scalar,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
) -> None:
    """Program (token, head)."""
    take_turn()
    token = tl.program_id(0)
    if num_helped_tiles > 0:
        longest = _longest_tile(tiles, num_helped_tiles, long_context)
        tile = tiles + 4 * tl.maximum(longest, 0)
        token = tl.where((longest >= 0) & (token < tl.load(tile + 1)), tl.load(tile) + token, -1)
    if token < 0:
        return
    head = tl.program_id(1) + tl.arange(0, 1)
    own, at = tl.program_id(0) * tl.num_programs(1) + head, token * tl.num_programs(1) + head
    top, total, mixed = _nothing(1, value_width)
    end = tl.load(positions + token) + 1
    for segment in tl.range(_num_segments(end), num_stages=4):
        partial = partials + (own * NUM_SEGMENTS + segment) * (value_width + 4)
        next_top, next_total = tl.load(partial + value_width), tl.load(partial + value_width + 1)
        next_mixed = tl.load(partial[:, None] + tl.arange(0, value_width))
        top, total, mixed = _fold(top, total, mixed, next_top, next_total, next_mixed)
    _store_result(out, log_sum_exp, at, at >= 0, top, total, mixed, value_size)
