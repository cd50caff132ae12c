"""Sparse attention: pools of tokens, an indexer that selects keys, and attention that gathers them.

One program takes all of a token's keys, in the order of position, so nothing depends on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megarun.ops.cuda.attention import NO_SCORE, load_dims, store_narrowed
from megarun.ops.cuda.elementwise import Block, Pointer, Scalar, take_turn
from megarun.ops.cuda.launcher import CudaLauncher, as_stored
from megarun.ops.types import AttentionMetadata, AttentionSpec, Pooling, Rotation

_COLUMNS_AT_ONCE = tl.constexpr(128)
_TILES_AT_ONCE = tl.constexpr(256)
_HEADS_AT_ONCE = tl.constexpr(16)
_RANKS_AT_ONCE = tl.constexpr(1024)
_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def rotate(
    x: Pointer,
    rotations: Pointer,  # [tokens, 2 * half]
    stride: tl.constexpr,
    half: tl.constexpr,
    num_heads: tl.constexpr,
    head_size: tl.constexpr,
    at_end: tl.constexpr,
    is_inverse: tl.constexpr,
) -> None:
    """Program (token, run of heads)."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    pairs = tl.arange(0, triton.next_power_of_2(half))[None, :]
    heads = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    first = x + token * stride + heads * head_size
    first += head_size - 2 * half + 2 * pairs if at_end else pairs
    second, live = first + (1 if at_end else half), (heads < num_heads) & (pairs < half)
    cos = tl.load(rotations + token * 2 * half + pairs, pairs < half, 0.0)
    sin = tl.load(rotations + token * 2 * half + half + pairs, pairs < half, 0.0)
    if is_inverse:
        sin = -sin
    a, b = tl.load(first, live, 0.0).to(tl.float32), tl.load(second, live, 0.0).to(tl.float32)
    tl.store(first, a * cos - b * sin, live)
    tl.store(second, b * cos + a * sin, live)


@triton.jit
def store_rows(
    x: Pointer,
    rows: Pointer,
    slots: Pointer,
    stride: tl.constexpr,
    width: tl.constexpr,
    ratio: tl.constexpr,
) -> None:
    """Program (token, run of columns)."""
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS_AT_ONCE + tl.arange(0, _COLUMNS_AT_ONCE)
    slot = tl.load(slots + token + 0 * columns).to(tl.int64)
    live = (columns < width) & (slot >= 0) & (slot % ratio == ratio - 1)
    values = tl.load(x + (token + 1) * stride - width + columns, live, 0.0)
    store_narrowed(rows + slot // ratio * width + columns, values, live)


@triton.jit
def _locate(token: Scalar, tiles: Pointer, num_tiles: Scalar) -> tuple[Scalar, Scalar]:
    """Its sequence's length up to it, which for padding is 0, and where that one's table starts."""
    length, table = 0 * token, 0 * token
    for start in range(0, num_tiles, _TILES_AT_ONCE):
        indices = start + tl.arange(0, _TILES_AT_ONCE)
        tile, exists = tiles + 4 * indices, indices < num_tiles
        offset = token - tl.load(tile, exists, 0)
        is_own = (offset >= 0) & (offset < tl.load(tile + 1, exists, 0))
        length += tl.sum(tl.where(is_own, tl.load(tile + 2, is_own, 0) + offset + 1, 0))
        table += tl.sum(tl.load(tile + 3, is_own, 0))
    return length, table


@triton.jit
def _rows_at(table: Pointer, indices: Block, mask: Block, block_rows: tl.constexpr) -> Block:
    blocks = tl.load(table + indices // block_rows, mask, 0).to(tl.int64)
    return blocks * block_rows + indices % block_rows


@triton.jit(do_not_specialize=["num_tiles"])
def pool(
    out: Pointer,  # [tokens, size]
    rows: Pointer,
    tiles: Pointer,
    blocks: Pointer,
    bias: Pointer,  # [ratio, num_groups * size], or None
    num_tiles: Scalar,
    block_rows: tl.constexpr,
    width: tl.constexpr,
    size: tl.constexpr,
    ratio: tl.constexpr,
    num_groups: tl.constexpr,
    tile_tokens: tl.constexpr,
) -> None:
    """Program (token, run of columns)."""
    take_turn()
    token, span = tl.program_id(0), num_groups * ratio
    columns = tl.program_id(1) * _COLUMNS_AT_ONCE + tl.arange(0, _COLUMNS_AT_ONCE)
    length, table = _locate(token, tiles, num_tiles)
    top = tl.full((_COLUMNS_AT_ONCE,), NO_SCORE, tl.float32)
    total, sums = tl.zeros_like(top), tl.zeros_like(top)
    for start in range(0, tl.where((length > 0) & (length % ratio == 0), span, 0), tile_tokens):
        members = start + tl.arange(0, tile_tokens)[:, None]
        exists = (members < span) & (length - span + members >= 0)
        live, own = exists & (columns < size), members // ratio * size + columns
        at = rows + _rows_at(blocks + table, length - span + members, exists, block_rows) * width
        scores = tl.where(live, 0.0, float("-inf"))
        if bias is not None:
            scores += tl.load(at + num_groups * size + own, live, 0.0)
            scores += tl.load(bias + members % ratio * num_groups * size + own, live, 0.0)
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 0)
        sums = sums * fade + tl.sum(weights * tl.load(at + own, live, 0.0), 0)
    pooled = sums / tl.where(total == 0, 1.0, total)
    tl.store(out + token.to(tl.int64) * size + columns, pooled, columns < size)


@triton.jit
def _count_above(ranks: Pointer, length: Scalar, edge: Scalar) -> Scalar:
    counts = tl.zeros((_RANKS_AT_ONCE,), tl.int32)
    for start in range(0, length, _RANKS_AT_ONCE):
        at = start + tl.arange(0, _RANKS_AT_ONCE)
        counts += ((at < length) & (tl.load(ranks + at, at < length, 0) > edge)).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["num_tiles", "longest", "top_k"])
def select_keys(
    selected: Pointer,  # [tokens, top_k], all -1
    all_ranks: Pointer,  # scratch, int32 [programs, longest]: integers in the order of the scores
    all_queries: Pointer,
    weights: Pointer,  # or None
    keys: Pointer,
    tiles: Pointer,
    blocks: Pointer,
    num_tiles: Scalar,
    longest: Scalar,
    top_k: Scalar,
    stride: tl.constexpr,
    block_rows: tl.constexpr,
    ratio: tl.constexpr,
    num_heads: tl.constexpr,
    key_size: tl.constexpr,
    tile_heads: tl.constexpr,
    key_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """The programs take the tiles in turn, so that the scratch has a row for each program."""
    take_turn()
    ranks = all_ranks + tl.program_id(0).to(tl.int64) * longest
    heads = tl.arange(0, tile_heads)
    is_head = heads < num_heads
    for index in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        tile = tiles + 4 * index
        table = blocks + tl.load(tile + 3)
        for offset in range(tl.load(tile + 1)):
            token = (tl.load(tile) + offset).to(tl.int64)
            length = (tl.load(tile + 2) + offset + 1) // ratio
            query_at = all_queries + token * stride + heads * key_size
            queries, gains = load_dims(query_at, is_head, 0, key_width, key_size), is_head * 1.0
            if weights is not None:
                gains = tl.load(weights + token * num_heads + heads, is_head, 0.0)
            tl.debug_barrier()  # the token before has read its ranks
            for start in range(0, length, tile_keys):
                positions = start + tl.arange(0, tile_keys)
                is_seen = positions < length
                key_at = keys + _rows_at(table, positions, is_seen, block_rows) * key_size
                key = load_dims(key_at, is_seen, 0, key_width, key_size).to(queries.dtype)
                products = tl.dot(queries, tl.trans(key), input_precision="ieee")
                scores = tl.sum(tl.maximum(products, 0.0) * gains[:, None], 0)
                bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0 too
                tl.store(ranks + positions, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits), is_seen)
            tl.debug_barrier()

            least = tl.full((), _LOWEST, tl.int64)  # the k-th rank, found a bit at a time
            for done in range(tl.where(length > top_k, 32, 0)):
                higher = least + (tl.full((), 2**31, tl.int64) >> done)
                least = tl.where(_count_above(ranks, length, higher - 1) >= top_k, higher, least)
            num_ties, count = top_k - _count_above(ranks, length, least), 0
            for start in range(0, length, _RANKS_AT_ONCE):
                at = start + tl.arange(0, _RANKS_AT_ONCE)
                rank = tl.load(ranks + at, at < length, 0)
                ties = ((at < length) & (rank == least)).to(tl.int32)
                is_early = (ties > 0) & (tl.cumsum(ties, 0) <= num_ties)
                is_kept = (at < length) & ((rank > least) | is_early)
                places = count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
                tl.store(selected + token * top_k + places, at, is_kept)
                num_ties -= tl.sum(ties)
                count += tl.sum(is_kept.to(tl.int32))


@triton.jit(do_not_specialize=["num_tiles", "top_k"])
def attend(
    out: Pointer,  # [tokens, heads, value_size]
    log_sum_exp: Pointer,  # [tokens, heads]
    queries: Pointer,
    rows: Pointer,
    tiles: Pointer,
    blocks: Pointer,
    selected: Pointer,  # [tokens, top_k], or None
    earlier: Pointer,  # shaped as `out`, or None
    earlier_sums: Pointer,
    num_tiles: Scalar,
    top_k: Scalar,
    stride: tl.constexpr,
    block_rows: tl.constexpr,
    width: tl.constexpr,
    num_heads: tl.constexpr,
    num_groups: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    lead_size: tl.constexpr,  # of a key; the rest of a latent one is its value, and is read once
    scale: tl.constexpr,
    window: tl.constexpr,
    ratio: tl.constexpr,
    run: tl.constexpr,
    lead_width: tl.constexpr,
    value_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Program (token, group, run of its heads)."""
    take_turn()
    per_group: tl.constexpr = num_heads // num_groups
    length, table = _locate(tl.program_id(0), tiles, num_tiles)
    token, group, count = tl.program_id(0).to(tl.int64), tl.program_id(1), length // ratio
    members = tl.program_id(2) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)
    is_head, heads = members < per_group, group * per_group + members
    query_at, places = queries + token * stride + heads * key_size, token * num_heads + heads
    if lead_size:
        leading = load_dims(query_at, is_head, 0, lead_width, lead_size)
    if lead_size < key_size:
        absorbed = load_dims(query_at, is_head, lead_size, value_width, key_size)

    # It sees the runs that it selected, then every key from `first` on.
    num_selected, first = 0 * count, tl.maximum(count - window, 0) if window else 0 * count
    if selected is not None:
        num_selected, first = tl.minimum(count // run, top_k) * run, count // run * run
    num_seen = num_selected + count - first
    top = tl.full((_HEADS_AT_ONCE,), NO_SCORE, tl.float32)
    total = tl.zeros((_HEADS_AT_ONCE,), tl.float32)
    mixed = tl.zeros((_HEADS_AT_ONCE, value_width), tl.float32)
    if earlier is not None:
        top = tl.maximum(tl.load(earlier_sums + places, is_head, 0.0), NO_SCORE)
        total = tl.where(top > NO_SCORE, 1.0, 0.0)
        mixed += load_dims(earlier + places * value_size, is_head, 0, value_width, value_size)
    for start in range(0, num_seen, tile_keys):
        at = start + tl.arange(0, tile_keys)
        is_seen, indices = at < num_seen, first + at - num_selected
        if selected is not None:
            runs = tl.load(selected + token * top_k + at // run, at < num_selected, 0)
            indices = tl.where(at < num_selected, runs * run + at % run, indices)
        row_at = rows + _rows_at(blocks + table, indices, is_seen, block_rows) * width
        value_at = row_at + width - (num_groups - group) * value_size
        value = load_dims(value_at, is_seen, 0, value_width, value_size).to(out.dtype.element_ty)
        scores = tl.zeros((_HEADS_AT_ONCE, tile_keys), tl.float32)
        if lead_size:
            key = load_dims(row_at + group * key_size, is_seen, 0, lead_width, lead_size)
            scores = tl.dot(leading, tl.trans(key.to(value.dtype)), scores, input_precision="ieee")
        if lead_size < key_size:
            scores = tl.dot(absorbed, tl.trans(value), scores, input_precision="ieee")
        scores = tl.where(is_seen[None, :], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, tl.fma(total, fade, tl.sum(weights, 1))
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
        )
    dims, divisor = tl.arange(0, value_width)[None, :], tl.where(total == 0, 1.0, total)
    is_stored = is_head[:, None] & (dims < value_size)
    tl.store(out + places[:, None] * value_size + dims, mixed / divisor[:, None], is_stored)
    sums = tl.where(total == 0, float("-inf"), top + tl.log(divisor))
    tl.store(log_sum_exp + places, sums, is_head)


class CudaSparse(CudaLauncher):
    def rotate(self, x: Tensor, rotations: Tensor, rotation: Rotation) -> None:
        grid = len(x), triton.cdiv(rotation.num_heads, _HEADS_AT_ONCE.value)
        self.launch(rotate, grid, x, rotations, x.shape[1], rotations.shape[1] // 2, *rotation)

    def store_rows(self, x: Tensor, rows: Tensor, slots: Tensor, ratio: int = 1) -> None:
        grid = len(x), triton.cdiv(rows.shape[2], _COLUMNS_AT_ONCE.value)
        self.launch(store_rows, grid, x, as_stored(rows), slots, x.shape[1], rows.shape[2], ratio)

    def pool(self, rows: Tensor, metadata: AttentionMetadata, pooling: Pooling) -> Tensor:
        size, ratio, bias = pooling
        out = rows.new_empty(len(metadata.slots), size)
        self.launch(
            pool,
            (len(out), triton.cdiv(size, _COLUMNS_AT_ONCE.value)),
            *(out, rows, metadata.tiles, metadata.blocks, bias, len(metadata.tiles)),
            *(*rows.shape[1:], size, ratio, pooling.num_groups),
            tile_tokens=min(32, triton.next_power_of_2(ratio * pooling.num_groups)),
        )
        return out

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        top_k, num_tiles = self.selection_size(rows, metadata, spec), len(metadata.tiles)
        selected = metadata.slots.new_full((len(queries), top_k), -1)
        num_programs = min(num_tiles, self.num_attention_programs)
        longest = metadata.blocks.shape[-1] * rows.shape[1]
        self.launch(
            select_keys,
            (num_programs,),
            *(selected, selected.new_empty(num_programs, longest), queries, weights),
            *(as_stored(rows), metadata.tiles, metadata.blocks, num_tiles, longest, top_k),
            *(queries.shape[1], rows.shape[1], spec.ratio),
            *(spec.num_heads, spec.key_size, _width(spec.num_heads), _width(spec.key_size)),
            tile_keys=16 if queries.itemsize == 4 else 64,
            num_warps=8,
            num_stages=2,
        )
        return selected

    def attend_selected(
        self,
        queries: Tensor,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        selected: Tensor | None = None,
        earlier: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        num_tokens, groups = len(queries), spec.num_kv_heads
        out = queries.new_empty(num_tokens, spec.num_heads * spec.value_size)
        log_sum_exp = queries.new_empty(num_tokens, spec.num_heads, dtype=torch.float32)
        lead_size = spec.key_size - spec.value_size if spec.latent else spec.key_size
        self.launch(
            attend,
            (num_tokens, groups, triton.cdiv(spec.heads_per_group, _HEADS_AT_ONCE.value)),
            *(out, log_sum_exp, queries, as_stored(rows), metadata.tiles, metadata.blocks),
            *(selected, *(earlier or (None, None))),
            *(len(metadata.tiles), 0 if selected is None else selected.shape[1]),
            *(queries.shape[1], *rows.shape[1:], spec.num_heads, groups),
            *(spec.key_size, spec.value_size, lead_size),
            *(spec.scale, spec.window, spec.ratio, spec.run),
            *(_width(lead_size), _width(spec.value_size)),
            tile_keys=64 // queries.itemsize,
            num_warps=8,
            num_stages=1,
        )
        return out, log_sum_exp


def _width(size: int) -> int:
    """That `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())
