"""The indexer of sparse attention, which selects the keys that a token sees."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from megarun.model.layers.base import Step, require, require_positive
from megarun.model.layers.compressor import Compression, Compressor
from megarun.model.rope import Rotary
from megarun.model.weights import Weight, Weights
from megarun.ops.types import AttentionSpec, CacheSpec, Epilogue, Rotation, RowSpec

_KEY = "index_key"


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """Its heads rotate as attention's do. Every rank has all of them, and selects alike."""

    num_heads: int
    head_size: int
    top_k: int
    norm_epsilon: float | None = 1e-6  # of the LayerNorm of keys that are not pools
    is_shared: bool = False  # the layer has none of its own, and keeps the latest selection
    ratio: int = 0  # if set, a key is a pool of this many tokens
    is_unweighted: bool = False  # Qwen's: a pool is a mean, and heads are normed and count alike

    def __post_init__(self) -> None:
        require_positive(self, "num_heads", "head_size", "top_k")
        require_positive(self, "ratio", or_zero=True)
        require(bool(self.ratio) or not self.is_unweighted, "an indexer has no tokens to pool")

    @classmethod
    def of_blocks(cls, num_heads: int, head_size: int, num_tokens: int, ratio: int) -> Self:
        """Qwen's, which selects whole blocks of `ratio` tokens, `num_tokens` in all."""
        require(ratio > 0 and num_tokens % ratio == 0, f"{num_tokens} tokens are no whole blocks")
        return cls(
            num_heads=num_heads,
            head_size=head_size,
            top_k=num_tokens // ratio,
            norm_epsilon=None,
            ratio=ratio,
            is_unweighted=True,
        )

    @property
    def compression(self) -> Compression | None:
        if not self.ratio:
            return None
        num_gated_groups = 0 if self.is_unweighted else 2
        return Compression(_KEY, self.head_size, self.ratio, num_gated_groups)

    def weights(self, hidden_size: int, query_input_size: int) -> Iterator[Weight]:
        size = self.head_size
        shape = self.num_heads * size, query_input_size
        yield Weight("index_query.weight", shape, is_quantized=True)
        if self.compression:
            yield from self.compression.weights(hidden_size)
        else:
            yield Weight(f"{_KEY}.weight", (size, hidden_size), is_quantized=True)
            yield Weight(f"{_KEY}_norm.weight", (size,))
            yield Weight(f"{_KEY}_norm.bias", (size,))
        if self.is_unweighted:
            yield Weight("index_query_norm.weight", (size,))
        else:
            yield Weight("index_weights.weight", (self.num_heads, hidden_size))

    def caches(self) -> dict[str, CacheSpec]:
        return self.compression.caches() if self.compression else {_KEY: RowSpec(self.head_size)}


class Indexer:
    def __init__(
        self,
        config: IndexerConfig,
        weights: Weights,
        rotary: Rotary | None,
        rotates_end: bool = False,
    ) -> None:
        self.cache_name, self.rotary = weights.prefix + _KEY, rotary
        heads, size = config.num_heads, config.head_size
        # A positive scale changes no selection, so the writers' are left out.
        self.spec = AttentionSpec(heads, 1, size, 0, 1, top_k=config.top_k, ratio=config.ratio or 1)
        self.query = weights.linear("index_query")
        self.rotation, self.compressor = Rotation(heads, size, rotates_end), None
        if config.compression:
            self.compressor = Compressor(config.compression, weights, rotary, rotates_end)
        else:
            self.key = weights.linear(_KEY)
            norm = weights.norm(f"{_KEY}_norm", epsilon=config.norm_epsilon)
            self.key_norm = replace(norm, centered=True)
            self.rotation = Rotation(heads + 1, size, rotates_end)
        self.query_norm = self.weights = None
        if config.is_unweighted:
            self.query_norm = weights.norm("index_query_norm")
        else:
            self.weights = weights.linear("index_weights", epilogue=Epilogue(in_float32=True))

    def __call__(self, x: Tensor, query_input: Tensor, step: Step) -> Tensor:
        ops, (rows, places) = step.ops, step.rows(self.cache_name)
        heads = step.linear(query_input, self.query)
        if self.query_norm:
            ops.norm_heads(heads.view(-1, self.spec.key_size), self.query_norm)
        if not self.compressor:
            heads = ops.join(heads, ops.norm(step.linear(x, self.key), self.key_norm))
        if self.rotary:
            ops.rotate(heads, step.rotations[self.rotary], self.rotation)
        if self.compressor:
            self.compressor(x, step)
        else:
            ops.store_rows(heads, rows, places.slots)
        weights = step.linear(x, self.weights) if self.weights else None
        return ops.select_keys(heads, weights, rows, places, self.spec)
