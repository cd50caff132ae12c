"""The vector code that Numba cannot be trusted to find, written as LLVM instructions.

LLVM picks the host's instructions for them. Every sum here has one fixed order.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.jit import Pointer, advance, helper
from megarun.ops.cpu.target import HAS_BFLOAT16, LANES, PANEL, TILE_ROWS

FOLD_LANES = 32  # the same on every machine, because it shapes a sum
_NEAR_BYTES = 512  # how far ahead a panel is brought into the first cache

F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()
FLOATS, WORDS = types.CPointer(types.float32), types.CPointer(types.int32)


def vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def load(builder: Any, pointer: Any, kind: ir.VectorType) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    return builder.shuffle_vector(first, second, vector(I32, len(picks))(list(picks)))


def prefetch(builder: Any, pointer: Any, cache_level: int) -> None:
    for_reading, locality, of_data = I32(0), I32(4 - cache_level), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, locality, of_data)


def assembly(builder: Any, text: str, registers: str, result: ir.Type, *args: Any) -> Any:
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.asm(signature, text, registers, args, side_effect=False)


def _opaque(builder: Any, pointer: Any) -> Any:
    """The same address, which LLVM then keeps instead of deriving it anew in each iteration."""
    return assembly(builder, "", "=r,0", pointer.type, pointer)


def splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(vector(value.type)(ir.Undefined), value, I32(0))
    return shuffle(builder, single, single, [0] * LANES)


# Numba has no narrow floats, so an array's integer type tells what its bits mean.
BFLOAT16, _FLOAT16, _E4M3 = types.uint16, types.int16, types.int8
_PAIRS = types.int32  # two bf16s, of neighbouring inputs


def load_panel_row(builder: Any, pointer: Any, stored_as: Any) -> list[Any]:
    """PANEL weights, as two fp32 vectors in the order of `_lane_order`."""
    if stored_as == BFLOAT16:
        return split_halves(builder, load(builder, pointer, vector(I32)))
    if stored_as == _E4M3:
        # Shifted into place, a code is a float16 whose exponent has a bias of 15 instead of 7.
        shorts = vector(ir.IntType(16), PANEL)
        bits = builder.sext(load(builder, pointer, vector(ir.IntType(8), PANEL)), shorts)
        bits = builder.and_(builder.shl(bits, shorts([7] * PANEL)), shorts([~0x4000] * PANEL))
        narrow = builder.bitcast(bits, vector(ir.HalfType(), PANEL))
        wide = builder.fpext(narrow, vector(F32, PANEL))
        return [shuffle(builder, wide, wide, range(at, at + LANES)) for at in (0, LANES)]
    halves = [builder.gep(pointer, [I64(start)]) for start in (0, LANES)]
    if stored_as == _FLOAT16:
        narrow = [load(builder, half, vector(ir.HalfType())) for half in halves]
        return [builder.fpext(half, vector(F32)) for half in narrow]
    return [load(builder, half, vector(F32)) for half in halves]


def split_halves(builder: Any, pairs: Any) -> list[Any]:
    """The low bf16s of a vector of words, then the high ones. Each is the top half of an fp32."""
    low, high = builder.shl(pairs, words(16)), builder.and_(pairs, words(0xFFFF0000))
    return [builder.bitcast(half, vector(F32)) for half in (low, high)]


def words(value: int) -> Any:
    return vector(I32)([value - (value >> 31 << 32)] * LANES)


def multiply_add(builder: Any, factor: Any, weight: Any, total: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", total.type, factor, weight, total)


def multiply_add_pairs(builder: Any, factors: Any, weights: Any, total: Any) -> Any:
    if HAS_BFLOAT16:
        terms = total, factors, weights
        return assembly(builder, "vdpbf16ps $3, $2, $0", "=v,0,v,v", total.type, *terms)
    pairs = (builder.bitcast(each, vector(I32)) for each in (factors, weights))
    (first, second), (low, high) = (split_halves(builder, each) for each in pairs)
    return multiply_add(builder, first, low, multiply_add(builder, second, high, total))


def _lane_order(stored_as: Any) -> list[int]:
    """Which output each lane of the two vectors holds."""
    if stored_as == BFLOAT16:
        return [*range(0, PANEL, 2), *range(1, PANEL, 2)]
    return list(range(PANEL))


@intrinsic
def multiply_tile(
    typing_context: Any,
    out: Any,
    out_stride: Any,
    x: Any,
    x_stride: Any,
    panel: Any,
    panel_stride: Any,
    num_rows: Any,
    depth: Any,
    accumulate: Any,
    ahead: Any,
    ahead_stride: Any,
) -> Any:
    """`out[r, j] (+)= sum(x[r, k] * panel[k, j] for k in range(depth))`, for j below PANEL.

    Each output is one chain of fused multiply-adds in the order of k, so its bits do not depend
    on `num_rows` (1 to TILE_ROWS). Step k also prefetches `ahead_stride * k` bytes past `ahead`.
    """
    stored_as, size = panel.dtype, types.int64
    strided = (FLOATS, size, FLOATS, size, panel, size)
    signature = types.void(*strided, size, size, types.boolean, ahead, size)

    accumulate_with = multiply_add_pairs if stored_as == _PAIRS else multiply_add

    def generate_rows(builder: Any, args: Any, rows: int) -> None:
        out, out_stride, x, x_stride, panel, panel_stride, _, depth, accumulate, ahead, step = args
        order = _lane_order(stored_as)
        out_rows = [builder.gep(out, [builder.mul(out_stride, I64(r))]) for r in range(rows)]
        x_rows = [builder.gep(x, [builder.mul(x_stride, I64(r))]) for r in range(rows)]
        x_rows = [_opaque(builder, row) for row in x_rows]
        zero = vector(F32)([0.0] * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(rows)]
        with builder.if_then(accumulate):
            for out_row, (first, second) in zip(out_rows, sums, strict=True):
                so_far = load(builder, out_row, vector(F32, PANEL))
                builder.store(shuffle(builder, so_far, so_far, order[:LANES]), first)
                builder.store(shuffle(builder, so_far, so_far, order[LANES:]), second)

        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            soon = builder.gep(builder.bitcast(ahead, BYTES), [builder.mul(k, step)])
            prefetch(builder, soon, cache_level=2)
            weights_at = builder.gep(panel, [builder.mul(k, panel_stride)])
            next_lines = builder.gep(builder.bitcast(weights_at, BYTES), [I64(_NEAR_BYTES)])
            prefetch(builder, next_lines, cache_level=1)
            weights = load_panel_row(builder, weights_at, stored_as)
            for x_row, row_sums in zip(x_rows, sums, strict=True):
                factor = splat(builder, builder.load(builder.gep(x_row, [k])))
                for weight, total in zip(weights, row_sums, strict=True):
                    terms = factor, weight, builder.load(total)
                    builder.store(accumulate_with(builder, *terms), total)

        natural = [order.index(output) for output in range(PANEL)]
        for out_row, (first, second) in zip(out_rows, sums, strict=True):
            halves = builder.load(first), builder.load(second)
            store(builder, shuffle(builder, *halves, natural), out_row)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Registers cannot be indexed, so each row count gets a loop of its own.
        done = builder.append_basic_block("done")
        switch = builder.switch(args[6], done)
        for rows in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"rows{rows}")
            switch.add_case(I64(rows), case)
            builder.position_at_end(case)
            generate_rows(builder, args, rows)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return signature, generate


@helper
def multiply_rows(
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    panel: Pointer,
    num_rows: int,
    depth: int,
    accumulate: bool,
    ahead: Pointer,  # of words
    ahead_bytes: int,
) -> None:
    """`multiply_tile` for any number of rows. The tiles share the fetching of `ahead`."""
    num_tiles = -(-num_rows // TILE_ROWS)
    step = -(-ahead_bytes // (depth * num_tiles))
    for tile in range(num_tiles):
        first, end = tile * num_rows // num_tiles, (tile + 1) * num_rows // num_tiles
        multiply_tile(
            advance(out, first * out_stride), out_stride, advance(x, first * x_stride), x_stride,
            panel, PANEL, end - first, depth, accumulate,
            advance(ahead, tile * step * depth // 4), step,
        )  # fmt: skip


def _fold(start: float, combine: Any) -> Any:
    """An intrinsic that folds `count` floats: FOLD_LANES running values, then a tree of them."""

    @intrinsic
    def fold(typing_context: Any, values: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values, count = args
            identity = vector(F32, FOLD_LANES)([start] * FOLD_LANES)
            running = cgutils.alloca_once_value(builder, identity)
            whole = builder.and_(count, I64(-FOLD_LANES))
            with cgutils.for_range_slice(builder, I64(0), whole, I64(FOLD_LANES)) as (at, _):
                chunk = load(builder, builder.gep(values, [at]), identity.type)
                builder.store(combine(builder, builder.load(running), chunk), running)
            lanes = builder.load(running)
            while (half := lanes.type.count // 2) > 0:
                low = shuffle(builder, lanes, lanes, range(half))
                lanes = combine(builder, low, shuffle(builder, lanes, lanes, range(half, 2 * half)))
            total = cgutils.alloca_once_value(builder, builder.extract_element(lanes, I32(0)))
            with cgutils.for_range_slice(builder, whole, count, I64(1)) as (at, _):
                value = builder.load(builder.gep(values, [at]))
                builder.store(combine(builder, builder.load(total), value), total)
            return builder.load(total)

        return types.float32(FLOATS, types.int64), generate

    return fold


sum_of = _fold(0.0, lambda builder, a, b: builder.fadd(a, b))
max_of = _fold(
    float("-inf"), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a)
)


@intrinsic
def copy_lanes(typing_context: Any, target: Any, source: Any) -> Any:
    """LANES floats. LLVM leaves so short a loop scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        store(builder, load(builder, args[1], vector(F32)), args[0])
        return context.get_dummy_value()

    return types.void(FLOATS, FLOATS), generate


@intrinsic
def split_alternate(typing_context: Any, evens: Any, odds: Any, source: Any) -> Any:
    """Of PANEL floats. LLVM would gather them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        low, high = load_panel_row(builder, args[2], types.float32)
        for first in 0, 1:
            store(builder, shuffle(builder, low, high, range(first, PANEL, 2)), args[first])
        return context.get_dummy_value()

    return types.void(FLOATS, FLOATS, FLOATS), generate


@intrinsic
def use_whole_vectors(typing_context: Any) -> Any:
    """In the calling function's loops. On Intel's CPUs, LLVM would keep to 256 bits."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # llvmlite's own `add` takes only the attributes that it knows.
        set.add(builder.function.attributes, f'"prefer-vector-width"="{32 * LANES}"')
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def fetch_early(typing_context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prefetch(builder, builder.bitcast(args[0], BYTES), cache_level=2)
        return context.get_dummy_value()

    return types.void(pointer), generate


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in fp32, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call(builder, "llvm.fma.f32", F32, *args)

    return types.float32(types.float32, types.float32, types.float32), generate


@intrinsic
def widen(typing_context: Any, weight: Any) -> Any:
    """One stored weight, in fp32. E4M3 is too small, as in `load_panel_row`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if weight == BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(args[0], I32), I32(16)), F32)
        if weight == _FLOAT16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), F32)
        if weight == _E4M3:
            short = ir.IntType(16)
            bits = builder.and_(builder.shl(builder.sext(args[0], short), short(7)), short(~0x4000))
            return builder.fpext(builder.bitcast(bits, ir.HalfType()), F32)
        return args[0]

    return types.float32(weight), generate


def _bit_cast(source: Any, target: Any) -> Any:
    @intrinsic
    def cast(typing_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), generate

    return cast


bits_of = _bit_cast(types.float32, types.int32)
float_of = _bit_cast(types.int32, types.float32)
