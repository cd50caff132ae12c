"""The matrix product, on weights packed as [groups, panels, inputs, PANEL]."""

from numpy import float32 as f32
from numpy import int64 as i64

from megarun.ops.cpu.functions import activate, soft_cap
from megarun.ops.cpu.jit import (
    Array,
    Int,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    share_of,
    stack_floats,
)
from megarun.ops.cpu.simd import copy_lanes, fma, multiply_tile
from megarun.ops.cpu.target import LANES, PANEL, TILE_ROWS
from megarun.ops.fp8 import MX_BLOCK

# A block of input rows stays in the L2 cache while every panel passes over it.
_BLOCK_FLOATS = 96 * 1024
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 144
_SUMS_SIZE, _GATES_SIZE = _MAX_BLOCK_ROWS * PANEL, _MAX_BLOCK_ROWS * LANES
_PREFETCH_BYTES = 4096

Finish = tuple[int, bool, float]  # an Epilogue's activation, gated and softcap


@helper
def _multiply_panel(
    sums: Pointer,
    x: Pointer,
    panel: Pointer,
    num_rows: int,
    depth: int,
    count: int,  # how much of the depth to sum over
    weight_bytes: Int,
) -> None:
    num_tiles = -(-num_rows // TILE_ROWS)
    # Memory should never sit idle. A lone tile fetches just ahead of itself; several share the
    # fetching of the next panel, since all but the first find this one in the cache.
    distance = depth * PANEL if num_tiles > 1 else _PREFETCH_BYTES // weight_bytes
    share = -(-PANEL // num_tiles)
    for tile in range(num_tiles):
        first, end = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
        out, rows = advance(sums, first * PANEL), advance(x, first * depth)
        ahead, step = advance(panel, distance + tile * share * count), share * weight_bytes
        multiply_tile(out, PANEL, rows, depth, panel, PANEL, end - first, count, False, ahead, step)


@helper
def _multiply_codes(
    sums: Pointer,
    x: Pointer,
    panel: Pointer,
    factors: Pointer,  # [blocks, PANEL]
    num_blocks: int,
    num_rows: int,
    depth: int,
) -> None:
    """The same for a panel of FP8 codes, whose factors scale the sums of each block."""
    block_sums, size = stack_floats(_SUMS_SIZE), depth if num_blocks == 1 else MX_BLOCK
    for i in range(num_rows * PANEL):
        sums[i] = 0
    for block in range(num_blocks):
        start = block * size
        inputs, codes = advance(x, start), advance(panel, start * PANEL)
        _multiply_panel(
            block_sums, inputs, codes, num_rows, depth, min(size, depth - start), i64(1)
        )
        for row in range(num_rows):
            for column in range(PANEL):
                at = row * PANEL + column
                sums[at] = fma(block_sums[at], factors[block * PANEL + column], sums[at])


@helper
def _finish(sums: Pointer, gates: Pointer, num_rows: int, finish: Finish) -> Pointer:
    """Apply the epilogue, and return where its result is."""
    activation, gated, softcap = finish
    result, count = sums, num_rows * PANEL
    if gated:
        result, count = gates, num_rows * LANES
        for i in range(count):
            gates[i] = sums[2 * i]
    activate(result, count, activation)
    if gated:
        for i in range(count):
            gates[i] *= sums[2 * i + 1]
    if softcap:
        for i in range(count):
            result[i] = soft_cap(result[i], f32(softcap))
    return result


@kernel
def linear(
    y: Array,  # [tokens, outputs]
    x: Array,  # [tokens, inputs]
    weight: Array,
    factors: Array,  # [groups, panels, blocks, PANEL] if the weights are FP8 codes, else None
    bias: Array,  # [groups, panels * PANEL], or empty
    bounds: Array,  # [groups + 1], or empty for one group of all rows
    addend: Array,  # [tokens, rows], or empty
    activation: int,
    gated: bool,
    softcap: float,
    part: int,
    num_parts: int,
) -> None:
    """A part is a share of the (row block, panel) pairs of every group."""
    finish = activation, gated, softcap
    sums, gates = stack_floats(_SUMS_SIZE), stack_floats(_GATES_SIZE)
    num_groups, num_panels, depth, _ = weight.shape
    num_outputs, width = y.shape[1], LANES if finish[1] else PANEL
    block_rows = min(max(_BLOCK_FLOATS // depth, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
    for group in range(num_groups):
        start, end = (bounds[group], bounds[group + 1]) if len(bounds) else (0, len(x))
        num_blocks = -(-(end - start) // block_rows)
        num_pairs = num_blocks * num_panels
        for pair in share_of(num_pairs, part, num_parts):
            block, panel = divmod(pair, num_panels)
            first = start + block * (end - start) // num_blocks
            num_rows = start + (block + 1) * (end - start) // num_blocks - first
            panel_start = (group * num_panels + panel) * PANEL
            inputs = advance(address(x), first * depth)
            weights = advance(address(weight), panel_start * depth)
            if factors is None:
                _multiply_panel(sums, inputs, weights, num_rows, depth, depth, weight.itemsize)
            else:
                own = advance(address(factors), panel_start * factors.shape[2])
                _multiply_codes(sums, inputs, weights, own, factors.shape[2], num_rows, depth)
            if bias.size:
                biases = advance(address(bias), panel_start)
                for row in range(num_rows):
                    for column in range(PANEL):
                        sums[row * PANEL + column] += biases[column]
            if addend.size:
                for row in range(num_rows):
                    terms = advance(
                        address(addend), (first + row) * addend.shape[1] + panel * PANEL
                    )
                    for column in range(min(PANEL, addend.shape[1] - panel * PANEL)):
                        sums[row * PANEL + column] += terms[column]
            result = _finish(sums, gates, num_rows, finish)
            target = advance(address(y), first * num_outputs + panel * width)
            count = min(width, num_outputs - panel * width)
            for row in range(num_rows):
                out, values = advance(target, row * num_outputs), advance(result, row * width)
                for column in range(0, count - LANES + 1, LANES):
                    copy_lanes(advance(out, column), advance(values, column))
                for column in range(count - count % LANES, count):
                    out[column] = values[column]
