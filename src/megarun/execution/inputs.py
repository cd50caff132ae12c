"""A plan's numbers, packed into one buffer so that a step needs one upload."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.execution.cache import Cache
from megarun.ops.types import Filters, Paging
from megarun.scheduling.plan import Chunk, Draw, Plan


class Sizes(NamedTuple):
    """How much room each part of the buffer has."""

    num_tokens: int
    num_tiles: int
    num_draws: int

    def section_lengths(self) -> list[int]:
        lengths = [self.num_tokens] * 4 + [4 * self.num_tiles] + [self.num_draws] * 5
        # Whole multiples of 16 bytes keep every section aligned alike, whatever the batch. Triton
        # compiles a kernel anew for each alignment.
        return [length + -length % 4 for length in (*lengths, 2 * self.num_draws)]


class Inputs(NamedTuple):
    token_ids: Tensor
    id_slots: Tensor  # where the cache keeps each id
    paging: Paging
    draw_rows: Tensor
    filters: Filters
    noise_keys: Tensor


def exact_sizes(plan: Plan, tile_tokens: int) -> Sizes:
    num_tiles = sum(-(-len(chunk.token_ids) // tile_tokens) for chunk in plan.chunks)
    return Sizes(plan.num_tokens, num_tiles, len(plan.draws))


def pack(plan: Plan, sizes: Sizes, cache: Cache) -> NDArray[np.int32]:
    """Room that the plan does not fill becomes tokens, tiles and draws that change nothing."""
    lengths = sizes.section_lengths()
    buffer = np.zeros(sum(lengths), np.int32)
    token_ids, positions, id_slots, slots, tiles, *draw_sections = _split(buffer, lengths)
    id_slots[:] = -1
    sections = token_ids, positions, id_slots, tiles
    for section, values in zip(sections, _lay_out(plan.chunks, cache), strict=True):
        section[: len(values)] = values
    slots[:] = cache.own_slots(id_slots)
    if plan.draws:
        _pack_draws(plan.draws, draw_sections)
    return buffer


def unpack(buffer: Tensor, sizes: Sizes, cache: Cache) -> Inputs:
    """Views of `buffer`, which stay valid when it is filled again."""
    *sections, tiles, rows, temperature, top_k, top_p, min_p, keys = _split(
        buffer, sizes.section_lengths()
    )
    token_ids, positions, id_slots, slots = (section[: sizes.num_tokens] for section in sections)
    count = sizes.num_draws
    temperature, top_p, min_p = (f[:count].view(torch.float32) for f in (temperature, top_p, min_p))
    return Inputs(
        token_ids,
        id_slots,
        Paging(positions, slots, tiles.view(-1, 4), cache.own_tables),
        rows[:count],
        Filters(temperature, top_k[:count], top_p, min_p),
        keys[: 2 * count].view(count, 2),
    )


def _lay_out(chunks: Sequence[Chunk], cache: Cache) -> list[list[int]]:
    token_ids: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    tiles: list[int] = []
    size, tile_tokens, table_length = cache.block_size, cache.tile_tokens, cache.own_tables.shape[1]
    for start, new_ids, table, blocks in chunks:
        for offset in range(0, len(new_ids), tile_tokens):
            count = min(tile_tokens, len(new_ids) - offset)
            tiles += len(token_ids) + offset, count, start + offset, table * table_length
        token_ids += new_ids
        positions += range(start, start + len(new_ids))
        span = range(start % size, start % size + len(new_ids))
        slots += [blocks[at // size] * size + at % size for at in span]
    return [token_ids, positions, slots, tiles]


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
    return sections
