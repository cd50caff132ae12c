"""Sparse attention: an indexer selects each token's keys, and attention gathers them.

One program takes all of a token's keys, in the order of position, so nothing depends on its batch.
"""

import triton
import triton.language as tl
from torch import Tensor

from megarun.ops.cuda.attention import _NO_SCORE, BLOCK_SIZE, _load_dims
from megarun.ops.cuda.elementwise import Block, Pointer, Scalar, take_turn
from megarun.ops.cuda.launcher import CudaLauncher
from megarun.ops.types import AttentionMetadata, AttentionSpec

_HEADS_AT_ONCE = tl.constexpr(16)
_RANKS_AT_ONCE = tl.constexpr(1024)
_LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _slots_at(table: Pointer, positions: Block, mask: Block) -> Block:
    return tl.load(table + positions // BLOCK_SIZE, mask, 0) * BLOCK_SIZE + positions % BLOCK_SIZE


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
    qk: Pointer,
    weights: Pointer,
    keys: Pointer,
    tiles: Pointer,
    blocks: Pointer,
    num_tiles: Scalar,
    longest: Scalar,
    top_k: Scalar,
    num_heads: tl.constexpr,
    key_size: tl.constexpr,
    tile_heads: tl.constexpr,
    key_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Each program takes every so-manyth tile, which bounds the scratch."""
    take_turn()
    ranks = all_ranks + tl.program_id(0).to(tl.int64) * longest
    heads = tl.arange(0, tile_heads)
    is_head = heads < num_heads
    for index in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
        tile = tiles + 4 * index
        table = blocks + tl.load(tile + 3)
        for offset in range(tl.load(tile + 1)):
            token, length = (tl.load(tile) + offset).to(tl.int64), tl.load(tile + 2) + offset + 1
            query_at = qk + (token * (num_heads + 1) + heads) * key_size
            queries = _load_dims(query_at, is_head, 0, key_width, key_size)
            gains = tl.load(weights + token * num_heads + heads, is_head, 0.0)
            tl.debug_barrier()  # the token before has read its ranks
            for start in range(0, length, tile_keys):
                positions = start + tl.arange(0, tile_keys)
                is_seen = positions < length
                key_at = keys + _slots_at(table, positions, is_seen).to(tl.int64) * key_size
                key = _load_dims(key_at, is_seen, 0, key_width, key_size).to(queries.dtype)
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
                tl.store(selected + token * top_k + places, _slots_at(table, at, is_kept), is_kept)
                num_ties -= tl.sum(ties)
                count += tl.sum(is_kept.to(tl.int32))


@triton.jit(do_not_specialize=["top_k"])
def attend(
    out: Pointer,  # [tokens, heads, value_size]
    qk: Pointer,
    keys: Pointer,  # each is some rotating dims, then its value
    selected: Pointer,
    positions: Pointer,
    top_k: Scalar,
    num_heads: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    scale: tl.constexpr,
    rotary_width: tl.constexpr,
    value_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """Program (token, run of heads)."""
    take_turn()
    split: tl.constexpr = key_size - value_size
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)
    is_head, query_at = heads < num_heads, qk + (token * (num_heads + 1) + heads) * key_size
    rotating = _load_dims(query_at, is_head, 0, rotary_width, split)
    absorbed = _load_dims(query_at, is_head, split, value_width, key_size)
    top = tl.full((_HEADS_AT_ONCE,), _NO_SCORE, tl.float32)
    total = tl.zeros((_HEADS_AT_ONCE,), tl.float32)
    mixed = tl.zeros((_HEADS_AT_ONCE, value_width), tl.float32)
    for start in range(0, tl.minimum(tl.load(positions + token) + 1, top_k), tile_keys):
        at = start + tl.arange(0, tile_keys)
        slots = tl.load(selected + token * top_k + at, at < top_k, -1)
        key_at = keys + slots.to(tl.int64) * key_size
        key = _load_dims(key_at, slots >= 0, 0, rotary_width, split).to(rotating.dtype)
        value = _load_dims(key_at, slots >= 0, split, value_width, key_size).to(rotating.dtype)
        scores = tl.dot(rotating, tl.trans(key), input_precision="ieee")
        scores = tl.dot(absorbed, tl.trans(value), scores, input_precision="ieee") * scale
        scores = tl.where(slots[None, :] >= 0, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, tl.fma(total, fade, tl.sum(weights, 1))
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee"
        )
    dims = tl.arange(0, value_width)[None, :]
    tl.store(
        out + (token * num_heads + heads[:, None]) * value_size + dims,
        mixed / tl.where(total == 0, 1.0, total)[:, None],
        is_head[:, None] & (dims < value_size),
    )


def launch_selection(
    ops: CudaLauncher,
    qk: Tensor,
    weights: Tensor,
    keys: Tensor,
    metadata: AttentionMetadata,
    spec: AttentionSpec,
) -> Tensor:
    top_k, num_tiles = ops.selection_size(metadata, spec), len(metadata.tiles)
    selected = metadata.slots.new_full((len(qk), top_k), -1)
    num_programs = min(num_tiles, ops.num_attention_programs)
    longest = metadata.blocks.shape[-1] * ops.block_size
    ops.launch(
        select_keys,
        (num_programs,),
        *(selected, selected.new_empty(num_programs, longest), qk, weights, keys),
        *(metadata.tiles, metadata.blocks, num_tiles, longest, top_k),
        *(spec.num_heads, spec.key_size, _width(spec.num_heads), _width(spec.key_size)),
        tile_keys=16 if qk.itemsize == 4 else 64,
        num_warps=8,
        num_stages=2,
    )
    return selected


def launch_attention(
    ops: CudaLauncher,
    qk: Tensor,
    keys: Tensor,
    selected: Tensor,
    positions: Tensor,
    spec: AttentionSpec,
) -> Tensor:
    out = qk.new_empty(len(qk), spec.num_heads * spec.value_size)
    ops.launch(
        attend,
        (len(qk), triton.cdiv(spec.num_heads, _HEADS_AT_ONCE.value)),
        *(out, qk, keys, selected, positions, selected.shape[1]),
        *(spec.num_heads, spec.key_size, spec.value_size, spec.scale),
        *(_width(spec.key_size - spec.value_size), _width(spec.value_size)),
        tile_keys=64 // qk.itemsize,
        num_warps=8,
        num_stages=1,
    )
    return out


def _width(size: int) -> int:
    """That `tl.dot` takes."""
    return max(16, 1 << (size - 1).bit_length())
