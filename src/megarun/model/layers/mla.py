"""Multi-head latent attention (MLA)."""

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
from megarun.model.weights import BY_OUTPUTS, Linear, Matrix, ModelWide, Part, Weight, Weights
from megarun.ops.interface import Ops
from megarun.ops.types import (
    AttentionSpec,
    Norm,
)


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
        # These are folded into attention's own matmuls, which no recipe quantises.
        yield Weight("key.weight", (heads * (self.head_size - self.rotary_size), rank), BY_OUTPUTS)
        yield Weight("value.weight", (heads * self.value_size, rank), BY_OUTPUTS)
        yield from self.output_weights(model, self.value_size)

    def cache(self, tp: int = 1) -> AttentionSpec:
        key_size = self.rotary_size + self.kv_lora_rank
        spec = replace(super().cache(tp), num_kv_heads=1, latent=True)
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

        def for_each_head(name: str, size: int, is_transposed: bool) -> Linear:
            runs = (range(head * size, (head + 1) * size) for head in range(self.spec.num_heads))
            parts = (Part(weights.prefix + name, rows, is_transposed) for rows in runs)
            return weights.grouped_linear([Matrix((part,)) for part in parts])

        self.query_down = weights.linear("query_down") if config.q_lora_rank else None
        self.query_norm = norm_if_any("query_norm")
        self.query = weights.linear("query")
        self.latent_down = weights.linear("latent_down")
        self.latent_norm = norm_if_any("latent_norm")
        self.into_latent = for_each_head("key", config.head_size - config.rotary_size, True)
        self.out_of_latent = for_each_head("value", config.value_size, False)
        self.output = weights.linear("output")

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        ops, split, by_head = step.ops, self.rotary_size, (len(x), self.spec.num_heads, -1)
        narrow = step.linear(x, self.query_down) if self.query_down else x
        queries = step.linear(_norm(ops, narrow, self.query_norm), self.query).view(by_head)
        absorbed = _for_each_head(step, queries[..., split:], self.into_latent)
        queries = ops.join(queries[..., :split], absorbed).flatten(1)
        key = step.linear(x, self.latent_down)
        latent = _norm(ops, ops.join(key[:, split:]), self.latent_norm)
        attended = self.attend(ops.join(queries, key[:, :split], latent), step)
        values = ops.join(_for_each_head(step, attended.view(by_head), self.out_of_latent))
        return sum_over(ops, self.mesh.tensor, step.linear(values.flatten(1), self.output))


def _norm(ops: Ops, x: Tensor, norm: Norm | None) -> Tensor:
    return ops.norm(x, norm) if norm else x


def _for_each_head(step: Step, x: Tensor, linear: Linear) -> Tensor:
    """Multiply each head of `x`, [tokens, heads, size], by its own matrix."""
    num_tokens, num_heads, _ = x.shape
    rows = step.ops.join(x.transpose(0, 1)).flatten(0, 1)
    y = step.linear(rows, linear, step.ops.even_bounds(num_heads, num_tokens))
    return y.view(num_heads, num_tokens, -1).transpose(0, 1)
