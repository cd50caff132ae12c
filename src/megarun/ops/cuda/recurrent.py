"""Convolutions, scans and n-gram hashes. Token follows token, so chunks change no bits."""

import triton
import triton.language as tl

from megarun.ops import types
from megarun.ops.cuda.elementwise import Block, Pointer, Scalar, sigmoid, softplus, take_turn

CHANNELS_AT_ONCE = tl.constexpr(128)
_TOKENS_AT_ONCE = tl.constexpr(8)
_IDS_AT_ONCE = tl.constexpr(128)
_PANEL = tl.constexpr(types.STATE_PANEL)


@triton.jit
def _inputs_at(
    at: Block,  # counted from the run's first token
    live: Block,
    inputs: Pointer,
    before: Pointer,  # just past the recent inputs
    source: Scalar,  # their block, or -1
    stride: tl.constexpr,
    channels: tl.constexpr,
) -> Block:
    own = tl.load(inputs + at.to(tl.int64) * stride, live & (at >= 0), 0.0)
    is_recent = live & (at < tl.where(source >= 0, 0, -(2**30)))
    return tl.where(at >= 0, own, tl.load(before + at * channels, is_recent, 0.0))


@triton.jit
def convolve(
    out: Pointer,  # [tokens, channels]
    x: Pointer,  # [tokens, stride]
    taps: Pointer,  # [width, channels]
    bias: Pointer,  # or None
    recent: Pointer,  # [blocks, width - 1, channels]
    runs: Pointer,
    stride: tl.constexpr,
    channels: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """Program (run, some channels)."""
    take_turn()
    run = runs + 4 * tl.program_id(0)
    first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
    if count == 0:
        return
    source, target = tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    reach: tl.constexpr = width - 1
    columns = tl.program_id(1) * CHANNELS_AT_ONCE + tl.arange(0, CHANNELS_AT_ONCE)[None, :]
    inside, inputs = columns < channels, x + first * stride + columns
    before = recent + (source + 1) * reach * channels + columns
    for start in range(0, count, _TOKENS_AT_ONCE):
        tokens = start + tl.arange(0, _TOKENS_AT_ONCE)[:, None]
        live = inside & (tokens < count)
        sums = tl.zeros((_TOKENS_AT_ONCE, CHANNELS_AT_ONCE), tl.float32)
        if bias is not None:
            sums += tl.load(bias + columns, inside, 0.0)
        for tap in tl.static_range(width):
            at = tokens + (tap - reach)
            values = _inputs_at(at, live, inputs, before, source, stride, channels)
            sums += values * tl.load(taps + tap * channels + columns, inside, 0.0)
        tl.store(out + (first + tokens) * channels + columns, sums * sigmoid(sums), live)

    places = tl.arange(0, triton.next_power_of_2(reach))[:, None]
    is_kept = inside & (places < tl.where(target >= 0, reach, 0))
    kept = _inputs_at(count + places - reach, is_kept, inputs, before, source, stride, channels)
    tl.debug_barrier()  # the block may be the one that was just read
    tl.store(recent + (target * reach + places) * channels + columns, kept, is_kept)


@triton.jit
def scan(
    out: Pointer,  # [tokens, heads * value_size]
    qkv: Pointer,
    steps: Pointer,  # [tokens, stride]
    rates: Pointer,  # likewise, or None
    a_log: Pointer,
    dt_bias: Pointer,
    skip: Pointer,  # or None
    states: Pointer,  # [blocks, heads, panels, key_size, _PANEL]
    runs: Pointer,
    stride: tl.constexpr,
    heads: tl.constexpr,
    groups: tl.constexpr,
    key_size: tl.constexpr,
    value_size: tl.constexpr,
    min_dt: tl.constexpr,
    decays_by_key: tl.constexpr,  # as in Kimi's delta attention (KDA)
) -> None:
    """Program (run, head, panel) keeps its part of the state in registers."""
    take_turn()
    run, head, panel = runs + 4 * tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
    if count == 0:
        return
    source, target = tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    panels: tl.constexpr = (value_size + _PANEL - 1) // _PANEL
    along, lanes = tl.arange(0, triton.next_power_of_2(key_size)), tl.arange(0, _PANEL)
    dims = along[:, None]
    is_dim, is_lane = along < key_size, panel * _PANEL + lanes < value_size
    place = states + ((head * panels + panel) * key_size + dims) * _PANEL + lanes[None, :]
    block_size: tl.constexpr = heads * panels * key_size * _PANEL
    state = tl.load(place + source * block_size, dims < tl.where(source >= 0, key_size, 0), 0.0)
    own = head * key_size + tl.minimum(along, key_size - 1) if decays_by_key else head
    speed, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + own)
    columns = head * value_size + panel * _PANEL + lanes
    for index in range(count):
        token = first + index
        row = qkv + token * (2 * groups * key_size + heads * value_size)
        # Loaded as columns, these would set the state's layout, and each sum would cross threads.
        query_at = row + head // (heads // groups) * key_size + along
        query = tl.load(query_at, is_dim, 0.0)[:, None]
        key = tl.load(query_at + groups * key_size, is_dim, 0.0)[:, None]
        value = tl.load(row + 2 * groups * key_size + columns, is_lane, 0.0)
        step = tl.maximum(softplus(tl.load(steps + token * stride + own) + bias), min_dt)
        decay = tl.exp(-speed * step)
        state *= decay[:, None] if decays_by_key else decay
        if rates is not None:
            new = sigmoid(tl.load(rates + token * stride + head)) * (value - tl.sum(state * key, 0))
        else:
            new = step * value
        state = tl.fma(key, new[None, :], state)
        result = tl.sum(state * query, 0)
        if skip is not None:
            result += tl.load(skip + head) * value
        tl.store(out + token * heads * value_size + columns, result, is_lane)
    tl.store(place + target * block_size, state, dims < tl.where(target >= 0, key_size, 0))


@triton.jit
def _id_at(
    at: Block, live: Block, ids: Pointer, recent: Pointer, source: Scalar, end_id: tl.constexpr
) -> Block:
    """`at` is counted from the run's first token."""
    is_recent = live & (at < tl.where(source >= 0, 0, -(2**30)))
    before = tl.load(recent - 1 - at, is_recent, end_id).to(tl.int32)
    return tl.where(at >= 0, tl.load(ids + at, live & (at >= 0), 0), before)


@triton.jit
def hash_ngrams(
    out: Pointer,  # [tokens, heads], all 0
    token_ids: Pointer,
    multipliers: Pointer,
    moduli: Pointer,
    offsets: Pointer,
    recent: Pointer,  # [blocks, reach]
    runs: Pointer,
    end_id: tl.constexpr,
    reach: tl.constexpr,
    heads_per_length: tl.constexpr,
) -> None:
    """Each program takes a run."""
    take_turn()
    run = runs + 4 * tl.program_id(0)
    first, count = tl.load(run).to(tl.int64), tl.load(run + 1)
    if count == 0:
        return
    source, target = tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    ids, before = token_ids + first, recent + source * reach
    members = tl.arange(0, triton.next_power_of_2(heads_per_length))[None, :]
    is_head = members < heads_per_length
    for start in range(0, count, _IDS_AT_ONCE):
        tokens = start + tl.arange(0, _IDS_AT_ONCE)[:, None]
        live, has_ended = tokens < count, tokens < 0
        mixed = tl.load(ids + tokens, live, 0).to(tl.int64) * tl.load(multipliers)
        for back in tl.static_range(reach):
            earlier = _id_at(tokens - 1 - back, live, ids, before, source, end_id)
            has_ended |= earlier == end_id
            earlier = tl.where(has_ended, end_id, earlier).to(tl.int64)
            mixed ^= earlier * tl.load(multipliers + back + 1)
            heads = back * heads_per_length + members
            modulus = tl.load(moduli + heads, is_head, 1)
            hashes = (mixed % modulus + modulus) % modulus + tl.load(offsets + heads, is_head, 0)
            at = (first + tokens) * reach * heads_per_length + heads
            tl.store(out + at, hashes.to(tl.int32), live & is_head)

    places = tl.arange(0, triton.next_power_of_2(reach))
    is_kept = places < tl.where(target >= 0, reach, 0)
    kept = _id_at(count - 1 - places, is_kept, ids, before, source, end_id)
    ends = tl.cumsum((kept == end_id).to(tl.int32), 0)
    tl.debug_barrier()  # the block may be the one that was just read
    kept = tl.where(ends > 0, end_id, kept).to(tl.float32)
    tl.store(recent + target * reach + places, kept, is_kept)
