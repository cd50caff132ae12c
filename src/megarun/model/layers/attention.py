"""Grouped-query attention, and what every kind of attention shares."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megarun.model.config import ModelConfig
from megarun.model.rotary import Llama3Scaling, Rotary
from megarun.model.sublayer import (
    BY_INPUTS,
    Split,
    Step,
    SublayerConfig,
    Weight,
    either_divides,
    linear_weights,
    norm_weights,
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import Weights, stack_outputs
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, Norm, Paging, Routing, StepCache
from megarun.parallel.layout import Layout
from megarun.parallel.mesh import Mesh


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

    def __post_init__(self) -> None:
        require_positive(self, "num_heads", "head_size")
        require_positive(self, "attention_softcap", or_zero=True)
        require(self.window is None or self.window > 0, f"the window is {self.window}")
        if self.rotary:
            _check_rotary(self.rotary, self.head_size)

    @property
    def softmax_scale(self) -> float:
        return self.head_size**-0.5 if self.attention_scale is None else self.attention_scale

    def cache(self, tp: int = 1) -> AttentionSpec:
        heads, size = self.num_heads // tp, self.head_size
        scoring = self.softmax_scale, self.attention_softcap or 0.0, self.window or 0
        return AttentionSpec(heads, heads, size, size, *scoring)

    def rotaries(self) -> Iterable[Rotary]:
        return [self.rotary] if self.rotary else []

    def working_floats(self, model: ModelConfig) -> int:
        spec = self.cache()
        return spec.num_heads * (spec.key_size + spec.value_size) + spec.values_per_token

    def obstacle(self, axis: str, layout: Layout) -> str | None:
        if axis == "tp" and self.num_heads % layout.tp:
            return f"it does not divide the model's {self.num_heads} attention heads"
        return None

    def describe(self, model: ModelConfig) -> dict[str, Any]:
        rotary = prefixed("rotary", self.rotary.describe()) if self.rotary else {}
        return vars(self) | {"attention_scale": self.softmax_scale, "rotary": None} | rotary

    def output_weights(self, model: ModelConfig, value_size: int) -> Iterator[Weight]:
        shape, has_bias = (
            (model.hidden_size, self.num_heads * value_size),
            self.attention_output_bias,
        )
        return linear_weights("output", shape, BY_INPUTS, is_quantized=True, has_bias=has_bias)


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(HeadsConfig):
    num_groups: int  # key and value heads
    qk_norm: bool = False  # norm each query and key head before it rotates
    qkv_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "num_groups")
        require(
            self.num_heads % self.num_groups == 0,
            f"{self.num_heads} heads do not divide into {self.num_groups} key/value groups",
        )

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        for name in ("query", "key", "value"):
            count = self.num_heads if name == "query" else self.num_groups
            shape, split = (count * self.head_size, model.hidden_size), Split(0, max_parts=count)
            yield from linear_weights(name, shape, split, is_quantized=True, has_bias=self.qkv_bias)
        if self.qk_norm:
            yield from norm_weights(model, "query_norm", self.head_size)
            yield from norm_weights(model, "key_norm", self.head_size)
        yield from self.output_weights(model, self.head_size)

    def cache(self, tp: int = 1) -> AttentionSpec:
        return replace(super().cache(tp), num_groups=max(1, self.num_groups // tp))

    def obstacle(self, axis: str, layout: Layout) -> str | None:
        if axis != "tp" or either_divides(layout.tp, self.num_groups):
            return super().obstacle(axis, layout)
        return super().obstacle(axis, layout) or (
            f"it neither divides nor is a multiple of the {self.num_groups} key/value heads"
        )

    def build(self, weights: Weights, mesh: Mesh) -> "Attention":
        return Attention(self, weights, mesh)


class Heads:
    """Attends over the cache, which the ranks of `mesh.context` hold between them."""

    def __init__(self, config: HeadsConfig, ops: Ops, mesh: Mesh) -> None:
        self.ops, self.mesh, self.rotary = ops, mesh, config.rotary
        self.spec = config.cache(mesh.tensor.size)

    def attend(self, qkv: Tensor, step: Step, cache: StepCache | None) -> Tensor:
        assert cache and isinstance(cache.places, Paging)
        rotations = step.rotations[self.rotary] if self.rotary else None
        own = self.ops.attend(qkv, rotations, cache.blocks, cache.places, self.spec)
        return own[0] if self.mesh.context.size == 1 else self.ops.exchange(self._merge, *own)

    def _merge(self, attended: Tensor, log_sum_exp: Tensor) -> Tensor:
        # This is a mixture in which each head chooses every rank, with the log-sum-exps as its
        # logits. The experts' kernels do that with bits that do not depend on the batch.
        ops, context = self.ops, self.mesh.context
        logits = context.gather(log_sum_exp).flatten(1).T.contiguous()
        ranks, shares = ops.route(logits, None, Routing(top_k=context.size))
        heads = torch.arange(len(logits), dtype=torch.int32, device=ops.device)[:, None]
        outputs = context.gather(attended).view(logits.numel(), -1)
        return ops.combine(outputs, ranks * len(logits) + heads, shares).view_as(attended)


class Attention(Heads):
    def __init__(self, config: AttentionConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights.ops, mesh)
        self.qkv = weights.pack([stack_outputs(*map(weights.affine, ("query", "key", "value")))])
        self.qk_norm = self._norm_for_each_head(weights) if config.qk_norm else None
        self.output = weights.matrix("output")

    def __call__(self, x: Tensor, step: Step, cache: StepCache | None) -> Tensor:
        ops = self.ops
        qkv = ops.linear(x, self.qkv)
        if self.qk_norm:
            ops.norm_heads(qkv, self.qk_norm)
        return sum_over(
            ops, self.mesh.tensor, ops.linear(self.attend(qkv, step, cache), self.output)
        )

    def _norm_for_each_head(self, weights: Weights) -> Norm:
        query, key = weights.norm("query_norm"), weights.norm("key_norm")
        norms = [query] * self.spec.num_heads + [key] * self.spec.num_groups
        biases = [norm.bias for norm in norms if norm.bias is not None]
        weight = torch.stack([norm.weight for norm in norms])
        return replace(query, weight=weight, bias=torch.stack(biases) if biases else None)


def _check_rotary(rotary: Rotary, head_size: int) -> None:
    require(rotary.base > 1, f"the rotary base is {rotary.base}")
    if scaling := rotary.scaling:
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
