"""Matmuls of bytes, for `arithmetic="int8"`.

**Weights** are unsigned, as VNNI wants one side to be: a code plus half of its range. A word holds
one output's weights for four neighbouring inputs, and with 4 bits, for the next four in the high
halves of its bytes. Vectors serve the first and the second half of a panel in turn.

**Inputs** are signed. Each `BLOCK` of a row is `BLOCK_WORDS`: its codes, their fp32 scale, and the
sum to start from, which takes the weights' excess away.

A block's sum is an exact integer, and blocks are scaled and added in order. So a row's bits depend
neither on the batch nor on the CPU's instructions.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.jit import (
    Array,
    Pointer,
    address,
    advance,
    kernel,
    scalar,
    share_of,
    stack_floats,
)
from megarun.ops.cpu.simd import (
    BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    WORDS,
    assembly,
    call,
    load,
    multiply_add,
    prefetch,
    shuffle,
    splat,
    split_halves,
    store,
    vector,
    words,
)
from megarun.ops.cpu.target import BLOCK_WORDS, HAS_VNNI, LANES, PANEL, TILE_ROWS
from megarun.ops.cpu.weight_codes import PanelFormat
from megarun.ops.formats import BLOCK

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
