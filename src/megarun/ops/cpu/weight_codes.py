"""Weights in fewer than 16 bits, and the vector code that turns them back into fp32.

A panel is a run of steps, each some vectors of 32-bit words that stand for a few inputs' weights.
Lane j of a vector serves outputs j and j + LANES.

**12 bits, without loss.** A bf16 keeps its sign and fraction, and 4 bits of its exponent above the
panel's base. Each half word of a step's three vectors holds one weight, and in bits 11 to 14 a
third of the fourth input's. A step with a weight out of range starts with `RARE`, and then says
where its four plain vectors are.

**Pairs** are the same 12 bits, for instructions that multiply bf16s. A word holds one output's
weights for two neighbouring inputs, and vectors serve the two halves of the panel in turn.

**8 and 4 bits.** A word holds codes from its low end up, for the two outputs in turn.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.simd import (
    BYTES,
    F32,
    FLOATS,
    I32,
    I64,
    WORDS,
    load,
    multiply_add,
    multiply_add_pairs,
    prefetch,
    splat,
    split_halves,
    store,
    vector,
    words,
)
from megarun.ops.cpu.target import LANES, PANEL, RARE
from megarun.ops.formats import BLOCK

FEW_ROWS = 3  # with more, a panel is unpacked once and not for each tile
_AHEAD_BYTES = 2048

# From a step's words, the panel's scales, the rare steps and the step's index: for each of its
# inputs, two vectors of weights.
Decoder = Callable[[Any, Any, Any, Any, Any], Iterator[list[Any]]]


class PanelFormat(NamedTuple):
    num_inputs: int  # of a step
    num_vectors: int
    decode: Decoder
    is_paired: bool = False  # an input is two bf16s, and so is each weight that it decodes


def _vectors(builder: Any, start: Any, count: int) -> list[Any]:
    return [load(builder, builder.gep(start, [I64(i * LANES)]), vector(I32)) for i in range(count)]


def _restore_12(builder: Any, at: Any, base: Any, rare: Any) -> list[Any]:
    """Four vectors, of two bf16s a word."""

    def masked(value: Any, mask: int) -> Any:
        return builder.and_(value, words(mask * 0x10001))

    a, b, c = _vectors(builder, at, 3)
    fourth = masked(builder.shl(c, words(1)), 0x8000)
    for part, shift, mask in (a, 11, 0xF), (b, 7, 0xF0), (c, 3, 0x700):
        fourth = builder.or_(fourth, masked(builder.lshr(part, words(shift)), mask))
    offset = splat(builder, builder.load(base))
    codes = [*(masked(part, 0x87FF) for part in (a, b, c)), fourth]
    pairs = [cgutils.alloca_once(builder, vector(I32)) for _ in codes]
    for code, slot in zip(codes, pairs, strict=True):
        builder.store(builder.add(code, offset), slot)
    with builder.if_then(builder.icmp_signed("==", builder.load(at), I32(RARE)), likely=False):
        index = builder.zext(builder.load(builder.gep(at, [I64(1)])), I64)
        plain = _vectors(builder, builder.gep(rare, [builder.mul(index, I64(4 * LANES))]), 4)
        for value, slot in zip(plain, pairs, strict=True):
            builder.store(value, slot)
    return [builder.load(slot) for slot in pairs]


def _decode_12(builder: Any, at: Any, base: Any, rare: Any, step: Any) -> Iterator[list[Any]]:
    return (split_halves(builder, each) for each in _restore_12(builder, at, base, rare))


def _decode_pairs(builder: Any, at: Any, base: Any, rare: Any, step: Any) -> Iterator[list[Any]]:
    vectors = [builder.bitcast(it, vector(F32)) for it in _restore_12(builder, at, base, rare)]
    return iter([vectors[:2], vectors[2:]])


def _widen_pairs(builder: Any, at: Any, base: Any, rare: Any, step: Any) -> Iterator[list[Any]]:
    a, b, c, d = _decode_12(builder, at, base, rare, step)
    return map(list, [*zip(a, b, strict=True), *zip(c, d, strict=True)])


def _mxfp4_values(builder: Any, codes: Any) -> Any:
    """Past 4 a code's steps double, and past 6 they double again."""
    values = codes
    for limit, gain in (4, 1), (6, 2):
        within = builder.select(builder.icmp_signed(">", codes, words(limit)), words(limit), codes)
        is_low = builder.icmp_signed("<", within, words(-limit))
        excess = builder.sub(codes, builder.select(is_low, words(-limit), within))
        values = builder.add(values, builder.mul(excess, words(gain)))
    return values


def _integers(bits: int, is_mxfp4: bool = False) -> PanelFormat:
    def decode(builder: Any, at: Any, scales: Any, rare: Any, step: Any) -> Iterator[list[Any]]:
        block = builder.mul(builder.udiv(step, I64(BLOCK // 8)), I64(LANES))
        factors = split_halves(builder, load(builder, builder.gep(scales, [block]), vector(I32)))

        def weight(codes: Any, byte: int, bit: int, factor: Any) -> Any:
            if is_mxfp4:
                code = builder.shl(codes, words(32 - bits - 8 * byte - bit))
                code = _mxfp4_values(builder, builder.ashr(code, words(32 - bits)))
                return builder.fmul(builder.sitofp(code, vector(F32)), factor)
            # In the fraction of a float whose bit there is worth 1, it needs no conversion. The
            # product then has an excess, which is as exact as the product itself.
            shift, place, sign = (builder.lshr if byte else builder.shl), 8 + bit, 1 << bits - 1
            code = builder.and_(
                shift(codes, words(8 * abs(byte - 1))), words(2 * sign - 1 << place)
            )
            code = builder.xor(code, words(127 + 23 - place << 23 | sign << place))
            excess = builder.fmul(factor, vector(F32)([-(2.0 ** (23 - place) + sign)] * LANES))
            return multiply_add(builder, builder.bitcast(code, vector(F32)), factor, excess)

        for codes in _vectors(builder, at, bits // 2):
            for first in range(0, 32, 2 * bits):
                yield [weight(codes, *divmod(first + i * bits, 8), factors[i]) for i in (0, 1)]

    return PanelFormat(8, bits // 2, decode)


PACKINGS: dict[int | str, PanelFormat] = {
    12: PanelFormat(4, 3, _decode_12),
    8: _integers(8),
    4: _integers(4),
    "mxfp4": _integers(4, is_mxfp4=True),
    "pairs": PanelFormat(2, 3, _decode_pairs, is_paired=True),
    "widened pairs": PanelFormat(4, 3, _widen_pairs),  # for looking up a table's rows
}


def _decode(
    builder: Any, packing: PanelFormat, panel: Any, scales: Any, rare: Any, step: Any
) -> Any:
    at = builder.gep(panel, [builder.mul(step, I64(packing.num_vectors * LANES))])
    for line in range(0, packing.num_vectors * LANES * 4, 64):
        prefetch(builder, builder.gep(builder.bitcast(at, BYTES), [I64(_AHEAD_BYTES + line)]), 1)
    return packing.decode(builder, at, scales, rare, step)


def unpacker(packing: PanelFormat) -> Any:
    """Writes some steps as a panel for `multiply_tile`."""

    @intrinsic
    def unpack(
        context: Any, out: Any, panel: Any, scales: Any, rare: Any, start: Any, end: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            out, panel, scales, rare, start, end = args
            with cgutils.for_range_slice(builder, start, end, I64(1)) as (step, _):
                rows = list(_decode(builder, packing, panel, scales, rare, step))
                first = builder.mul(builder.sub(step, start), I64(len(rows) * PANEL))
                for index, half in enumerate(half for row in rows for half in row):
                    store(builder, half, builder.gep(out, [builder.add(first, I64(index * LANES))]))
            return context.get_dummy_value()

        return types.void(out, WORDS, WORDS, WORDS, types.int64, types.int64), generate

    return unpack


def few_rows_multiplier(packing: PanelFormat) -> Any:
    """Gives `multiply_tile`'s bits for up to FEW_ROWS rows, with no weight stored on the way.

    With `num_rows` 0, it takes one row through this panel and the next: one panel's sums are too
    few to hide a multiply-add's latency.
    """

    accumulate = multiply_add_pairs if packing.is_paired else multiply_add

    def generate_case(builder: Any, args: Any, num_rows: int, num_panels: int) -> None:
        out, x, _, depth, panel, scales, num_scales, rare = args
        num_steps = builder.udiv(depth, I64(packing.num_inputs))
        panel_words = builder.mul(num_steps, I64(packing.num_vectors * LANES))
        sources = [
            (panel, scales),
            (builder.gep(panel, [panel_words]), builder.gep(scales, [num_scales])),
        ]
        rows = [builder.gep(x, [builder.mul(depth, I64(row))]) for row in range(num_rows)]
        zero = vector(F32)([0.0] * LANES)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(2 * num_rows * num_panels)]
        with cgutils.for_range(builder, num_steps) as loop:
            first = builder.mul(loop.index, I64(packing.num_inputs))
            for index, source in enumerate(sources[:num_panels]):
                for k, weights in enumerate(_decode(builder, packing, *source, rare, loop.index)):
                    for place, row in enumerate(rows, index):
                        value = builder.load(builder.gep(row, [builder.add(first, I64(k))]))
                        for weight, total in zip(weights, sums[2 * place :], strict=False):
                            terms = splat(builder, value), weight, builder.load(total)
                            builder.store(accumulate(builder, *terms), total)
        for index, total in enumerate(sums):
            store(builder, builder.load(total), builder.gep(out, [I64(index * LANES)]))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for count in range(FEW_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[2], I64(count))):
                generate_case(builder, args, count or 1, 1 if count else 2)
        return context.get_dummy_value()

    @intrinsic
    def multiply(
        context: Any,
        out: Any,
        x: Any,
        num_rows: Any,
        depth: Any,
        panel: Any,
        scales: Any,
        num_scales: Any,
        rare: Any,
    ) -> Any:
        size = types.int64
        return types.void(FLOATS, FLOATS, size, size, WORDS, WORDS, size, WORDS), generate

    return multiply
