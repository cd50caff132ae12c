"""The matmul, for each way that panels of weights are stored."""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic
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
from megarun.ops.cpu.simd import (
    BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    WORDS,
    assembly,
    call,
    copy_lanes,
    fetch_early,
    fma,
    load,
    multiply_add,
    multiply_tile,
    prefetch,
    shuffle,
    splat,
    split_alternate,
    split_halves,
    store,
    vector,
    words,
)
from megarun.ops.cpu.target import (
    AMX_ROWS,
    BLOCK_WORDS,
    CHUNK,
    HAS_VNNI,
    LANES,
    PANEL,
    PEAK_SUMS,
    TILE_ROWS,
)
from megarun.ops.cpu.weight_codes import (
    FEW_ROWS,
    PACKINGS,
    PanelFormat,
    few_rows_multiplier,
    unpacker,
)
from megarun.ops.formats import BLOCK, MX_BLOCK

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


def _packed_multiplier(bits: int | str, pairs_on: Unit | None = None) -> Multiplier:
    """With `pairs_on`, each of `x` is two bf16s, and every batch takes that unit."""
    packing, as_pairs = PACKINGS[bits], pairs_on is not None
    unpack, multiply_few_rows = unpacker(packing, as_pairs), few_rows_multiplier(packing)
    multiply_unpacked = (pairs_on or VECTORS).multiply
    step_depth = packing.num_inputs // (2 if as_pairs else 1)
    step_words, most_steps = packing.num_vectors * LANES, _UNPACKED_WORDS // (step_depth * PANEL)
    chunk = CHUNK // packing.num_inputs if as_pairs else 1  # a run is a multiple of these steps
    unpacked_room = stack_words if as_pairs else stack_floats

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
        if not as_pairs and num_rows <= FEW_ROWS:
            count = 0 if may_take_two and num_rows == 1 else num_rows
            multiply_few_rows(sums, x, count, depth, panel, scales, num_scales, rare)
            return 1 if count else 2
        # So few rows take no time on pairs, and short runs keep the memory busy.
        is_brief = as_pairs and num_rows <= AMX_ROWS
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
        (num_groups, num_panels, _, _), depth, stored = (
            weight.shape,
            x.shape[1],
            (weight, scales, rare),
        )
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


# Matmuls of bytes, for `arithmetic="int8"`.
#
# Weights are unsigned, as VNNI wants one side to be: a code plus half of its range. A word holds
# one output's weights for four neighbouring inputs, and with 4 bits, for the next four in the high
# halves of its bytes. Vectors serve the first and the second half of a panel in turn.
#
# Inputs are signed. Each `BLOCK` of a row is `BLOCK_WORDS`: its codes, their fp32 scale, and the
# sum to start from, which takes the weights' excess away.
#
# A block's sum is an exact integer, and blocks are scaled and added in order. So a row's bits
# depend neither on the batch nor on the CPU's instructions.

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_SCALE_AT, _START_AT = BLOCK // 4, BLOCK // 4 + 1
_LEAST_TOP = 8 << 23  # the bits of 2^-119, whose scale is still a normal number
_TILE_ROWS = TILE_ROWS // 2  # each sum takes two registers: the block's and the row's
_LINE_BYTES, _AHEAD_BYTES = 64, 4096
# The instruction and its registers. Without AVX-512 it has another encoding.
_VNNI = (
    ("vpdpbusd $3, $2, $0", "=v,0,v,v")
    if LANES == 16
    else ("{vex} vpdpbusd $3, $2, $0", "=x,0,x,x")
)


@intrinsic
def _round_block(typing_context: Any, out: Any, values: Any, excess: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, values, excess = args
        floats, integers = vector(F32, BLOCK), vector(I32, BLOCK)
        values = load(builder, values, floats)
        # As integers, sizes keep their order and NaN is the largest, so the scale carries it.
        sizes = builder.and_(builder.bitcast(values, integers), integers([0x7FFFFFFF] * BLOCK))
        top = call(builder, f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
        top = call(builder, "llvm.smax.i32", I32, top, I32(_LEAST_TOP))
        scale = builder.fdiv(builder.bitcast(top, F32), F32(127))
        scales = splat(builder, scale)
        steps = builder.fdiv(values, shuffle(builder, scales, scales, [0] * BLOCK))
        steps = builder.select(builder.fcmp_ordered("ord", steps, steps), steps, floats(None))
        codes = builder.fptosi(call(builder, f"llvm.rint.v{BLOCK}f32", floats, steps), integers)
        total = call(builder, f"llvm.vector.reduce.add.v{BLOCK}i32", I32, codes)
        start = builder.neg(builder.mul(total, builder.trunc(excess, I32)))
        store(builder, builder.trunc(codes, vector(_I8, BLOCK)), out)
        store(builder, scale, builder.gep(out, [I64(_SCALE_AT)]))
        store(builder, start, builder.gep(out, [I64(_START_AT)]))
        return context.get_dummy_value()

    return types.void(WORDS, FLOATS, types.int64), generate


@kernel
def round_inputs(
    out: Array,  # [tokens, blocks * BLOCK_WORDS]
    x: Array,  # [tokens, inputs]
    weight_bits: int,
    part: int,
    num_parts: int,
) -> None:
    depth, padded = x.shape[1], stack_floats(BLOCK)
    for row in share_of(len(x), part, num_parts):
        for block in range(out.shape[1] // BLOCK_WORDS):
            values, count = advance(address(x), row * depth + block * BLOCK), depth - block * BLOCK
            if count < BLOCK:
                for i in range(BLOCK):
                    padded[i] = values[i] if i < count else 0
                values = padded
            target = advance(address(out), row * out.shape[1] + block * BLOCK_WORDS)
            _round_block(target, values, 1 << weight_bits - 1)


def multiply_add_bytes(builder: Any, signed: Any, unsigned: Any, total: Any) -> Any:
    """Adds to each word of `total` the four products of its bytes."""
    if HAS_VNNI:
        # Said to have side effects, since LLVM would reorder a tile until its sums spill.
        binding.initialize_native_asmparser()
        signature = ir.FunctionType(total.type, [total.type] * 3)
        return builder.asm(signature, *_VNNI, [total, unsigned, signed], side_effect=True)
    # In 16 bits, since x86's older product of bytes saturates.
    shorts, wide = vector(_I16, 2 * LANES), vector(I32, 2 * LANES)
    eight = shorts([8] * 2 * LANES)
    signed, unsigned = builder.bitcast(signed, shorts), builder.bitcast(unsigned, shorts)
    low = builder.shl(signed, eight), builder.shl(unsigned, eight)
    for left, right in low, (signed, unsigned):
        left, right = builder.ashr(left, eight), builder.lshr(right, eight)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        halves = (shuffle(builder, products, products, range(i, 2 * LANES, 2)) for i in (0, 1))
        total = builder.add(total, builder.add(*halves))
    return total


def _quads(builder: Any, at: Any, bits: int, num_inputs: int) -> Iterator[list[Any]]:
    """For each four inputs, two vectors of their weights, a byte each."""
    for first in range(0, num_inputs * bits // 32 * PANEL, PANEL):
        places = (builder.gep(at, [I64(first + half)]) for half in (0, LANES))
        stored = [load(builder, place, vector(I32)) for place in places]
        if bits == 8:
            yield stored
            continue
        for shift in words(0), words(4):
            yield [builder.and_(builder.lshr(each, shift), words(0x0F0F0F0F)) for each in stored]


def _block_scales(builder: Any, scales: Any, block: Any) -> list[Any]:
    at = builder.gep(scales, [builder.mul(block, I64(LANES))])
    return split_halves(builder, load(builder, at, vector(I32)))


def in_quads(bits: int) -> PanelFormat:
    """How to read these weights as fp32, for a table that is also an embedding."""

    def decode(builder: Any, at: Any, scales: Any, rare: Any, step: Any) -> Iterator[list[Any]]:
        factors = _block_scales(builder, scales, builder.udiv(step, I64(BLOCK // 8)))

        def weight(quad: Any, byte: int, factor: Any) -> Any:
            code = builder.and_(builder.lshr(quad, words(8 * byte)), words(0xFF))
            code = builder.sub(code, words(1 << bits - 1))
            return builder.fmul(builder.sitofp(code, vector(F32)), factor)

        for halves in _quads(builder, at, bits, 8):
            for byte in range(4):
                yield [weight(halves[i], byte, factors[i]) for i in (0, 1)]

    return PanelFormat(8, bits // 2, decode)


def _tile_multiplier(bits: int) -> Any:
    """For 1 to `_TILE_ROWS` rows. Each line that it reads moves a prefetch on by `step` bytes."""
    block_words = BLOCK * PANEL * bits // 32
    block_lines = 4 * block_words // _LINE_BYTES

    def generate_rows(builder: Any, args: Any, num_rows: int) -> None:
        out, x, _, num_blocks, panel, scales, ahead, step = args
        sums = [cgutils.alloca_once_value(builder, vector(F32)(None)) for _ in range(2 * num_rows)]
        soon = cgutils.alloca_once_value(builder, builder.bitcast(ahead, BYTES))
        with cgutils.for_range(builder, num_blocks) as loop:
            block = loop.index

            def input_word(row: int, index: int) -> Any:
                place = builder.add(builder.mul(num_blocks, I64(row)), block)
                start = builder.gep(x, [builder.mul(place, I64(BLOCK_WORDS))])
                return splat(builder, builder.load(builder.gep(start, [I64(index)])))

            exact = [[input_word(row, _START_AT)] * 2 for row in range(num_rows)]
            weights_at = builder.gep(panel, [builder.mul(block, I64(block_words))])
            for index, weights in enumerate(_quads(builder, weights_at, bits, BLOCK)):
                for _ in range(index * block_lines // 8, (index + 1) * block_lines // 8):
                    # Hidden from LLVM, which would keep a pointer for each line of the block.
                    line = assembly(builder, "", "=r,0", BYTES, builder.load(soon))
                    prefetch(builder, line, cache_level=2)
                    builder.store(builder.gep(line, [step]), soon)
                for row, totals in enumerate(exact):
                    codes = input_word(row, index)
                    for i in 0, 1:
                        totals[i] = multiply_add_bytes(builder, codes, weights[i], totals[i])

            factors = _block_scales(builder, scales, block)
            for row, totals in enumerate(exact):
                scale = builder.bitcast(input_word(row, _SCALE_AT), vector(F32))
                for total, factor, so_far in zip(totals, factors, sums[2 * row :], strict=False):
                    term = builder.fmul(builder.sitofp(total, vector(F32)), scale)
                    builder.store(multiply_add(builder, term, factor, builder.load(so_far)), so_far)
        for index, total in enumerate(sums):
            store(builder, builder.load(total), builder.gep(out, [I64(index * LANES)]))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for num_rows in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[2], I64(num_rows))):
                generate_rows(builder, args, num_rows)
        return context.get_dummy_value()

    @intrinsic
    def multiply(
        typing_context: Any,
        out: Any,
        x: Any,
        num_rows: Any,
        num_blocks: Any,
        panel: Any,
        scales: Any,
        ahead: Any,
        step: Any,
    ) -> Any:
        size = types.int64
        return types.void(FLOATS, WORDS, size, size, WORDS, WORDS, WORDS, size), generate

    return multiply


def byte_multiplier(bits: int) -> Callable[..., int]:
    """A `Multiplier`, for the rows that `round_inputs` writes."""
    multiply_tile = _tile_multiplier(bits)

    @scalar
    def multiply(
        sums: Pointer,
        x: Pointer,
        num_rows: int,
        width: int,
        stored: tuple[Array, Array, Array],
        index: int,
        may_take_two: bool,
    ) -> int:
        num_blocks, panel_words = width // BLOCK_WORDS, stored[0].shape[2] * stored[0].shape[3]
        panel = advance(address(stored[0]), index * panel_words)
        scales = advance(address(stored[1]), index * num_blocks * LANES)
        # A lone tile fetches just ahead of itself; several share the fetching of the next panel.
        num_tiles = -(-num_rows // _TILE_ROWS)
        distance = panel_words if num_tiles > 1 else _AHEAD_BYTES // 4
        step = -(-_LINE_BYTES // num_tiles)
        for tile in range(num_tiles):
            first, end = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
            out, rows = advance(sums, first * PANEL), advance(x, first * width)
            ahead = advance(panel, distance + tile * panel_words // num_tiles)
            multiply_tile(out, rows, end - first, num_blocks, panel, scales, ahead, step)
        return 1

    return multiply


linear_plain, linear_fp8 = _product(_multiply_plain), _product(_multiply_fp8)
linear_12, linear_8, linear_4 = (_product(_packed_multiplier(bits)) for bits in (12, 8, 4))
linear_mxfp4 = _product(_packed_multiplier("mxfp4"))
linear_pairs, linear_amx = (_product(_packed_multiplier(12, unit), unit) for unit in (VECTORS, AMX))
linear_quads_8, linear_quads_4 = (_product(byte_multiplier(bits)) for bits in (8, 4))
embed_12, embed_8, embed_4 = (_lookup(PACKINGS[bits]) for bits in (12, 8, 4))
embed_quads_8, embed_quads_4 = (_lookup(in_quads(bits)) for bits in (8, 4))


# Loops that do nothing but multiply, or nothing but read. `bench` takes them for the limit.

_LINE_WORDS, _AHEAD_WORDS = 16, 1024


def _chains(accumulate: Callable[..., Any], element: Any) -> Any:
    @intrinsic
    def repeat(typing_context: Any, values: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            places = [builder.gep(args[0], [I64(i * LANES)]) for i in range(PEAK_SUMS)]
            starts = [load(builder, place, vector(element)) for place in places]
            sums = [cgutils.alloca_once_value(builder, start) for start in starts]
            with cgutils.for_range(builder, args[1]):
                for total in sums:
                    so_far = builder.load(total)  # a factor too, so no product leaves the loop
                    builder.store(accumulate(builder, starts[0], so_far, so_far), total)
            for total, place in zip(sums, places, strict=True):
                store(builder, builder.load(total), place)
            return context.get_dummy_value()

        return types.void(WORDS, types.int64), generate

    @kernel
    def multiply(sums: Array, count: int, part: int, num_parts: int) -> None:
        """Adds `count` times to each vector of a row of `sums`, [parts, PEAK_SUMS * LANES]."""
        repeat(advance(address(sums), part * sums.shape[1]), count)

    return multiply


def _multiply_add_pairs(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return assembly(builder, "vdpbf16ps $3, $2, $0", "=v,0,v,v", total.type, total, left, right)


peak_float32, peak_bfloat16 = _chains(multiply_add, F32), _chains(_multiply_add_pairs, F32)
peak_int8 = _chains(multiply_add_bytes, I32)


@kernel
def peak_read(sums: Array, values: Array, part: int, num_parts: int) -> None:
    """One word of each cache line, which brings in the rest."""
    total, first = 0, address(values)
    for line in share_of(len(values) // _LINE_WORDS, part, num_parts):
        fetch_early(advance(first, line * _LINE_WORDS + _AHEAD_WORDS))
        total += first[line * _LINE_WORDS]
    sums[part] = total
