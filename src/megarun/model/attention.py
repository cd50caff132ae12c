"""Attention layers: grouped-query, and multi-head latent."""

from dataclasses import replace

import torch
from torch import Tensor

from megarun.model.config import LayerConfig, ModelConfig
from megarun.model.weights import Affine, Weights, stack_outputs
from megarun.ops.types import AttentionSpec, LayerCache, Matrices, Norm, Paging


def attention_spec(config: ModelConfig, layer: LayerConfig) -> AttentionSpec:
    spec = AttentionSpec(
        num_heads=config.num_heads,
        num_groups=config.num_groups,
        key_size=config.head_size,
        value_size=config.head_size,
        scale=config.softmax_scale,
        softcap=config.attention_softcap or 0.0,
        window=layer.window or 0,
    )
    if not (latent := config.latent):
        return spec
    key_size = latent.rotary_size + latent.latent_rank
    return replace(
        spec, num_groups=1, key_size=key_size, value_size=latent.latent_rank, latent=True
    )


class Attention:
    def __init__(self, weights: Weights, layer: LayerConfig) -> None:
        self.ops = weights.ops
        self.spec = attention_spec(weights.config, layer)
        self.qkv = weights.pack([stack_outputs(*map(weights.affine, ("query", "key", "value")))])
        self.qk_norm = self._norm_for_each_head(weights) if weights.config.qk_norm else None
        self.output = weights.matrix("output")

    def __call__(
        self, x: Tensor, rotations: Tensor | None, cache: LayerCache, paging: Paging
    ) -> Tensor:
        qkv = self.ops.linear(x, self.qkv)
        if self.qk_norm:
            self.ops.norm_heads(qkv, self.qk_norm)
        attended, _ = self.ops.attend(qkv, rotations, cache, paging, self.spec)
        return self.ops.linear(attended, self.output)

    def _norm_for_each_head(self, weights: Weights) -> Norm:
        query, key = weights.norm("query_norm"), weights.norm("key_norm")
        norms = [query] * self.spec.num_heads + [key] * self.spec.num_groups
        biases = [norm.bias for norm in norms if norm.bias is not None]
        weight = torch.stack([norm.weight for norm in norms])
        return replace(query, weight=weight, bias=torch.stack(biases) if biases else None)


class LatentAttention:
    """Only the latent and the shared rotary key are cached.

    Each head's key projection is applied to its query, and its value projection to its output.
    Prompts take the same path as decoding, so that they give the same bits.
    """

    def __init__(self, weights: Weights, layer: LayerConfig) -> None:
        latent = weights.config.latent
        assert latent
        self.ops = weights.ops
        self.spec = attention_spec(weights.config, layer)
        self.rotary_size = latent.rotary_size

        def norm_if_any(name: str) -> Norm | None:
            is_saved = weights.get(f"{name}.weight")
            return weights.norm(name, latent.norm_epsilon) if is_saved else None

        self.query_down = weights.matrix("query_down") if latent.query_rank else None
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

    def __call__(
        self, x: Tensor, rotations: Tensor | None, cache: LayerCache, paging: Paging
    ) -> Tensor:
        ops, split, by_head = self.ops, self.rotary_size, (len(x), self.spec.num_heads, -1)
        narrow = ops.linear(x, self.query_down) if self.query_down else x
        queries = ops.linear(self._norm(narrow, self.query_norm), self.query).view(by_head)
        absorbed = self._for_each_head(queries[..., split:], self.into_latent)
        queries = torch.cat([queries[..., :split], absorbed], dim=2).flatten(1)
        key = ops.linear(x, self.latent_down)
        latent = self._norm(key[:, split:].contiguous(), self.latent_norm)
        row = torch.cat([queries, key[:, :split], latent], dim=1)
        attended, _ = ops.attend(row, rotations, cache, paging, self.spec)
        values = self._for_each_head(attended.view(by_head), self.out_of_latent)
        return ops.linear(values.flatten(1).contiguous(), self.output)

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.ops.norm(x, norm) if norm else x

    def _for_each_head(self, x: Tensor, matrices: Matrices) -> Tensor:
        """Multiply each head of `x`, [tokens, heads, size], by its own matrix."""
        num_tokens, num_heads, _ = x.shape
        bounds = torch.arange(num_heads + 1, dtype=torch.int32, device=x.device) * num_tokens
        y = self.ops.linear(x.transpose(0, 1).flatten(0, 1).contiguous(), matrices, bounds)
        return y.view(num_heads, num_tokens, -1).transpose(0, 1)
