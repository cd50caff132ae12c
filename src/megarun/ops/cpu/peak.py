"""Loops that do nothing but multiply, or nothing but read. `bench` takes them for the limit."""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from megarun.ops.cpu.jit import Array, address, advance, kernel, share_of
from megarun.ops.cpu.matmul_int8 import multiply_add_bytes
from megarun.ops.cpu.simd import (
    F32,
    I32,
    I64,
    WORDS,
    fetch_early,
    load,
    multiply_add,
    multiply_add_pairs,
    store,
    vector,
)
from megarun.ops.cpu.target import LANES, PEAK_SUMS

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


float32, bfloat16 = _chains(multiply_add, F32), _chains(multiply_add_pairs, F32)
int8 = _chains(multiply_add_bytes, I32)


@kernel
def read(sums: Array, values: Array, part: int, num_parts: int) -> None:
    """One word of each cache line, which brings in the rest."""
    total, first = 0, address(values)
    for line in share_of(len(values) // _LINE_WORDS, part, num_parts):
        fetch_early(advance(first, line * _LINE_WORDS + _AHEAD_WORDS))
        total += first[line * _LINE_WORDS]
    sums[part] = total
