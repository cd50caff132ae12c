"""The indexer of DeepSeek's sparse attention (DSA), which selects the keys that a token sees."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from megarun.model.layers.base import Step, require_positive
from megarun.model.weights import Weight, Weights
from megarun.ops.types import AttentionMetadata, AttentionSpec, Epilogue

INDEX_CACHE = "index"


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """Its heads rotate as attention's do. Every rank has all of them, and selects alike."""

    num_heads: int
    head_size: int
    top_k: int
    norm_epsilon: float = 1e-6  # of the key's LayerNorm
    is_shared: bool = False  # the layer has none of its own, and keeps the latest selection

    def __post_init__(self) -> None:
        require_positive(self, "num_heads", "head_size", "top_k")

    def weights(self, hidden_size: int, q_lora_rank: int) -> Iterator[Weight]:
        size = self.head_size
        yield Weight("index_query.weight", (self.num_heads * size, q_lora_rank), is_quantized=True)
        yield Weight("index_key.weight", (size, hidden_size), is_quantized=True)
        yield Weight("index_key_norm.weight", (size,))
        yield Weight("index_key_norm.bias", (size,))
        yield Weight("index_weights.weight", (self.num_heads, hidden_size))

    def cache(self) -> AttentionSpec:
        # A positive scale changes no selection, so the writers' two are left out.
        return AttentionSpec(
            self.num_heads, 1, self.head_size, 0, 1.0, latent=True, top_k=self.top_k
        )


class Indexer:
    def __init__(self, config: IndexerConfig, weights: Weights) -> None:
        self.cache_name, self.spec = weights.prefix + INDEX_CACHE, config.cache()
        self.query = weights.linear("index_query")
        self.key = weights.linear("index_key")
        norm = weights.norm("index_key_norm", epsilon=config.norm_epsilon)
        self.key_norm = replace(norm, centered=True)
        self.weights = weights.linear("index_weights", epilogue=Epilogue(in_float32=True))

    def __call__(
        self, x: Tensor, query_latent: Tensor, rotations: Tensor | None, step: Step
    ) -> Tensor:
        ops, (blocks, places) = step.ops, step.caches[self.cache_name]
        assert isinstance(places, AttentionMetadata)
        key = ops.norm(step.linear(x, self.key), self.key_norm)
        qk = ops.join(step.linear(query_latent, self.query), key)
        weights = step.linear(x, self.weights)
        return ops.select_keys(qk, weights, rotations, blocks, places, self.spec)
