"""The transformer decoder."""

from collections.abc import Sequence

from torch import Tensor

from megarun.model.attention import Attention, LatentAttention
from megarun.model.config import LayerConfig
from megarun.model.mlp import MixtureOfExperts, Mlp
from megarun.model.weights import Weights
from megarun.ops.types import Epilogue, LayerCache, Paging


class Layer:
    def __init__(self, weights: Weights, layer: LayerConfig) -> None:
        self.ops = weights.ops
        self.rotary = layer.rotary
        attention = LatentAttention if weights.config.latent else Attention
        self.attention_norm = weights.norm("attention_norm")
        self.attention = attention(weights / "attention", layer)
        self.mlp_norm = weights.norm("mlp_norm")
        self.mlp = (
            MixtureOfExperts(weights / "mlp") if layer.has_experts else Mlp([weights / "mlp"])
        )
        self.attention_post_norm = self.mlp_post_norm = None
        if (epsilon := weights.config.post_norm_epsilon) is not None:
            self.attention_post_norm = weights.norm("attention_post_norm", epsilon)
            self.mlp_post_norm = weights.norm("mlp_post_norm", epsilon)

    def __call__(
        self,
        residual: Tensor,  # [tokens, hidden_size]; updated in place
        update: Tensor | None,
        rotations: Tensor | None,
        cache: LayerCache,
        paging: Paging,
    ) -> Tensor:
        """Each residual addition is left to the norm that follows it, which saves a pass."""
        norm = self.ops.norm
        x = norm(residual, self.attention_norm, add=update)
        update = self.attention(x, rotations, cache, paging)
        if self.attention_post_norm:
            update = norm(update, self.attention_post_norm)
        update = self.mlp(norm(residual, self.mlp_norm, add=update))
        return norm(update, self.mlp_post_norm) if self.mlp_post_norm else update


class Decoder:
    def __init__(self, weights: Weights) -> None:
        self.config = config = weights.config
        self.ops = weights.ops
        to_logits = Epilogue(softcap=config.logit_softcap or 0.0, in_float32=True)
        self.embedding = weights.matrix("embedding", to_logits)
        self.positions = weights.matrix("positions") if config.learned_positions else None
        self.layers = [
            Layer(weights / f"layers.{index}", layer) for index, layer in enumerate(config.layers)
        ]
        self.final_norm = weights.norm("final_norm")
        self.output = self.embedding if config.tied_output else weights.matrix("output", to_logits)
        self.frequencies = {
            rotary: rotary.frequencies().to(self.ops.device)
            for rotary in dict.fromkeys(layer.rotary for layer in self.layers)
            if rotary
        }

    def __call__(self, token_ids: Tensor, cache: Sequence[LayerCache], paging: Paging) -> Tensor:
        """The final hidden states, [tokens, hidden_size]."""
        residual = self.ops.embed(token_ids, self.embedding)
        if self.config.embedding_scale != 1:
            residual *= self.config.embedding_scale
        update = self.ops.embed(paging.positions, self.positions) if self.positions else None
        rotations = {
            rotary: self.ops.rotations(paging.positions, frequencies, rotary.amplitude)
            for rotary, frequencies in self.frequencies.items()
        }
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            turns = rotations[layer.rotary] if layer.rotary else None
            update = layer(residual, update, turns, layer_cache, paging)
        return self.ops.norm(residual, self.final_norm, add=update)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """fp32 [rows, vocab_size]. Few rows at a time: a whole prompt's can run to gigabytes."""
        return self.ops.linear(hidden.index_select(0, rows), self.output)
