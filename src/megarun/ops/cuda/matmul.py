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
def _two_codes(
    words: Block, index: tl.constexpr, is_mxfp4: tl.constexpr, dtype: tl.constexpr
) -> Block:
    """A neighbouring pair of each int32's eight codes, along a new dim.

    Converting integers is slow, so their bits are moved into a pair of bf16s.
    """
    pair = (words >> (4 * index)) & 0xF000F
    # The multiplier copies an E2M1 code to the sign, and to the exponent's low end. An integer,
    # with its sign flipped, becomes the mantissa of 128.
    pair = (pair * 0x1040) & -0x7E3F7E40 if is_mxfp4 else pair ^ 0x43084308
    if dtype == tl.bfloat16:
        bits = tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16))
    else:
        bits = tl.join(pair << 16, pair & -0x10000)
    values = bits.to(dtype, bitcast=True)
    return values * 2.0**127 if is_mxfp4 else values - 136


@triton.jit
def _load_run(
    matrix: Pointer, rows: Block, index: Scalar, size: tl.constexpr, row_size: tl.constexpr
) -> Block:
    """Run number `index` of each row. Zeros lie past the row's end."""
    places = index * size + tl.arange(0, size)[None, :]
    at = matrix + rows * row_size + places
    return tl.load(at) if row_size % size == 0 else tl.load(at, places < row_size, other=0)


@triton.jit
def _load_rounded(
    codes: Pointer,  # int8, or int32 for eight codes of 4 bits
    scales: Pointer,
    rows: Block,  # [rows, 1]
    index: Scalar,
    size: tl.constexpr,
    depth: tl.constexpr,
    is_mxfp4: tl.constexpr,
    dtype: tl.constexpr,
) -> Block:
    """[rows, size]: run number `index` of a `Rounded` matrix's rows, rounded once to `dtype`."""
    num_blocks: tl.constexpr = (depth + _BLOCK - 1) // _BLOCK
    wide: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float32
    if codes.dtype.element_ty == tl.int8:
        values = _load_run(codes, rows, index, size, num_blocks * _BLOCK).to(wide)
    else:
        words = _load_run(codes, rows, index, size // 8, num_blocks * _BLOCK // 8)
        values = tl.join(
            tl.join(_two_codes(words, 0, is_mxfp4, wide), _two_codes(words, 2, is_mxfp4, wide)),
            tl.join(_two_codes(words, 1, is_mxfp4, wide), _two_codes(words, 3, is_mxfp4, wide)),
        )
        values = tl.permute(values, (0, 1, 3, 4, 2))
    values = tl.reshape(values, (rows.shape[0], size // _BLOCK, _BLOCK))
    values *= _load_run(scales, rows, index, size // _BLOCK, num_blocks).to(wide)[:, :, None]
    return tl.reshape(values, (rows.shape[0], size)).to(dtype)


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
    is_mxfp4: tl.constexpr,
    activation: tl.constexpr,
    gated: tl.constexpr,
    softcap: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_depth: tl.constexpr,
    loop_stages: tl.constexpr,  # if given, it also covers loads that feed no matrix unit directly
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
    first_column, across = column_tile * tile_outputs, tl.arange(0, tile_outputs)
    columns = first_column + across[None, :]
    # Columns past the edge wrap around, which needs no mask in the loop. They are not stored.
    weight_rows = group.to(tl.int64) * width + columns % width
    k = tl.arange(0, tile_depth)
    x_at, weight_at = x + x_rows * depth + k[None, :], weight + weight_rows * depth + k[:, None]
    sums = tl.zeros((tile_rows, tile_outputs), tl.float32)
    for start in tl.range(0, depth, tile_depth, num_stages=loop_stages):
        inside = k < depth - start
        if depth % tile_depth == 0:
            inputs = tl.load(x_at + start, mask=rows < end, other=0.0)
        else:
            inputs = tl.load(x_at + start, mask=(rows < end) & inside[None, :], other=0.0)
        if scales is not None:
            own = (group.to(tl.int64) * width + (first_column + across) % width)[:, None]
            weights = _load_rounded(
                weight, scales, own, start // tile_depth, tile_depth, depth, is_mxfp4, inputs.dtype
            )
            weights = tl.trans(weights)
        elif depth % tile_depth == 0:
            weights = tl.load(weight_at + start)
        else:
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
) -> None:
    take_turn()
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(ids + token).to(tl.int64) - first_id + tl.zeros((1, 1), tl.int64)
    nearest = tl.minimum(tl.maximum(row, 0), num_rows - 1)
    for start in range(0, depth, 1024):
        at = start + tl.arange(0, 1024)[None, :]
        values = _load_rounded(
            codes, scales, nearest, start // 1024, 1024, depth, False, tl.float32
        )
        tl.store(
            out + token * depth + at, tl.where(row == nearest, values * scale, 0.0), at < depth
        )
