"""The operations, on the compiled kernels."""

from functools import partial

import torch
from torch import Tensor

from megarun.ops.cpu.graph import NO_MATRIX, NO_VECTOR, or_absent
from megarun.ops.cpu.packed_linear import CpuProducts
from megarun.ops.cpu.target import BLOCK_SIZE, PAIRED_ROWS, PANEL, TILE_ROWS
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
    Pooling,
    Rotation,
    Routing,
    Runs,
    Scan,
    Sinkhorn,
)
from megarun.tensors import Shape

_MIN_CHANNELS_A_PART = 256


class CpuOps(CpuProducts):
    # Moving values

    def join(self, *parts: Tensor) -> Tensor:
        widths = [part.shape[-1] for part in parts]
        out = self._empty(*parts[0].shape[:-1], sum(widths), dtype=parts[0].dtype)
        as_3d = (None,) * (3 - out.ndim)
        for index, part in enumerate(each[as_3d] for each in parts):
            assert part.stride(2) == 1 or widths[index] == 1
            source = _first(part), widths[index], part.stride(0), part.stride(1)
            self._run(
                "elementwise.copy", self._parts(part), out[as_3d], sum(widths[:index]), *source
            )
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty(rows.shape[0], x.shape[1], dtype=x.dtype)
        self._run("elementwise.take_rows", self._parts(out), out, x, rows)
        return out

    def add(self, x: Tensor, y: Tensor, gate: Tensor | None = None) -> None:
        self._run("elementwise.add", self._parts(x), x, y, or_absent(gate, NO_MATRIX))

    # Norms

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        out = self._empty(*x.shape)
        self._normalize(out, x, or_absent(add, NO_MATRIX), norm)
        return out

    def norm_heads(self, x: Tensor, norm: Norm) -> None:
        self._normalize(x, x, NO_MATRIX, norm)

    def _normalize(self, out: Tensor, x: Tensor, add: Tensor, spec: Norm) -> None:
        scratch = self._empty(self._parts(x), spec.weight.shape[-1])
        weights = spec.weight.flatten(), or_absent(spec.bias, NO_VECTOR).flatten()
        how = float(spec.epsilon), spec.centered
        self._run("elementwise.norm", scratch.shape[0], out, x, add, *weights, scratch, *how)

    # Gates

    def gate(
        self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None
    ) -> None:
        room = self._empty(self._parts(x), gates.shape[1])
        self._run(
            "elementwise.gate",
            room.shape[0],
            *(_first(x), x.stride(0), _first(gates), gates.stride(0), or_absent(bias, NO_VECTOR)),
            *(room, x.shape[0], x.shape[1] // gates.shape[1], int(activation)),
        )

    def glu(self, x: Tensor, activation: Activation, limit: float, offset: float) -> Tensor:
        out = self._empty(x.shape[0], x.shape[1] // 2)
        self._run(
            "elementwise.glu", self._parts(x), out, x, int(activation), float(limit), float(offset)
        )
        return out

    def xielu(self, x: Tensor, constants: Tensor) -> None:
        self._run("elementwise.xielu", self._parts(x), x, constants)

    def position_gains(
        self, positions: Tensor, strength: float, period: int, offset: int
    ) -> Tensor:
        out = self._empty(positions.shape[0], 1)
        self._run("elementwise.position_gains", 1, out, positions, float(strength), period, offset)
        return out

    def position_powers(self, positions: Tensor, power: float, period: int) -> Tensor:
        out = self._empty(positions.shape[0], 1)
        self._run("elementwise.position_powers", 1, out, positions, float(power), period)
        return out

    # Recurrent layers

    def convolve(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, recent: Tensor, runs: Runs
    ) -> Tensor:
        out = self._empty(x.shape[0], taps.shape[1])
        # Cut by channels, which a step of one token has as many of as a prompt.
        num_parts = max(1, min(self.num_threads, taps.shape[1] // _MIN_CHANNELS_A_PART))
        arrays = out, x, taps, or_absent(bias, NO_VECTOR), recent, runs.table
        self._run("recurrent.convolve", num_parts, *arrays)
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
        _, heads, panels, key_size, width = states.shape
        out = self._empty(qkv.shape[0], heads * scan.value_size)
        num_parts = min(self.num_threads, heads * panels)
        self._run(
            "recurrent.scan",
            num_parts,
            *(out, qkv, _first(steps), NO_VECTOR if rates is None else _first(rates)),
            *(steps.stride(0), scan.a_log, scan.dt_bias, or_absent(scan.skip, NO_VECTOR)),
            *(states, runs.table, self._empty(num_parts, key_size * (width + 1))),
            *(scan.num_groups, float(scan.min_dt), scan.decays_by_key),
        )
        return out

    def hash_ngrams(self, token_ids: Tensor, ngrams: Ngrams, recent: Tensor, runs: Runs) -> Tensor:
        out = self._empty(len(token_ids), len(ngrams.moduli), dtype=torch.int32)
        before = self._empty(recent.shape[1], dtype=torch.int64)
        arrays = out, token_ids, *ngrams[:3], recent, runs.table, before
        self._run("recurrent.hash_ngrams", 1, *arrays, ngrams.end_id)
        return out

    # Several residual streams

    def stream_weights(self, streams: Tensor, logits: Tensor, sinkhorn: Sinkhorn) -> Tensor:
        out = self._empty(*logits.shape)
        self._run(
            "streams.weights",
            self._parts(streams),
            *(out, streams, logits, sinkhorn.scales, sinkhorn.bias),
            *(sinkhorn.num_streams, sinkhorn.num_iterations),
            *(float(sinkhorn.epsilon), float(sinkhorn.norm_epsilon), sinkhorn.is_inside_root),
        )
        return out

    def read_streams(self, streams: Tensor, weights: Tensor) -> Tensor:
        out = self._empty(len(streams), streams.shape[1] // weights.shape[1])
        arrays = out, streams, _first(weights)
        self._run("streams.read", self._parts(streams), *arrays, weights.stride(0))
        return out

    def write_streams(self, streams: Tensor, update: Tensor, weights: Tensor) -> None:
        num_parts, width = self._parts(streams), streams.shape[1]
        carries = weights.shape[1] > width // update.shape[1]
        scratch = self._empty(num_parts, width) if carries else NO_MATRIX
        factors = _first(weights), weights.stride(0)
        self._run("streams.write", num_parts, streams, update, *factors, scratch)

    def match_streams(self, streams: Tensor, keys: Tensor, num_streams: int) -> Tensor:
        out = self._empty(len(streams), num_streams)
        self._run("streams.match", self._parts(streams), out, streams, keys)
        return out

    # Attention

    def cache_shapes(self, spec: AttentionSpec) -> list[Shape]:
        # The two matmuls need different layouts, so even a latent value is stored apart.
        value_width = spec.value_size + -spec.value_size % PANEL
        return [
            (spec.num_kv_heads, spec.key_size, self.block_size),
            (spec.num_kv_heads, self.block_size, value_width),
        ]

    def tile_tokens(self, spec: AttentionSpec) -> int:
        return PAIRED_ROWS

    def rotations(
        self, positions: Tensor, frequencies: Tensor, scale: float, lag: int = 0
    ) -> Tensor:
        out = self._empty(positions.shape[0], 2 * frequencies.shape[0])
        arrays = out, positions, frequencies
        self._run("attention.rotations", self._parts(out), *arrays, float(scale), lag)
        return out

    def attend(
        self,
        qkv: Tensor,
        rotations: Tensor | None,
        cache: LayerCache,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        num_tokens, heads = qkv.shape[0], spec.num_heads
        self._run(
            "attention.rotate_and_store",
            self._parts(qkv),
            *(qkv, or_absent(rotations, NO_MATRIX), *cache, metadata.slots, heads, spec.value_size),
        )
        out = self._empty(num_tokens, heads * spec.value_size)
        log_sum_exp = self._empty(num_tokens, heads)
        most_rows = PAIRED_ROWS if self.rounds_inputs else TILE_ROWS
        num_runs = -(-spec.heads_per_group // most_rows)
        num_parts = min(self.num_threads, num_tokens * spec.num_kv_heads * num_runs)
        longest = metadata.blocks.shape[-1] * BLOCK_SIZE
        row_size = longest + spec.key_size + cache.values.shape[3] + 128
        unit = (self.bfloat16_unit or "pairs") if self.rounds_inputs else "plain"
        self._run(
            f"attention.attend_{unit}",
            num_parts,
            *(out, log_sum_exp, qkv, *cache, metadata.tiles, metadata.blocks.flatten()),
            self._empty(num_parts, most_rows, row_size),
            or_absent(slopes, NO_VECTOR),
            *(float(spec.scale), float(spec.softcap), spec.window, spec.chunked),
        )
        return out, log_sum_exp

    # Sparse attention

    def rotate(self, x: Tensor, rotations: Tensor, rotation: Rotation) -> None:
        self._run("sparse.rotate", self._parts(x), x, rotations, *rotation)

    def store_rows(self, x: Tensor, rows: Tensor, slots: Tensor, ratio: int = 1) -> None:
        self._run("sparse.store_rows", self._parts(x), x, rows, slots, ratio)

    def pool(self, rows: Tensor, metadata: AttentionMetadata, pooling: Pooling) -> Tensor:
        out = self._empty(len(metadata.slots), pooling.size)
        scratch = self._empty(self._parts(out), 2, pooling.size)
        bias = or_absent(pooling.position_bias, NO_MATRIX)
        arrays = out, rows, metadata.tiles, metadata.blocks.flatten(), bias, scratch
        self._run("sparse.pool", len(scratch), *arrays, pooling.ratio)
        return out

    def select_keys(
        self,
        queries: Tensor,
        weights: Tensor | None,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
    ) -> Tensor:
        num_tokens, empty = len(queries), partial(self._empty, dtype=torch.int32)
        num_parts = min(self.num_threads, num_tokens)
        selected = empty(num_tokens, self.selection_size(rows, metadata, spec))
        room = (spec.num_heads + PANEL + BLOCK_SIZE) * (spec.key_size + BLOCK_SIZE)
        self._run(
            "sparse.select_keys",
            num_parts,
            *(selected, queries, or_absent(weights, torch.empty(num_tokens, 0)), rows),
            *(metadata.tiles, metadata.blocks.flatten(), self._empty(num_parts, room)),
            empty(num_parts, metadata.blocks.shape[-1] * rows.shape[1]),
            *(spec.num_heads, spec.ratio),
        )
        return selected

    def attend_selected(
        self,
        queries: Tensor,
        rows: Tensor,
        metadata: AttentionMetadata,
        spec: AttentionSpec,
        selected: Tensor | None = None,
        earlier: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        num_tokens, groups = len(queries), spec.num_kv_heads
        out = self._empty(num_tokens, spec.num_heads, spec.value_size)
        log_sum_exp = self._empty(num_tokens, spec.num_heads)
        most_keys = metadata.blocks.shape[-1] * rows.shape[1]
        if selected is None:
            most_keys = min(most_keys, spec.window or most_keys)
            selected = torch.empty(num_tokens, 0, dtype=torch.int32)
        else:
            most_keys = (selected.shape[1] + 1) * spec.run
        before = (earlier[0].view_as(out), earlier[1]) if earlier else (out[:0], NO_MATRIX)
        num_parts = min(self.num_threads, num_tokens * groups * -(-spec.heads_per_group // PANEL))
        row_size = most_keys + 2 * max(spec.key_size, spec.value_size) + 128
        self._run(
            "sparse.attend",
            num_parts,
            *(out, log_sum_exp, queries, rows, metadata.tiles, metadata.blocks.flatten()),
            *(selected, *before, self._empty(num_parts, PANEL + BLOCK_SIZE, row_size)),
            self._empty(num_parts, most_keys, dtype=torch.int64),
            *(groups, spec.key_size, float(spec.scale), spec.window, spec.ratio, spec.run),
        )
        return out.flatten(1), log_sum_exp

    # Experts

    def route(
        self, logits: Tensor, choice_bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        shape, num_parts = (logits.shape[0], routing.top_k), self._parts(logits)
        chosen, weights = self._empty(*shape, dtype=torch.int32), self._empty(*shape)
        self._run(
            "moe.route",
            num_parts,
            *(chosen, weights, logits, or_absent(choice_bias, NO_VECTOR)),
            self._empty(num_parts, 4, logits.shape[1]),
            *(routing.sigmoid, routing.sqrt_softplus, routing.groups_by_logits),
            *(routing.renormalize, float(routing.scale)),
            *(routing.num_groups, routing.top_groups, routing.group_score_size),
        )
        return chosen, weights

    def weigh_experts(self, logits: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
        weights, scratch = self._empty(*chosen.shape), self._row_scratch(logits, torch.float32)
        self._run(
            "moe.weigh_experts",
            len(scratch),
            *(weights, chosen, logits, scratch),
            *(routing.sigmoid, routing.sqrt_softplus, routing.renormalize, float(routing.scale)),
        )
        return weights

    def sort_by_expert(self, chosen: Tensor, own: range) -> tuple[Tensor, Tensor, Tensor]:
        empty = partial(self._empty, dtype=torch.int32)
        results = empty(chosen.numel()), empty(len(own) + 1), empty(*chosen.shape)
        self._run("moe.sort_by_expert", 1, *results, chosen, own.start)
        return results

    def combine(self, outputs: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        out = self._empty(rows.shape[0], outputs.shape[1])
        self._run("moe.combine", self._parts(out), out, outputs, rows, weights)
        return out

    # Sampling

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out, scratch = self._empty(logits.shape[0]), self._row_scratch(logits, torch.float32)
        self._run("sampling.log_sum_exp", scratch.shape[0], out, logits, scratch)
        return out

    def penalize(self, logits: Tensor, history: History, penalties: Penalties) -> None:
        scratch = self._row_scratch(logits, torch.int32)
        self._run("sampling.penalize", scratch.shape[0], logits, *history, *penalties, scratch)

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> None:
        self._run("sampling.mask_logits", self._parts(bits), logits, rows, bits)

    def filter_logits(self, logits: Tensor, filters: Filters) -> None:
        ranks, weights = (self._row_scratch(logits, dtype) for dtype in (torch.int32, torch.int64))
        self._run("sampling.filter_logits", ranks.shape[0], logits, *filters, ranks, weights)

    def add_noise(self, logits: Tensor, keys: Tensor) -> None:
        self._run("sampling.add_noise", self._parts(logits), logits, keys)

    def argmax(self, logits: Tensor) -> Tensor:
        out = self._empty(logits.shape[0], dtype=torch.int32)
        self._run("sampling.argmax", self._parts(logits), out, logits)
        return out

    def _row_scratch(self, logits: Tensor, dtype: torch.dtype) -> Tensor:
        return self._empty(self._parts(logits), logits.shape[1], dtype=dtype)


def _first(view: Tensor) -> Tensor:
    """For a kernel that is told the strides."""
    return view.as_strided((1,), (1,))
