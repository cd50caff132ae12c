"""DeepSeek V4's attention: one softmax over a window of tokens and pools of all earlier ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.distributed.layout import Layout
from megarun.model.layers.attention import HeadsConfig
from megarun.model.layers.base import Step, prefixed, require, require_positive, sum_over
from megarun.model.layers.compressor import Compression, Compressor
from megarun.model.layers.indexer import Indexer
from megarun.model.rope import Rotary
from megarun.model.weights import BY_INPUTS, BY_OUTPUTS, ModelWide, Weight, Weights
from megarun.ops.types import Activation, AttentionSpec, CacheSpec, Rotation, RowSpec


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig(HeadsConfig):
    """One latent is every head's key and value. A head's last dims rotate, in adjacent pairs."""

    q_lora_rank: int
    num_output_groups: int  # of heads, each with its own projection
    output_rank: int
    ratio: int = 0  # tokens a pool; 0 has only the window
    norm_epsilon: float | None = None  # of the query's latent and a token's; None is the model's

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "q_lora_rank", "num_output_groups", "output_rank")
        require_positive(self, "ratio", or_zero=True)
        require(
            self.num_heads % self.num_output_groups == 0,
            f"{self.num_heads} heads do not divide into {self.num_output_groups} output groups",
        )
        require(
            bool(self.window and self.rotary and self.rotary.num_dims) and not self.chunked_window,
            "compressed attention needs a sliding window and rotary positions",
        )
        require(
            not (self.attention_softcap or self.attention_output_bias),
            "compressed attention has no cap and no bias",
        )

    @property
    def compression(self) -> Compression | None:
        """Pools that an indexer selects from also cover the group before."""
        num_groups = 2 if self.indexer else 1
        return Compression("pool", self.head_size, self.ratio, num_groups) if self.ratio else None

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        hidden, size, rank = model.hidden_size, self.head_size, self.q_lora_rank
        yield Weight("query_down.weight", (rank, hidden), is_quantized=True)
        yield Weight("query_norm.weight", (rank,))
        yield Weight("query.weight", (self.num_heads * size, rank), BY_OUTPUTS, is_quantized=True)
        yield Weight("latent_down.weight", (size, hidden), is_quantized=True)
        yield Weight("latent_norm.weight", (size,))
        if self.compression:
            yield from self.compression.weights(hidden)
        if self.indexer:
            yield from self.indexer.weights(hidden, rank)
        yield Weight("sinks", (self.num_heads,), BY_OUTPUTS)
        narrow = self.num_output_groups * self.output_rank
        shape = narrow, self.num_heads // self.num_output_groups * size
        yield Weight("output_down.weight", shape, BY_OUTPUTS)
        yield Weight("output.weight", (hidden, narrow), BY_INPUTS, is_quantized=True)

    def spec(self, tp: int = 1) -> AttentionSpec:
        return replace(super().spec(tp), num_kv_heads=1, latent=True)

    def cache(self, tp: int = 1) -> RowSpec:
        return RowSpec(self.head_size, window=self.window or 0)

    def caches(self, tp: int = 1) -> dict[str, CacheSpec]:
        return super().caches(tp) | (self.compression.caches() if self.compression else {})

    def rotaries(self) -> Iterable[Rotary]:
        assert self.rotary
        of_pools = [self.compression.rotary(self.rotary)] if self.compression else []
        return [*super().rotaries(), *of_pools]

    def layout_problem(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.num_output_groups % layout.tp:
            return f"it does not divide attention's {self.num_output_groups} output groups"
        return super().layout_problem(axis, layout)

    def describe(self, model: ModelWide) -> dict[str, Any]:
        values = super().describe(model)
        values["norm_epsilon"] = self.norm_epsilon or model.norm_epsilon
        own = {name: values.pop(name) for name in CompressedAttentionConfig.__annotations__}
        return values | prefixed("compressed", own)

    def build(self, weights: Weights, mesh: Mesh) -> "CompressedAttention":
        return CompressedAttention(self, weights, mesh)


class CompressedAttention:
    def __init__(self, config: CompressedAttentionConfig, weights: Weights, mesh: Mesh) -> None:
        assert config.rotary
        self.ranks, self.rotary = mesh.tensor, config.rotary
        self.cache_name, self.spec = weights.prefix, config.spec(mesh.tensor.size)
        self.pool_spec = replace(self.spec, window=0, ratio=config.ratio)
        self.num_groups = config.num_output_groups // mesh.tensor.size

        self.query_down = weights.linear("query_down")
        self.query_norm = weights.norm("query_norm", epsilon=config.norm_epsilon)
        self.query = weights.linear("query")
        self.head_norm = weights.weightless_norm(self.spec.num_heads, config.head_size)
        self.latent_down = weights.linear("latent_down")
        self.latent_norm = weights.norm("latent_norm", epsilon=config.norm_epsilon)
        self.compressor = self.indexer = None
        if config.compression:
            self.compressor = Compressor(config.compression, weights, self.rotary, rotates_end=True)
        if config.indexer:
            self.indexer = Indexer(config.indexer, weights, self.rotary, rotates_end=True)
        self.minus_sinks = weights.vector("sinks", change=lambda it: it.in_float32(torch.neg))
        self.output_down = weights.linear_of_heads("output_down", self.num_groups)
        self.output = weights.linear("output")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, rotations = step.ops, step.rotations[self.rotary]
        heads = Rotation(self.spec.num_heads, self.spec.key_size, at_end=True)
        narrow = ops.norm(step.linear(x, self.query_down), self.query_norm)
        queries = step.linear(narrow, self.query)
        ops.norm_heads(queries, self.head_norm)
        ops.rotate(queries, rotations, heads)
        latent = ops.norm(step.linear(x, self.latent_down), self.latent_norm)
        ops.rotate(latent, rotations, heads._replace(num_heads=1))

        window, places = step.rows(self.cache_name)
        ops.store_rows(latent, window, places.slots)
        seen = ops.attend_selected(queries, window, places, self.spec)
        if self.compressor:
            self.compressor(x, step)
            selected = self.indexer(x, narrow, step) if self.indexer else None
            pools = step.rows(self.compressor.cache_name)
            seen = ops.attend_selected(queries, *pools, self.pool_spec, selected, seen)
        attended, log_sum_exp = seen
        ops.gate(attended, log_sum_exp, Activation.SIGMOID, self.minus_sinks)

        # The values were rotated with their keys, so this leaves only their distances.
        ops.rotate(attended, rotations, heads._replace(is_inverse=True))
        groups = step.linear_of_heads(attended.view(len(x), self.num_groups, -1), self.output_down)
        return sum_over(ops, self.ranks, step.linear(ops.join(groups).flatten(1), self.output))
