"""A plan's numbers, packed into one buffer so that a step needs one upload."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.engine.plan import Chunk, Draw, Plan
from megarun.ops.types import Filters, Paging
from megarun.parallel.group import Group


class Sizes(NamedTuple):
    """How much room each part of the buffer has. The block tables come last, and take the rest."""

    num_tokens: int
    num_tiles: int
    num_draws: int

    def section_lengths(self) -> list[int]:
        lengths = [self.num_tokens] * 3 + [4 * self.num_tiles] + [self.num_draws] * 5
        # Whole multiples of 16 bytes keep every section aligned alike, whatever the batch. Triton
        # compiles a kernel anew for each alignment.
        return [length + -length % 4 for length in (*lengths, 2 * self.num_draws)]


class Inputs(NamedTuple):
    token_ids: Tensor
    paging: Paging
    draw_rows: Tensor
    filters: Filters
    noise_keys: Tensor


def exact_sizes(plan: Plan, tile_tokens: int) -> Sizes:
    num_tiles = sum(-(-len(chunk.token_ids) // tile_tokens) for chunk in plan.chunks)
    return Sizes(plan.num_tokens, num_tiles, len(plan.draws))


def pack(
    plan: Plan, sizes: Sizes, block_size: int, tile_tokens: int, context: Group
) -> NDArray[np.int32]:
    """Room that the plan does not fill becomes tokens, tiles and draws that change nothing."""
    chunks = plan.chunks if context.size == 1 else [_own_part(c, context) for c in plan.chunks]
    lengths = sizes.section_lengths()
    buffer = np.zeros(sum(lengths) + sum(len(chunk.blocks) for chunk in chunks), np.int32)
    token_ids, positions, slots, tiles, *draw_sections, blocks = _split(buffer, lengths)
    slots[:] = -1
    for section, values in zip(
        (token_ids, positions, slots, tiles, blocks),
        _lay_out(chunks, block_size, tile_tokens),
        strict=True,
    ):
        section[: len(values)] = values
    if plan.draws:
        _pack_draws(plan.draws, draw_sections)
    return buffer


def unpack(buffer: Tensor, sizes: Sizes) -> Inputs:
    """Views of `buffer`, which stay valid when it is filled again."""
    *sections, tiles, rows, temperature, top_k, top_p, min_p, keys, blocks = _split(
        buffer, sizes.section_lengths()
    )
    token_ids, positions, slots = (section[: sizes.num_tokens] for section in sections)
    count = sizes.num_draws
    temperature, top_p, min_p = (f[:count].view(torch.float32) for f in (temperature, top_p, min_p))
    return Inputs(
        token_ids,
        Paging(positions, slots, tiles.view(-1, 4), blocks),
        rows[:count],
        Filters(temperature, top_k[:count], top_p, min_p),
        keys[: 2 * count].view(count, 2),
    )


def _own_part(chunk: Chunk, context: Group) -> Chunk:
    """A plan's block is made of one from each rank, so position alone decides who holds a key."""
    blocks = [-1] * (len(chunk.blocks) * context.size)
    blocks[context.index :: context.size] = chunk.blocks
    return chunk._replace(blocks=blocks)


def _lay_out(chunks: Sequence[Chunk], block_size: int, tile_tokens: int) -> list[list[int]]:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    tiles: list[int] = []
    blocks: list[int] = []
    for start, new_ids, table in chunks:
        for offset in range(0, len(new_ids), tile_tokens):
            count = min(tile_tokens, len(new_ids) - offset)
            tiles += len(token_ids) + offset, count, start + offset, len(blocks)
        span = range(start, start + len(new_ids))
        token_ids += new_ids
        positions += span
        slots += [table[at // block_size] * block_size + at % block_size for at in span]
        blocks += table
    return [token_ids, positions, slots, tiles, blocks]


def _pack_draws(draws: Sequence[Draw], sections: Sequence[NDArray[np.int32]]) -> None:
    types = np.int32, np.float32, np.int32, np.float32, np.float32, np.uint64
    # The sections are in the order of a Draw's first fields.
    for section, dtype, values in zip(sections, types, zip(*draws, strict=True), strict=False):
        section.view(dtype)[: len(draws)] = np.array(values, dtype)


def _split(buffer: Any, lengths: Sequence[int]) -> list[Any]:
    sections, start = [], 0
    for length in lengths:
        sections.append(buffer[start : start + length])
        start += length
    return [*sections, buffer[start:]]
