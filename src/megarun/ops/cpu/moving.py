"""Kernels that only move values, or add two."""

from numpy import float32 as f32

from megarun.ops.cpu.jit import Array, address, advance, kernel, share_of
from megarun.ops.cpu.simd import widen
from megarun.ops.cpu.target import PANEL


@kernel
def embed(
    out: Array,
    ids: Array,
    panels: Array,  # [1, panels, size, PANEL]
    first_id: int,
    num_rows: int,
    scale: float,
    part: int,
    num_parts: int,
) -> None:
    for token in share_of(len(out), part, num_parts):
        row = ids[token] - first_id
        for i in range(out.shape[1]):
            is_own = 0 <= row < num_rows
            out[token, i] = (
                widen(panels[0, row // PANEL, i, row % PANEL]) * f32(scale) if is_own else 0
            )


@kernel
def copy(
    out: Array,  # [outer, inner, width]
    column: int,
    source: Array,  # its first element
    length: int,
    outer_stride: int,
    inner_stride: int,
    part: int,
    num_parts: int,
) -> None:
    num_outer, num_inner, width = out.shape
    for row in share_of(num_outer * num_inner, part, num_parts):
        target = advance(address(out), row * width + column)
        at = row // num_inner * outer_stride + row % num_inner * inner_stride
        values = advance(address(source), at)
        for i in range(length):
            target[i] = values[i]


@kernel
def take_rows(out: Array, x: Array, rows: Array, part: int, num_parts: int) -> None:
    size = x.shape[1]
    for index in share_of(len(out), part, num_parts):
        target, values = (
            advance(address(out), index * size),
            advance(address(x), rows[index] * size),
        )
        for i in range(size):
            target[i] = values[i]


@kernel
def add(x: Array, y: Array, gate: Array, part: int, num_parts: int) -> None:
    size = x.shape[1]
    for row in share_of(len(x), part, num_parts):
        target, values = advance(address(x), row * size), advance(address(y), row * size)
        factor = gate[row, 0] if gate.size else f32(1)
        for i in range(size):
            target[i] += values[i] * factor
