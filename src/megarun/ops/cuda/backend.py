"""The operations, on the Triton kernels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from megarun.ops.cuda import attention, elementwise, launcher, moe, recurrent, sampling
from megarun.ops.cuda.launcher import CudaLauncher, as_stored
from megarun.ops.cuda.packed_linear import CudaProducts
from megarun.ops.cuda.sparse import CudaSparse
from megarun.ops.cuda.streams import CudaStreams
from megarun.ops.types import (
    Activation,
    AttentionMetadata,
    AttentionSpec,
    Filters,
    History,
    LayerCache,
    Ngrams,
    Norm,
    Penalties,
    Routing,
    Runs,
    Scan,
)

_Sorted = tuple[Tensor, Tensor, Tensor]


class CudaExperts(CudaLauncher):
    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        return self._route(logits, choice_bias, routing, (None,) * 3, range(0))

    def sort_by_expert(self, chosen: Tensor, own: range) -> _Sorted:
        return self._sort(_room_to_sort(chosen, chosen.shape[1], own), chosen, own)

    def route_and_sort(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing, own: range
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        room = _room_to_sort(logits, routing.top_k, own)
        chosen, weights = self._route(logits, choice_bias, routing, room, own)
        return chosen, weights, *(room if len(logits) == 1 else self._sort(room, chosen, own))

    def _route(
        self,
        logits: Tensor,
        choice_bias: Tensor | None,
        routing: Routing,
        room: tuple[Tensor | None, ...],
        own: range,
    ) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), routing.top_k)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        self.launch(
            moe.route,
            (len(logits),),
            *(chosen, weights, logits, choice_bias, *room, own.start, len(own)),
            *(logits.shape[1], routing.top_k),
            *(routing.sigmoid, routing.sqrt_softplus, routing.groups_by_logits),
            *(routing.renormalize, routing.scale),
            *(routing.num_groups, routing.top_groups, routing.group_score_size),
            num_warps=1,
        )
        return chosen, weights

    def weigh_experts(self, logits: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        weights = logits.new_empty(chosen.shape)
        self.launch(
            moe.weigh_experts,
            (len(logits),),
            *(weights, chosen, logits, logits.shape[1], routing.top_k),
            *(routing.sigmoid, routing.sqrt_softplus, routing.renormalize, routing.scale),
            num_warps=1,
        )
        return weights

    def _sort(self, room: _Sorted, chosen: Tensor, own: range) -> _Sorted:
        sizes = chosen.numel(), own.start, len(own), chosen.shape[1]
        self.launch(moe.sort_by_expert, (len(own) + 1,), *room, chosen, *sizes)
        return room

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        (num_tokens, top_k), size = rows.shape, outputs.shape[1]
        out = outputs.new_empty(num_tokens, size)
        grid = num_tokens, cdiv(size, moe.COMBINE_WIDTH.value)
        self.launch(moe.combine, grid, out, outputs, rows, weights, size, top_k)
        return out


def _room_to_sort(tokens: Tensor, top_k: int, own: range) -> _Sorted:
    empty = partial(tokens.new_empty, dtype=torch.int32)
    return empty(len(tokens) * top_k), empty(len(own) + 1), empty(len(tokens), top_k)


class CudaSampling(CudaLauncher):
    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits))
        self.launch(
            sampling.log_sum_exp,
            (len(logits),),
            out,
            logits,
            **launcher.for_logits(logits.shape[1]),
        )
        return out

    def penalize(self, logits: Tensor, history: History, penalties: Penalties) -> None:
        num_rows, size = len(penalties.integers), logits.shape[1]
        counts = logits.new_zeros(num_rows, size, dtype=torch.int32)
        self.launch(
            sampling.penalize,
            (num_rows,),
            *(logits, counts, *history, *penalties),
            *(history.token_ids.shape[1], history.tables.shape[1], size),
            num_warps=8,
        )

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        tile = launcher.for_logits(logits.shape[1])
        grid = len(rows), cdiv(tile["size"], tile["width"])
        self.launch(sampling.mask_logits, grid, logits, rows, bits, **tile)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        self.launch(
            sampling.filter_logits,
            (len(logits),),
            *(logits, torch.empty_like(logits), *filters),
            **launcher.for_logits(logits.shape[1]),
        )

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        tile = launcher.for_logits(logits.shape[1])
        grid = len(logits), cdiv(tile["size"], tile["width"])
        self.launch(sampling.add_noise, grid, logits, keys, **tile)

    def argmax(self, logits: Tensor) -> Tensor:
        out = logits.new_empty(len(logits), dtype=torch.int32)
        self.launch(
            sampling.argmax, (len(logits),), out, logits, **launcher.for_logits(logits.shape[1])
        )
        return out


class CudaOps(CudaProducts, CudaExperts, CudaSampling, CudaSparse, CudaStreams):
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=self.dtype)
        self._normalize(out, x, add, norm)
        return out

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        self._normalize(x, x, None, norm)

    def _normalize(self, out: Tensor, x: Tensor, add: Tensor | None, spec: Norm) -> None:
        size = spec.weight.shape[-1]
        self.launch(
            elementwise.norm,
            (len(x), spec.weight.numel() // size),
            *(out, x, add, spec.weight, spec.bias, x.shape[1], size, spec.epsilon, spec.centered),
            num_warps=launcher.warps_for_row(size),
        )

    def gate(
        self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None
    ) -> None:
        heads = gates.shape[1]
        self.launch(
            elementwise.gate,
            (len(x), cdiv(x.shape[1], elementwise.WIDTH.value)),
            *(_first(x), _first(gates), bias, x.stride(0), gates.stride(0)),
            *(heads, x.shape[1] // heads, int(activation)),
        )

    def glu(self, x: Tensor, activation: Activation, limit: float, offset: float) -> Tensor:
        out = x.new_empty(len(x), size := x.shape[1] // 2, dtype=self.dtype)
        grid = len(x), cdiv(size, elementwise.WIDTH.value)
        self.launch(
            elementwise.glu, grid, out, x, size, int(activation), float(limit), float(offset)
        )
        return out

    def xielu(self, x: Tensor, constants: Tensor) -> None:
        grid = len(x), cdiv(x.shape[1], elementwise.WIDTH.value)
        self.launch(elementwise.xielu, grid, x, constants, x.shape[1])

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, recent: Tensor, runs: Runs
    ) -> Tensor:
        width, channels = taps.shape
        out = x.new_empty(len(x), channels)
        self.launch(
            recurrent.convolve,
            (len(runs.table), cdiv(channels, recurrent.CHANNELS_AT_ONCE.value)),
            *(out, x, taps, bias, recent, runs.table, x.shape[1], channels, width),
        )
        return out

    def scan(
        self,
        qkv: Tensor,
        steps: Tensor,
        rates: Tensor | None,
        scan: Scan,
        states: Tensor,
        runs: Runs,
    ) -> Tensor:
        _, heads, panels, key_size, _ = states.shape
        out = qkv.new_empty(len(qkv), heads * scan.value_size)
        self.launch(
            recurrent.scan,
            (len(runs.table), heads, panels),
            *(out, qkv, _first(steps), None if rates is None else _first(rates)),
            *(scan.a_log, scan.dt_bias, scan.skip),
            *(states, runs.table, steps.stride(0), heads, scan.num_groups),
            *(key_size, scan.value_size, float(scan.min_dt), scan.decays_by_key),
            enable_fp_fusion=True,  # every batch runs the one variant, so its bits stay
        )
        return out

    def hash_ngrams(self, token_ids: Tensor, ngrams: Ngrams, recent: Tensor, runs: Runs) -> Tensor:
        num_heads, reach = len(ngrams.moduli), recent.shape[1]
        out = token_ids.new_zeros(len(token_ids), num_heads)
        self.launch(
            recurrent.hash_ngrams,
            (len(runs.table),),
            *(out, token_ids, *ngrams[:3], recent, runs.table),
            *(ngrams.end_id, reach, num_heads // reach),
        )
        return out

    def tile_tokens(self, spec: AttentionSpec) -> int:
        tile = launcher.for_attention(spec, self.dtype.itemsize, self.card)
        return max(1, tile["tile_rows"] // spec.heads_per_group)

    def norm_and_attend(self, qkv: Tensor, norm: Norm, *others: Any) -> tuple[Tensor, Tensor]:
        if norm.centered or norm.bias is not None:
            return super().norm_and_attend(qkv, norm, *others)
        return self._attend(qkv, norm, *others)

    def attend(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._attend(qkv, None, rotations, cache, metadata, spec, slopes)

    def _attend(
        self,
        qkv: Tensor,
        norm: Norm | None,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        (num_tokens, row_size), heads = qkv.shape, spec.num_heads
        sizes = row_size, heads, spec.num_kv_heads, spec.key_size, spec.value_size
        cache = self._rotate_and_store(qkv, norm, rotations, cache, metadata, spec)
        out = qkv.new_empty(num_tokens, heads * spec.value_size)
        log_sum_exp = qkv.new_empty(num_tokens, heads, dtype=torch.float32)
        tile = launcher.for_attention(spec, self.dtype.itemsize, self.card)
        num_runs = cdiv(spec.heads_per_group, tile["tile_rows"])
        num_segments, num_programs = attention.NUM_SEGMENTS.value, spec.num_kv_heads * num_runs
        num_splits = self.num_attention_programs // (num_tokens * num_programs)
        num_splits = min(max(num_splits, 1), num_segments)
        num_tiles, num_helpers = len(metadata.tiles), 0
        num_split_tokens = num_tokens if num_splits > 1 else 0
        reach = spec.window or metadata.blocks.shape[-1] * self.block_size
        is_crowd = num_splits == 1 and num_tiles <= attention.MOST_HELPED_TILES.value
        if is_crowd and reach > self.long_context:
            num_helpers = min(max(self.num_attention_programs // num_programs, 2), num_segments)
            num_split_tokens = self.tile_tokens(spec)
        partials = log_sum_exp
        if num_split_tokens:
            shape = num_split_tokens, heads, num_segments, tile["value_width"] + 4
            partials = partials.new_empty(shape)
        self.launch(
            attention.attend,
            (num_helpers + num_tiles, num_programs, num_splits),
            *(out, log_sum_exp, partials, qkv, *cache, metadata.tiles, metadata.blocks, slopes),
            *(num_helpers, self.long_context),
            *(*sizes, cache.values.shape[-1], spec.scale, spec.softcap, spec.window, spec.chunked),
            **tile,
        )
        if num_split_tokens:
            self.launch(
                attention.fold_segments,
                (num_split_tokens, heads),
                *(out, log_sum_exp, partials, metadata.positions, metadata.tiles),
                *(num_tiles if num_helpers else 0, self.long_context),
                *(spec.value_size, tile["value_width"]),
                num_warps=1,
            )
        return out, log_sum_exp

    def _rotate_and_store(
        self,
        qkv: Tensor,
        norm: Norm | None,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> LayerCache:
        """Gives the cache as the kernels take it."""
        (num_tokens, row_size), heads = qkv.shape, spec.num_heads
        cache = LayerCache(*map(as_stored, cache))
        sizes = row_size, heads, spec.num_kv_heads, spec.key_size, spec.value_size
        self.launch(
            attention.rotate_and_store,
            (num_tokens, cdiv(heads + spec.num_kv_heads, attention.HEADS_AT_ONCE.value)),
            *(qkv, rotations, cache.keys, None if spec.latent else cache.values, metadata.slots),
            *((norm.weight, norm.epsilon) if norm else (None, 0.0)),
            *(*sizes, 0 if rotations is None else rotations.shape[1] // 2),
        )
        return cache


def _first(view: Tensor) -> Tensor:
    """For a kernel that is told the stride of the rows."""
    return view[:1, :1]
