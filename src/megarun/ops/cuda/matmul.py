"""The matmul. One program makes each output, summing in the order of the inputs."""

import triton
import triton.language as tl

from megarun.ops.cuda.elementwise import (
    Block,
    Pointer,
    Scalar,
    activate,
    decode,
    soft_cap,
    take_turn,
)
from megarun.ops.formats import BLOCK

_BLOCK = tl.constexpr(BLOCK)
_BAND = tl.constexpr(8)  # tile rows that run together, and so share weights in the L2 cache


@triton.jit
def _find_rows(
    bounds: Pointer, tile: Scalar, num_groups: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[Scalar, Scalar, Scalar]:
    """The group of a row tile, the tile's first row, and the end of the group's rows."""
    groups = tl.arange(0, triton.next_power_of_2(num_groups))
    starts = tl.load(bounds + groups, mask=groups < num_groups, other=0)
    ends = tl.load(bounds + groups + 1, mask=groups < num_groups, other=0)
    num_tiles = tl.cdiv(ends - starts, tile_rows)
    within = tile - (tl.cumsum(num_tiles, 0) - num_tiles)
    owns = (within >= 0) & (within < num_tiles)
    first = tl.sum(tl.where(owns, starts + within * tile_rows, 0))
    return tl.sum(tl.where(owns, groups, 0)), first, tl.sum(tl.where(owns, ends, 0))


@triton.jit
def load_rounded(
    codes: Pointer,
    scales: Pointer,
    rows: Block,
    at: Block,
    depth: tl.constexpr,
    has_nibbles: tl.constexpr,
    is_mxfp4: tl.constexpr,
) -> Block:
    """What `integers.round_rows` made of the weights of those rows and inputs, in fp32."""
    num_blocks: tl.constexpr = (depth + _BLOCK - 1) // _BLOCK
    if has_nibbles:
        pairs = tl.load(codes + rows * (num_blocks * _BLOCK // 2) + at // 2).to(tl.int32)
        values = (pairs << (28 - at % 2 * 4)) >> 28
    else:
        values = tl.load(codes + rows * (num_blocks * _BLOCK) + at)
    if is_mxfp4:
        past_4 = values - tl.minimum(tl.maximum(values, -4), 4)
        values += past_4 + 2 * (values - tl.minimum(tl.maximum(values, -6), 6))
    return values.to(tl.float32) * tl.load(scales + rows * num_blocks + at // _BLOCK).to(tl.float32)


@triton.jit(do_not_specialize=["num_rows", "num_row_tiles"])
def linear(
    y: Pointer,  # [rows, outputs]
    x: Pointer,  # [rows, depth]
    weight: Pointer,  # [groups, width, depth]
    x_factors: Pointer,  # [rows, num_blocks] if both hold FP8 codes, else None
    weight_factors: Pointer,  # [groups, width, num_blocks], or None
    scales: Pointer,  # [groups, width, blocks] if the weights are integers, else None
    bias: Pointer,  # [groups, width], or None
    addend: Pointer,  # [rows, width], or None
    bounds: Pointer,  # [groups + 1], or None
    sources: Pointer,  # for each row, which of `x` it is; or None
    num_rows: Scalar,
    num_row_tiles: Scalar,  # with bounds, as many as there could be
    num_groups: tl.constexpr,
    width: tl.constexpr,
    depth: tl.constexpr,
    num_blocks: tl.constexpr,  # 0 without FP8; if above 1, each is `tile_depth` long
    has_nibbles: tl.constexpr,  # each byte of `weight` is two integers, the first in its low half
    is_mxfp4: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    softcap: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    take_turn()
    band_size = _BAND * tl.cdiv(width, tile_outputs)
    band_top, in_band = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    band_height = tl.minimum(num_row_tiles - band_top, _BAND)
    row_tile, column_tile = band_top + in_band % band_height, in_band // band_height
    if bounds is None:
        group, first, end = 0 * row_tile, row_tile * tile_rows, num_rows
    else:
        group, first, end = _find_rows(bounds, row_tile, num_groups, tile_rows)
    if first >= end:
        return

    rows = (first + tl.arange(0, tile_rows)).to(tl.int64)[:, None]
    x_rows = rows
    if sources is not None:
        x_rows = tl.load(sources + rows, mask=rows < end, other=0).to(tl.int64)
    columns = column_tile * tile_outputs + tl.arange(0, tile_outputs)[None, :]
    # Columns past the edge wrap around, which needs no mask in the loop. They are not stored.
    weight_rows = group.to(tl.int64) * width + columns % width
    k = tl.arange(0, tile_depth)
    x_at, weight_at = x + x_rows * depth + k[None, :], weight + weight_rows * depth + k[:, None]
    sums = tl.zeros((tile_rows, tile_outputs), tl.float32)
    for start in range(0, depth, tile_depth):
        if scales is not None:
            inside = k < depth - start
            inputs = tl.load(x_at + start, mask=(rows < end) & inside[None, :], other=0.0)
            at = tl.minimum(start + k, depth - 1)[:, None]
            weights = load_rounded(weight, scales, weight_rows, at, depth, has_nibbles, is_mxfp4)
            weights = weights.to(inputs.dtype)
        elif depth % tile_depth == 0:
            inputs = tl.load(x_at + start, mask=rows < end, other=0.0)
            weights = tl.load(weight_at + start)
        else:
            inside = k < depth - start
            inputs = tl.load(x_at + start, mask=(rows < end) & inside[None, :], other=0.0)
            weights = tl.load(weight_at + start, mask=inside[:, None], other=0.0)
        if inputs.dtype == tl.int8:
            inputs, weights = decode(inputs), decode(weights)
        if num_blocks > 1:
            block = start // tile_depth
            block_sums = tl.dot(inputs, weights)
            block_sums *= tl.load(
                x_factors + x_rows * num_blocks + block, mask=rows < end, other=0.0
            )
            sums = tl.fma(
                block_sums, tl.load(weight_factors + weight_rows * num_blocks + block), sums
            )
        else:
            sums = tl.dot(inputs, weights, sums, input_precision="ieee")

    if num_blocks == 1:
        sums *= tl.load(x_factors + x_rows, mask=rows < end, other=0.0)
        sums *= tl.load(weight_factors + weight_rows)
    if bias is not None:
        # Given a plain addition and a depth that fits one tile, Triton starts the sum from the
        # bias instead, and the bits would then depend on the tile.
        sums = tl.fma(sums, 1.0, tl.load(bias + weight_rows))
    if addend is not None:
        terms = tl.load(addend + rows * width + columns % width, mask=rows < end, other=0.0)
        sums = tl.fma(sums, 1.0, terms)
    if gated:
        gate, up = tl.split(tl.reshape(sums, (tile_rows, tile_outputs // 2, 2)))
        result = activate(gate, activation) * up
    else:
        result = activate(sums, activation)
    if softcap > 0:
        result = soft_cap(result, softcap)
    count: tl.constexpr = tile_outputs // 2 if gated else tile_outputs
    num_outputs: tl.constexpr = width // 2 if gated else width
    outputs = column_tile * count + tl.arange(0, count)[None, :]
    tl.store(y + rows * num_outputs + outputs, result, mask=(rows < end) & (outputs < num_outputs))


@triton.jit
def embed(
    out: Pointer,
    ids: Pointer,
    codes: Pointer,
    scales: Pointer,
    first_id: tl.constexpr,
    num_rows: tl.constexpr,
    scale: tl.constexpr,
    depth: tl.constexpr,
    has_nibbles: tl.constexpr,
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64) - first_id
    nearest = tl.minimum(tl.maximum(row, 0), num_rows - 1)
    for start in range(0, depth, 1024):
        at = tl.minimum(start + tl.arange(0, 1024), depth - 1)
        values = load_rounded(codes, scales, nearest, at, depth, has_nibbles, False) * scale
        tl.store(out + token * depth + at, tl.where(row == nearest, values, 0.0))
