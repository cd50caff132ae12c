"""Grouped-query attention (GQA), and what every kind of attention shares."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.base import (
    Step,
    SublayerConfig,
    either_divides,
    linear_weights,
    multiplier,
    norm_weights,
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.layers.indexer import Indexer, IndexerConfig
from megarun.model.rope import Llama3Scaling, LongRopeScaling, Rotary
from megarun.model.weights import BY_INPUTS, BY_OUTPUTS, ModelWide, Split, Weight, Weights
from megarun.ops.interface import Ops
from megarun.ops.types import (
    Activation,
    AttentionMetadata,
    AttentionSpec,
    CacheSpec,
    Norm,
    Rotation,
    Routing,
    RowSpec,
)

_NORMED = ("query", "key")


@dataclass(frozen=True, kw_only=True)
class HeadsConfig(SublayerConfig):
    """Attention of any kind."""

    slot = "attention"

    num_heads: int
    head_size: int  # of queries and keys
    attention_scale: float | None = None  # None is 1 / sqrt(head_size)
    attention_softcap: float | None = None
    attention_output_bias: bool = False
    rotary: Rotary | None = None
    window: int | None = None  # how many keys a query sees, its own included
    chunked_window: bool = False  # only those since the last multiple of `window`
    indexer: IndexerConfig | None = None

    def __post_init__(self) -> None:
        require_positive(self, "num_heads", "head_size")
        require_positive(self, "attention_softcap", or_zero=True)
        require(self.window is None or self.window > 0, f"the window is {self.window}")
        require(bool(self.window) or not self.chunked_window, "chunked attention needs a window")
        if self.rotary:
            _check_rotary(self.rotary, self.head_size)
        if self.indexer:
            num_dims = self.rotary.num_dims if self.rotary else 0
            require(num_dims <= self.indexer.head_size, "an indexer's head is too narrow")
            require(not self.attention_softcap, "sparse attention has no cap")

    @property
    def own_indexer(self) -> IndexerConfig | None:
        return None if self.indexer and self.indexer.is_shared else self.indexer

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale

    def spec(self, tp: int = 1) -> AttentionSpec:
        heads, size = self.num_heads // tp, self.head_size
        scoring = self.softmax_scale, self.attention_softcap or 0.0, self.window or 0
        return AttentionSpec(heads, heads, size, size, *scoring, chunked=self.chunked_window)

    def cache(self, tp: int = 1) -> AttentionSpec | RowSpec:
        spec = self.spec(tp)
        return RowSpec(spec.values_per_token) if self.indexer else spec

    def caches(self, tp: int = 1) -> dict[str, CacheSpec]:
        return super().caches(tp) | (self.own_indexer.caches() if self.own_indexer else {})

    def rotaries(self) -> Iterable[Rotary]:
        if not self.rotary:
            return []
        pools = self.indexer and self.indexer.compression
        return [self.rotary, pools.rotary(self.rotary)] if pools else [self.rotary]

    def working_floats(self, model: ModelWide) -> int:
        spec, index = self.spec(), self.indexer
        extra = index.top_k + 2 * index.num_heads * index.head_size if index else 0
        return spec.num_heads * (spec.key_size + spec.value_size) + spec.values_per_token + extra

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.num_heads % layout.tp:
            return f"it does not divide the model's {self.num_heads} attention heads"
        if axis == "cp" and layout.cp > 1 and isinstance(self.cache(), RowSpec):
            return "sparse or compressed attention's keys cannot be split by position"
        return None

    def describe(self, model: ModelWide) -> dict[str, Any]:
        values = vars(self) | {"attention_scale": self.softmax_scale, "rotary": None}
        indexer = values.pop("indexer")
        values |= prefixed("rotary", self.rotary.describe()) if self.rotary else {}
        return values | prefixed("index", vars(indexer) if indexer else {})

    def output_weights(self, model: ModelWide, value_size: int) -> Iterator[Weight]:
        shape = model.hidden_size, self.num_heads * value_size
        has_bias = self.attention_output_bias
        return linear_weights("output", shape, BY_INPUTS, is_quantized=True, has_bias=has_bias)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(HeadsConfig):
    num_kv_heads: int
    qk_norm: bool = False  # norm each query and key head before it rotates
    qk_norm_weightless: bool = False  # and as an RMS norm with no weights
    qk_norm_across_heads: bool = False  # or all the queries as one vector, and all the keys
    qkv_bias: bool = False
    output_gate: bool = False  # each output is multiplied by a sigmoid of the input
    sinks: bool = False  # each head has one more score, learned, whose value is 0
    alibi_slopes: tuple[float, ...] | None = None  # what a head's scores lose a token of distance
    attention_output_norm: bool = False  # NormFormer's
    # Queries are multiplied by 1 + strength * log(1 + (position + offset) // period).
    query_scale_strength: float = 0.0
    query_scale_period: int = 0
    query_scale_offset: int = 0
    query_scale_is_power: bool = False  # or by (1 + (position + 1) / period) ** strength
    value_size: int | None = None  # if not `head_size`
    value_scale: float | None = None
    value_norm: bool = False  # an RMS norm of each head, with no weights
    values_from_keys: bool = False  # before the keys' norm and rotation
    gate_per_head: bool = False  # the output gate has one sigmoid for a whole head
    gate_bias: bool = False  # and one bias for each head
    shares_cache_of: int | None = None  # the layer whose keys and values it reads, having none
    head_output_norm: bool = False  # an RMS norm of each head's output, with no weights

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_kv_heads", "value_size")
        require(
            not self.indexer or not (self.window or self.alibi_slopes or self.sinks),
            "attention with an indexer has no window, ALiBi or sinks",
        )
        require(
            self.output_gate or not (self.gate_per_head or self.gate_bias),
            "attention has no gate to shape",
        )
        require(
            not (self.value_size and (self.values_from_keys or self.shares_cache_of is not None)),
            "only values of a layer's own projection can have a size of their own",
        )
        require(
            not self.value_norm
            or (self.qk_norm and not self.qk_norm_across_heads and not self.value_size),
            "values are normed only as the heads of queries and keys are",
        )
        require(
            self.num_heads % self.num_kv_heads == 0,
            f"{self.num_heads} heads do not divide into {self.num_kv_heads} key/value groups",
        )
        require(
            self.qk_norm_weightless + self.qk_norm_across_heads <= self.qk_norm,
            "queries and keys can be normed in one way only",
        )
        require(
            self.alibi_slopes is None or len(self.alibi_slopes) == self.num_heads,
            "ALiBi needs a slope for each head",
        )
        require(
            self.query_scale_period > 0 or not self.query_scale_strength,
            f"queries cannot be scaled with a period of {self.query_scale_period}",
        )

    @property
    def continues_earlier_layer(self) -> bool:
        return self.shares_cache_of is not None

    @property
    def shared_cache(self) -> str:
        return f"layers.{self.shares_cache_of}.{self.slot}."

    def projections(self) -> dict[str, tuple[int, int]]:
        """How many heads each has, and their size."""
        value_size = self.value_size or self.head_size
        heads = {"query": (self.num_heads, self.head_size)}
        if not self.continues_earlier_layer:
            heads["key"] = self.num_kv_heads, self.head_size
            if not self.values_from_keys:
                heads["value"] = self.num_kv_heads, value_size
        if self.output_gate:
            heads["gate"] = self.num_heads, 1 if self.gate_per_head else value_size
        return heads

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        counts = {}
        for name, (count, size) in self.projections().items():
            counts[name] = count
            shape, split = (count * size, model.hidden_size), Split(0, max_parts=count)
            yield from linear_weights(name, shape, split, is_quantized=True, has_bias=self.qkv_bias)
        if self.gate_bias:
            yield Weight("gate_bias", (self.num_heads,), BY_OUTPUTS)
        normed = [name for name in _NORMED if name in counts]
        for name in normed if self.qk_norm and not self.qk_norm_weightless else ():
            if self.qk_norm_across_heads:
                size, split = counts[name] * self.head_size, Split(0, max_parts=counts[name])
                yield from norm_weights(model, f"{name}_norm", size, split)
            else:
                yield from norm_weights(model, f"{name}_norm", self.head_size)
        if self.indexer:
            yield from self.indexer.weights(model.hidden_size, model.hidden_size)
        if self.sinks:
            yield Weight("sinks", (self.num_heads,), BY_OUTPUTS)
        yield from self.output_weights(model, self.value_size or self.head_size)
        if self.attention_output_norm:
            yield from norm_weights(model, "output_norm", model.hidden_size)

    def describe(self, model: ModelWide) -> dict[str, Any]:
        shared = self.shared_cache[:-1] if self.continues_earlier_layer else None
        own = {"alibi_slopes": list(self.alibi_slopes or ()), "shares_cache_of": shared}
        return super().describe(model) | own

    def spec(self, tp: int = 1) -> AttentionSpec:
        return replace(
            super().spec(tp),
            num_kv_heads=max(1, self.num_kv_heads // tp),
            value_size=self.value_size or self.head_size,
            run=(self.indexer and self.indexer.ratio) or 1,
        )

    def caches(self, tp: int = 1) -> dict[str, CacheSpec]:
        return {} if self.continues_earlier_layer else super().caches(tp)

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "pp" and layout.pp > 1 and self.continues_earlier_layer:
            return "some layers read the cache of an earlier one"
        if axis != "tp" or either_divides(layout.tp, self.num_kv_heads):
            return super().layout_problem(axis, layout)
        return super().layout_problem(axis, layout) or (
            f"it neither divides nor is a multiple of the {self.num_kv_heads} key/value heads"
        )

    def build(self, weights: Weights, mesh: Mesh) -> "Attention":
        return Attention(self, weights, mesh)


class Heads:
    """Attends over the cache, which the ranks of `mesh.context` hold between them."""

    def __init__(self, config: HeadsConfig, weights: Weights, mesh: Mesh) -> None:
        self.mesh, self.rotary = mesh, config.rotary
        self.cache_name, self.spec = weights.prefix, config.spec(mesh.tensor.size)
        self.writes_cache = True
        self.slopes: Tensor | None = None
        self.minus_sinks: Tensor | None = None

    def attend(self, qkv: Tensor, step: Step, norm: Norm | None = None) -> Tensor:
        ops, cache = step.ops, step.caches[self.cache_name]
        assert isinstance(cache.places, AttentionMetadata)
        rotations = step.rotations[self.rotary] if self.rotary else None
        places = cache.places
        if not self.writes_cache:
            places = places._replace(slots=ops.no_slots(len(qkv)))
        how = rotations, cache.blocks, places, self.spec, self.slopes
        own = ops.norm_and_attend(qkv, norm, *how) if norm else ops.attend(qkv, *how)
        if self.mesh.context.size > 1:
            return ops.collective(partial(self._merge, ops), *own)
        if self.minus_sinks is not None:
            ops.gate(*own, Activation.SIGMOID, self.minus_sinks)
        return own[0]

    def attend_selected(self, qkv: Tensor, step: Step, selected: Tensor | None) -> Tensor:
        ops, spec, (rows, places) = step.ops, self.spec, step.rows(self.cache_name)
        if self.rotary:
            heads = Rotation(spec.num_heads + spec.num_kv_heads, spec.key_size)
            ops.rotate(qkv, step.rotations[self.rotary], heads)
        ops.store_rows(qkv, rows, places.slots)
        return ops.attend_selected(qkv, rows, places, spec, selected)[0]

    def _merge(self, ops: Ops, attended: Tensor, log_sum_exp: Tensor) -> Tensor:
        # This is a mixture in which each head chooses every rank, with the log-sum-exps as its
        # logits. The experts' kernels do that with bits that do not depend on the batch.
        context = self.mesh.context
        sums = context.gather(log_sum_exp)
        if self.minus_sinks is not None:  # as one more rank, which has no output
            sums = torch.cat([sums, -self.minus_sinks.expand_as(sums[:1])])
        logits = sums.flatten(1).T.contiguous()
        ranks, shares = ops.route(logits, None, Routing(top_k=len(sums)))
        heads = torch.arange(len(logits), dtype=torch.int32, device=ops.device)[:, None]
        outputs = context.gather(attended).view(context.size * len(logits), -1)
        rows = (ranks * len(logits) + heads).where(ranks < context.size, -1)
        return ops.combine(outputs, rows, shares).view_as(attended)


class Attention(Heads):
    def __init__(self, config: AttentionConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        parts = ["query", "key", "key" if config.values_from_keys else "value"]
        if config.continues_earlier_layer:
            parts, self.cache_name, self.writes_cache = parts[:1], config.shared_cache, False
        self.qkv = weights.linear(*parts)
        ranks, self.config = mesh.tensor, config
        self.qk_norm, self.whole_norms = None, []
        if config.qk_norm_across_heads:
            # Each rank norms every head, and keeps its own.
            self.whole_norms = [weights.norm(*[f"{it}_norm"] * ranks.size) for it in _NORMED]
        elif config.qk_norm:
            self.qk_norm = self._norm_for_each_head(weights)
        if config.sinks:
            self.minus_sinks = weights.vector("sinks", change=lambda it: it.in_float32(torch.neg))
        if config.alibi_slopes:
            own = [config.alibi_slopes[head] for head in ranks.share(config.num_heads)]
            self.slopes = torch.tensor(own, dtype=torch.float32, device=weights.ops.device)
        self.gate = weights.linear("gate") if config.output_gate else None
        self.gate_bias = None
        if config.gate_bias:
            _, gates_per_head = config.projections()["gate"]
            rows = torch.arange(self.spec.num_heads).repeat_interleave(gates_per_head)
            self.gate_bias = weights.vector("gate_bias", change=lambda it: it.take_rows(rows))
        self.value_scale = multiplier(weights.ops, config.value_scale)
        self.value_norm = None
        if config.value_norm and self.writes_cache:
            self.value_norm = weights.weightless_norm(self.spec.num_kv_heads, config.head_size)
        self.indexer = config.indexer and Indexer(config.indexer, weights, config.rotary)
        self.head_norm = None
        if config.head_output_norm:
            self.head_norm = weights.weightless_norm(self.spec.num_heads, self.spec.value_size)
        self.output = weights.linear("output")
        self.output_norm = weights.norm("output_norm") if config.attention_output_norm else None

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, config = step.ops, self.config
        qkv, norm = step.linear(x, self.qkv), self.qk_norm
        key_columns = self.spec.num_kv_heads * config.head_size
        if not self.writes_cache:  # a row must have a key and a value, which nothing will read
            qkv = ops.join(qkv, qkv[:, :key_columns], qkv[:, :key_columns])
        if self.value_norm:
            values = ops.join(qkv[:, -key_columns:])
            ops.norm_heads(values, self.value_norm)
            qkv = ops.join(qkv[:, :-key_columns], values)
        if self.whole_norms:
            qkv = self._norm_across_heads(ops, qkv)
        if strength := config.query_scale_strength:
            if norm:
                ops.norm_heads(qkv, norm)
                norm = None
            period, offset = config.query_scale_period, config.query_scale_offset
            if config.query_scale_is_power:
                gains = ops.position_powers(step.positions, strength, period)
            else:
                gains = ops.position_gains(step.positions, strength, period, offset)
            ops.gate(qkv[:, : self.spec.num_heads * config.head_size], gains, Activation.NONE)
        if self.indexer:
            if norm:
                ops.norm_heads(qkv, norm)
            attended = self.attend_selected(qkv, step, self.indexer(x, x, step))
        else:
            attended = self.attend(qkv, step, norm)
        if self.head_norm:
            ops.norm_heads(attended, self.head_norm)
        if self.value_scale is not None:
            ops.scale(attended, self.value_scale)
        if self.gate:
            ops.gate(attended, step.linear(x, self.gate), Activation.SIGMOID, self.gate_bias)
        y = sum_over(ops, self.mesh.tensor, step.linear(attended, self.output))
        return ops.norm(y, self.output_norm) if self.output_norm else y

    def _norm_for_each_head(self, weights: Weights) -> Norm:
        heads, groups, size = self.spec.num_heads, self.spec.num_kv_heads, self.config.head_size
        if self.config.qk_norm_weightless:
            return weights.weightless_norm(heads + groups, size)
        key_norm = "key_norm" if self.writes_cache else "query_norm"
        return weights.norm_in_runs(size, *["query_norm"] * heads, *[key_norm] * groups)

    def _norm_across_heads(self, ops: Ops, qkv: Tensor) -> Tensor:
        """Ranks that share a key repeat each key equally often, which changes no mean."""
        ranks, start, parts = self.mesh.tensor, 0, []
        for norm in self.whole_norms:
            size = len(norm.weight) // ranks.size
            whole = ops.join(qkv[:, start : (start := start + size)])
            if ranks.size > 1:
                whole = ops.collective(partial(ranks.join_columns, total=len(norm.weight)), whole)
            parts.append(ops.norm(whole, norm)[:, ranks.index * size :][:, :size])
        return ops.join(*parts, qkv[:, start:])


def usual_alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """The paper's. Heads past a power of two take every other slope of the next power."""
    power = 1 << (num_heads.bit_length() - 1)
    exponents = [*range(2, 2 * power + 1, 2), *range(1, 2 * power, 2)][:num_heads]
    return tuple(2 ** (-4 * exponent / power) for exponent in exponents)


def _check_rotary(rotary: Rotary, head_size: int) -> None:
    require(rotary.base > 1, f"the rotary base is {rotary.base}")
    if isinstance(scaling := rotary.scaling, LongRopeScaling):
        require_positive(scaling, "original_length")
        for factors in scaling.short_factors, scaling.long_factors:
            require(
                2 * len(factors) == rotary.num_dims and all(factor > 0 for factor in factors),
                f"LongRoPE needs {rotary.num_dims // 2} positive factors of each kind",
            )
    elif scaling:
        require_positive(scaling, *(name for name in vars(scaling) if name != "whole_dims"))
    if isinstance(scaling, Llama3Scaling):
        require(
            scaling.low_frequency_factor <= scaling.high_frequency_factor,
            "the low frequency factor is above the high one",
        )
    require(
        rotary.num_dims % 2 == 0 and 0 <= rotary.num_dims <= head_size,
        f"{rotary.num_dims} dims of a {head_size}-dim head cannot rotate",
    )
