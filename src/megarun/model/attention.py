"""Attention layers: grouped-query, and multi-head latent."""

from dataclasses import replace

import torch
from torch import Tensor

from megarun.model.config import LayerConfig, ModelConfig
from megarun.model.weights import Affine, Weights, stack_outputs
from megarun.ops.reference import Ops
from megarun.ops.types import AttentionSpec, LayerCache, Matrices, Norm, Paging, Routing
from megarun.parallel.group import Group
from megarun.parallel.mesh import Mesh


def attention_spec(config: ModelConfig, layer: LayerConfig, tp: int = 1) -> AttentionSpec:
    spec = AttentionSpec(
        num_heads=config.num_heads // tp,
        num_groups=max(1, config.num_groups // tp),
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


def merge_context(ops: Ops, context: Group, attended: Tensor, log_sum_exp: Tensor) -> Tensor:
    """Attention over all the keys, from each rank's over its own."""
    if context.size == 1:
        return attended
    # This is a mixture in which each head chooses every rank, with the log-sum-exps as its logits.
    # The experts' kernels do that with bits that do not depend on the batch.
    logits = context.gather(log_sum_exp).flatten(1).T.contiguous()
    ranks, shares = ops.route(logits, None, Routing(top_k=context.size))
    heads = torch.arange(len(logits), dtype=torch.int32, device=ops.device)[:, None]
    outputs = context.gather(attended).view(logits.numel(), -1)
    return ops.combine(outputs, ranks * len(logits) + heads, shares).view_as(attended)


class Attention:
    def __init__(self, weights: Weights, layer: LayerConfig, mesh: Mesh) -> None:
        self.ops = weights.ops
        self.mesh = mesh
        self.spec = attention_spec(weights.config, layer, mesh.tensor.size)
        self.qkv = weights.pack([stack_outputs(*map(weights.affine, ("query", "key", "value")))])
        self.qk_norm = self._norm_for_each_head(weights) if weights.config.qk_norm else None
        self.output = weights.matrix("output")

    def __call__(
        self, x: Tensor, rotations: Tensor | None, cache: LayerCache, paging: Paging
    ) -> Tensor:
        qkv = self.ops.linear(x, self.qkv)
        if self.qk_norm:
            self.ops.norm_heads(qkv, self.qk_norm)
        own = self.ops.attend(qkv, rotations, cache, paging, self.spec)
        attended = merge_context(self.ops, self.mesh.context, *own)
        return self.mesh.tensor.sum(self.ops.linear(attended, self.output))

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

    def __init__(self, weights: Weights, layer: LayerConfig, mesh: Mesh) -> None:
        latent = weights.config.latent
        assert latent
        self.ops = weights.ops
        self.mesh = mesh
        self.spec = attention_spec(weights.config, layer, mesh.tensor.size)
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
        latent = key[:, split:].clone(memory_format=torch.contiguous_format)  # aligned for Triton
        latent = self._norm(latent, self.latent_norm)
        row = torch.cat([queries, key[:, :split], latent], dim=1)
        own = ops.attend(row, rotations, cache, paging, self.spec)
        attended = merge_context(ops, self.mesh.context, *own)
        values = self._for_each_head(attended.view(by_head), self.out_of_latent)
        return self.mesh.tensor.sum(ops.linear(values.flatten(1).contiguous(), self.output))

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.ops.norm(x, norm) if norm else x

    def _for_each_head(self, x: Tensor, matrices: Matrices) -> Tensor:
        """Multiply each head of `x`, [tokens, heads, size], by its own matrix."""
        num_tokens, num_heads, _ = x.shape
        bounds = torch.arange(num_heads + 1, dtype=torch.int32, device=x.device) * num_tokens
        y = self.ops.linear(x.transpose(0, 1).flatten(0, 1).contiguous(), matrices, bounds)
        return y.view(num_heads, num_tokens, -1).transpose(0, 1)
