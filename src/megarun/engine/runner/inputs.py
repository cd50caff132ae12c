"""A plan's numbers, packed into one buffer so that a step needs one upload."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megarun.engine.runner.kv_cache import KVCache
from megarun.engine.scheduler.plan import CacheGroup, Chunk, Decodes, Plan, Sample
from megarun.model.lora import Adapters
from megarun.ops.types import AttentionMetadata, Filters, Runs, StepCache


class Sizes(NamedTuple):
    """How much room each part of the buffer has."""

    num_tokens: int
    num_tiles: int  # also of runs, since a chunk has at least one tile
    num_samples: int

    def section_lengths(self, groups: Sequence[CacheGroup]) -> list[int]:
        lengths = [self.num_tokens] * 5 + [4 * self.num_tiles] + [self.num_samples] * 5
        lengths.append(2 * self.num_samples)
        lengths += [4 * self.num_tiles if g.is_recurrent else self.num_tokens for g in groups]
        # Whole multiples of 16 bytes keep every section aligned alike, whatever the batch. Triton
        # compiles a kernel anew for each alignment.
        return [length + -length % 4 for length in lengths]


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    id_slots: Tensor  # where the cache keeps each id
    adapter_ids: Tensor
    rotation_rows: Tensor  # as `Step` takes them
    caches: dict[str, StepCache]
    sample_rows: Tensor
    filters: Filters
    noise_keys: Tensor


def exact_sizes(plan: Plan, tile_tokens: int) -> Sizes:
    num_tiles = sum(-(-len(chunk.token_ids) // tile_tokens) for chunk in plan.chunks)
    return Sizes(plan.num_tokens, num_tiles + plan.num_decodes, plan.num_samples)


def pack(plan: Plan, sizes: Sizes, cache: KVCache, adapters: Adapters) -> NDArray[np.int32]:
    """Room that the plan does not fill becomes tokens, tiles and samples that change nothing."""
    lengths = sizes.section_lengths(cache.groups)
    buffer = np.zeros(sum(lengths), np.int32)
    token_ids, positions, id_slots, adapter_ids, rotations, tiles, *rest = _split(buffer, lengths)
    first_decode = plan.num_tokens - plan.num_decodes
    sections = token_ids, positions, adapter_ids, tiles
    of_chunks = _lay_out(plan.chunks, cache)
    for section, values in zip(sections, of_chunks, strict=True):
        section[: len(values)] = values
    # LongRoPE gives each token two rows of rotations: the short one, then the long one.
    rotations[:] = np.arange(0, 2 * len(rotations), 2)
    if any(chunk.is_long for chunk in plan.chunks):
        rotations[:first_decode] += [it.is_long for it in plan.chunks for _ in it.token_ids]
    if plan.samples:
        _pack_samples(plan.samples, rest[:6])
    for index, (group, section) in enumerate(zip(cache.groups, rest[6:], strict=True)):
        if group.is_recurrent:
            section[: 4 * len(plan.chunks)] = _runs(plan.chunks, index)
        else:
            section[:first_decode] = _slots(plan.chunks, index, group.block_size)
            section[plan.num_tokens :] = -1
    if plan.decodes:
        _pack_decodes(plan, plan.decodes, [*sections, *rest], len(of_chunks[-1]), cache)
    if adapters:
        adapter_ids[:] = adapters.slots(adapter_ids)
    id_slots[:] = rest[6]
    for group, section in zip(cache.groups, rest[6:], strict=True):
        if not group.is_recurrent:
            section[:] = cache.local_slots(section)
    return buffer


def unpack(buffer: Tensor, sizes: Sizes, cache: KVCache) -> Inputs:
    """Views of `buffer`, which stay valid when it is filled again."""
    sections = _split(buffer, sizes.section_lengths(cache.groups))
    token_ids, positions, id_slots, adapter_ids, rotation_rows = (
        section[: sizes.num_tokens] for section in sections[:5]
    )
    tiles, rows, temperature, top_k, top_p, min_p, keys, *of_groups = sections[5:]
    places = [
        Runs(section.view(-1, 4))
        if group.is_recurrent
        else AttentionMetadata(
            positions, section[: sizes.num_tokens], tiles.view(-1, 4), cache.local_tables[i]
        )
        for i, (group, section) in enumerate(zip(cache.groups, of_groups, strict=True))
    ]
    caches = {
        name: StepCache(blocks, places[group])
        for (name, blocks), group in zip(cache.layers.items(), cache.layer_groups, strict=True)
    }
    count = sizes.num_samples
    temperature, top_p, min_p = (f[:count].view(torch.float32) for f in (temperature, top_p, min_p))
    return Inputs(
        token_ids,
        positions,
        id_slots,
        adapter_ids,
        rotation_rows,
        caches,
        rows[:count],
        Filters(temperature, top_k[:count], top_p, min_p),
        keys[: 2 * count].view(count, 2),
    )


def _lay_out(chunks: Sequence[Chunk], cache: KVCache) -> list[list[int]]:
    token_ids: list[int] = []
    positions: list[int] = []
    adapter_ids: list[int] = []
    tiles: list[int] = []
    tile_tokens, table_length = cache.tile_tokens, cache.local_tables.shape[2]
    for start, new_ids, table, _, adapter, *_ in chunks:
        for offset in range(0, len(new_ids), tile_tokens):
            count = min(tile_tokens, len(new_ids) - offset)
            tiles += len(token_ids) + offset, count, start + offset, table * table_length
        token_ids += new_ids
        positions += range(start, start + len(new_ids))
        adapter_ids += [adapter] * len(new_ids)
    return [token_ids, positions, adapter_ids, tiles]


def _slots(chunks: Sequence[Chunk], group: int, size: int) -> list[int]:
    return [
        chunk.blocks[group][at // size] * size + at % size
        for chunk in chunks
        for at in range(chunk.position % size, chunk.position % size + len(chunk.token_ids))
    ]


def _runs(chunks: Sequence[Chunk], group: int) -> list[int]:
    runs: list[int] = []
    first = 0
    for chunk in chunks:
        runs += first, len(chunk.token_ids), *chunk.blocks[group]
        first += len(chunk.token_ids)
    return runs


def _pack_samples(samples: Sequence[Sample], sections: Sequence[NDArray[np.int32]]) -> None:
    types = np.int32, np.float32, np.int32, np.float32, np.float32, np.uint64
    # The sections are in the order of a `Sample`'s first fields.
    for section, dtype, values in zip(sections, types, zip(*samples, strict=True), strict=False):
        section.view(dtype)[: len(samples)] = np.array(values, dtype)


def _pack_decodes(
    plan: Plan,
    decodes: Decodes,
    sections: Sequence[NDArray[np.int32]],
    first_tile: int,  # as an offset in its section
    cache: KVCache,
) -> None:
    token_ids, positions, adapter_ids, tiles, sample_rows, *rest = sections
    filters, noise_keys, of_groups = rest[:4], rest[4], rest[5:]
    tokens = slice(plan.num_tokens - plan.num_decodes, plan.num_tokens)
    samples = slice(len(plan.samples), plan.num_samples)
    rows = np.arange(tokens.start, tokens.stop)

    def put_four(section: NDArray[np.int32], *columns: Any) -> None:
        table = section[: 4 * len(rows)].reshape(-1, 4)
        table[:, 0], table[:, 1], table[:, 2], table[:, 3] = columns

    token_ids[tokens] = decodes.token_ids
    positions[tokens] = decodes.positions
    adapter_ids[tokens] = decodes.adapters
    table_starts = decodes.tables * cache.local_tables.shape[2]
    put_four(tiles[first_tile:], rows, 1, decodes.positions, table_starts)
    sample_rows[samples] = rows
    for section, values in zip(filters, decodes.filters, strict=True):
        section[samples] = values
    noise_keys.view(np.uint64)[samples] = decodes.noise_keys
    for group, section, blocks in zip(cache.groups, of_groups, decodes.blocks, strict=True):
        if group.is_recurrent:
            put_four(section[4 * len(plan.chunks) :], rows, 1, blocks, blocks)
        else:
            section[tokens] = blocks * group.block_size + decodes.positions % group.block_size


def _split(buffer: Any, lengths: Sequence[int]) -> list[Any]:
    sections, start = [], 0
    for length in lengths:
        sections.append(buffer[start : start + length])
        start += length
    return sections
