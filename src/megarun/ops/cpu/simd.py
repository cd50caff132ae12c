"""The vector code that Numba cannot be trusted to find, written as LLVM instructions.

LLVM picks the host's instructions for them. Every sum here has one fixed order.
"""

from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.target import LANES, PANEL, TILE_ROWS

FOLD_LANES = 32  # the same on every machine, because it shapes a sum
_NEAR_BYTES = 512  # how far ahead a panel is brought into the first cache

_F32, _I32, _I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_BYTES = ir.IntType(8).as_pointer()
_FLOATS = types.CPointer(types.float32)


def _vector(element: ir.Type, lanes: int = LANES) -> ir.VectorType:
    return ir.VectorType(element, lanes)


def _call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _load(builder: Any, pointer: Any, vector: ir.VectorType) -> Any:
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)


def _store(builder: Any, value: Any, pointer: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, picks: Any) -> Any:
    return builder.shuffle_vector(first, second, _vector(_I32, len(picks))(list(picks)))


def _prefetch(builder: Any, pointer: Any, cache_level: int) -> None:
    for_reading, locality, of_data = _I32(0), _I32(4 - cache_level), _I32(1)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, locality, of_data)


def _opaque(builder: Any, pointer: Any) -> Any:
    """The same address, which LLVM then keeps instead of deriving it anew in each iteration."""
    binding.initialize_native_asmparser()
    return builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)


def _splat(builder: Any, value: Any) -> Any:
    single = builder.insert_element(_vector(value.type)(ir.Undefined), value, _I32(0))
    return _shuffle(builder, single, single, [0] * LANES)


# Numba has no narrow floats, so an array's integer type tells what its bits mean.
_BFLOAT16, _FLOAT16, _E4M3 = types.uint16, types.int16, types.int8


def _load_panel_row(builder: Any, pointer: Any, stored_as: Any) -> list[Any]:
    """PANEL weights, as two fp32 vectors in the order of `_lane_order`."""
    if stored_as == _BFLOAT16:
        # A bf16 is the top half of an fp32, so one load, a shift and a mask widen them all.
        pairs = _load(builder, pointer, _vector(_I32))
        even = builder.shl(pairs, _vector(_I32)([16] * LANES))
        odd = builder.and_(pairs, _vector(_I32)([-(1 << 16)] * LANES))
        return [builder.bitcast(half, _vector(_F32)) for half in (even, odd)]
    if stored_as == _E4M3:
        # Shifted into place, a code is a float16 whose exponent has a bias of 15 instead of 7.
        shorts = _vector(ir.IntType(16), PANEL)
        bits = builder.sext(_load(builder, pointer, _vector(ir.IntType(8), PANEL)), shorts)
        bits = builder.and_(builder.shl(bits, shorts([7] * PANEL)), shorts([~0x4000] * PANEL))
        narrow = builder.bitcast(bits, _vector(ir.HalfType(), PANEL))
        wide = builder.fpext(narrow, _vector(_F32, PANEL))
        return [_shuffle(builder, wide, wide, range(at, at + LANES)) for at in (0, LANES)]
    halves = [builder.gep(pointer, [_I64(start)]) for start in (0, LANES)]
    if stored_as == _FLOAT16:
        narrow = [_load(builder, half, _vector(ir.HalfType())) for half in halves]
        return [builder.fpext(half, _vector(_F32)) for half in narrow]
    return [_load(builder, half, _vector(_F32)) for half in halves]


def _lane_order(stored_as: Any) -> list[int]:
    """Which output each lane of the two vectors holds."""
    if stored_as == _BFLOAT16:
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
    strided = (_FLOATS, size, _FLOATS, size, panel, size)
    signature = types.void(*strided, size, size, types.boolean, panel, size)

    def generate_rows(builder: Any, args: Any, rows: int) -> None:
        out, out_stride, x, x_stride, panel, panel_stride, _, depth, accumulate, ahead, step = args
        order = _lane_order(stored_as)
        out_rows = [builder.gep(out, [builder.mul(out_stride, _I64(r))]) for r in range(rows)]
        x_rows = [builder.gep(x, [builder.mul(x_stride, _I64(r))]) for r in range(rows)]
        x_rows = [_opaque(builder, row) for row in x_rows]
        zero = _vector(_F32)([0.0] * LANES)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(rows)]
        with builder.if_then(accumulate):
            for out_row, (first, second) in zip(out_rows, sums, strict=True):
                so_far = _load(builder, out_row, _vector(_F32, PANEL))
                builder.store(_shuffle(builder, so_far, so_far, order[:LANES]), first)
                builder.store(_shuffle(builder, so_far, so_far, order[LANES:]), second)

        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            soon = builder.gep(builder.bitcast(ahead, _BYTES), [builder.mul(k, step)])
            _prefetch(builder, soon, cache_level=2)
            weights_at = builder.gep(panel, [builder.mul(k, panel_stride)])
            next_lines = builder.gep(builder.bitcast(weights_at, _BYTES), [_I64(_NEAR_BYTES)])
            _prefetch(builder, next_lines, cache_level=1)
            weights = _load_panel_row(builder, weights_at, stored_as)
            for x_row, row_sums in zip(x_rows, sums, strict=True):
                factor = _splat(builder, builder.load(builder.gep(x_row, [k])))
                for weight, total in zip(weights, row_sums, strict=True):
                    terms = factor, weight, builder.load(total)
                    builder.store(_call(builder, f"llvm.fma.v{LANES}f32", zero.type, *terms), total)

        natural = [order.index(output) for output in range(PANEL)]
        for out_row, (first, second) in zip(out_rows, sums, strict=True):
            halves = builder.load(first), builder.load(second)
            _store(builder, _shuffle(builder, *halves, natural), out_row)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Registers cannot be indexed, so each row count gets a loop of its own.
        done = builder.append_basic_block("done")
        switch = builder.switch(args[6], done)
        for rows in range(1, TILE_ROWS + 1):
            case = builder.append_basic_block(f"rows{rows}")
            switch.add_case(_I64(rows), case)
            builder.position_at_end(case)
            generate_rows(builder, args, rows)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return signature, generate


def _fold(start: float, combine: Any) -> Any:
    """An intrinsic that folds `count` floats: FOLD_LANES running values, then a tree of them."""

    @intrinsic
    def fold(typing_context: Any, values: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values, count = args
            identity = _vector(_F32, FOLD_LANES)([start] * FOLD_LANES)
            running = cgutils.alloca_once_value(builder, identity)
            whole = builder.and_(count, _I64(-FOLD_LANES))
            with cgutils.for_range_slice(builder, _I64(0), whole, _I64(FOLD_LANES)) as (at, _):
                chunk = _load(builder, builder.gep(values, [at]), identity.type)
                builder.store(combine(builder, builder.load(running), chunk), running)
            lanes = builder.load(running)
            while (half := lanes.type.count // 2) > 0:
                low = _shuffle(builder, lanes, lanes, range(half))
                lanes = combine(
                    builder, low, _shuffle(builder, lanes, lanes, range(half, 2 * half))
                )
            total = cgutils.alloca_once_value(builder, builder.extract_element(lanes, _I32(0)))
            with cgutils.for_range_slice(builder, whole, count, _I64(1)) as (at, _):
                value = builder.load(builder.gep(values, [at]))
                builder.store(combine(builder, builder.load(total), value), total)
            return builder.load(total)

        return types.float32(_FLOATS, types.int64), generate

    return fold


sum_of = _fold(0.0, lambda builder, a, b: builder.fadd(a, b))
max_of = _fold(
    float("-inf"), lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a)
)


@intrinsic
def copy_lanes(typing_context: Any, target: Any, source: Any) -> Any:
    """LANES floats. LLVM leaves so short a loop scalar."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _store(builder, _load(builder, args[1], _vector(_F32)), args[0])
        return context.get_dummy_value()

    return types.void(_FLOATS, _FLOATS), generate


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in fp32, rounded once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, "llvm.fma.f32", _F32, *args)

    return types.float32(types.float32, types.float32, types.float32), generate


@intrinsic
def widen(typing_context: Any, weight: Any) -> Any:
    """One stored weight, in fp32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if weight == _BFLOAT16:
            return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), _F32)
        if weight == _FLOAT16:
            return builder.fpext(builder.bitcast(args[0], ir.HalfType()), _F32)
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
