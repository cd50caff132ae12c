"""Multi-head latent attention (MLA)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from megarun.distributed.collectives import Mesh
from megarun.model.config import ModelConfig
from megarun.model.layers.attention import Heads, HeadsConfig
from megarun.model.layers.base import (
    BY_OUTPUTS,
    Step,
    Weight,
    linear_weights,
    norm_weights,
    prefixed,
    require,
    require_positive,
    sum_over,
)
from megarun.model.weights import Affine, Weights
from megarun.ops.types import (
    AttentionSpec,
    Norm,
    PackedLinear,
    StepCache,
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

    def weights(self, model: ModelConfig) -> Iterator[Weight]:
        """Each head of `query` is [rotating, plain], and `latent_down` [rotating key, latent]."""
        hidden, heads, rank = model.hidden_size, self.num_heads, self.kv_lora_rank
        product = partial(linear_weights, is_quantized=True)
        if self.q_lora_rank:
            yield from product("query_down", (self.q_lora_rank, hidden), None)
        if self.has_norms if self.q_lora_rank else self.norms_query_input:
            yield from norm_weights(model, "query_norm", self.q_lora_rank or hidden)
        yield from product(
            "query", (heads * self.head_size, self.q_lora_rank or hidden), BY_OUTPUTS
        )
        yield from product("latent_down", (self.rotary_size + rank, hidden), None)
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

    def describe(self, model: ModelConfig) -> dict[str, Any]:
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
        super().__init__(config, weights.ops, mesh)
        self.rotary_size = config.rotary_size

        def norm_if_any(name: str) -> Norm | None:
            is_saved = weights.get(f"{name}.weight")
            return weights.norm(name, config.norm_epsilon) if is_saved else None

        self.query_down = weights.matrix("query_down") if config.q_lora_rank else None
        self.query_norm = norm_if_any("query_norm")
        self.query = weights.matrix("query")
        self.latent_down = weights.matrix("latent_down")
        self.latent_norm = norm_if_any("latent_norm")
        keys, values = (
            weights.affine(name).weight.chunks(self.spec.num_heads) for name in ("key", "value")
        )
        self.into_latent = weights.pack([Affine(key.transposed()) for key in keys])
        self.out_of_latent = weights.pack([Affine(value) for value in values])
        self.output = weights.matrix("output")

    def __call__(self, x: Tensor, step: Step, cache: StepCache | None) -> Tensor:
        ops, split, by_head = self.ops, self.rotary_size, (len(x), self.spec.num_heads, -1)
        narrow = ops.linear(x, self.query_down) if self.query_down else x
        queries = ops.linear(self._norm(narrow, self.query_norm), self.query).view(by_head)
        absorbed = self._for_each_head(queries[..., split:], self.into_latent)
        queries = ops.join(queries[..., :split], absorbed).flatten(1)
        key = ops.linear(x, self.latent_down)
        latent = self._norm(ops.join(key[:, split:]), self.latent_norm)
        attended = self.attend(ops.join(queries, key[:, :split], latent), step, cache)
        values = ops.join(self._for_each_head(attended.view(by_head), self.out_of_latent))
        return sum_over(ops, self.mesh.tensor, ops.linear(values.flatten(1), self.output))

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.ops.norm(x, norm) if norm else x

    def _for_each_head(self, x: Tensor, matrices: PackedLinear) -> Tensor:
        """Multiply each head of `x`, [tokens, heads, size], by its own matrix."""
        ops, (num_tokens, num_heads, _) = self.ops, x.shape
        rows = ops.join(x.transpose(0, 1)).flatten(0, 1)
        y = ops.linear(rows, matrices, ops.even_bounds(num_heads, num_tokens))
        return y.view(num_heads, num_tokens, -1).transpose(0, 1)
