"""Multi-head latent attention (MLA), over all keys or those that an indexer selects."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.model.layers.attention import Heads, HeadsConfig
from megarun.model.layers.base import (
    Step,
    linear_weights,
    norm_weights,
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.layers.indexer import Indexer
from megarun.model.weights import BY_OUTPUTS, ModelWide, Weight, Weights
from megarun.ops.interface import Ops
from megarun.ops.types import AttentionSpec, Norm


@dataclass(frozen=True, kw_only=True)
class MlaConfig(HeadsConfig):
    """A head's first dims rotate; the rest come from the latent."""

    q_lora_rank: int | None  # None projects queries in one step
    kv_lora_rank: int
    rotary_size: int
    value_size: int
    has_norms: bool = True
    norm_epsilon: float | None = None  # None is the model's
    norms_query_input: bool = False  # with no `q_lora_rank`: queries get a second norm of the input

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "q_lora_rank", "kv_lora_rank", "rotary_size", "value_size")
        require(self.rotary_size < self.head_size, "a latent head has no plain dims")
        if self.indexer:
            require(bool(self.q_lora_rank), "an indexer needs a q_lora_rank")
            require(not self.window, "attention with an indexer has no window")

    @property
    def continues_earlier_layer(self) -> bool:
        return bool(self.indexer and self.indexer.is_shared)

    def sharing_indexer(self, is_shared: bool) -> "MlaConfig":
        return replace(self, indexer=self.indexer and replace(self.indexer, is_shared=is_shared))

    def weights(self, model: ModelWide) -> Iterator[Weight]:
        """Each head of `query` is [rotating, plain], and `latent_down` [rotating key, latent]."""
        hidden, heads, rank = model.hidden_size, self.num_heads, self.kv_lora_rank
        projection = partial(linear_weights, is_quantized=True)
        if self.q_lora_rank:
            yield from projection("query_down", (self.q_lora_rank, hidden), None)
        if self.has_norms if self.q_lora_rank else self.norms_query_input:
            yield from norm_weights(model, "query_norm", self.q_lora_rank or hidden)
        yield from projection(
            "query", (heads * self.head_size, self.q_lora_rank or hidden), BY_OUTPUTS
        )
        yield from projection("latent_down", (self.rotary_size + rank, hidden), None)
        if self.has_norms:
            yield from norm_weights(model, "latent_norm", rank)
        if self.own_indexer:
            yield from self.own_indexer.weights(hidden, self.q_lora_rank or hidden)
        # These are folded into attention's own matmuls, which no recipe quantises.
        yield Weight("key.weight", (heads * (self.head_size - self.rotary_size), rank), BY_OUTPUTS)
        yield Weight("value.weight", (heads * self.value_size, rank), BY_OUTPUTS)
        yield from self.output_weights(model, self.value_size)

    def spec(self, tp: int = 1) -> AttentionSpec:
        spec = replace(super().spec(tp), num_kv_heads=1, latent=True)
        key_size = self.rotary_size + self.kv_lora_rank
        return replace(spec, key_size=key_size, value_size=self.kv_lora_rank)

    def describe(self, model: ModelWide) -> dict[str, Any]:
        values = super().describe(model)
        epsilon = model.norm_epsilon if self.norm_epsilon is None else self.norm_epsilon
        values["norm_epsilon"] = self.has_norms and epsilon
        own = {name: values.pop(name) for name in MlaConfig.__annotations__}
        return values | prefixed("latent", own)

    def build(self, weights: Weights, mesh: Mesh) -> "MlaAttention":
        return MlaAttention(self, weights, mesh)


class MlaAttention(Heads):
    """Only the latent and the shared rotary key are cached.

    Each head's key projection is applied to its query, and its value projection to its output.
    Prompts take the same path as decoding, so that they give the same bits.
    """

    def __init__(self, config: MlaConfig, weights: Weights, mesh: Mesh) -> None:
        super().__init__(config, weights, mesh)
        self.rotary_size = config.rotary_size

        def norm_if_any(name: str) -> Norm | None:
            is_saved = f"{name}.weight" in weights
            return weights.norm(name, epsilon=config.norm_epsilon) if is_saved else None

        self.query_down = weights.linear("query_down") if config.q_lora_rank else None
        self.query_norm = norm_if_any("query_norm")
        self.query = weights.linear("query")
        self.latent_down = weights.linear("latent_down")
        self.latent_norm = norm_if_any("latent_norm")
        self.is_sparse = config.indexer is not None
        self.indexer = config.own_indexer and Indexer(config.own_indexer, weights, config.rotary)
        self.into_latent = weights.linear_of_heads("key", self.spec.num_heads, is_transposed=True)
        self.out_of_latent = weights.linear_of_heads("value", self.spec.num_heads)
        self.output = weights.linear("output")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, split, by_head = step.ops, self.rotary_size, (len(x), self.spec.num_heads, -1)
        narrow = step.linear(x, self.query_down) if self.query_down else x
        narrow = _norm(ops, narrow, self.query_norm)
        queries = step.linear(narrow, self.query).view(by_head)
        absorbed = step.linear_of_heads(queries[..., split:], self.into_latent)
        queries = ops.join(queries[..., :split], absorbed).flatten(1)
        key = step.linear(x, self.latent_down)
        latent = _norm(ops, ops.join(key[:, split:]), self.latent_norm)
        qkv = ops.join(queries, key[:, :split], latent)
        if self.indexer:
            step.selection[:] = [self.indexer(x, narrow, step)]
        if self.is_sparse:
            # No stage starts without a selection, but `verify` runs each layer alone.
            attended = self.attend_selected(qkv, step, next(iter(step.selection), None))
        else:
            attended = self.attend(qkv, step)
        values = ops.join(step.linear_of_heads(attended.view(by_head), self.out_of_latent))
        return sum_over(ops, self.mesh.tensor, step.linear(values.flatten(1), self.output))


def _norm(ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
    return ops.norm(x, norm) if norm else x
