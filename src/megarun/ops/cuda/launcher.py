"""How the GPU's operations launch their kernels, and how a step is recorded."""

from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from megarun.ops.cuda import attention
from megarun.ops.formats import MX_BLOCK
from megarun.ops.interface import Work
from megarun.ops.reference import TorchOps
from megarun.ops.types import AttentionSpec
from megarun.util import collector_paused

# How work is cut into programs. It follows from the card, and is never chosen by timing.
# A matmul's tile changes which program makes an output, but not the order of its sum.


class Card(NamedTuple):
    capability: tuple[int, int]
    num_sms: int
    shared_bytes: int


HOPPER = Card((9, 0), 132, 227 * 1024)  # an H100, for when there is no card to ask


class Tile(NamedTuple):
    tile_rows: int
    tile_outputs: int
    tile_depth: int
    num_warps: int
    num_stages: int

    def within(self, shared_bytes: int, itemsize: int) -> "Tile":
        """With no more stages than a smaller GPU's shared memory holds."""
        if shared_bytes < HOPPER.shared_bytes and self.tile_outputs > 128:
            # Without Hopper's matrix instructions, the largest tile spills its sums.
            return self._replace(tile_outputs=128).within(shared_bytes, itemsize)
        stage_bytes = (self.tile_rows + self.tile_outputs) * self.tile_depth * itemsize
        return self._replace(num_stages=min(self.num_stages, shared_bytes // stage_bytes))


class MatmulShape(NamedTuple):
    num_rows: int
    num_groups: int  # that can have rows
    width: int
    num_sms: int = HOPPER.num_sms

    @property
    def rows_per_group(self) -> int:
        return int(cdiv(self.num_rows, self.num_groups))

    def busiest_load(self, tile: Tile) -> int:
        """How many rows, of inputs and of weights, the SM with the most programs has to read."""
        num_row_tiles = self.num_groups * cdiv(self.rows_per_group, tile.tile_rows)
        num_programs = num_row_tiles * cdiv(self.width, tile.tile_outputs)
        return int(cdiv(num_programs, self.num_sms)) * (tile.tile_rows + tile.tile_outputs)


FOR_FEW_ROWS = Tile(16, 16, 256, 2, 6), Tile(16, 32, 256, 4, 4), Tile(16, 64, 256, 4, 4)
FOR_MANY_ROWS = (
    Tile(64, 32, 128, 4, 6),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 8, 6),
    Tile(128, 256, 64, 8, 3),
)
# Rounded weights pass through registers, and only a wide tile outweighs the work on its inputs.
FOR_FEW_ROUNDED_ROWS = Tile(16, 32, 256, 2, 4), Tile(16, 64, 256, 4, 4)
FOR_MANY_ROUNDED_ROWS = Tile(64, 64, 128, 4, 4), Tile(128, 128, 128, 8, 3)


@lru_cache(maxsize=1024)
def for_product(product: MatmulShape, itemsize: int, is_rounded: bool = False) -> Tile:
    """Small tiles read the same bytes many times, and large ones leave SMs idle."""
    has_few_rows = product.rows_per_group <= 16
    if itemsize == 4:
        return Tile(16 if has_few_rows else 64, 64, 32, 4, 3)
    tiles: tuple[Tile, ...] = FOR_FEW_ROWS if has_few_rows else FOR_MANY_ROWS
    if is_rounded:
        tiles = FOR_FEW_ROUNDED_ROWS if has_few_rows else FOR_MANY_ROUNDED_ROWS
    return min(tiles, key=product.busiest_load)


@lru_cache(maxsize=1024)
def for_fp8_product(product: MatmulShape, has_blocks: bool) -> Tile:
    """Never under 64 rows: Hopper has FP8 units only for those, and they round in their own way."""
    if has_blocks:
        return Tile(64, 64, MX_BLOCK, 4, 8)
    tile = min(FOR_MANY_ROWS, key=product.busiest_load)
    return tile._replace(tile_depth=2 * tile.tile_depth)


def for_attention(spec: AttentionSpec, itemsize: int, card: Card) -> dict[str, int]:
    """A function of the model and the card. Wide heads take smaller tiles, to fit shared memory."""
    key_width = max(16, 1 << spec.key_size.bit_length() - 1)
    rest, head_bytes = spec.key_size - key_width, spec.key_size * itemsize
    values_are_keys = spec.latent and spec.value_size == key_width
    num_rows = 64 if head_bytes <= 256 and itemsize < 4 else 16
    widest_for_64_keys = 512 if card.shared_bytes >= HOPPER.shared_bytes else 128
    num_keys = 64 if head_bytes <= widest_for_64_keys else 32 if head_bytes <= 1152 else 16
    fits_two_stages = head_bytes <= 1152 or card.shared_bytes > 128 * 1024
    would_spill = head_bytes > 512 if itemsize == 4 else card.capability != HOPPER.capability
    is_wide = 256 < head_bytes <= (1152 if values_are_keys else 512)
    if is_wide and itemsize == 2 and card.capability == HOPPER.capability:
        num_rows, would_spill = 64, True  # `wgmma` takes no fewer rows
    return {
        "key_width": key_width,
        "rest_width": max(16, next_power_of_2(rest)) if rest > 0 else 0,
        "value_width": max(16, next_power_of_2(spec.value_size)),
        "values_are_keys": values_are_keys,
        "tile_rows": num_rows,
        "tile_keys": num_keys,
        "num_warps": 8 if would_spill else 4,
        "num_stages": 3 if head_bytes <= 256 else 2 if fits_two_stages else 1,
    }


def for_logits(vocab_size: int) -> dict[str, int]:
    width = min(next_power_of_2(vocab_size), 8192)
    return {"size": vocab_size, "width": width, "num_warps": max(1, width // 512)}


def warps_for_row(size: int) -> int:
    return min(max(next_power_of_2(size) // 512, 1), 16)


class CudaLauncher(TorchOps):
    block_size = attention.BLOCK_SIZE.value
    is_asynchronous = True

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.card = HOPPER
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            shared = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)
            self.card = Card((card.major, card.minor), card.multi_processor_count, shared)
        self.has_fp8_units = self.card.capability >= (8, 9)
        self.launches_early = self.card.capability >= (9, 0)  # see `take_turn`
        # A small step's keys are split until attention has about this many. Two fit an SM.
        self.num_attention_programs = 2 * self.card.num_sms
        self.long_context = 8192  # from here on, one request can hold up a crowd
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._graph_pool: Any = None
        self._graph_stream = None
        if device.type == "cuda":
            self._graph_stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def record(self, work: Work) -> tuple[Tensor, Work]:
        # The first run is a real one. It compiles the kernels, which a recording cannot.
        first = work()
        if self._graph_stream is None:  # in Triton's interpreter
            return first, work
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's caches.
        graph = torch.cuda.CUDAGraph()
        if not self._graphs:  # a pool ends with its last graph
            self._graph_pool = torch.cuda.graph_pool_handle()
        self._graphs.add(graph)
        # Destroying another graph, such as an abandoned model's, would ruin the recording.
        with torch.cuda.stream(self._graph_stream), collector_paused():
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return first, replay

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        # Left to itself, the compiler fuses a multiply and an add in one variant but not another.
        options.setdefault("enable_fp_fusion", False)
        kernel[grid](*args, launch_pdl=self.launches_early, **options)


def as_stored(cached: Tensor) -> Tensor:
    """FP8 as bytes, which any GPU can hold."""
    return cached.view(torch.int8) if cached.itemsize == 1 else cached
