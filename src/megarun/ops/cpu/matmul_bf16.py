"""Matmuls of bf16s, for `arithmetic="bfloat16"`.

The instructions take words that hold two neighbouring inputs, or one output's weights for them.
AMX multiplies whole tiles, of 16 rows by `CHUNK` inputs. Every batch uses it alike, and no row
affects another, so a row's bits do not depend on the batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.jit import Pointer, advance, helper, scalar, stack_words
from megarun.ops.cpu.simd import (
    BFLOAT16,
    BYTES,
    FLOATS,
    I32,
    I64,
    WORDS,
    assembly,
    call,
    load,
    load_panel_row,
    multiply_rows,
    prefetch,
    shuffle,
    store,
    vector,
)
from megarun.ops.cpu.target import AMX_ROWS, CHUNK, HAS_BFLOAT16, LANES, PANEL

_I8, _I16 = ir.IntType(8), ir.IntType(16)
_ROW_BYTES = 2 * CHUNK
# Palette 1, and then for each of 8 tiles its bytes a row and its rows.
_TILE_SHAPES = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[AMX_ROWS] * 8, *[0] * 8]
_ROWS_AT = 48
_RUN = 4 * CHUNK  # the inputs of a panel that are paired at once
_PAIRED_WORDS = _RUN * LANES
_INPUT_TILES, _WEIGHT_TILES = (4, 5), (6, 7)  # the first four hold sums


def nearest_bfloat16(builder: Any, values: Any) -> Any:
    """The bits of the nearest bf16, ties to even, for one fp32 or for a vector of them."""

    def like_values(element: ir.Type) -> Any:
        is_vector = isinstance(values.type, ir.VectorType)
        return vector(element, values.type.count) if is_vector else element

    word = like_values(I32)
    bits = builder.bitcast(values, word)
    tie = builder.and_(builder.lshr(bits, word(16)), word(1))
    bits = builder.lshr(builder.add(bits, builder.add(tie, word(0x7FFF))), word(16))
    # The carry could turn a NaN into a number.
    bits = builder.select(builder.fcmp_unordered("uno", values, values), word(0x7FC0), bits)
    return builder.trunc(bits, like_values(_I16))


@intrinsic
def narrow_to_bfloat16(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return nearest_bfloat16(builder, args[0])

    return BFLOAT16(types.float32), generate


def _rounded(builder: Any, first: Any, second: Any) -> Any:
    """Two vectors of fp32 as one of the nearest bf16s."""
    if HAS_BFLOAT16:
        pairs = assembly(builder, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", vector(I32), first, second)
        return builder.bitcast(pairs, vector(_I16, PANEL))
    return nearest_bfloat16(builder, shuffle(builder, first, second, range(PANEL)))


@intrinsic
def pair_inputs(typing_context: Any, out: Any, values: Any, count: Any) -> Any:
    """`count` is a multiple of CHUNK. `out` may be `values`, whose first half it then takes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, values, count = args
        with cgutils.for_range_slice(builder, I64(0), count, I64(PANEL)) as (at, _):
            halves = load_panel_row(builder, builder.gep(values, [at]), types.float32)
            target = builder.gep(out, [builder.lshr(at, I64(1))])
            store(builder, _rounded(builder, *halves), target)
        return context.get_dummy_value()

    return types.void(FLOATS, FLOATS, types.int64), generate


@intrinsic
def _pair_panel(
    typing_context: Any, out: Any, panel: Any, stride: Any, depth: Any, ahead: Any
) -> Any:
    """`depth` rows of a panel, then zeros to the end of a chunk. Fetches as much of `ahead`."""
    stored_as, shorts = panel.dtype, vector(_I16, PANEL)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        out, panel, stride, depth, ahead = args

        def row(index: Any) -> Any:
            exists = builder.icmp_signed("<", index, depth)
            at = builder.gep(panel, [builder.mul(builder.select(exists, index, I64(0)), stride)])
            soon = builder.gep(ahead, [builder.mul(index, stride)])
            prefetch(builder, builder.bitcast(soon, BYTES), cache_level=2)
            if stored_as == BFLOAT16:
                return builder.select(exists, load(builder, at, shorts), shorts(None))
            values = _rounded(builder, *load_panel_row(builder, at, stored_as))
            return builder.select(exists, values, shorts(None))

        in_turn = [lane + half for lane in range(PANEL) for half in (0, PANEL)]
        end = builder.and_(builder.add(depth, I64(CHUNK - 1)), I64(-CHUNK))
        with cgutils.for_range_slice(builder, I64(0), end, I64(2)) as (k, _):
            pairs = shuffle(builder, row(k), row(builder.add(k, I64(1))), in_turn)
            store(builder, pairs, builder.gep(out, [builder.mul(k, I64(LANES))]))
        return context.get_dummy_value()

    return types.void(WORDS, panel, types.int64, types.int64, panel), generate


def _amx(builder: Any, name: str, *args: Any) -> None:
    operands = [_I8(arg) if isinstance(arg, int) else arg for arg in args]
    call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


@intrinsic
def _shape_tiles(typing_context: Any, most_rows: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shapes = cgutils.alloca_once_value(builder, vector(_I8, 64)(_TILE_SHAPES))
        shapes = builder.bitcast(shapes, BYTES)
        rows = builder.trunc(call(builder, "llvm.smin.i64", I64, args[0], I64(AMX_ROWS)), _I8)
        for tile in range(_WEIGHT_TILES[0]):
            builder.store(rows, builder.gep(shapes, [I64(_ROWS_AT + tile)]))
        _amx(builder, "ldtilecfg", shapes)
        return context.get_dummy_value()

    return types.void(types.int64), generate


@intrinsic
def _multiply_with_amx(
    typing_context: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    num_rows: Any,
    depth: Any,
    accumulate: Any,
    ahead: Any,
    ahead_bytes: Any,
) -> Any:
    """As `multiply_rows`, but `x` and `out` need room for a whole number of tiles."""

    def generate_rows(builder: Any, args: Any, first: Any, height: int, soon: Any) -> None:
        out, out_stride, x, x_stride, panel, _, depth, accumulate, _, _ = args

        def place(start: Any, stride: Any, row: Any, column: Any) -> tuple[Any, Any]:
            at = builder.gep(start, [builder.add(builder.mul(row, stride), column)])
            return builder.bitcast(at, BYTES), builder.mul(stride, I64(4))

        rows = [builder.add(first, I64(i * AMX_ROWS)) for i in range(height)]
        sums = [place(out, out_stride, row, I64(at)) for row in rows for at in (0, LANES)]
        with builder.if_else(accumulate) as (then, otherwise):
            with then:
                for tile, where in enumerate(sums):
                    _amx(builder, "tileloadd64", tile, *where)
            with otherwise:
                for tile in range(len(sums)):
                    _amx(builder, "tilezero", tile)
        with cgutils.for_range_slice(builder, I64(0), depth, I64(CHUNK // 2)) as (k, _):
            for i, row in enumerate(rows):
                # Many rows are read past the first cache, so that the panel stays in it.
                read = "tileloaddt164" if height > 1 else "tileloadd64"
                _amx(builder, read, _INPUT_TILES[i], *place(x, x_stride, row, k))
                for j, weights in enumerate(_WEIGHT_TILES):
                    if i == 0:
                        where = place(panel, I64(PANEL), k, I64(j * LANES))
                        _amx(builder, "tileloadd64", weights, *where)
                    _amx(builder, "tdpbf16ps", 2 * i + j, _INPUT_TILES[i], weights)
            soon(builder)
        for tile, where in enumerate(sums):
            _amx(builder, "tilestored64", tile, *where)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        num_rows, depth, _, ahead, ahead_bytes = args[5:]
        passes = builder.udiv(builder.add(num_rows, I64(2 * AMX_ROWS - 1)), I64(2 * AMX_ROWS))
        share = builder.udiv(ahead_bytes, builder.mul(passes, builder.udiv(depth, I64(CHUNK // 2))))
        fetched = cgutils.alloca_once_value(builder, builder.bitcast(ahead, BYTES))

        def fetch_a_share(builder: Any) -> None:
            start = builder.load(fetched)
            with cgutils.for_range_slice(builder, I64(0), share, I64(64)) as (at, _):
                prefetch(builder, builder.gep(start, [at]), cache_level=2)
            builder.store(builder.gep(start, [share]), fetched)

        with cgutils.for_range_slice(builder, I64(0), num_rows, I64(2 * AMX_ROWS)) as (first, _):
            is_tall = builder.icmp_signed(">", builder.sub(num_rows, first), I64(AMX_ROWS))
            with builder.if_else(is_tall) as (then, otherwise):
                with then:
                    generate_rows(builder, args, first, 2, fetch_a_share)
                with otherwise:
                    generate_rows(builder, args, first, 1, fetch_a_share)
        return context.get_dummy_value()

    size = types.int64
    strided = FLOATS, size, FLOATS, size, WORDS
    return types.void(*strided, size, size, types.boolean, ahead, size), generate


@scalar
def _nothing(most_rows: int) -> None:
    pass


class Unit(NamedTuple):
    """The instructions that multiply."""

    prepare: Callable[[int], None]  # for matmuls of up to so many rows, and at least one
    multiply: Callable[..., None]


VECTORS, AMX = Unit(_nothing, multiply_rows), Unit(_shape_tiles, _multiply_with_amx)


def tile_in_pairs(unit: Unit) -> Callable[..., None]:
    """`multiply_tile`, for any number of rows of `x` in pairs, and a panel that is not in pairs."""
    multiply_pairs = unit.multiply

    @helper
    def multiply(
        out: Pointer,
        out_stride: int,
        x: Pointer,
        x_stride: int,
        panel: Pointer,
        panel_stride: int,
        num_rows: int,
        depth: int,
        accumulate: bool,
        ahead: Pointer,
        ahead_stride: int,
    ) -> None:
        paired = stack_words(_PAIRED_WORDS)
        for start in range(0, depth, _RUN):
            count, skip = min(_RUN, depth - start), start * panel_stride
            _pair_panel(paired, advance(panel, skip), panel_stride, count, advance(ahead, skip))
            multiply_pairs(
                out, out_stride, advance(x, start // 2), x_stride, paired,
                num_rows, -(-count // CHUNK) * CHUNK // 2, accumulate or start > 0, paired, 0,
            )  # fmt: skip

    return multiply
