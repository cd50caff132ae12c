"""The matmul, for each way that panels of weights are stored."""

from collections.abc import Callable
from typing import Any

from numpy import float32 as f32
from numpy import int64 as i64

from megarun.ops.cpu.elementwise import activate, soft_cap
from megarun.ops.cpu.jit import (
    Array,
    Int,
    Pointer,
    address,
    advance,
    helper,
    kernel,
    scalar,
    share_of,
    stack_floats,
    stack_words,
)
from megarun.ops.cpu.matmul_bf16 import AMX, VECTORS, Unit
from megarun.ops.cpu.matmul_int8 import byte_multiplier, in_quads
from megarun.ops.cpu.simd import copy_lanes, fetch_early, fma, multiply_tile, split_alternate
from megarun.ops.cpu.target import AMX_ROWS, CHUNK, LANES, PANEL, TILE_ROWS
from megarun.ops.cpu.weight_codes import (
    FEW_ROWS,
    PACKINGS,
    PanelFormat,
    few_rows_multiplier,
    unpacker,
)
from megarun.ops.formats import MX_BLOCK

# A block of input rows stays in the L2 cache while every panel passes over it.
_BLOCK_FLOATS = 96 * 1024
_MIN_BLOCK_ROWS, _MAX_BLOCK_ROWS = 48, 144
_SUMS_SIZE, _GATES_SIZE = _MAX_BLOCK_ROWS * PANEL, _MAX_BLOCK_ROWS * LANES
_PREFETCH_BYTES = 4096
_UNPACKED_WORDS = 5120  # which stay in the first cache

Finish = tuple[int, bool, float]  # an Epilogue's activation, gated and softcap
Stored = tuple[Array, Array, Array]  # a `Panels`' weight, scales and rare steps
# Fills `sums` for the panel with that index, and perhaps the next. Returns how many it did.
Multiplier = Callable[..., int]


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


@scalar
def _multiply_plain(
    sums: Pointer,
    x: Pointer,
    num_rows: int,
    depth: int,
    stored: Stored,
    index: int,
    may_take_two: bool,
) -> int:
    weight = stored[0]
    panel = advance(address(weight), index * depth * PANEL)
    _multiply_panel(sums, x, panel, num_rows, depth, depth, weight.itemsize)
    return 1


@scalar
def _multiply_fp8(
    sums: Pointer,
    x: Pointer,
    num_rows: int,
    depth: int,
    stored: Stored,
    index: int,
    may_take_two: bool,
) -> int:
    """The factors, [groups, panels, blocks, PANEL], scale the sums of each block."""
    num_blocks = stored[1].shape[2]
    panel = advance(address(stored[0]), index * depth * PANEL)
    factors = advance(address(stored[1]), index * num_blocks * PANEL)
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
    return 1


def _packed_multiplier(packing: PanelFormat, unit: Unit = VECTORS) -> Multiplier:
    unpack, multiply_few_rows = unpacker(packing), few_rows_multiplier(packing)
    multiply_unpacked, is_on_tiles = unit.multiply, unit is AMX  # which every batch must then take
    step_depth, step_words = packing.num_inputs, packing.num_vectors * LANES
    most_steps = _UNPACKED_WORDS // (step_depth * PANEL)
    chunk = CHUNK // 4 if is_on_tiles else 1  # a run is a multiple of these steps
    unpacked_room = stack_words if packing.is_paired else stack_floats

    @scalar
    def multiply(
        sums: Pointer,
        x: Pointer,
        num_rows: int,
        depth: int,
        stored: Stored,
        index: int,
        may_take_two: bool,
    ) -> int:
        num_steps, num_scales = depth // step_depth, stored[1].shape[2] * stored[1].shape[3]
        panel = advance(address(stored[0]), index * num_steps * step_words)
        scales, rare = advance(address(stored[1]), index * num_scales), address(stored[2])
        if not is_on_tiles and num_rows <= FEW_ROWS:
            count = 0 if may_take_two and num_rows == 1 else num_rows
            multiply_few_rows(sums, x, count, depth, panel, scales, num_scales, rare)
            return 1 if count else 2
        # So few rows take no time on tiles, and short runs keep the memory busy.
        is_brief = is_on_tiles and num_rows <= AMX_ROWS
        num_runs = -(-num_steps // (2 * chunk if is_brief else most_steps))
        unpacked, end = unpacked_room(_UNPACKED_WORDS), 0
        for run in range(num_runs):
            start, end = end, (run + 1) * (num_steps // chunk) // num_runs * chunk
            unpack(unpacked, panel, scales, rare, start, end)
            multiply_unpacked(
                sums, PANEL, advance(x, start * step_depth), depth,
                unpacked, num_rows, (end - start) * step_depth, run > 0,
                advance(panel, end * step_words), 0 if is_brief else 4 * (end - start) * step_words,
            )  # fmt: skip
        return 1

    return multiply


@helper
def _finish(sums: Pointer, gates: Pointer, num_rows: int, finish: Finish) -> Pointer:
    """Apply the epilogue, and return where its result is."""
    activation, gated, softcap = finish
    result, count = sums, num_rows * PANEL
    if gated:
        result, count = gates, num_rows * LANES
        for at in range(0, count, LANES):
            split_alternate(advance(gates, at), advance(sums, at), advance(sums, 2 * at))
    activate(result, count, activation)
    if gated:
        for i in range(count):
            gates[i] *= sums[i]
    if softcap:
        for i in range(count):
            result[i] = soft_cap(result[i], f32(softcap))
    return result


def _product(multiply: Multiplier, unit: Unit = VECTORS) -> Any:
    prepare = unit.prepare

    @kernel
    def linear(
        y: Array,  # [tokens, outputs]
        x: Array,  # [tokens, inputs]
        weight: Array,
        scales: Array,
        rare: Array,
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
        room, gates = stack_floats(_SUMS_SIZE), stack_floats(_GATES_SIZE)
        num_groups, num_panels, _, _ = weight.shape
        depth, stored = x.shape[1], (weight, scales, rare)
        num_outputs, width = y.shape[1], LANES if finish[1] else PANEL
        block_rows = min(max(_BLOCK_FLOATS // depth, _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)
        for group in range(num_groups):
            start, end = (bounds[group], bounds[group + 1]) if len(bounds) else (0, len(x))
            num_blocks = -(-(end - start) // block_rows)
            if num_blocks:
                prepare(end - start)
            own, num_ready = share_of(num_blocks * num_panels, part, num_parts), 0
            for pair in own:
                block, panel = divmod(pair, num_panels)
                first = start + block * (end - start) // num_blocks
                num_rows = start + (block + 1) * (end - start) // num_blocks - first
                index, sums = group * num_panels + panel, advance(room, num_ready * PANEL)
                if not num_ready:
                    inputs, has_next = advance(address(x), first * depth), pair + 1 < own.stop
                    has_next &= panel + 1 < num_panels
                    num_ready = multiply(sums, inputs, num_rows, depth, stored, index, has_next)
                num_ready -= 1
                if bias.size:
                    biases = advance(address(bias), index * PANEL)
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
                        fetch_early(advance(out, width + column))  # for the next panel
                    for column in range(count - count % LANES, count):
                        out[column] = values[column]

    return linear


def _lookup(packing: PanelFormat) -> Any:
    unpack, step_depth = unpacker(packing), packing.num_inputs

    @kernel
    def embed(
        out: Array,
        ids: Array,
        weight: Array,
        scales: Array,
        rare: Array,
        first_id: int,
        num_rows: int,
        scale: float,
        part: int,
        num_parts: int,
    ) -> None:
        unpacked = stack_floats(_GATES_SIZE)
        for token in share_of(len(out), part, num_parts):
            row = ids[token] - first_id
            is_own, (panel, lane) = 0 <= row < num_rows, divmod(row, PANEL)
            words = advance(address(weight), is_own * panel * weight.shape[2] * weight.shape[3])
            factors = advance(address(scales), is_own * panel * scales.shape[2] * scales.shape[3])
            for step in range(weight.shape[2]):
                unpack(unpacked, words, factors, address(rare), step, step + 1)
                for i in range(min(step_depth, out.shape[1] - step * step_depth)):
                    value = unpacked[i * PANEL + lane] * f32(scale)
                    out[token, step * step_depth + i] = value if is_own else 0

    return embed


linear_plain, linear_fp8 = _product(_multiply_plain), _product(_multiply_fp8)
linear_12, linear_8, linear_4, linear_mxfp4, linear_pairs = (
    _product(_packed_multiplier(PACKINGS[form])) for form in (12, 8, 4, "mxfp4", "pairs")
)
linear_amx = _product(_packed_multiplier(PACKINGS["pairs"], AMX), AMX)
linear_quads_8, linear_quads_4 = (_product(byte_multiplier(bits)) for bits in (8, 4))
embed_12, embed_8, embed_4 = (_lookup(PACKINGS[bits]) for bits in (12, 8, 4))
embed_pairs = _lookup(PACKINGS["widened pairs"])
embed_quads_8, embed_quads_4 = (_lookup(in_quads(bits)) for bits in (8, 4))
